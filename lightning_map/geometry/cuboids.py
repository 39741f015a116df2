"""3D boxes that stand upright and are turned by a yaw, compared by exact IoU."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from lightning_map.geometry.base import Pairs
from lightning_map.geometry.iou import iou
from lightning_map.geometry.physical import PhysicalBoxes
from lightning_map.geometry.polygons import signed_shared_area
from lightning_map.ops import chunk_size, constant, indices_of, rows_at, turned

# Anticlockwise, in lengths and widths from the centre.
_CORNERS = [[[0.5], [-0.5], [-0.5], [0.5]], [[0.5], [0.5], [-0.5], [-0.5]]]


class Cuboids(PhysicalBoxes):
    """`[n, 7]`: the centre, the length along the heading, width, height, and the yaw in radians from +x towards +y."""

    widths: ClassVar = {"xyzlwh_yaw": 7}

    @staticmethod
    def sides_of(boxes: Tensor) -> Tensor:
        return boxes[:, 3:6].double()

    def overlap(self, pairs: Pairs) -> Tensor:
        found, true = rows_at(self.boxes, pairs.detection).double(), rows_at(self.gt_boxes, pairs.gt).double()
        volumes = rows_at(self.detection_areas, pairs.detection), rows_at(self.gt_areas, pairs.gt)
        offset, heights = found[:, :3] - true[:, :3], (found[:, 5], true[:, 5])
        height = ((heights[0] + heights[1]) / 2 - offset[:, 2].abs()).minimum(torch.minimum(*heights)).clamp_(min=0)
        may_meet = (offset[:, :2].norm(dim=1) < _radii(found) + _radii(true)) & (height > 0)

        footprint = torch.zeros_like(height)
        for near in indices_of(may_meet).split(chunk_size(height.device) // 32):
            footprint.scatter_(0, near, _shared_footprint(rows_at(found, near), rows_at(true, near)))
        return iou((footprint * height).minimum(torch.minimum(*volumes)), *volumes, pairs.is_region, self.protocol)

    def cores(self, detection: Tensor, least: float) -> Tensor:
        boxes = rows_at(self.boxes, detection)
        return squares_around(boxes, _radii(boxes)[:, None])

    def windows(self, is_region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        return squares_around(self.gt_boxes, _radii(self.gt_boxes)[:, None]), self.gt_boxes.new_full((1,), math.inf)


def squares_around(boxes: Tensor, reach: Tensor | float) -> Tensor:
    """`[n, 4]` corners of the ground within `reach` `[n, 1]` of each centre."""
    return torch.cat([boxes[:, :2] - reach, boxes[:, :2] + reach], 1)


def _radii(boxes: Tensor) -> Tensor:
    return torch.hypot(boxes[:, 3], boxes[:, 4]) / 2


def _shared_footprint(first: Tensor, second: Tensor) -> Tensor:
    """`[P]`: the ground that pairs of boxes share.

    It is measured in the frame of the second, so map coordinates cost no precision and equal yaws cancel exactly.
    """
    corners = constant(_CORNERS, torch.float64, first.device)
    outline, other = (corners * boxes[:, 3:5].T[:, None] for boxes in (first, second))
    centre = turned((first[:, :2] - second[:, :2]).T, -second[:, 6])
    return signed_shared_area(turned(outline, first[:, 6] - second[:, 6]) + centre[:, None], other).clamp_(min=0)
