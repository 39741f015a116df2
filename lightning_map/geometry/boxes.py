"""Upright boxes."""

from operator import lt

import torch
from torch import Tensor

from lightning_map.fields import Side
from lightning_map.geometry.base import Geometry, ratio, shared_area
from lightning_map.geometry.box_inputs import check_truths, find_broken, load_boxes, looks_normalised, read_boxes
from lightning_map.geometry.corners import box_areas, corners_of, middles, sides_of
from lightning_map.instances import Instances
from lightning_map.protocols import Protocol
from lightning_map.segments import compare, take
from lightning_map.settings import Settings


class Boxes(Geometry):
    """Boxes stay as given until they are paired, and all arithmetic rounds as the protocol's reference does."""

    @staticmethod
    def read(detections: Side, truths: Side, settings: Settings) -> dict[str, Tensor]:
        return {"pred_boxes": read_boxes(detections, settings), "target_boxes": read_boxes(truths, settings)}

    def __init__(self, instances: Instances, settings: Settings, protocol: Protocol) -> None:
        self.format = settings.box_format
        self.protocol = protocol
        self.margin = int(protocol.arithmetic == "voc")
        self.boxes, truths = load_boxes(instances)
        truth_sides = sides_of(truths, self.format)
        check_truths(instances, truths, truth_sides, self.format)
        self.truth_areas = torch.mul(*truth_sides)
        self.truth_extents = self._corners(truths)
        self.broken = find_broken(self.boxes)
        self.detection_areas = box_areas(self.boxes, self.format, self.broken)
        self.areas_for_overlap = self._areas(self.boxes, self.detection_areas), self._areas(truths, self.truth_areas)

        if protocol.area_ranges[0].low >= 0:
            instances.findings["inverted"] += int(compare(lt, self.detection_areas, 0).count_nonzero())
        if self.margin and looks_normalised(truths):
            raise ValueError(
                f"The target boxes are normalised to [0, 1], but protocol {protocol.name!r} adds one pixel to every "
                "side, so all boxes would overlap. Scale the boxes to pixels."
            )

    def overlap(self, detection: Tensor, truth: Tensor, region: Tensor, least: float) -> Tensor:
        found, true = self._corners(take(self.boxes, detection)), take(self.truth_extents, truth)
        found_area, true_area = take(self.areas_for_overlap[0], detection), take(self.areas_for_overlap[1], truth)
        shared = shared_area(found, true, true_area.dtype, self.margin)
        return ratio(shared, found_area, true_area, region, self.protocol)

    def cores(self, detection: Tensor, least: float) -> Tensor:
        # Boxes with an IoU of `t` have at least that on each axis, so their middle `(1 - t) / (1 + t)` parts meet.
        return middles(take(self.boxes, detection), self.format, least / (1 + least))

    def windows(self, truths: slice, region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        extents = self.truth_extents[truths]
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
