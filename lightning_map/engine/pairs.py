"""Find the *edges*: the pairs of a detection and a ground truth, in one group, that overlap enough to match."""

from dataclasses import dataclass
from operator import ge

from torch import Tensor

from lightning_map.engine.candidates import Candidates
from lightning_map.engine.groups import Groups
from lightning_map.geometry import Geometry, Pairs
from lightning_map.ops import Table, compare, order_by, rows_at

MAX_PAIRS = 10**10
MAX_EDGES = 2 * 10**8


@dataclass(frozen=True)
class Edges(Table):
    """By ground truth, and for each by row: from the most confident detection down."""

    row: Tensor
    gt: Tensor
    overlap: Tensor


def find_edges(groups: Groups, geometry: Geometry, dropped: Tensor | None, is_region: Tensor, least: float) -> Edges:
    """The edges with an overlap of `least` or more.

    `dropped` `[G]` is the ground truth that takes no part, and `is_region` `[G]` is as in `Pairs`.
    """
    count = groups.gt_count if dropped is None else groups.gt_count * ~dropped
    candidates, parts = Candidates(groups, geometry, least, count, is_region), []
    _check_size(candidates.pairs, MAX_PAIRS, "to compare")
    for row, gt in candidates:
        overlap = geometry.overlap(Pairs(rows_at(groups.detection, row), gt, rows_at(is_region, gt), least)).double()
        overlap = -overlap if geometry.is_distance else overlap
        parts.append(Edges(row, gt, overlap).filter(compare(ge, overlap, least)))
        _check_size(sum(map(len, parts)), MAX_EDGES, "that overlap")
    edges, rows = Edges.cat(parts), groups.detection.shape[0]
    if candidates.by_x is not None:
        edges = edges.at(order_by(edges.row.add(edges.gt.long(), alpha=rows), count.shape[0] * rows))
    return edges


def _check_size(pairs: int, limit: int, which: str) -> None:
    if pairs > limit:
        raise ValueError(
            f"There are more pairs of a detection and a ground truth {which} than the limit of {limit:,}. Pass fewer "
            "detections for each image, or split the images into tiles."
        )
