"""Ultralytics' `Results` and supervision's `Detections` as one image's mapping. Neither library is imported."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_map.inputs.fields import Layout


def as_mapping(image: Any, layout: Layout) -> Any:
    """Anything else is returned as it is."""
    if isinstance(image, Mapping):
        return image
    if hasattr(image, "xyxy") and hasattr(image, "class_id"):
        fields = {"labels": image.class_id, "scores": image.confidence, "masks": image.mask}
        upright, corners = image.xyxy, image.data.get("xyxyxyxy")
    elif hasattr(image, "boxes") and hasattr(image, "orig_shape"):
        found = image.obb if image.boxes is None else image.boxes
        if found is None:
            return image
        fields = {"labels": torch.as_tensor(found.cls).long(), "scores": found.conf}
        fields |= {key: getattr(getattr(image, key), "data", None) for key in ("masks", "keypoints")}
        upright, corners = found.xyxy, getattr(found, "xyxyxyxy", None)
    else:
        return image
    if not len(upright):  # both leave out the fields of an image without objects
        return dict.fromkeys(("labels", *layout.preds, *layout.target), ())
    given = {key: value for key, value in fields.items() if value is not None}
    return given | {"boxes": _in_format(upright, corners, layout.box_format)}


def _in_format(upright: Any, corners: Any, box_format: str) -> Any:
    """From `xyxy` boxes `[n, 4]`, or for a rotated format, from `corners` `[n, 4, 2]` if there are any."""
    if corners is not None and box_format in ("xyxyxyxy", "xywhr", "cxcywhr"):
        points = torch.as_tensor(corners).flatten(1)
        return points if box_format == "xyxyxyxy" else _rotated(points, box_format)
    if box_format not in ("xywh", "cxcywh"):
        return upright
    near, far = torch.as_tensor(upright).double().split(2, 1)
    return torch.cat([near if box_format == "xywh" else (near + far) / 2, far - near], 1)


def _rotated(corners: Tensor, box_format: str) -> Tensor:
    """Rectangles `[n, 8]` as `[n, 5]`, with the angle in degrees, anticlockwise, as torchvision has it."""
    x, y, second_x, second_y, third_x, third_y, *_ = corners.double().unbind(1)
    width, height = torch.hypot(second_x - x, second_y - y), torch.hypot(third_x - second_x, third_y - second_y)
    radians = torch.atan2(y - second_y, second_x - x)
    if box_format == "cxcywhr":
        cos, sin = radians.cos(), radians.sin()
        x, y = x + (width * cos + height * sin) / 2, y + (height * cos - width * sin) / 2
    return torch.stack([x, y, width, height, radians.rad2deg()], 1)
