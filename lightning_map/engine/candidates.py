"""Rule out most pairs of a detection and a ground truth before their exact overlap is worked out.

A pair can overlap enough only if the detection's *core* touches the ground truth's *window*: two upright rectangles
that the geometry chooses. Every test here errs on the side of keeping a pair. The filter saves a fifth to a quarter of
`compute`, and in crowded scenes sorting by `x` saves half.
"""

import math
from collections.abc import Iterator
from operator import eq, le

import torch
from torch import Tensor

from lightning_map.engine.groups import Groups
from lightning_map.geometry import Geometry
from lightning_map.ops import (
    chunk_size,
    compare,
    expand_ranges,
    indices_of,
    is_many,
    ordered_bits,
    repeat_each,
    rows_at,
    run_starts,
    sort_keys,
    split_runs,
)

# With more pairs than this for each detection, sorting detections by `x` costs less than the pairs that it spares.
CROWDED = 12
# A core touches a window if its near corner is at or before the window's far corner, and its far corner is not before
# the window's near corner: four comparisons, whose bools are read as one little-endian int32.
_YES_YES_NO_NO = 0x0101
_GRID_REACH = 32_000


class Candidates:
    """The pairs of each ground truth with the first `count` `[G]` rows of its group, less most that fall short."""

    def __init__(self, groups: Groups, geometry: Geometry, least: float, count: Tensor, is_region: Tensor) -> None:
        #: How many pairs are looked at.
        self.pairs = int(count.sum())
        #: Each ground truth's run of rows. Where `by_x` is set, it is a run of that order.
        self._start, self._count = groups.gt_start, count
        self.by_x: Tensor | None = None
        self._on_grid: tuple[Tensor, Tensor] | None = None

        has_reach = least > -math.inf if geometry.is_distance else least > 1e-6
        is_worth_it = has_reach and is_many(self.pairs, count.device)
        cores = geometry.cores(groups.detection, least) if is_worth_it else None
        if cores is not None:
            windows, widest = geometry.windows(is_region, least)
            windows = _widened(windows, cores.dtype, geometry.margin, 1 if geometry.is_distance else least)
            cores, windows = _in_float32(cores, windows, groups, geometry)
            if self.pairs > CROWDED * cores.shape[0]:
                self.by_x = self._narrow_by_x(groups.group, cores, windows, widest)
                cores = rows_at(cores, self.by_x)
            self._on_grid = _on_grid(cores, windows)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The int32 `(row, gt)` by ground truth, a chunk at a time."""
        for part, total in split_runs(self._count, chunk_size(self._count.device), self.pairs):
            gt, row = expand_ranges(self._start[part], self._count[part], total)
            if self._on_grid is not None and total:
                cores, windows = self._on_grid
                sides = rows_at(cores, row), repeat_each(windows[part], self._count[part], total)
                answers = compare(le, sides[0].view(torch.int16), sides[1].view(torch.int16)).view(torch.int32)
                touching = indices_of(compare(eq, answers, _YES_YES_NO_NO))
                gt, row = rows_at(gt, touching), rows_at(row, touching)
            yield row if self.by_x is None else rows_at(self.by_x, row), gt.add_(part.start) if part.start else gt

    def _narrow_by_x(self, group: Tensor, cores: Tensor, windows: Tensor, widest: Tensor) -> Tensor:
        """The order of each group's rows by their cores' left side. Cuts each run down to those in reach."""
        reach = (cores[:, 2] - cores[:, 0]).nan_to_num_(0).max().clamp(min=0).minimum(widest).float().mul_(1.001)
        group = run_starts(group).cumsum(0) << 32
        keys, rows = sort_keys(group + ordered_bits(cores[:, 0]), int(group[-1]) + (1 << 31))
        own_group = rows_at(group, self._start.clamp(max=group.shape[0] - 1))
        self._start = torch.searchsorted(keys, own_group + ordered_bits(windows[:, 0] - reach), out_int32=True)
        end = torch.searchsorted(keys, own_group + ordered_bits(windows[:, 2]), right=True, out_int32=True)
        self._count = (end - self._start).clamp_(min=0).minimum(self._count)
        self.pairs = int(self._count.sum())
        return rows.int()


def _widened(windows: Tensor, core_type: torch.dtype, margin: int, least: float) -> Tensor:
    """`[G, 4]` windows, widened by `margin` and by more than rounding can cost."""
    rounding = max(torch.finfo(windows.dtype).eps, torch.finfo(core_type).eps)
    sides = (windows[:, 2:] - windows[:, :2]).sum(1, keepdim=True)
    slack = windows.abs().sum(1, keepdim=True).mul_(4 * rounding).add_(sides, alpha=1e-5).div_(least).add_(margin)
    return windows + torch.cat([-slack] * 2 + [slack] * 2, 1)


def _in_float32(cores: Tensor, windows: Tensor, groups: Groups, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Rounding keeps the order of numbers, so it loses no pair. But map coordinates would round to a few points, so
    each image's are first measured from one of its own windows.
    """
    if torch.float64 in (cores.dtype, windows.dtype):
        instances = geometry.instances
        first_gt = instances.gt_starts[:-1].clamp(max=windows.shape[0] - 1)
        origin = rows_at(windows, first_gt)[:, :2].tile(2).double()
        windows = windows - rows_at(origin, instances.ground_truth.image)
        cores = cores - rows_at(origin, rows_at(instances.detections.image, groups.detection))
    return cores.float(), windows.float()


def _on_grid(cores: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Each rectangle as four int16 in one int64, which moves faster than four floats do: 5% of `compute`.

    A window has its far corner first, and then the last point before its near corner. `cores` are overwritten.
    """
    centre = windows[windows.shape[0] // 2, :2].tile(2)
    cores, windows = cores.sub_(centre), windows.sub(centre).roll(2, 1)
    scale = _GRID_REACH / windows.abs().max().clamp(min=1e-30)
    cores, windows = (part.mul_(scale).clamp_(-_GRID_REACH, _GRID_REACH).short() for part in (cores, windows))
    windows[:, 2:] -= 1
    return cores.view(-1).view(torch.int64), windows.view(-1).view(torch.int64)
