"""Boxes along the axes of one or three dimensions: segments in time, and the boxes of medical imaging."""

from typing import ClassVar

import torch
from torch import Tensor

from lightning_map.geometry.base import Pairs
from lightning_map.geometry.corners import cores_for_iou, windows_for_iou
from lightning_map.geometry.iou import iou
from lightning_map.geometry.physical import PhysicalBoxes
from lightning_map.ops import rows_at


class AlignedBoxes(PhysicalBoxes):
    """`[n, 2 * d]`: the low end on each of `d` axes, and then the high end on each."""

    widths: ClassVar = {"start_end": 2, "xyzxyz": 6}

    @staticmethod
    def sides_of(boxes: Tensor) -> Tensor:
        low, high = boxes.double().chunk(2, 1)
        return high - low

    def overlap(self, pairs: Pairs) -> Tensor:
        low, high = rows_at(self.boxes, pairs.detection).double().chunk(2, 1)
        gt_low, gt_high = rows_at(self.gt_boxes, pairs.gt).double().chunk(2, 1)
        shared = (high.minimum(gt_high) - low.maximum(gt_low)).clamp_(min=0).prod(1)
        sizes = rows_at(self.detection_areas, pairs.detection), rows_at(self.gt_areas, pairs.gt)
        return iou(shared, *sizes, pairs.is_region, self.protocol)

    def cores(self, detection: Tensor, least: float) -> Tensor:
        return cores_for_iou(_from_above(rows_at(self.boxes, detection)), "xyxy", least)

    def windows(self, is_region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        return windows_for_iou(_from_above(self.gt_boxes), is_region, least)


def _from_above(boxes: Tensor) -> Tensor:
    """`[n, 4]` corners on the first two axes. A segment's one axis serves for both."""
    return torch.cat([ends[:, :2].expand(-1, 2) for ends in boxes.chunk(2, 1)], 1)
