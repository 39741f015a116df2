"""Arithmetic on quadrilaterals. A polygon here is `[2, 4, n]` float64: the `x` and the `y` of four corners, in turn."""

import torch
from torch import Tensor


def extents_of(polygons: Tensor) -> Tensor:
    return torch.stack([*polygons.amin(1), *polygons.amax(1)], 1)


def signed_areas(polygons: Tensor) -> Tensor:
    diagonal, other = polygons[:, 2] - polygons[:, 0], polygons[:, 3] - polygons[:, 1]
    return (diagonal[0] * other[1] - diagonal[1] * other[0]) / 2


def signed_shared_area(first: Tensor, second: Tensor) -> Tensor:
    """The area `[P]` common to pairs of simple polygons, negative where they run in opposite directions.

    Along any vertical line, the common length is minus half the sum, over the pairs of edges that it crosses, of their
    vertical distance times their two directions. Integrating that needs no clipping, and no case for touching edges.
    """
    origin = first[:, :1]
    x1, y1, slope1, left1, right1, sign1 = (values[:, None] for values in _edges(first - origin))
    x2, y2, slope2, left2, right2, sign2 = _edges(second - origin)
    left, right = left1.maximum(left2), right1.minimum(right2)
    start, end = ((y1 - y2).addcmul_(x - x1, slope1).addcmul_(x - x2, slope2, value=-1) for x in (left, right))
    crossing = (start * end).clamp_(max=0)
    both = start.abs_().add_(end.abs_())
    twice_mean_distance = both.add(crossing.div_(both).nan_to_num_(0.0), alpha=2)
    twice_areas: Tensor = twice_mean_distance.mul_(right.sub_(left).clamp_(min=0))
    return twice_areas.mul_(sign1).mul_(sign2).sum((0, 1)) / -4


def _edges(polygons: Tensor) -> tuple[Tensor, ...]:
    """`[4, n]` each: an edge's first `x` and `y`, its slope, its least and greatest `x`, and its sign along `x`."""
    (x, y), (next_x, next_y) = polygons, polygons.roll(-1, 1)
    slope = ((next_y - y) / (next_x - x)).nan_to_num_(0.0, 0.0, 0.0)
    return x, y, slope, x.minimum(next_x), x.maximum(next_x), (next_x - x).sign_()
