"""Rule out most pairs of a detection and a truth before their exact overlap is worked out.

A pair can overlap enough only if the detection's *core* touches the truth's *window*: two upright rectangles that the
geometry chooses. Every test here errs on the side of keeping a pair.
"""

from collections.abc import Iterator
from operator import eq

import torch
from torch import Tensor

from lightning_map.engine.groups import Groups
from lightning_map.geometry import Geometry
from lightning_map.ops import (
    chunk_size,
    compare,
    expand_ranges,
    indices_of,
    ordered_bits,
    repeat_each,
    rows_at,
    run_starts,
    sort_keys,
    split_runs,
)

# With more pairs than this for each detection, sorting detections by `x` costs less than the pairs that it spares.
_CROWDED = 12
# Four float16 move as one int64. These are the sign bits of all four, and of the last two.
_SIGNS = 0x8000_8000_8000_8000 - (1 << 64)
_LAST_SIGNS = 0x8000_8000_0000_0000 - (1 << 64)


class Candidates:
    """The pairs of some `truths` with the first `count` rows of their groups, less most that cannot reach `least`."""

    def __init__(
        self, groups: Groups, geometry: Geometry, least: float, ground_truth: slice, count: Tensor, region: Tensor
    ) -> None:
        start = groups.gt_start[ground_truth]
        extent = torch.stack([start.min(), (start + count).max(), count.sum()]).tolist() if len(start) else (0, 0, 0)
        first, last, pairs = extent
        #: How many pairs are looked at.
        self.pairs: int = pairs
        self._first_gt, self._first_row = ground_truth.start, first
        #: Each truth's run of rows, counted from the first. Where `by_x` is set, it is a run of that order.
        self._start, self._count = start - first, count
        self.by_x: Tensor | None = None
        self._packed: tuple[Tensor, Tensor] | None = None

        cores = geometry.cores(groups.detection[first:last], least) if least > 1e-6 and self.pairs else None
        if cores is not None:
            cores = cores.float()
            windows, widest = geometry.windows(ground_truth, region, least)
            windows = _widened(windows, geometry.margin, least)
            if self.pairs > _CROWDED * (last - first):
                self.by_x = self._narrow_by_x(groups.group[first:last], cores, windows, widest)
                cores = rows_at(cores, self.by_x)
            self._packed = _packed(cores), _packed(windows.roll(2, 1))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The int32 `(row, truth)` by truth, a chunk at a time."""
        for part, total in split_runs(self._count, chunk_size(self._count), self.pairs):
            gt, row = expand_ranges(self._start[part].int(), self._count[part].int(), total)
            if self._packed is not None:
                cores, windows = self._packed
                gaps = repeat_each(windows[part], self._count[part], total)
                gaps.view(torch.float16).sub_(rows_at(cores, row).view(torch.float16))
                touching = indices_of(compare(eq, gaps.bitwise_and_(_SIGNS), 0))
                gt, row = rows_at(gt, touching), rows_at(row, touching)
            row = row if self.by_x is None else rows_at(self.by_x, row)
            yield row.add_(self._first_row), gt.add_(self._first_gt + part.start)

    def _narrow_by_x(self, group: Tensor, cores: Tensor, windows: Tensor, widest: Tensor) -> Tensor:
        """The order of each group's rows by their cores' left side. Cuts each truth's run down to those in reach."""
        reach = (cores[:, 2] - cores[:, 0]).nan_to_num_(0).max().clamp(min=0).minimum(widest).float().mul_(1.001)
        group = run_starts(group).cumsum(0) << 32
        keys, rows = sort_keys(group + ordered_bits(cores[:, 0]), int(group[-1]) + (1 << 31))
        own_group = rows_at(group, self._start.clamp(max=group.shape[0] - 1))
        self._start = torch.searchsorted(keys, own_group + ordered_bits(windows[:, 0] - reach))
        end = torch.searchsorted(keys, own_group + ordered_bits(windows[:, 2]), right=True)
        self._count = (end - self._start).clamp_(min=0).minimum(self._count)
        self.pairs = int(self._count.sum())
        return rows.int()


def _widened(windows: Tensor, margin: int, least: float) -> Tensor:
    """`[n, 4]` windows in float32, widened by `margin` and by more than rounding can cost."""
    windows = windows.float()
    slack = windows.abs().sum(1, keepdim=True).mul_(1e-5 / least).add_(margin)
    return windows + torch.cat([-slack] * 2 + [slack] * 2, 1)


def _packed(corners: Tensor) -> Tensor:
    """`[n]` int64 from `[n, 4]` float32, which it overwrites: four float16, with the last two negated.

    If a window's corners are swapped first, a core touches it unless one of the core's four is the greater. Rounding
    keeps the order of numbers, so it lets a few more pairs through and loses none.
    """
    largest = torch.finfo(torch.float16).max
    return corners.clamp_(-largest, largest).half().view(-1).view(torch.int64).bitwise_xor_(_LAST_SIGNS)
