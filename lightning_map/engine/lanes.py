"""Every pair of an area range and an IoU threshold is a *lane*: one bit, so that all are matched at once.

Lane `a * T + t` belongs to area range `a` and threshold `t`. Lanes fill the low bits of int64 *words*.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from lightning_map.fields import on_host
from lightning_map.protocols import Protocol
from lightning_map.segments import take

_PER_WORD = 56  # whole bytes, clear of the sign bit


class Lanes:
    """The lanes of one protocol, and conversions to and from their `[n, W]` words."""

    def __init__(self, protocol: Protocol, device: torch.device) -> None:
        self.thresholds = len(protocol.iou_thresholds)
        self.areas = len(protocol.area_ranges)
        self.count = self.thresholds * self.areas
        self.device = device
        self.protocol = protocol
        self._least = tuple(protocol.least_overlaps)
        self._passed_by_level, self._area_words = (table.to(device) for table in _tables(self._least, self.areas))

    def level(self, overlap: Tensor) -> Tensor:
        """`[n]`: how many thresholds each overlap passes."""
        return torch.bucketize(overlap, overlap.new_tensor(sorted(self._least)), right=True)

    def passed(self, level: Tensor) -> Tensor:
        """`[n, W]`: the lanes of the `level` `[n]` lowest thresholds."""
        return take(self._passed_by_level, level)

    def outside(self, areas: Tensor) -> Tensor:
        """`[n]`: bit `a` is set where the size lies outside area range `a`."""
        bits = torch.zeros_like(areas, dtype=torch.uint8 if self.areas <= 8 else torch.int64)
        smallest, largest = torch.stack(areas.aminmax()).tolist() if areas.numel() else (math.inf, -math.inf)
        for index, (_, low, high) in enumerate(self.protocol.area_ranges):
            # Written so that NaN among the areas skips no comparison.
            if not smallest >= low:
                bits.add_((areas < low).view(torch.uint8), alpha=1 << index)
            if not largest <= high:
                bits.add_((areas > high).view(torch.uint8), alpha=1 << index)
        return bits

    @property
    def all_areas(self) -> int:
        """The bits of `outside` for an object that counts nowhere."""
        return (1 << self.areas) - 1

    def of_areas(self, bits: Tensor) -> Tensor:
        """`[n, W]`: the lanes of the area ranges set in `bits` `[n]`."""
        words = bits.new_zeros(bits.shape[0], self._area_words.shape[2], dtype=torch.int64)
        for byte, table in enumerate(self._area_words):
            words |= take(table, (bits >> 8 * byte).int() & 255)
        return words

    def area_flags(self, bits: Tensor) -> Tensor:
        """`[A, n]` uint8: the bits of `bits` `[n]`, one area range a row."""
        shifts = torch.arange(self.areas, dtype=bits.dtype, device=self.device)[:, None]
        return (bits >> shifts).bitwise_and_(1).to(torch.uint8)

    def bytes_of(self, words: Tensor) -> Tensor:
        """`[B, n]` uint8: the lanes of `[n, W]` words, eight a row."""
        count, width = words.shape
        used = words.reshape(-1).view(torch.uint8).view(count, width, 8)[..., : min(7, -(-self.count // 8))]
        return used.permute(1, 2, 0).flatten(0, 1).contiguous()

    @staticmethod
    def flags(lane_bytes: Tensor, lanes: Tensor) -> Tensor:
        """`[L, n]` uint8: the given lanes of `bytes_of`, as 0 or 1."""
        return take(lane_bytes, lanes >> 3).bitwise_and_((1 << (lanes & 7)).to(torch.uint8)[:, None]).clamp_(max=1)


@lru_cache(maxsize=32)
def _tables(least: tuple[float, ...], areas: int) -> tuple[Tensor, Tensor]:
    """The words `[T + 1, W]` of the lowest 0 to `T` thresholds, and `[bytes, 256, W]` of each byte of area bits."""
    thresholds, count = len(least), areas * len(least)
    in_every_area = sum(1 << (area * thresholds) for area in range(areas))
    levels = [0]
    for index in sorted(range(thresholds), key=least.__getitem__):
        levels.append(levels[-1] | in_every_area << index)
    one_area = (1 << thresholds) - 1
    of_byte = [sum(one_area << (bit * thresholds) for bit in range(8) if byte >> bit & 1) for byte in range(256)]
    by_byte = [[_words(lanes << (first * thresholds), count) for lanes in of_byte] for first in range(0, areas, 8)]
    return on_host([_words(level, count) for level in levels]), on_host(by_byte)


def _words(lanes: int, count: int) -> list[int]:
    return [(lanes >> first) & ((1 << _PER_WORD) - 1) for first in range(0, count, _PER_WORD)]
