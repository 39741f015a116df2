"""Keypoints, compared by object keypoint similarity (OKS)."""

import math

import torch
from torch import Tensor

from lightning_map.geometry.base import YOLO_EPSILON, Geometry
from lightning_map.geometry.box_inputs import check_ground_truth, find_broken, read_boxes
from lightning_map.geometry.corners import box_areas, corners_of, sides_of
from lightning_map.inputs.columns import widen
from lightning_map.inputs.fields import Side
from lightning_map.inputs.instances import Instances
from lightning_map.ops import chunk_size, indices_of, rows_at
from lightning_map.protocols import Protocol
from lightning_map.settings import Settings

_YOLO_BOX_FILL = 0.53  # the share of its box that a person is taken to cover


class Keypoints(Geometry):
    @staticmethod
    def read(detections: Side, ground_truth: Side, settings: Settings) -> dict[str, Tensor]:
        return {
            "pred_keypoints": _read_keypoints(detections, len(settings.sigmas)),
            "target_keypoints": _read_keypoints(ground_truth, len(settings.sigmas)),
            "pred_boxes": read_boxes(detections, settings, optional=True),
            "target_boxes": read_boxes(ground_truth, settings),
        }

    def __init__(self, instances: Instances, settings: Settings, protocol: Protocol) -> None:
        self.points = widen(instances.column("pred_keypoints"))
        self.broken = find_broken(self.points[..., :2])
        self.detection_areas = self._detection_areas(widen(instances.optional("pred_boxes", 4)), settings.box_format)

        boxes = widen(instances.column("target_boxes"))
        width, height = sides_of(boxes, settings.box_format)
        check_ground_truth(instances, boxes, (width, height), settings.box_format)
        self.gt_extents, self.gt_areas = corners_of(boxes, settings.box_format), width * height
        ground_truth = instances.column("target_keypoints").double()
        labelled = ground_truth[..., 2] > 0
        points = ground_truth[..., :2].permute(2, 0, 1).where(labelled, 0.0)
        bad = ~points.isfinite().all(0).all(1)
        if bad.any():
            instances.refuse_ground_truth(bad, ground_truth, "has a labelled keypoint that is not finite")

        # A keypoint's target is a rectangle: a point if labelled, and three times the box for a person with no labels.
        self.low = self.high = points.contiguous()
        if protocol.arithmetic == "yolo":
            self.scale = self.gt_areas * _YOLO_BOX_FILL + YOLO_EPSILON
            self.counts = labelled.sum(1).double() + YOLO_EPSILON
        else:
            self.unlabelled = ~labelled.any(1)
            nobody, corner, sides = self.unlabelled[:, None], self.gt_extents.T[:2], torch.stack([width, height])
            self.low = torch.where(nobody, (corner - sides)[..., None], self.low)
            self.high = torch.where(nobody, (corner + 2 * sides)[..., None], self.high)
            labelled = labelled | nobody
            given = instances.ground_truth.area
            self.scale = torch.where(given > 0, given, self.gt_areas) + math.ulp(1.0)
            self.counts = labelled.sum(1).double()
        self.weights = labelled.double()
        self.variances = (2 * ground_truth.new_tensor(settings.sigmas)) ** 2

    def overlap(self, detection: Tensor, gt: Tensor, region: Tensor, least: float) -> Tensor:
        size = max(1, chunk_size(detection) // (4 * self.points.shape[1]))
        return torch.cat(
            [self._similarity(*pairs) for pairs in zip(detection.split(size), gt.split(size), strict=True)]
        )

    def _similarity(self, detection: Tensor, gt: Tensor) -> Tensor:
        points = rows_at(self.points, detection)
        x, y = (points[..., axis].double() for axis in (0, 1))
        for axis, coordinate in enumerate((x, y)):
            coordinate.sub_(coordinate.clamp(rows_at(self.low[axis], gt), rows_at(self.high[axis], gt))).square_()
        error = x.add_(y).div_(self.variances).div_(rows_at(self.scale, gt)[:, None]).mul_(-0.5)
        # Far below any threshold, and exp is slow where it underflows.
        closeness = error.clamp_(min=-100).exp_().mul_(rows_at(self.weights, gt))
        return closeness.sum(1).div_(rows_at(self.counts, gt)).nan_to_num_(0.0)

    def _detection_areas(self, boxes: Tensor, box_format: str) -> Tensor:
        """The area of the predicted box, or without one, of the rectangle round the keypoints."""
        areas = box_areas(boxes, box_format, None)
        boxless = indices_of(areas == 0)
        x, y = rows_at(self.points, boxless).permute(2, 0, 1)[:2].contiguous()
        areas[boxless] = (x.amax(1).double() - x.amin(1)) * (y.amax(1).double() - y.amin(1))
        return areas if self.broken is None else areas.masked_fill_(self.broken, math.nan)


def _read_keypoints(side: Side, count: int) -> Tensor:
    try:
        return side.column("keypoints", count, 3)
    except ValueError as error:
        hint = f". Each of {count} keypoints is (x, y, visibility); for another skeleton pass `keypoint_sigmas`"
        raise ValueError(f"{error}{hint}") from None
