"""Read and check the boxes that users give, upright or rotated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.geometry.base import ShapeOptions
from lightning_map.inputs.columns import Column, widen
from lightning_map.inputs.fields import Field
from lightning_map.inputs.instances import Instances
from lightning_map.inputs.sides import Side

# A typical box that ends before the first is normalised, and one that ends past the second is in pixels.
_NORMALISED_REACH, _PIXEL_REACH = 1.1, 4.0


@dataclass(frozen=True)
class BoxField(Field):
    """Boxes, which must be in `box_format` if they say what they are in, as torchvision's do."""

    box_format: str = "xyxy"

    def read(self, side: Side, other: Side) -> Column | None:
        given = side.as_given(self.key)
        for index, boxes in enumerate(() if set(map(type, given)) <= {Tensor} else given):
            declared = getattr(getattr(boxes, "format", None), "name", self.box_format).lower()
            if declared != self.box_format:
                problem = f"are BoundingBoxes in format {declared!r}, but `box_format` is {self.box_format!r}"
                side.refuse(index, self.key, problem)
        return super().read(side, other)


def box_field(options: ShapeOptions, widths: Mapping[str, int], iou_type: str) -> BoxField:
    """The boxes of a geometry that takes the formats in `widths`."""
    if options.box_format not in widths:
        formats = ", ".join(map(repr, widths))
        raise ValueError(f"`iou_type` {iou_type!r} needs a `box_format` among {formats}, got {options.box_format!r}")
    return BoxField("boxes", (widths[options.box_format],), box_format=options.box_format)


def load_boxes(instances: Instances) -> tuple[Tensor, Tensor]:
    """The detections' and the ground truth's boxes in float32 or float64, noting what makes their mAP suspect."""
    given = instances.detection_fields["boxes"], instances.gt_fields["boxes"]
    instances.findings["bfloat16"] += any(boxes.dtype is torch.bfloat16 and boxes.numel() > 0 for boxes in given)
    found, true = map(widen, given)
    found_reach, true_reach = _reach(found), _reach(true)
    instances.findings["normalised_preds"] += 0 < found_reach <= _NORMALISED_REACH and true_reach > _PIXEL_REACH
    instances.findings["normalised_target"] += 0 < true_reach <= _NORMALISED_REACH and found_reach > _PIXEL_REACH
    return found, true


def looks_normalised(boxes: Tensor) -> bool:
    return _reach(boxes) <= _NORMALISED_REACH and bool(boxes.frac().any())


def find_broken(coordinates: Tensor) -> Tensor | None:
    """Which rows of `[n, ...]` are not finite, or `None` if all are finite."""
    return None if math.isfinite(coordinates.sum()) else ~coordinates.isfinite().flatten(1).all(1)


def check_ground_truth(instances: Instances, boxes: Tensor, sides: tuple[Tensor, ...], box_format: str) -> None:
    """Refuse `[G, width]` boxes that are not finite, or that have a negative one among their `sides` `[G]`."""
    bad = find_broken(boxes)
    if sides:
        negative = torch.minimum(*sides) < 0
        bad = negative if bad is None else bad | negative
    if bad is not None and bad.any():
        problem = f"is not a finite box with non-negative sides. Is `box_format={box_format!r}` right for these boxes?"
        instances.refuse_ground_truth(bad, boxes, problem)


def _reach(boxes: Tensor) -> float:
    """How far from the origin three quarters of a sample of the boxes stay; NaN without any finite box."""
    sample = boxes[:: boxes.shape[0] // 128 + 1, :4].abs().amax(1).tolist()
    reaches = sorted(filter(math.isfinite, sample))
    return float(reaches[3 * len(reaches) // 4]) if reaches else math.nan
