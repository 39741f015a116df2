"""Instance masks, compared by pixel IoU."""

import math

import torch
from torch import Tensor

from lightning_map.geometry.base import Geometry, Pairs, ShapeOptions
from lightning_map.geometry.iou import could_reach, iou
from lightning_map.geometry.mask_inputs import BoxesBesideMasks, MaskField, MaskSizes
from lightning_map.geometry.strips import measure, shared_pixels, tightened
from lightning_map.inputs.columns import Ragged, column_at
from lightning_map.inputs.fields import Field
from lightning_map.inputs.instances import Instances
from lightning_map.ops import indices_of, rows_at
from lightning_map.protocols import Protocol


class Masks(Geometry):
    name = "segm"
    has_areas = True
    drawn_as = "mask"
    fields = (
        MaskField("masks"),
        MaskSizes("mask_sizes"),
        BoxesBesideMasks("boxes", (4,), default=math.nan),
        # pycocotools sizes the masks of a results file by the boxes beside them.
        Field("result_area", of="preds", default=0),
    )

    def __init__(self, instances: Instances, options: ShapeOptions, protocol: Protocol) -> None:
        super().__init__(instances, options, protocol)
        heights = instances.image_fields["mask_sizes"][:, 0]
        self.masks, self.gt_masks = self.detections["masks"], self.ground_truth["masks"]
        self.pixels, self.extents = measure(self.masks, rows_at(heights, instances.detections.image))
        self.gt_areas, self.gt_extents = measure(self.gt_masks, rows_at(heights, instances.ground_truth.image))
        given = self.detections["result_area"]
        self.detection_areas = torch.where(given > 0, given, self.pixels)

    def overlap(self, pairs: Pairs) -> Tensor:
        extents = rows_at(self.extents, pairs.detection), rows_at(self.gt_extents, pairs.gt)
        areas = rows_at(self.pixels, pairs.detection), rows_at(self.gt_areas, pairs.gt)
        near = indices_of(could_reach(pairs, extents, areas, self.protocol))
        shared = shared_pixels(self.masks, self.gt_masks, rows_at(pairs.detection, near), rows_at(pairs.gt, near))
        shared = torch.zeros_like(areas[0]).scatter_(0, near, shared.double())
        return iou(shared, *areas, pairs.is_region, self.protocol)

    def shown_boxes(self) -> tuple[Tensor, Tensor]:
        """The corners of each mask's extent."""
        instances, heights = self.instances, self.instances.image_fields["mask_sizes"][:, 0]
        return (
            tightened(self.extents, self.masks, rows_at(heights, instances.detections.image)),
            tightened(self.gt_extents, self.gt_masks, rows_at(heights, instances.ground_truth.image)),
        )

    def details(self, detection: Tensor) -> tuple[Ragged, Ragged]:
        return Ragged(*column_at(self.masks, detection)), self.gt_masks

    def coordinates(self) -> tuple[Tensor, Tensor]:
        return self.extents, torch.column_stack([self.gt_extents, self.gt_areas])
