"""Open Images' boxes around groups, which *absorb* the detections inside them that match no single object."""

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.matching import first_choices
from lightning_map.engine.pairs import Edges
from lightning_map.ops import earlier_bits, rows_at


def absorb(edges: Edges, lanes: Lanes, matched: Edges, taken: Tensor, rows: int) -> tuple[Edges, Tensor, Tensor]:
    """Each detection's best of the `edges` to groups, and the lanes `[E, W]` where it is absorbed, and is the first.

    The edges `matched` to single objects hold in the lanes `taken` `[M, W]`. There are `rows` detections.
    """
    edges = first_choices(edges, lanes, rows)
    by_row = taken.new_zeros(rows, taken.shape[1]).index_add_(0, matched.row, taken)
    absorbed = lanes.passed(lanes.level(edges.overlap)) & ~rows_at(by_row, edges.row)
    longest = int(torch.bincount(edges.gt).max()) if len(edges) else 0
    return edges, absorbed, absorbed & ~earlier_bits(absorbed.T, edges.gt, longest).T if longest else absorbed
