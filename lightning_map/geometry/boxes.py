"""Upright boxes."""

from functools import partial
from operator import lt
from typing import ClassVar

import torch
from torch import Tensor

from lightning_map.geometry.base import Pairs, ShapeOptions
from lightning_map.geometry.box_inputs import NORMALISED_REACH, BoxGeometry, load_boxes
from lightning_map.geometry.corners import box_areas, cores_for_iou, corners_of, sides_of, windows_for_iou
from lightning_map.geometry.iou import iou, shared_area
from lightning_map.inputs.instances import Instances
from lightning_map.ops import compare, rows_at
from lightning_map.protocols import Protocol


class Boxes(BoxGeometry):
    """Boxes stay as given until they are paired, and all arithmetic rounds as the protocol's reference does."""

    drawn_as = "box"
    widths: ClassVar = {"xyxy": 4, "xywh": 4, "cxcywh": 4}

    def __init__(self, instances: Instances, options: ShapeOptions, protocol: Protocol) -> None:
        super().__init__(instances, options, protocol)
        self.format = options.box_format
        self.margin = int(protocol.arithmetic == "voc")
        sides = partial(sides_of, box_format=self.format)
        self.boxes, self.gt_boxes, self.broken, gt_sides, gt_reach = load_boxes(instances, self.format, sides)
        self.gt_areas = torch.mul(*gt_sides)
        self.gt_corners = self._corners(self.gt_boxes)
        self.detection_areas = box_areas(self.boxes, self.format, self.broken)
        self._iou_areas = self._areas(self.boxes, self.detection_areas), self._areas(self.gt_boxes, self.gt_areas)

        if protocol.area_ranges[0].low >= 0:
            instances.count_later("inverted", compare(lt, self.detection_areas, 0))
        if self.margin and gt_reach <= NORMALISED_REACH and self.gt_boxes.frac().any():
            raise ValueError(
                f"The target boxes are normalised to [0, 1], but protocol {protocol.name!r} adds one pixel to every "
                "side, so all boxes would overlap. Scale the boxes to pixels."
            )

    def overlap(self, pairs: Pairs) -> Tensor:
        found, true = self._corners(rows_at(self.boxes, pairs.detection)), rows_at(self.gt_corners, pairs.gt)
        found_area, true_area = rows_at(self._iou_areas[0], pairs.detection), rows_at(self._iou_areas[1], pairs.gt)
        shared = shared_area(found, true, true_area.dtype, self.margin)
        return iou(shared, found_area, true_area, pairs.is_region, self.protocol)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        return self.boxes, corners_of(self.gt_boxes, self.format)

    def is_empty(self) -> Tensor:
        return torch.minimum(*sides_of(self.boxes, self.format)) <= 0

    def cores(self, detection: Tensor, least: float) -> Tensor:
        return cores_for_iou(rows_at(self.boxes, detection), self.format, least)

    def windows(self, is_region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        return windows_for_iou(self.gt_corners, is_region, least, self.margin)

    def _corners(self, boxes: Tensor) -> Tensor:
        corners = corners_of(boxes, self.format)
        return corners.float() if self.protocol.arithmetic == "yolo" else corners

    def _areas(self, boxes: Tensor, plain: Tensor) -> Tensor:
        if self.protocol.arithmetic == "yolo":
            x1, y1, x2, y2 = self._corners(boxes).unbind(1)
            return (x2 - x1).mul_(y2 - y1)
        if self.margin:
            width, height = sides_of(boxes, self.format)
            return width.add_(1).mul_(height.add_(1))
        return plain
