"""Find the *edges*: the pairs of a detection and a truth, in one group, that overlap enough to match."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.ranking import Grouped, Ranking
from lightning_map.geometry import Geometry
from lightning_map.segments import Table, chunk_size, chunks, expand, ordered_bits, run_starts, sort, take, where

MAX_PAIRS = 10**10
MAX_EDGES = 2 * 10**8


@dataclass(frozen=True)
class Edges(Table):
    place: Tensor
    truth: Tensor
    overlap: Tensor


@dataclass(frozen=True)
class _Search(Table):
    """For each truth, the run of candidates to try."""

    truth: Tensor
    start: Tensor
    count: Tensor


def find_edges(ranking: Ranking, geometry: Geometry, usable: Tensor, region: Tensor, least: float) -> Edges:
    """The edges with an overlap of `least` or more, by ascending truth.

    `usable` `[G]` says which truths take part, and `region` `[G]` which are measured by the detection's share.
    """
    truth = torch.arange(usable.shape[0], device=usable.device)
    search = _Search(truth, ranking.truth_start, ranking.truth_count).filter(usable & (ranking.truth_count > 0))
    candidates, y = ranking.grouped, None
    windows = geometry.windows(least)
    if windows is not None:
        search, candidates, y = _narrow_by_x(search, candidates, geometry, windows)
    _check_size(int(search.count.sum()), MAX_PAIRS, "pairs of a detection and a truth to compare")

    found, size = [], 0
    start, count = search.start.int(), search.count.int()
    for rows, total in chunks(count, chunk_size(usable.device)):
        row, candidate = expand(start[rows], count[rows], total)
        truth = take(search.truth[rows], row)
        if windows is not None and y is not None:
            height = take(y, candidate)
            inside = where((height >= take(windows[1], truth)).logical_and_(height <= take(windows[3], truth)))
            truth, candidate = take(truth, inside), take(candidate, inside)
        overlap = geometry.overlap(take(candidates.detection, candidate), truth, take(region, truth), least)
        close = where(overlap >= least)
        found.append(Edges(take(candidates.place, take(candidate, close)), take(truth, close), take(overlap, close)))
        size += close.shape[0]
        _check_size(size, MAX_EDGES, "pairs of a detection and a truth that overlap")
    return Edges.cat(found)


def _narrow_by_x(
    search: _Search, grouped: Grouped, geometry: Geometry, windows: Tensor
) -> tuple[_Search, Grouped, Tensor]:
    """Sort the groups that have truths by `x`, and cut each truth's run down to its window. Also returns `y`."""
    starts, order = sort(search.start.int())
    groups = search.select(take(order, where(run_starts(starts))))
    group, position = expand(groups.start, groups.count)
    x, y = geometry.anchors(take(grouped.detection, position))
    keys, order = sort(take(groups.start << 32, group).add_(ordered_bits(x)))

    low, high = ((search.start << 32) + ordered_bits(take(windows[side], search.truth)) for side in (0, 2))
    start = torch.searchsorted(keys, low)
    count = torch.searchsorted(keys, high, right=True) - start
    return _Search(search.truth, start, count), grouped.select(take(position, order)), take(y, order)


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(
            f"There are over {limit:,} {what}, which is the limit. Lower `max_detection_thresholds`, raise the lowest "
            "IoU threshold, or split the images."
        )
