"""Arithmetic on upright `[n, 4]` boxes in any format."""

import math

import torch
from torch import Tensor

from lightning_map.ops import chunk_size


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
    """The `xyxy` corners of `[n, 4]` boxes, less the share `rim` of their width and height on every side."""
    corners = torch.empty_like(boxes)
    x, y, third, fourth = boxes.unbind(1)
    shares = (rim, rim, 1 - rim, 1 - rim)
    for corner, first, other, share in zip(corners.unbind(1), (x, y) * 2, (third, fourth) * 2, shares, strict=True):
        if box_format == "xyxy":
            torch.lerp(first, other, share, out=corner)
        else:
            torch.add(first, other, alpha=share - 0.5 * (box_format == "cxcywh"), out=corner)
    return corners


def cores_for_iou(boxes: Tensor, box_format: str, least: float) -> Tensor:
    """Boxes with an IoU of `t` have at least that on each axis, so their middle `(1 - t) / (1 + t)` parts meet."""
    return middles(boxes, box_format, least / (1 + least))


def windows_for_iou(corners: Tensor, is_region: Tensor, least: float, margin: int = 0) -> tuple[Tensor, Tensor]:
    """`Geometry.windows` for those cores."""
    widest = (corners[:, 2] - corners[:, 0]).add_(margin).mul_((1 - least) / (1 + least) / least)
    return torch.where(is_region[:, None], corners, cores_for_iou(corners, "xyxy", least)), widest


def box_areas(boxes: Tensor, box_format: str, broken: Tensor | None) -> Tensor:
    """Float64 areas `[n]` of `[n, 4]` boxes; NaN where `broken`."""
    areas, size = boxes.new_empty(boxes.shape[0], dtype=torch.float64), chunk_size(boxes.device) // 4
    for part, out in zip(boxes.split(size), areas.split(size), strict=True):
        torch.mul(*sides_of(part, box_format), out=out)
    return areas if broken is None else areas.masked_fill_(broken, math.nan)
