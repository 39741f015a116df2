"""What the engine needs to know about a shape."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lightning_map.inputs.fields import Side
from lightning_map.inputs.instances import Instances
from lightning_map.protocols import Protocol
from lightning_map.settings import Settings

YOLO_EPSILON = 1e-7


class Geometry(ABC):
    """The shapes of `N` detections and `G` truths. Building one checks their values."""

    #: `[N]` float64 sizes for the area ranges. NaN lies in every range.
    detection_areas: Tensor
    #: `[G]` float64 sizes, for the truths that come without an `area`.
    gt_areas: Tensor
    #: `[G, 4]`: `x1, y1, x2, y2` of the upright box round each truth.
    gt_extents: Tensor
    #: How far beyond its extent a truth reaches.
    margin: int = 0
    #: `[N]`, if there are any: detections that are not finite, and so match nothing.
    broken: Tensor | None = None
    #: `[G]`, if the shape has any such: truths that are no miss.
    unlabelled: Tensor | None = None

    @staticmethod
    @abstractmethod
    def read(detections: Side, ground_truth: Side, settings: Settings) -> dict[str, Tensor]:
        """Check one batch and return the columns to keep."""

    @abstractmethod
    def __init__(self, instances: Instances, settings: Settings, protocol: Protocol) -> None: ...

    @abstractmethod
    def overlap(self, detection: Tensor, gt: Tensor, region: Tensor, least: float) -> Tensor:
        """The float64 overlap `[P]` of the pairs `detection[i], truth[i]`.

        Where `region` `[P]` holds, it is the share of the detection that lies in the truth. An overlap below `least`
        may be given as 0.
        """

    def cores(self, detection: Tensor, least: float) -> Tensor | None:
        """`[n, 4]` corners, new in float32, of the part of each detection that must touch a truth's window to overlap
        it by `least`, which is above 0. `None` has the engine try every pair.
        """
        return None

    def windows(self, ground_truth: slice, region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        """`[n, 4]` corners of the part of each truth that a core must touch, and how wide `[n]` that core can be."""
        return self.gt_extents[ground_truth], self.gt_extents.new_full((1,), math.inf)


def ratio(shared: Tensor, detection_area: Tensor, gt_area: Tensor, region: Tensor, protocol: Protocol) -> Tensor:
    """IoU from areas `[P]`, or the detection's share where `region` holds; 0 where nothing is shared."""
    if protocol.arithmetic == "yolo":
        shared = shared.float()
        whole = (detection_area.float() + gt_area.float()).sub_(shared).add_(YOLO_EPSILON)
    else:
        whole = torch.where(region, detection_area, (detection_area + gt_area).sub_(shared))
    return (shared / whole).nan_to_num_(0.0).double()


def could_reach(
    extents: tuple[Tensor, Tensor], areas: tuple[Tensor, Tensor], region: Tensor, least: float, protocol: Protocol
) -> Tensor:
    """Whether pairs could overlap by `least`, judging by their upright extents `[P, 4]` and their areas `[P]`."""
    most = shared_area(*extents, torch.float64).minimum(torch.minimum(*areas))
    return (ratio(most, *areas, region, protocol) >= least * (1 - 1e-6)) & (most > 0)


def shared_area(first: Tensor, second: Tensor, dtype: torch.dtype, extra_side: int = 0) -> Tensor:
    """The area `[P]` common to pairs of upright boxes, each `[P, 4]` corners, worked out in `dtype`."""
    (x1, y1, _, _), (_, _, x2, y2) = torch.maximum(first, second).unbind(1), torch.minimum(first, second).unbind(1)
    width, height = x2.to(dtype, copy=True).sub_(x1), y2.to(dtype, copy=True).sub_(y1)
    if extra_side:
        width += extra_side
        height += extra_side
    return width.clamp_(min=0).mul_(height.clamp_(min=0))
