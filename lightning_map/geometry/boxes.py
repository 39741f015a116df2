"""Upright boxes."""

import math
from operator import itemgetter, lt

import torch
from torch import Tensor

from lightning_map.columns import widen
from lightning_map.fields import Side
from lightning_map.geometry.base import Geometry, ratio, shared_area
from lightning_map.instances import Instances
from lightning_map.protocols import Protocol
from lightning_map.segments import allocate, chunk_size, compare, take
from lightning_map.settings import BOX_WIDTHS, Settings

# A typical box that ends before the first is normalised, and one that ends past the second is in pixels.
_NORMALISED_REACH, _PIXEL_REACH = 1.1, 4.0
_boxes_of = itemgetter("boxes")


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
        if self.margin and _reach(truths) <= _NORMALISED_REACH and truths.frac().any():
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


def _reach(boxes: Tensor) -> float:
    """How far from the origin three quarters of a sample of the boxes stay; NaN without any finite box."""
    sample = boxes[:: boxes.shape[0] // 128 + 1, :4].abs().amax(1).tolist()
    reaches = sorted(filter(math.isfinite, sample))
    return float(reaches[3 * len(reaches) // 4]) if reaches else math.nan


def sides_of(boxes: Tensor, box_format: str) -> tuple[Tensor, Tensor]:
    """The float64 widths and heights `[n]` of `[n, 4]` boxes."""
    x, y, width, height = boxes.unbind(1)
    width, height = width.to(torch.float64, copy=True), height.to(torch.float64, copy=True)
    return (width.sub_(x), height.sub_(y)) if box_format == "xyxy" else (width, height)


def corners_of(boxes: Tensor, box_format: str) -> Tensor:
    """`[n, 4]` boxes as `xyxy`. The far corner is the near one plus the float64 side, as pycocotools has it."""
    if box_format == "xyxy" and boxes.dtype == torch.float32:
        return boxes  # that sum gives it back exactly
    corners = boxes.to(torch.float64, copy=True)
    x, y, width, height = corners.unbind(1)
    for near, side in ((x, width), (y, height)):
        if box_format == "xyxy":
            side.sub_(near)
        elif box_format == "cxcywh":
            near.sub_(side, alpha=0.5)
        side.add_(near)
    return corners


def middles(boxes: Tensor, box_format: str, rim: float) -> Tensor:
    """The float32 `xyxy` corners of `[n, 4]` boxes, less the share `rim` of their width and height on every side."""
    corners = torch.empty_like(boxes)
    x, y, third, fourth = boxes.unbind(1)
    shares = (rim, rim, 1 - rim, 1 - rim)
    for corner, first, other, share in zip(corners.unbind(1), (x, y) * 2, (third, fourth) * 2, shares, strict=True):
        if box_format == "xyxy":
            torch.lerp(first, other, share, out=corner)
        else:
            torch.add(first, other, alpha=share - 0.5 * (box_format == "cxcywh"), out=corner)
    return corners.float()


def box_areas(boxes: Tensor, box_format: str, broken: Tensor | None) -> Tensor:
    """Float64 areas `[n]` of `[n, 4]` boxes; NaN where `broken`."""
    areas, size = allocate(boxes.shape[0], torch.float64, boxes), chunk_size(boxes) // 4
    for part, out in zip(boxes.split(size), areas.split(size), strict=True):
        torch.mul(*sides_of(part, box_format), out=out)
    return areas if broken is None else areas.masked_fill_(broken, math.nan)


def find_broken(coordinates: Tensor) -> Tensor | None:
    """Which rows of `[n, ...]` are not finite, or `None` if all are finite."""
    return None if math.isfinite(coordinates.sum()) else ~coordinates.isfinite().flatten(1).all(1)


def check_truths(instances: Instances, boxes: Tensor, sides: tuple[Tensor, ...], box_format: str) -> None:
    """Refuse `[G, width]` truths that are not finite, or that have a negative one among their `sides` `[G]`."""
    bad = find_broken(boxes)
    if sides:
        negative = torch.minimum(*sides) < 0
        bad = negative if bad is None else bad | negative
    if bad is not None and bad.any():
        problem = f"is not a finite box with non-negative sides. Is `box_format={box_format!r}` right for these boxes?"
        instances.refuse_truths(bad, boxes, problem)
