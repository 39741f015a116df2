"""Open Images' boxes around groups, which *absorb* the detections inside them that match no single object."""

from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.matching import first_choices
from lightning_map.engine.pairs import Edges
from lightning_map.ops import earlier_bits, rows_at, run_positions


def absorb(edges: Edges, lanes: Lanes, matched: Edges, taken: Tensor, scores: Tensor) -> tuple[Edges, Tensor, Tensor]:
    """Each detection's best of the `edges` to groups, and the lanes `[E, W]` where it is absorbed, and finds the group.

    The edges `matched` to single objects hold in the lanes `taken` `[M, W]`. `scores` `[R]` are those of the rows.
    """
    edges = first_choices(edges, lanes, len(scores))
    by_row = taken.new_zeros(len(scores), taken.shape[1]).scatter_add_(
        0, matched.row.long()[:, None].expand_as(taken), taken
    )
    absorbed = lanes.passed(lanes.level(edges.overlap)) & ~rows_at(by_row, edges.row)
    if not len(edges):
        return edges, absorbed, absorbed
    first = absorbed & ~earlier_bits(absorbed.T, edges.gt, int(run_positions(edges.gt).max()) + 1).T
    return edges, absorbed, first * (rows_at(scores, edges.row) > 0)[:, None]  # the reference takes 0 for no detection
