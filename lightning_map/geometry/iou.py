"""Intersection over union, rounded as each protocol's reference rounds it."""

import torch
from torch import Tensor

from lightning_map.geometry.base import Pairs
from lightning_map.protocols import Protocol

YOLO_EPSILON = 1e-7


def iou(shared: Tensor, detection_area: Tensor, gt_area: Tensor, is_region: Tensor, protocol: Protocol) -> Tensor:
    """From areas `[P]`; the detection's share where `is_region` holds, and 0 where nothing is shared."""
    if protocol.arithmetic == "yolo":
        shared = shared.float()
        whole = (detection_area.float() + gt_area.float()).sub_(shared).add_(YOLO_EPSILON)
    else:
        whole = torch.where(is_region, detection_area, (detection_area + gt_area).sub_(shared))
    return (shared / whole).nan_to_num_(0.0).double()


def could_reach(
    pairs: Pairs, extents: tuple[Tensor, Tensor], areas: tuple[Tensor, Tensor], protocol: Protocol
) -> Tensor:
    """Whether pairs could overlap enough, judging by their upright extents `[P, 4]` and their areas `[P]`."""
    most = shared_area(*extents, torch.float64).minimum(torch.minimum(*areas))
    return (iou(most, *areas, pairs.is_region, protocol) >= pairs.least * (1 - 1e-6)) & (most > 0)


def shared_area(first: Tensor, second: Tensor, dtype: torch.dtype, extra_side: int = 0) -> Tensor:
    """The area `[P]` common to pairs of upright boxes, each `[P, 4]` corners, worked out in `dtype`."""
    (x1, y1, _, _), (_, _, x2, y2) = torch.maximum(first, second).unbind(1), torch.minimum(first, second).unbind(1)
    width, height = x2.to(dtype, copy=True).sub_(x1), y2.to(dtype, copy=True).sub_(y1)
    if extra_side:
        width += extra_side
        height += extra_side
    return width.clamp_(min=0).mul_(height.clamp_(min=0))
