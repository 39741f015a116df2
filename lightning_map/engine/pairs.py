"""Find the *edges*: the pairs of a detection and a truth, in one group, that overlap enough to match."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import ge

import torch
from torch import Tensor

from lightning_map.engine.candidates import Candidates
from lightning_map.engine.groups import Groups
from lightning_map.geometry import Geometry, Pairs
from lightning_map.ops import Table, chunk_size, compare, order_by, rows_at

MAX_PAIRS = 10**10
MAX_EDGES = 2 * 10**8


@dataclass(frozen=True)
class Edges(Table):
    """By truth, and for each truth by row: from the most confident detection down."""

    row: Tensor
    gt: Tensor
    overlap: Tensor


def find_edges(
    groups: Groups, geometry: Geometry, dropped: Tensor | None, is_region: Tensor, least: float
) -> Iterator[Edges]:
    """The edges with an overlap of `least` or more, for some whole images at a time, and at least once.

    `dropped` `[G]` is the ground truth that takes no part, and `is_region` `[G]` is as in `Pairs`.
    """
    image, count = (
        geometry.instances.ground_truth.image,
        groups.gt_count if dropped is None else groups.gt_count * ~dropped,
    )
    size, found = max(1, chunk_size(image) // 4), 0
    cuts = [0, image.shape[0]]
    if image.shape[0] > size:
        cuts = sorted({*cuts, *torch.searchsorted(image, image[::size].contiguous()).tolist()})
    for first, last in pairwise(cuts):
        ground_truth, parts = slice(first, last), []
        candidates = Candidates(groups, geometry, least, ground_truth, count[ground_truth], is_region[ground_truth])
        _check_size(candidates.pairs, MAX_PAIRS, "to compare")
        for row, gt in candidates:
            overlap = geometry.overlap(
                Pairs(rows_at(groups.detection, row), gt, rows_at(is_region, gt), least)
            ).double()
            overlap = -overlap if geometry.is_distance else overlap
            parts.append(Edges(row, gt, overlap).filter(compare(ge, overlap, least)))
            found += len(parts[-1])
            _check_size(found, MAX_EDGES, "that overlap")
        edges = Edges.cat(parts)
        if candidates.by_x is not None:
            key = edges.row.add((edges.gt - first).long(), alpha=groups.detection.shape[0])
            edges = edges.at(order_by(key, (last - first) * groups.detection.shape[0]))
        yield edges


def _check_size(pairs: int, limit: int, which: str) -> None:
    if pairs > limit:
        raise ValueError(
            f"There are more pairs of a detection and a truth {which} than the limit of {limit:,}. Pass fewer "
            "detections for each image, or split the images into tiles."
        )
