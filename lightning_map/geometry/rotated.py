"""Rotated boxes and quadrilaterals, compared by polygon IoU or by ProbIoU."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from lightning_map.geometry.base import Pairs, ShapeOptions
from lightning_map.geometry.box_inputs import BoxGeometry, load_boxes
from lightning_map.geometry.corners import middles
from lightning_map.geometry.iou import YOLO_EPSILON, could_reach, iou
from lightning_map.geometry.polygons import extents_of, signed_areas, signed_shared_area
from lightning_map.inputs.instances import Instances
from lightning_map.ops import chunk_size, indices_of, rows_at
from lightning_map.protocols import Protocol

# Boxes whose extents do not meet have a ProbIoU below this.
_PROBIOU_APART = 0.3


class RotatedBoxes(BoxGeometry):
    drawn_as = "rotated box"
    widths: ClassVar = {"xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}

    def __init__(self, instances: Instances, options: ShapeOptions, protocol: Protocol) -> None:
        super().__init__(instances, options, protocol)
        self.rectangles = options.box_format != "xyxyxyxy"
        sides = slice(2, 4) if self.rectangles else slice(0)
        found, true, self.broken, *_ = load_boxes(instances, options.box_format, lambda boxes: boxes.unbind(1)[sides])
        if self.broken is not None:
            found = found.masked_fill(self.broken[:, None], 0)

        self.polygons, self.gt_polygons = (polygons_of(boxes, options.box_format) for boxes in (found, true))
        self.extents, self.gt_extents = extents_of(self.polygons), extents_of(self.gt_polygons)
        self.signed_areas, self.signed_gt_areas = signed_areas(self.polygons), signed_areas(self.gt_polygons)
        if self.rectangles:  # exact, so that a 32 x 32 box is on the edge of its area range at any angle
            self.detection_areas, self.gt_areas = (boxes[:, 2:4].double().prod(1).abs() for boxes in (found, true))
        else:
            self.detection_areas, self.gt_areas = self.signed_areas.abs(), self.signed_gt_areas.abs()
        if self.broken is not None:
            self.detection_areas.masked_fill_(self.broken, math.nan)

    def overlap(self, pairs: Pairs) -> Tensor:
        detection, gt = pairs.detection, pairs.gt
        if self.protocol.rotated_overlap == "probiou":
            return _probiou(_at(self.polygons, detection), _at(self.gt_polygons, gt))
        extents = rows_at(self.extents, detection), rows_at(self.gt_extents, gt)
        areas = rows_at(self.detection_areas, detection), rows_at(self.gt_areas, gt)
        shared = torch.zeros_like(areas[0])
        for near in indices_of(could_reach(pairs, extents, areas, self.protocol)).split(chunk_size(gt.device) // 32):
            found, true = rows_at(detection, near), rows_at(gt, near)
            direction = (rows_at(self.signed_areas, found) * rows_at(self.signed_gt_areas, true)).sign_()
            area = signed_shared_area(_at(self.polygons, found), _at(self.gt_polygons, true))
            shared.scatter_(0, near, area.mul_(direction).clamp_(min=0))
        return iou(shared.minimum(torch.minimum(*areas)), *areas, pairs.is_region, self.protocol)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        return self.extents, torch.column_stack([self.gt_extents, self.gt_areas.sqrt()])

    def cores(self, detection: Tensor, least: float) -> Tensor | None:
        by_area = self.protocol.rotated_overlap == "polygon"
        if not by_area and least < _PROBIOU_APART:
            return None
        # A rectangle that is half inside an extent has its centre there. Anything else need only touch the extent.
        rim = 0.5 if by_area and self.rectangles and least >= 0.5 else 0.0
        return middles(rows_at(self.extents, detection), "xyxy", rim)

    def windows(self, is_region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        return self.gt_extents, self.gt_extents.new_full((1,), math.inf)


def polygons_of(boxes: Tensor, box_format: str) -> Tensor:
    """`[n, 5]` or `[n, 8]` boxes as polygons `[2, 4, n]`."""
    if box_format == "xyxyxyxy":
        return boxes.double().reshape(-1, 4, 2).permute(2, 1, 0).contiguous()
    # In the order of torchvision's `box_convert`, so that the corners round as they do there.
    x, y, width, height, degrees = boxes.double().unbind(1)
    radians = degrees * math.pi / 180
    cos, sin = radians.cos(), radians.sin()
    along_x, along_y, down_x, down_y = width * cos, width * sin, height * sin, height * cos
    if box_format == "cxcywhr":
        x, y = x - along_x / 2 - down_x / 2, y - down_y / 2 + along_y / 2
    far_x, far_y = x + along_x, y - along_y
    corners = x, far_x, far_x + down_x, x + down_x, y, far_y, far_y + down_y, y + down_y
    return torch.stack(corners).view(2, 4, boxes.shape[0])


def _at(polygons: Tensor, index: Tensor) -> Tensor:
    return polygons.gather(2, index.long().expand(2, 4, -1))


def _probiou(first: Tensor, second: Tensor) -> Tensor:
    """One minus the Hellinger distance between the Gaussians that have the boxes' means and covariances."""
    (mean1, spread1), (mean2, spread2) = _gaussian(first), _gaussian(second)
    dx, dy = mean1 - mean2
    xx, yy, xy = spread1 + spread2
    joint = xx * yy - xy**2
    own1, own2 = ((a * b - c**2).clamp_(min=0) for a, b, c in (spread1, spread2))
    apart = (xx * dy**2 + yy * dx**2 - 2 * xy * dx * dy) / (4 * (joint + YOLO_EPSILON))
    unlike = (joint / (4 * (own1 * own2).sqrt() + YOLO_EPSILON) + YOLO_EPSILON).log() / 2
    bhattacharyya = (apart + unlike).clamp_(YOLO_EPSILON, 100)
    hellinger: Tensor = (1 - (-bhattacharyya).exp() + YOLO_EPSILON).sqrt()
    return hellinger.neg_().add_(1).clamp_(min=0).nan_to_num_(0.0)


def _gaussian(polygons: Tensor) -> tuple[Tensor, Tensor]:
    """The mean `[2, n]` and the covariance `[3, n]` (xx, yy, xy) of a rectangle's area: a third of its corners'."""
    mean = polygons.mean(1)
    x, y = polygons - mean[:, None]
    return mean, torch.stack([x * x, y * y, x * y]).mean(1) / 3
