"""Find the *edges*: the pairs of a detection and a truth, in one group, that overlap enough to match."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from lightning_map.engine.ranking import Ranking
from lightning_map.geometry import Geometry
from lightning_map.segments import (
    Table,
    chunk_size,
    chunks,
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
_SIGN_BITS = -0x7FFFFFFF80000000  # of two float32 in one int64


@dataclass(frozen=True)
class Edges(Table):
    """By truth, and for each truth by row: from the most confident detection down."""

    row: Tensor
    truth: Tensor
    overlap: Tensor


def find_edges(
    ranking: Ranking, geometry: Geometry, image: Tensor, usable: Tensor, region: Tensor, least: float
) -> Iterator[Edges]:
    """The edges with an overlap of `least` or more, for some whole images at a time, and at least once.

    For each of the `G` truths, `image` is its image, `usable` says whether it takes part, and `region` whether it is
    measured by the detection's share.
    """
    size, count, found = max(1, chunk_size(image) // 4), ranking.truth_count * usable, 0
    cuts = [0, image.shape[0]]
    if image.shape[0] > size:
        cuts = sorted({*cuts, *torch.searchsorted(image, image[::size].contiguous()).tolist()})
    for first, last in pairwise(cuts):
        parts = []
        for row, truth in _candidates(ranking, geometry, least, slice(first, last), count[first:last]):
            overlap = geometry.overlap(take(ranking.grouped.detection, row), truth, take(region, truth), least)
            parts.append(Edges(row, truth, overlap).filter(overlap >= least))
            found += len(parts[-1])
            _check_size(found, MAX_EDGES, "that overlap")
        edges = Edges.cat(parts)
        key = edges.row.add(edges.truth.long(), alpha=len(ranking.grouped))
        yield edges.select(sort(key)[1]) if (key.diff() < 0).any() else edges


def _candidates(
    ranking: Ranking, geometry: Geometry, least: float, truths: slice, count: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """The int32 `(row, truth)` of the pairs whose extent and core touch, a chunk at a time."""
    start, rows = ranking.truth_start[truths], None
    first, last, pairs = (
        torch.stack([start.min(), (start + count).max(), count.sum()]).tolist() if len(start) else [0] * 3
    )
    start = start - first
    cores = geometry.cores(ranking.grouped.detection[first:last], least) if least > 1e-6 and pairs else None
    if cores is not None:
        near, far = cores
        low, high = _windows(geometry.truth_extents[truths], geometry.margin, least)
        if pairs > _CROWDED * (last - first):
            group = run_starts(ranking.grouped.group[first:last]).cumsum(0) << 32
            widest = (far[:, 0] - near[:, 0]).nan_to_num_(0).max().clamp_(min=0)
            rows, start, count = _sorted_by_x(group, near[:, 0], start, count, low[:, 0] - widest, high[:, 0])
            near, far = (take(near, rows),) * 2 if near is far else (take(near, rows), take(far, rows))
            pairs = int(count.sum())
    _check_size(pairs, MAX_PAIRS, "to compare")

    for part, total in chunks(count, chunk_size(count), pairs):
        truth, row = expand(start[part].int(), count[part].int(), total)
        if cores is not None:
            inside = where(_touch(near, far, row, low[part], high[part], count[part]))
            truth, row = take(truth, inside), take(row, inside)
        yield (row if rows is None else take(rows, row)).add_(first), truth.add_(truths.start + part.start)


def _windows(extents: Tensor, margin: int, least: float) -> tuple[Tensor, Tensor]:
    """The float32 corners `[n, 2]` of `[n, 4]` extents, widened by `margin` and by more than rounding can cost."""
    x1, y1, x2, y2 = extents.float().unbind(1)
    low, high = torch.stack([x1, y1], 1), torch.stack([x2, y2], 1)
    slack = low.abs().add_(high.abs()).mul_(1e-5 / least).add_(margin)
    return low - slack, high + slack


def _sorted_by_x(
    group: Tensor, x: Tensor, start: Tensor, count: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each group's rows by `x`, and cut each truth's run down to its window: `(rows, start, count)`."""
    keys, rows = sort(group + ordered_bits(x))
    own_group = take(group, start.clamp(max=group.shape[0] - 1))
    first = torch.searchsorted(keys, own_group + ordered_bits(low))
    last = torch.searchsorted(keys, own_group + ordered_bits(high), right=True)
    return rows.int(), first, (last - first).clamp_(min=0).minimum(count)


def _touch(near: Tensor, far: Tensor, row: Tensor, low: Tensor, high: Tensor, count: Tensor) -> Tensor:
    """Whether `near <= high` and `low <= far` on both axes, for the cores at `row` and `count` copies of each window.

    For speed, each float32 point moves as one int64, and the signs of the differences are tested together.
    """
    below, above = (repeat(corner.view(-1).view(torch.int64), count, row.shape[0]) for corner in (low, high))
    points = take(near.view(-1).view(torch.int64), row)
    above.view(torch.float32).sub_(points.view(torch.float32))
    points = points if near is far else take(far.view(-1).view(torch.int64), row)
    points.view(torch.float32).sub_(below.view(torch.float32))
    return points.bitwise_or_(above).bitwise_and_(_SIGN_BITS).bool().logical_not_()


def _check_size(pairs: int, limit: int, which: str) -> None:
    if pairs > limit:
        raise ValueError(
            f"There are more pairs of a detection and a truth {which} than the limit of {limit:,}. Lower "
            "`max_detection_thresholds`, raise the lowest IoU threshold, or split the images."
        )
