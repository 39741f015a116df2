"""Upright boxes."""

import math

import torch
from torch import Tensor

from lightning_map.fields import Side, widen
from lightning_map.geometry.base import Geometry, columns_at, ratio, shared_area
from lightning_map.instances import Instances
from lightning_map.protocols import Protocol
from lightning_map.segments import take
from lightning_map.settings import BOX_WIDTHS, Settings

# A typical box that ends before the first is normalised, and one that ends past the second is in pixels.
_NORMALISED_REACH, _PIXEL_REACH = 1.1, 4.0


class Boxes(Geometry):
    """Boxes stay as given until they are paired, and are widened to float64 before any arithmetic."""

    @staticmethod
    def read(detections: Side, truths: Side, settings: Settings) -> dict[str, Tensor]:
        return {"pred_boxes": read_boxes(detections, settings), "target_boxes": read_boxes(truths, settings)}

    def __init__(self, instances: Instances, settings: Settings, protocol: Protocol) -> None:
        self.format = settings.box_format
        self.protocol = protocol
        self.extra_side = int(protocol.arithmetic == "voc")
        self.boxes, truths = load_boxes(instances)
        self.truth_extents, truth_sides = corners_and_sides(truths, self.format)
        check_truths(instances, truths, truth_sides, self.format)
        self.truth_areas = truth_sides[0] * truth_sides[1]
        self.truth_table = self._table(truths)
        self.broken = find_broken(self.boxes)
        self.detection_areas = box_areas(self.boxes, self.format, self.broken)

        if protocol.area_ranges[0].low >= 0:
            instances.findings["inverted"] += int((self.detection_areas < 0).count_nonzero())
        if self.extra_side and _reach(truths) <= _NORMALISED_REACH and truths.frac().any():
            raise ValueError(
                f"The target boxes are normalised to [0, 1], but protocol {protocol.name!r} adds one pixel to every "
                "side, so all boxes would overlap. Scale the boxes to pixels."
            )

    def overlap(self, detection: Tensor, truth: Tensor, region: Tensor, least: float) -> Tensor:
        found, true = self._table(take(self.boxes, detection)), columns_at(self.truth_table, truth)
        return ratio(shared_area(found, true, self.extra_side), found[4], true[4], region, self.protocol)

    def windows(self, least: float) -> Tensor | None:
        # Along each axis, the centre of a match lies within this many of the truth's sides from the truth's centre.
        if least < 1e-6:
            return None
        reach = max(0.5, (1 - least) / (2 * least))
        low, high = self.truth_extents[:2], self.truth_extents[2:]
        centre, sides = (low + high) / 2, high - low + self.extra_side
        radius = reach * (sides + 1e-5 * (centre.abs() + sides))  # with room for float32 rounding
        return torch.cat([centre - radius, centre + radius]).float()

    def anchors(self, detection: Tensor) -> tuple[Tensor, Tensor]:
        x, y, third, fourth = take(self.boxes, detection).unbind(1)
        if self.format == "xyxy":
            x, y = (x + third).mul_(0.5), (y + fourth).mul_(0.5)
        elif self.format == "xywh":
            x, y = x.add(third, alpha=0.5), y.add(fourth, alpha=0.5)
        return x.float(), y.float()

    def _table(self, boxes: Tensor) -> Tensor:
        """`[5, n]`: corners and area, rounded exactly as the protocol's reference rounds them."""
        table, sides = corners_and_sides(boxes, self.format, spare_rows=1)
        if self.protocol.arithmetic == "yolo":
            table = table.float()
            sides = table[2:4] - table[:2]
        elif self.extra_side:
            sides += self.extra_side
        torch.mul(sides[0], sides[1], out=table[4])
        return table


def read_boxes(side: Side, settings: Settings, optional: bool = False) -> Tensor:
    """The `[n, width]` boxes of one side of a batch, as given."""
    for index, image in enumerate(side.images):
        boxes = image.get("boxes")
        if type(boxes) is not Tensor and hasattr(boxes, "format") and hasattr(boxes, "canvas_size"):
            declared = boxes.format.name.lower()  # type: ignore[union-attr]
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
    """How far from the origin a typical box ends, from a sample; NaN without boxes."""
    if not boxes.shape[0]:
        return math.nan
    return float(boxes[:: boxes.shape[0] // 512 + 1, :4].abs().amax(1).nanquantile(0.75, interpolation="higher"))


def corners_and_sides(boxes: Tensor, box_format: str, spare_rows: int = 0) -> tuple[Tensor, Tensor]:
    """Float64 corners `[4 + spare_rows, n]` and sides `[2, n]` of `[n, 4]` boxes.

    The far corner is the near one plus the sides, as pycocotools has it; the last bit can decide a match.
    """
    table = boxes.new_empty((4 + spare_rows, boxes.shape[0]), dtype=torch.float64)
    table[:4] = boxes.T
    near, far = table[:2], table[2:4]
    sides = far - near if box_format == "xyxy" else far.clone()
    if box_format == "cxcywh":
        near.sub_(sides, alpha=0.5)
    torch.add(near, sides, out=far)
    return table, sides


def box_areas(boxes: Tensor, box_format: str, broken: Tensor | None) -> Tensor:
    """Float64 areas `[n]` of `[n, 4]` boxes; NaN where `broken`."""
    width, height = (boxes[:, column].to(torch.float64, copy=True) for column in (2, 3))
    if box_format == "xyxy":
        width -= boxes[:, 0]
        height -= boxes[:, 1]
    width *= height
    return width if broken is None else width.masked_fill_(broken, math.nan)


def find_broken(coordinates: Tensor) -> Tensor | None:
    """Which rows of `[n, ...]` are not finite, or `None` if all are finite."""
    return None if math.isfinite(coordinates.sum()) else ~coordinates.isfinite().flatten(1).all(1)


def check_truths(instances: Instances, boxes: Tensor, sides: Tensor, box_format: str) -> None:
    """Refuse `[G, width]` truths that are not finite, or whose `[2, G]` sides are negative."""
    bad = ~boxes.isfinite().all(1) | (sides < 0).any(0)
    if bad.any():
        problem = f"is not a finite box with non-negative sides. Is `box_format={box_format!r}` right for these boxes?"
        instances.refuse_truths(bad, boxes, problem)
