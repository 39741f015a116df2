"""Every pair of an area range and a threshold is a *lane*: one bit, so that all are matched at once.

Lanes fill int64 *words*. Each word has all the area ranges for `per_word` of the thresholds, and its threshold `t` in
area range `a` is bit `a * per_word + t`. COCO's 40 lanes take one word.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from lightning_map.ops import constant, count_reached, rows_at
from lightning_map.protocols import AreaRange, Protocol

_WORD_BITS, _MOST_PER_WORD = 63, 31  # both clear of the sign bit, of an int64 and of an int32


class Lanes:
    """The lanes of one protocol, and conversions to and from their `[n, W]` words."""

    def __init__(self, protocol: Protocol, device: torch.device, per_word: int | None = None) -> None:
        self.protocol = protocol
        self.device = device
        self.thresholds = len(protocol.iou_thresholds)
        self.areas = len(protocol.area_ranges)
        self.per_word = per_word or min(self.thresholds, _WORD_BITS // self.areas, _MOST_PER_WORD)
        #: The bits of `outside` for an object that counts nowhere.
        self.all_areas = (1 << self.areas) - 1
        least = tuple(protocol.least_overlaps)
        self._least, self._passed, self._by_area_byte = _lane_tables(least, self.areas, self.per_word, device)

    def level(self, overlap: Tensor) -> Tensor:
        """`[n]`: how many thresholds each overlap passes."""
        return count_reached(overlap, self._least)

    def passed(self, level: Tensor) -> Tensor:
        """`[n, W]`: the lanes of the `level` `[n]` lowest thresholds."""
        return rows_at(self._passed, level)

    def outside(self, areas: Tensor) -> Tensor:
        """`[n]` signed integers: bit `a` is set where the size lies outside area range `a`."""
        bounds, bits = _size_table(self.protocol.area_ranges, self.device)
        return rows_at(bits, count_reached(areas, bounds))

    def inside(self, outside: Tensor) -> Tensor:
        """`[A, n]` bool: the bits of `outside` `[n]` that are not set, one area range a row."""
        return spread_bits(~outside, range(self.areas))

    def of_areas(self, bits: Tensor) -> Tensor:
        """`[n]`: the lanes, in any one word, of the area ranges set in `bits` `[n]`."""
        lanes = rows_at(self._by_area_byte[0], bits.int() & 255)
        for byte in range(1, len(self._by_area_byte)):
            lanes |= rows_at(self._by_area_byte[byte], (bits >> 8 * byte) & 255)
        return lanes

    def by_area(self, word: Tensor) -> Tensor:
        """`[A, n]` int32: the thresholds of one `word` `[n]` as low bits, one area range a row."""
        shifts = _column(range(0, self.areas * self.per_word, self.per_word), torch.int64, self.device)
        return (word >> shifts).int().bitwise_and_((1 << self.per_word) - 1)

    def words_of(self, thresholds: range) -> Iterator[tuple[int, range]]:
        """Each word that holds some of the `thresholds`, and their bits in its first area range."""
        for word in range(thresholds.start // self.per_word, -(-thresholds.stop // self.per_word)):
            first = word * self.per_word
            yield word, range(max(thresholds.start - first, 0), min(thresholds.stop - first, self.per_word))

    def holds(self, words: Tensor, threshold: int, area: int = 0) -> Tensor:
        """`[n]` bool: one lane of the `[n, W]` words."""
        word, bit = divmod(threshold, self.per_word)
        return (words[:, word] & (1 << area * self.per_word + bit)).bool()


def spread_bits(values: Tensor, bits: range) -> Tensor:
    """`[bits, n]` bool: some bits of the integers `values` `[n]`, one bit a row."""
    return (values & _column(tuple(1 << bit for bit in bits), values.dtype, values.device)).bool()


@lru_cache(maxsize=256)
def _column(values: range | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return constant([[value] for value in values], dtype, device)


@lru_cache(maxsize=32)
def _size_table(ranges: tuple[AreaRange, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ascending sizes at which `outside` changes, and its value for a size that reaches 0, 1, 2, ... of them."""
    ends = (end for _, low, high in ranges for end in (low, math.nextafter(high, math.inf)))
    bounds = sorted({-math.inf, math.inf, *ends})
    bits = [sum((not low <= size <= high) << at for at, (_, low, high) in enumerate(ranges)) for size in bounds[:-1]]
    dtype = torch.int8 if len(ranges) < 8 else torch.int64
    # NaN reaches no bound or all, depending on the kernel, and lies in every range.
    return constant(bounds, torch.float64, device), constant([0, *bits, 0], dtype, device)


@lru_cache(maxsize=32)
def _lane_tables(
    least: tuple[float, ...], areas: int, per_word: int, device: torch.device
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The sorted thresholds `[T]`, the words `[T + 1, W]` of the lowest 0 to `T` of them, and the lanes `[256]` of
    each byte of area bits.
    """
    in_every_area = sum(1 << (area * per_word) for area in range(areas))
    levels = [[0] * -(-len(least) // per_word)]
    for index in sorted(range(len(least)), key=least.__getitem__):
        levels.append(levels[-1].copy())
        levels[-1][index // per_word] |= in_every_area << index % per_word
    of_area = [((1 << per_word) - 1) << (area * per_word) for area in range(areas)]
    by_byte = [
        [sum(lanes for bit, lanes in enumerate(of_area[first : first + 8]) if byte >> bit & 1) for byte in range(256)]
        for first in range(0, areas, 8)
    ]
    return (
        constant(sorted(least), torch.float64, device),
        constant(levels, torch.int64, device),
        list(constant(by_byte, torch.int64, device)),
    )
