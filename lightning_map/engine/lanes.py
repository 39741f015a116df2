"""Every pair of an area range and an IoU threshold is a *lane*: one bit, so that all are matched at once.

Lane `a * T + t` belongs to area range `a` and threshold `t`. Lanes fill the low bits of int64 *words*.
"""

from functools import lru_cache

import torch
from torch import Tensor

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

    def passed(self, overlap: Tensor) -> Tensor:
        """`[n, W]`: the lanes whose threshold each overlap passes."""
        least = tuple(self.protocol.least_overlaps)
        level = torch.bucketize(overlap, overlap.new_tensor(sorted(least)), right=True)
        return take(level.new_tensor(_passed_by_level(least, self.areas)), level)

    def outside(self, areas: Tensor) -> Tensor:
        """`[n]`: bit `a` is set where the size lies outside area range `a`."""
        bits = torch.zeros_like(areas, dtype=torch.uint8 if self.areas <= 8 else torch.int64)
        for index, (_, low, high) in enumerate(self.protocol.area_ranges):
            bits.add_((areas < low).logical_or_(areas > high).view(torch.uint8), alpha=1 << index)
        return bits

    @property
    def all_areas(self) -> int:
        """The bits of `outside` for an object that counts nowhere."""
        return (1 << self.areas) - 1

    def of_areas(self, bits: Tensor) -> Tensor:
        """`[n, W]`: the lanes of the area ranges set in `bits` `[n]`."""
        one_area = (1 << self.thresholds) - 1
        words = [_words(one_area << (area * self.thresholds), self.count) for area in range(self.areas)]
        return (self.area_flags(bits)[..., None] * torch.tensor(words, device=self.device)[:, None]).sum(0)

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
def _passed_by_level(least: tuple[float, ...], areas: int) -> list[list[int]]:
    """Row `k` has the words of the `k` lowest thresholds, in every area range."""
    in_every_area = sum(1 << (area * len(least)) for area in range(areas))
    levels = [0]
    for index in sorted(range(len(least)), key=least.__getitem__):
        levels.append(levels[-1] | in_every_area << index)
    return [_words(level, areas * len(least)) for level in levels]


def _words(lanes: int, count: int) -> list[int]:
    return [(lanes >> first) & ((1 << _PER_WORD) - 1) for first in range(0, count, _PER_WORD)]
