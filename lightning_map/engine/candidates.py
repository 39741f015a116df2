"""Rule out most pairs of a detection and a ground truth before their exact overlap is worked out.

A pair can overlap enough only if the detection's *core* touches the ground truth's *window*: two upright rectangles
that the geometry chooses. Every test here errs on the side of keeping a pair.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_map.engine.groups import Groups
from lightning_map.geometry import Geometry
from lightning_map.ops import (
    chunk_size,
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
# Four float16 move as one int64. These are the sign bits of all four, and of the last two.
_SIGNS = 0x8000_8000_8000_8000 - (1 << 64)
_LAST_SIGNS = 0x8000_8000_0000_0000 - (1 << 64)
# float16 tells windows apart as they are if they reach this far, and no further than so many times their mean width.
_PLAIN_REACH, _PLAIN_WIDTHS = (2.0**-4, 2.0**15), 256


class Candidates:
    """The pairs of each ground truth with the first `count` `[G]` rows of its group, less most that fall short."""

    def __init__(self, groups: Groups, geometry: Geometry, least: float, count: Tensor, is_region: Tensor) -> None:
        #: How many pairs are looked at.
        self.pairs = int(count.sum())
        #: Each ground truth's run of rows. Where `by_x` is set, it is a run of that order.
        self._start, self._count = groups.gt_start, count
        self.by_x: Tensor | None = None
        self._packed: tuple[Tensor, Tensor] | None = None

        is_worth_it = least > 1e-6 and is_many(self.pairs, count.device)
        cores = geometry.cores(groups.detection, least) if is_worth_it else None
        if cores is not None:
            windows, widest = geometry.windows(is_region, least)
            windows = _widened(windows, cores.dtype, geometry.margin, least)
            cores, windows, widest = _near_the_origin(cores, windows, widest, groups, geometry)
            if self.pairs > CROWDED * cores.shape[0]:
                self.by_x = self._narrow_by_x(groups.group, cores, windows, widest)
                cores = rows_at(cores, self.by_x)
            self._packed = _packed(cores), _packed(windows.roll(2, 1))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The int32 `(row, gt)` by ground truth, a chunk at a time."""
        for part, total in split_runs(self._count, chunk_size(self._count.device), self.pairs):
            gt, row = expand_ranges(self._start[part], self._count[part], total)
            if self._packed is not None:
                cores, windows = self._packed
                gaps = repeat_each(windows[part], self._count[part], total)
                gaps.view(torch.float16).sub_(rows_at(cores, row).view(torch.float16))
                touching = indices_of(gaps.bitwise_and_(_SIGNS).logical_not())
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


def _near_the_origin(
    cores: Tensor, windows: Tensor, widest: Tensor, groups: Groups, geometry: Geometry
) -> tuple[Tensor, Tensor, Tensor]:
    """All three in float32. Map coordinates are first moved and scaled, or a whole scene would round to one point."""
    reach, width = torch.stack([windows.abs().max(), (windows[:, 2] - windows[:, 0]).mean()]).tolist()
    if not _PLAIN_REACH[0] < reach < min(_PLAIN_REACH[1], _PLAIN_WIDTHS * width):
        instances = geometry.instances
        first_gt = instances.gt_starts[:-1].clamp(max=windows.shape[0] - 1)
        origin = rows_at(windows, first_gt)[:, :2].tile(2).double()
        windows = windows - rows_at(origin, instances.ground_truth.image)
        cores = cores - rows_at(origin, rows_at(instances.detections.image, groups.detection))
        scale = _PLAIN_REACH[1] / windows.abs().max().clamp(min=1e-290)
        cores, windows, widest = cores.mul_(scale), windows.mul_(scale), widest * scale
    return cores.float(), windows.float(), widest


def _packed(corners: Tensor) -> Tensor:
    """`[n]` int64 from `[n, 4]` float32, which it overwrites: four float16, with the last two negated.

    If a window's corners are swapped first, a core touches it unless one of the core's four is the greater. Rounding
    keeps the order of numbers, so it lets a few more pairs through and loses none.
    """
    largest = torch.finfo(torch.float16).max
    return corners.clamp_(-largest, largest).half().view(-1).view(torch.int64).bitwise_xor_(_LAST_SIGNS)
