"""Upright boxes."""

from operator import lt

import torch
from torch import Tensor

from lightning_map.geometry.base import Geometry, ratio, shared_area
from lightning_map.geometry.box_inputs import check_ground_truth, find_broken, load_boxes, looks_normalised, read_boxes
from lightning_map.geometry.corners import box_areas, corners_of, middles, sides_of
from lightning_map.inputs.fields import Side
from lightning_map.inputs.instances import Instances
from lightning_map.ops import compare, rows_at
from lightning_map.protocols import Protocol
from lightning_map.settings import Settings


class Boxes(Geometry):
    """Boxes stay as given until they are paired, and all arithmetic rounds as the protocol's reference does."""

    @staticmethod
    def read(detections: Side, ground_truth: Side, settings: Settings) -> dict[str, Tensor]:
        return {"pred_boxes": read_boxes(detections, settings), "target_boxes": read_boxes(ground_truth, settings)}

    def __init__(self, instances: Instances, settings: Settings, protocol: Protocol) -> None:
        self.format = settings.box_format
        self.protocol = protocol
        self.margin = int(protocol.arithmetic == "voc")
        self.boxes, ground_truth = load_boxes(instances)
        gt_sides = sides_of(ground_truth, self.format)
        check_ground_truth(instances, ground_truth, gt_sides, self.format)
        self.gt_areas = torch.mul(*gt_sides)
        self.gt_extents = self._corners(ground_truth)
        self.broken = find_broken(self.boxes)
        self.detection_areas = box_areas(self.boxes, self.format, self.broken)
        self.areas_for_overlap = self._areas(self.boxes, self.detection_areas), self._areas(ground_truth, self.gt_areas)

        if protocol.area_ranges[0].low >= 0:
            instances.findings["inverted"] += int(compare(lt, self.detection_areas, 0).count_nonzero())
        if self.margin and looks_normalised(ground_truth):
            raise ValueError(
                f"The target boxes are normalised to [0, 1], but protocol {protocol.name!r} adds one pixel to every "
                "side, so all boxes would overlap. Scale the boxes to pixels."
            )

    def overlap(self, detection: Tensor, gt: Tensor, region: Tensor, least: float) -> Tensor:
        found, true = self._corners(rows_at(self.boxes, detection)), rows_at(self.gt_extents, gt)
        found_area, true_area = rows_at(self.areas_for_overlap[0], detection), rows_at(self.areas_for_overlap[1], gt)
        shared = shared_area(found, true, true_area.dtype, self.margin)
        return ratio(shared, found_area, true_area, region, self.protocol)

    def cores(self, detection: Tensor, least: float) -> Tensor:
        # Boxes with an IoU of `t` have at least that on each axis, so their middle `(1 - t) / (1 + t)` parts meet.
        return middles(rows_at(self.boxes, detection), self.format, least / (1 + least))

    def windows(self, ground_truth: slice, region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        extents = self.gt_extents[ground_truth]
        widest = (extents[:, 2] - extents[:, 0]).add_(self.margin).mul_((1 - least) / (1 + least) / least)
        return torch.where(region[:, None], extents.float(), middles(extents, "xyxy", least / (1 + least))), widest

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
