"""What boxes share that are measured in metres, voxels or seconds, and not in the pixels of a photo."""

import math
from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from lightning_map.geometry.base import ShapeOptions
from lightning_map.geometry.box_inputs import BoxGeometry, load_boxes
from lightning_map.inputs.instances import Instances
from lightning_map.protocols import Protocol
from lightning_map.protocols.base import ANY_SIZE, COCO_ANY_SIZE

# Past this, float16 has steps of an eighth.
_FLOAT16_REACH = 128


class PhysicalBoxes(BoxGeometry):
    """Their "area" is a length or a volume."""

    in_pixels = False

    @classmethod
    def adapt(cls, protocol: Protocol) -> Protocol:
        """COCO leaves out areas above 1e10, which a volume in cubic millimetres can reach."""
        return replace(
            protocol, area_ranges=tuple(ANY_SIZE if size == COCO_ANY_SIZE else size for size in protocol.area_ranges)
        )

    @staticmethod
    @abstractmethod
    def sides_of(boxes: Tensor) -> Tensor:
        """`[n, d]` float64: each box's length along each of its `d` axes."""

    def __init__(self, instances: Instances, options: ShapeOptions, protocol: Protocol) -> None:
        super().__init__(instances, options, protocol)
        checked = load_boxes(instances, options.box_format, lambda boxes: self.sides_of(boxes).unbind(1))
        self.boxes, self.gt_boxes, self.broken = checked.detections, checked.ground_truth, checked.broken
        types = {side["boxes"].dtype for side in (self.detections, self.ground_truth) if len(side["boxes"])}
        instances.findings["float16"] += torch.float16 in types and checked.gt_reach > _FLOAT16_REACH
        sides = self.sides_of(self.boxes)
        self.inverted = sides.amin(1) < 0
        self.detection_areas, self.gt_areas = sides.prod(1).abs_(), self.sides_of(self.gt_boxes).prod(1)
        if self.broken is not None:
            self.detection_areas.masked_fill_(self.broken, math.nan)
