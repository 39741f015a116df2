"""Ultralytics' `Results` and supervision's `Detections` as one image's mapping. Neither library is imported."""

from collections.abc import Mapping
from typing import Any

import torch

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
    from torchvision.ops import box_convert  # slow to import

    if corners is not None and box_format in ("xyxyxyxy", "xywhr", "cxcywhr"):
        return box_convert(torch.as_tensor(corners).flatten(1), "xyxyxyxy", box_format)
    return (
        box_convert(torch.as_tensor(upright).double(), "xyxy", box_format)
        if box_format in ("xywh", "cxcywh")
        else upright
    )
