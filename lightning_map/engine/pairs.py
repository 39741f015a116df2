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
    windows = geometry.windows(least)
    for first, last in pairwise(cuts):
        parts = []
        for row, truth in _candidates(ranking, geometry, windows, slice(first, last), count[first:last]):
            overlap = geometry.overlap(take(ranking.grouped.detection, row), truth, take(region, truth), least)
            parts.append(Edges(row, truth, overlap).filter(overlap >= least))
            found += len(parts[-1])
            _check_size(found, MAX_EDGES, "that overlap")
        edges = Edges.cat(parts)
        key = edges.row.add(edges.truth.long(), alpha=len(ranking.grouped))
        yield edges.select(sort(key)[1]) if (key.diff() < 0).any() else edges


def _candidates(
    ranking: Ranking, geometry: Geometry, windows: tuple[Tensor, Tensor] | None, truths: slice, count: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """The int32 `(row, truth)` of the pairs whose detection lies in the truth's window, a chunk at a time."""
    start, rows = ranking.truth_start[truths], None
    first, last, pairs = (
        torch.stack([start.min(), (start + count).max(), count.sum()]).tolist() if len(start) else [0] * 3
    )
    start = start - first
    if windows is not None:
        low, high = (corner[truths] + 0.0 for corner in windows)
        anchors = geometry.anchors(ranking.grouped.detection[first:last]) + 0.0
        if pairs > _CROWDED * (last - first):
            group = run_starts(ranking.grouped.group[first:last]).cumsum(0) << 32
            rows, start, count = _sorted_by_x(group, anchors[:, 0], start, count, low[:, 0], high[:, 0])
            anchors, pairs = take(anchors, rows), int(count.sum())
    _check_size(pairs, MAX_PAIRS, "to compare")

    for part, total in chunks(count, chunk_size(count), pairs):
        truth, row = expand(start[part].int(), count[part].int(), total)
        if windows is not None:
            points = take(_as_int64(anchors), row)
            inside = where(
                _between(points, *(repeat(_as_int64(corner[part]), count[part], total) for corner in (low, high)))
            )
            truth, row = take(truth, inside), take(row, inside)
        yield (row if rows is None else take(rows, row)).add_(first), truth.add_(truths.start + part.start)


def _sorted_by_x(
    group: Tensor, x: Tensor, start: Tensor, count: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each group's rows by `x`, and cut each truth's run down to its window: `(rows, start, count)`."""
    keys, rows = sort(group + ordered_bits(x))
    own_group = take(group, start.clamp(max=group.shape[0] - 1))
    first = torch.searchsorted(keys, own_group + ordered_bits(low))
    last = torch.searchsorted(keys, own_group + ordered_bits(high), right=True)
    return rows.int(), first, (last - first).clamp_(min=0).minimum(count)


def _as_int64(points: Tensor) -> Tensor:
    """Float32 points `[n, 2]` as `[n]`, so that each moves in one piece."""
    return points.view(-1).view(torch.int64)


def _between(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether `low <= points <= high` on both axes, for points from `_as_int64`. Overwrites its arguments."""
    high.view(torch.float32).sub_(points.view(torch.float32))
    points.view(torch.float32).sub_(low.view(torch.float32))
    return points.bitwise_or_(high).bitwise_and_(_SIGN_BITS).bool().logical_not_()


def _check_size(pairs: int, limit: int, which: str) -> None:
    if pairs > limit:
        raise ValueError(
            f"There are more pairs of a detection and a truth {which} than the limit of {limit:,}. Lower "
            "`max_detection_thresholds`, raise the lowest IoU threshold, or split the images."
        )
