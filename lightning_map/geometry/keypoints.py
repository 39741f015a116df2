"""Keypoints, compared by object keypoint similarity (OKS)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_map.geometry.base import Geometry, Pairs, ShapeOptions
from lightning_map.geometry.box_inputs import bad_ground_truth, box_field, find_broken, refuse_boxes
from lightning_map.geometry.boxes import Boxes
from lightning_map.geometry.corners import box_areas, corners_of, sides_of
from lightning_map.geometry.iou import YOLO_EPSILON
from lightning_map.inputs.columns import Column, Ragged, widen
from lightning_map.inputs.fields import Field
from lightning_map.inputs.instances import Instances
from lightning_map.inputs.sides import Side
from lightning_map.ops import chunk_size, constant, indices_of, rows_at
from lightning_map.protocols import Protocol

# Divided as pycocotools divides them, which decides their last bits.
_SIGMA_THOUSANDTHS = (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89)
COCO_SIGMAS = tuple(value / 100 / 10 for value in _SIGMA_THOUSANDTHS)
_BOX_FILL = 0.53  # the share of its box that CrowdPose and YOLO take a person to cover


@dataclass(frozen=True)
class _KeypointField(Field):
    def read(self, side: Side, other: Side) -> Column | None:
        try:
            return super().read(side, other)
        except ValueError as error:
            hint = (
                f"Each of {self.shape[0]} keypoints is (x, y, visibility); for another skeleton pass `keypoint_sigmas`"
            )
            raise ValueError(f"{error}. {hint}") from None


class Keypoints(Geometry):
    name = "keypoints"
    has_areas = True
    drawn_as = "keypoints"

    @classmethod
    def fields_for(cls, options: ShapeOptions) -> tuple[Field, ...]:
        boxes = box_field(options, Boxes.widths, cls.name)
        return (
            _KeypointField("keypoints", (len(options.keypoint_sigmas), 3)),
            replace(boxes, of="target"),
            replace(boxes, of="preds", default=math.nan),
        )

    @classmethod
    def adapt(cls, protocol: Protocol) -> Protocol:
        """COCO keeps 20 people an image, and has no small ones."""
        coco = Protocol("coco")
        own = {"max_detections": (20,), "area_ranges": (coco.area_ranges[0], *coco.area_ranges[2:])}
        unchanged = {rule: value for rule, value in own.items() if getattr(protocol, rule) == getattr(coco, rule)}
        return replace(protocol, **unchanged) if protocol.name == coco.name else protocol  # type: ignore[arg-type]

    def __init__(self, instances: Instances, options: ShapeOptions, protocol: Protocol) -> None:
        super().__init__(instances, options, protocol)
        self.format = options.box_format
        self.points = widen(self.detections["keypoints"])
        self.broken = find_broken(self.points[..., :2])
        self.detection_areas = self._detection_areas(widen(self.detections["boxes"]), options.box_format)

        boxes = widen(self.ground_truth["boxes"])
        width, height = sides_of(boxes, options.box_format)
        if (bad := bad_ground_truth(boxes, (width, height))).any():
            refuse_boxes(instances, bad, boxes, options.box_format)
        ground_truth = self.ground_truth["keypoints"].double()
        labelled = ground_truth[..., 2] > 0
        points = ground_truth[..., :2].permute(2, 0, 1).where(labelled, 0.0)
        bad = ~points.isfinite().all(0).all(1)
        if bad.any():
            instances.refuse_ground_truth(bad, ground_truth, "has a labelled keypoint that is not finite")

        # A keypoint's target is a rectangle: a point if labelled, and three times the box for a person with no labels.
        self.low = self.high = points.contiguous()
        if protocol.arithmetic == "yolo":
            self.gt_areas = width * height
            self.scale = self.gt_areas * _BOX_FILL + YOLO_EPSILON
            self.counts = labelled.sum(1).double() + YOLO_EPSILON
        else:
            self.gt_areas = width * height * _BOX_FILL
            self.unlabelled = ~labelled.any(1)
            corner, sides = corners_of(boxes, options.box_format).T[:2], torch.stack([width, height])
            nobody = self.unlabelled[:, None]
            self.low = torch.where(nobody, (corner - sides)[..., None], self.low)
            self.high = torch.where(nobody, (corner + 2 * sides)[..., None], self.high)
            labelled = labelled | nobody
            self.scale = self.gt_sizes + math.ulp(1.0)
            self.counts = labelled.sum(1).double()
        self.weights = labelled.double()
        self.variances = (2 * constant(options.keypoint_sigmas, torch.float64, instances.device)) ** 2

    def overlap(self, pairs: Pairs) -> Tensor:
        size = max(1, chunk_size(pairs.gt.device) // (4 * self.points.shape[1]))
        return torch.cat(list(map(self._similarity, pairs.detection.split(size), pairs.gt.split(size))))

    def shown_boxes(self) -> tuple[Tensor, Tensor]:
        """The boxes as given, or for a detection without one, the rectangle round its keypoints."""
        low, high = self.points[..., :2].amin(1), self.points[..., :2].amax(1)
        halves = {"xyxy": (low, high), "xywh": (low, high - low), "cxcywh": ((low + high) / 2, high - low)}
        given = widen(self.detections["boxes"])
        return torch.where(given.isnan(), torch.cat(halves[self.format], 1), given), self.ground_truth["boxes"]

    def details(self, detection: Tensor) -> tuple[Ragged, Ragged]:
        """Each keypoint's `x` and `y`, which are NaN where it is not labelled, or is predicted at the origin."""
        true = self.ground_truth["keypoints"].float()
        seen = rows_at(self.points, detection)[..., :2].float()
        # Some models put what they cannot see at the origin.
        sides = seen.where((seen != 0).any(2, keepdim=True), math.nan), true[..., :2].where(true[..., 2:] > 0, math.nan)
        found, labelled = (
            Ragged(points.flatten(), detection.new_full(points.shape[:1], 2 * points.shape[1])) for points in sides
        )
        return found, labelled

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
        boxless = indices_of(areas.isnan())
        x, y = rows_at(self.points, boxless).permute(2, 0, 1)[:2].contiguous()
        areas[boxless] = (x.amax(1).double() - x.amin(1)) * (y.amax(1).double() - y.amin(1))
        return areas if self.broken is None else areas.masked_fill_(self.broken, math.nan)
