"""Read and check the boxes that users give, of any kind."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_map.geometry.base import Geometry, ShapeOptions
from lightning_map.inputs.columns import Column, widen
from lightning_map.inputs.fields import Field
from lightning_map.inputs.instances import Instances
from lightning_map.inputs.sides import Side

# A typical box that ends before the first is normalised, and one that ends past the second is in pixels.
NORMALISED_REACH, _PIXEL_REACH = 1.1, 4.0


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


class BoxGeometry(Geometry):
    """A shape that is given as `boxes`, and chosen by `box_format`."""

    name = "bbox"
    has_areas = True
    #: How many numbers a box has in each of its formats.
    widths: ClassVar[dict[str, int]]

    @classmethod
    def fields_for(cls, options: ShapeOptions) -> tuple[Field, ...]:
        return (box_field(options, cls.widths, cls.name),)


class CheckedBoxes(NamedTuple):
    #: In float32 or float64.
    detections: Tensor
    ground_truth: Tensor
    #: `[N]`, if there are any: the detections that are not finite.
    broken: Tensor | None
    gt_sides: tuple[Tensor, ...]
    #: How far from the origin a typical ground truth reaches.
    gt_reach: float


def load_boxes(instances: Instances, box_format: str, sides_of: Callable[[Tensor], tuple[Tensor, ...]]) -> CheckedBoxes:
    """Both sides' boxes. It refuses bad ground truth, and notes what makes the mAP suspect, all in one wait."""
    given = instances.detection_fields["boxes"], instances.gt_fields["boxes"]
    instances.findings["bfloat16"] += any(boxes.dtype is torch.bfloat16 and boxes.numel() > 0 for boxes in given)
    found, true = map(widen, given)
    gt_sides = sides_of(true)
    bad = bad_ground_truth(true, gt_sides)
    found_sample, true_sample = (boxes[:: boxes.shape[0] // 128 + 1, :4].abs().amax(1) for boxes in (found, true))
    is_bad, total, *samples = torch.cat([bad.any()[None], found.sum()[None], found_sample, true_sample]).tolist()
    if is_bad:
        refuse_boxes(instances, bad, true, box_format)
    found_reach, true_reach = _typical(samples[: len(found_sample)]), _typical(samples[len(found_sample) :])
    instances.findings["normalised_preds"] += 0 < found_reach <= NORMALISED_REACH and true_reach > _PIXEL_REACH
    instances.findings["normalised_target"] += 0 < true_reach <= NORMALISED_REACH and found_reach > _PIXEL_REACH
    return CheckedBoxes(found, true, None if math.isfinite(total) else find_broken(found), gt_sides, true_reach)


def find_broken(coordinates: Tensor) -> Tensor | None:
    """Which rows of `[n, ...]` are not finite, or `None` if all are finite."""
    return None if math.isfinite(coordinates.sum()) else ~coordinates.isfinite().flatten(1).all(1)


def bad_ground_truth(boxes: Tensor, sides: tuple[Tensor, ...]) -> Tensor:
    """`[G]`: which `[G, width]` boxes are not finite, or have a negative one among their `sides` `[G]`."""
    bad = (boxes * 0).sum(1).isnan()
    return bad | (reduce(torch.minimum, sides) < 0) if sides else bad


def refuse_boxes(instances: Instances, bad: Tensor, boxes: Tensor, box_format: str) -> NoReturn:
    problem = f"is not a finite box with non-negative sides. Is `box_format={box_format!r}` right for these boxes?"
    instances.refuse_ground_truth(bad, boxes, problem)


def _typical(reaches: list[float]) -> float:
    """What three quarters of the finite ones stay within, or NaN."""
    finite = sorted(filter(math.isfinite, reaches))
    return finite[3 * len(finite) // 4] if finite else math.nan
