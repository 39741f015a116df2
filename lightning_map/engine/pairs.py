"""Find the *edges*: the pairs of a detection and a truth, in one group, that overlap enough to match."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import eq, ge

import torch
from torch import Tensor

from lightning_map.engine.groups import Groups
from lightning_map.geometry import Geometry
from lightning_map.segments import (
    Table,
    argsort,
    chunk_size,
    chunks,
    compare,
    expand,
    ordered_bits,
    repeat,
    run_starts,
    sort,
    take,
    where,
)

MAX_PAIRS = 10**10
MAX_EDGES = 2 * 10**8
# With more pairs than this for each detection, sorting detections by `x` costs less than the pairs that it spares.
_CROWDED = 12
# Four float16 move as one int64: the sign bits of all, and of the last two.
_SIGNS, _LAST_SIGNS = (
    int.from_bytes(signs, "little", signed=True) for signs in (b"\0\x80" * 4, b"\0" * 4 + b"\0\x80" * 2)
)


@dataclass(frozen=True)
class Edges(Table):
    """By truth, and for each truth by row: from the most confident detection down."""

    row: Tensor
    truth: Tensor
    overlap: Tensor


def find_edges(
    groups: Groups, geometry: Geometry, image: Tensor, usable: Tensor, region: Tensor, least: float
) -> Iterator[Edges]:
    """The edges with an overlap of `least` or more, for some whole images at a time, and at least once.

    For each of the `G` truths, `image` is its image, `usable` says whether it takes part, and `region` whether it is
    measured by the detection's share.
    """
    size, count, found = max(1, chunk_size(image) // 4), groups.truth_count * usable, 0
    cuts = [0, image.shape[0]]
    if image.shape[0] > size:
        cuts = sorted({*cuts, *torch.searchsorted(image, image[::size].contiguous()).tolist()})
    for first, last in pairwise(cuts):
        truths, parts = slice(first, last), []
        candidates = _Candidates(groups, geometry, least, truths, count[truths], region[truths])
        for row, truth in candidates:
            overlap = geometry.overlap(take(groups.detection, row), truth, take(region, truth), least)
            parts.append(Edges(row, truth, overlap).filter(compare(ge, overlap, least)))
            found += len(parts[-1])
            _check_size(found, MAX_EDGES, "that overlap")
        edges = Edges.cat(parts)
        if candidates.by_x is not None:
            key = edges.row.add((edges.truth - first).long(), alpha=groups.detection.shape[0])
            edges = edges.select(argsort(key, (last - first) * groups.detection.shape[0]))
        yield edges


class _Candidates:
    """The pairs in the groups of some truths, less most of those whose core and window do not touch."""

    def __init__(
        self, groups: Groups, geometry: Geometry, least: float, truths: slice, count: Tensor, region: Tensor
    ) -> None:
        start = groups.truth_start[truths]
        first, last, pairs = (
            torch.stack([start.min(), (start + count).max(), count.sum()]).tolist() if len(start) else [0] * 3
        )
        self.first_truth, self.first_row = truths.start, first
        #: Each truth's run of rows, counted from `first_row`, in the order `by_x` if there is one.
        self.start, self.count, self.pairs = start - first, count, pairs
        self.by_x: Tensor | None = None
        self.packed: tuple[Tensor, Tensor] | None = None

        cores = geometry.cores(groups.detection[first:last], least) if least > 1e-6 and pairs else None
        if cores is not None:
            windows, widest = geometry.windows(truths, region, least)
            windows = _widened(windows, geometry.margin, least)
            if pairs > _CROWDED * (last - first):
                self.by_x = self._narrow_by_x(groups.group[first:last], cores, windows, widest)
                cores = take(cores, self.by_x)
            self.packed = _packed(cores), _packed(windows.roll(2, 1))
        _check_size(self.pairs, MAX_PAIRS, "to compare")

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The int32 `(row, truth)`, a chunk at a time."""
        for part, total in chunks(self.count, chunk_size(self.count), self.pairs):
            truth, row = expand(self.start[part].int(), self.count[part].int(), total)
            if self.packed is not None:
                cores, windows = self.packed
                gaps = repeat(windows[part], self.count[part], total)
                gaps.view(torch.float16).sub_(take(cores, row).view(torch.float16))
                touching = where(compare(eq, gaps.bitwise_and_(_SIGNS), 0))
                truth, row = take(truth, touching), take(row, touching)
            row = row if self.by_x is None else take(self.by_x, row)
            yield row.add_(self.first_row), truth.add_(self.first_truth + part.start)

    def _narrow_by_x(self, group: Tensor, cores: Tensor, windows: Tensor, widest: Tensor) -> Tensor:
        """The order of each group's rows by their cores' left side. Cuts each truth's run down to those in reach."""
        widest = (cores[:, 2] - cores[:, 0]).nan_to_num_(0).max().clamp(min=0).minimum(widest).float()
        group = run_starts(group).cumsum(0) << 32
        keys, rows = sort(group + ordered_bits(cores[:, 0]), (int(group[-1]) >> 31) + 1 << 31)
        own_group = take(group, self.start.clamp(max=group.shape[0] - 1))
        self.start = torch.searchsorted(keys, own_group + ordered_bits(windows[:, 0] - 1.001 * widest))
        last = torch.searchsorted(keys, own_group + ordered_bits(windows[:, 2]), right=True)
        self.count = (last - self.start).clamp_(min=0).minimum(self.count)
        self.pairs = int(self.count.sum())
        return rows.int()


def _widened(windows: Tensor, margin: int, least: float) -> Tensor:
    """`[n, 4]` windows in float32, widened by `margin` and by more than rounding can cost."""
    windows = windows.float()
    slack = windows.abs().sum(1, keepdim=True).mul_(1e-5 / least).add_(margin)
    return windows.addcmul(slack, windows.new_tensor([-1, -1, 1, 1]))


def _packed(corners: Tensor) -> Tensor:
    """`[n]` int64 from `[n, 4]` float32, which it overwrites: four float16, with the last two negated.

    A core touches a window whose corners are swapped unless one of its four is the greater. Rounding keeps the order
    of numbers, so it lets a few more pairs through and loses none.
    """
    largest = torch.finfo(torch.float16).max
    return corners.clamp_(-largest, largest).half().view(-1).view(torch.int64).bitwise_xor_(_LAST_SIGNS)


def _check_size(pairs: int, limit: int, which: str) -> None:
    if pairs > limit:
        raise ValueError(
            f"There are more pairs of a detection and a truth {which} than the limit of {limit:,}. Lower "
            "`max_detection_thresholds`, raise the lowest IoU threshold, or split the images."
        )
