"""Read and check the boxes that users give, upright or rotated."""

import math
from operator import itemgetter

import torch
from torch import Tensor

from lightning_map.inputs.columns import widen
from lightning_map.inputs.fields import Side
from lightning_map.inputs.instances import Instances
from lightning_map.settings import BOX_WIDTHS, Settings

# A typical box that ends before the first is normalised, and one that ends past the second is in pixels.
_NORMALISED_REACH, _PIXEL_REACH = 1.1, 4.0
_boxes_of = itemgetter("boxes")


def read_boxes(side: Side, settings: Settings, optional: bool = False) -> Tensor:
    """The `[n, width]` boxes of one side of a batch, as given."""
    try:
        is_plain = set(map(type, map(_boxes_of, side.images))) <= {Tensor}
    except KeyError:
        is_plain = False
    for index, image in enumerate(() if is_plain else side.images):
        declared = getattr(getattr(image.get("boxes"), "format", None), "name", settings.box_format).lower()
        if declared != settings.box_format:
            problem = f"are BoundingBoxes in format {declared!r}, but `box_format` is {settings.box_format!r}"
            side.refuse(index, "boxes", problem)
    return side.column("boxes", BOX_WIDTHS[settings.box_format], optional=optional)


def load_boxes(instances: Instances) -> tuple[Tensor, Tensor]:
    """The detections' and the truths' boxes in float32 or float64, noting what makes their figures suspect."""
    names = ("pred_boxes", "target_boxes")
    parts = [part for name in names for part in instances.state[name] if part.dtype is torch.bfloat16]
    instances.findings["bfloat16"] += any(map(Tensor.numel, parts))
    found, true = (widen(instances.column(name)) for name in names)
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
    """Refuse `[G, width]` truths that are not finite, or that have a negative one among their `sides` `[G]`."""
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
