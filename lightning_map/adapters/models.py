"""A model family's outputs and targets as the `(preds, target)` of `update`, with `xyxy` boxes in pixels."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.columns import join
from lightning_map.ops import constant, moved, repeat_each

_Batch = tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]


def from_detr(
    outputs: Any,
    targets: Sequence[Mapping[str, Any]],
    *,
    pixel_mask: Tensor | None = None,
    sigmoid: bool = False,
    top_k: int = 100,
) -> _Batch:
    """Convert a Hugging Face DETR model's raw outputs, and its image processor's `labels`.

    No score is too low to be kept, and boxes and areas are scaled back to the original image.

    The processor's `labels` are meant for training: they lack the crowd regions, and their boxes are clipped. For the
    official value, build the labels from the annotations, as `examples/validate_detr.py` does.

    Args:
        outputs: Has `logits` `[B, Q, C]` and normalised `cxcywh` `pred_boxes` `[B, Q, 4]`, as keys or attributes.
            Or the tuple of NumPy arrays that the Hugging Face Trainer hands over as one batch's predictions.
        targets: For each image, `class_labels`, normalised `boxes` and `orig_size`; and if there are any, `image_id`,
            `tags`, `iscrowd` and `area`. Areas are in pixels of the resized image's `size`, or else of the original.
        pixel_mask: The processor's `[B, H, W]`, if it padded the batch. It then normalises the labels to the padded
            size, whereas pretrained models predict relative to the image alone; the mask undoes that.
        sigmoid: For the models without a no-object class, such as Deformable DETR and RT-DETR, whose detections are
            the `top_k` best pairs of a query and a class.
        top_k: How many detections to keep for each image, if `sigmoid` is set.

    Returns:
        `(preds, target)` for `update`, with `xyxy` boxes in pixels of the original images.
    """
    logits, boxes = _detr_tensors(outputs)
    if logits.shape[0] != len(targets):
        raise ValueError(f"The outputs are for {logits.shape[0]} images, but there are {len(targets)} targets")
    if top_k < 1:
        raise ValueError(f"`top_k` must be at least 1, got {top_k}")
    if sigmoid:
        scores, pairs = logits.sigmoid().flatten(1).topk(min(top_k, logits.shape[1] * logits.shape[2]))
        labels = pairs % logits.shape[2]
        boxes = boxes.gather(1, (pairs // logits.shape[2])[..., None].expand(-1, -1, 4))
    else:
        scores, labels = logits.softmax(-1)[..., :-1].max(-1)

    for index, image in enumerate(targets):
        for key in ("class_labels", "boxes", "orig_size"):
            if key not in image:
                raise ValueError(f"Image {index} of the batch: targets[{index}][{key!r}] is missing")
    if not targets:
        return [], []

    sizes = _joined([image["orig_size"] for image in targets], boxes.device, 2)
    padded = sizes if pixel_mask is None else sizes * moved(_padding_factors(torch.as_tensor(pixel_mask)), sizes.device)
    # Without a `size`, areas are in pixels of the original.
    resized = _joined([image.get("size", own) for image, own in zip(targets, padded, strict=True)], boxes.device, 2)
    columns = _in_pixels(boxes, sizes[:, None]), scores, labels
    preds = [dict(zip(("boxes", "scores", "labels"), row, strict=True)) for row in zip(*columns, strict=True)]

    true_boxes, counts, size_of_each = _rows_with([image["boxes"] for image in targets], padded, 4)
    areas, lengths, growth = _rows_with([image.get("area", ()) for image in targets], padded.prod(1) / resized.prod(1))
    scaled = zip(
        targets, _in_pixels(true_boxes, size_of_each).split(counts), (areas * growth).split(lengths), strict=True
    )
    target = [
        {"boxes": own_boxes, "labels": torch.as_tensor(image["class_labels"])}
        | {
            key: own_areas if key == "area" else image[key]
            for key in ("image_id", "tags", "iscrowd", "area")
            if key in image
        }
        for image, own_boxes, own_areas in scaled
    ]
    if pixel_mask is None and all("size" in image for image in targets) and _look_padded(sizes, resized):
        warnings.warn(
            "These labels seem normalised to a padded batch. Unless the model was trained to predict so too, its boxes "
            "will miss them: pass the batch's `pixel_mask`.",
            stacklevel=2,
        )
    return preds, target


def from_yolo(
    detections: Sequence[Tensor], targets: Tensor | Mapping[str, Any], image_size: int | Sequence[int]
) -> _Batch:
    """Convert what YOLO's non-maximum suppression returns, and the batch's labels.

    Args:
        detections: For each image `[n, 6]`: `x1, y1, x2, y2` in pixels of the network's input, confidence, class.
        targets: YOLOv5's `[m, 6]`: image index, class, normalised `cx, cy, w, h`. Or an Ultralytics batch, which has
            those as `batch_idx`, `cls` and `bboxes`.
        image_size: The network input's `(height, width)`, or its side if it is square.

    Returns:
        `(preds, target)` for `update`, with `xyxy` boxes in pixels of the network's input.
    """
    if isinstance(targets, Mapping):
        targets = _yolo_rows(targets)
    size = torch.as_tensor(image_size, device="cpu")
    if size.shape not in ((), (1,), (2,)) or (size <= 0).any():
        raise ValueError(f"`image_size` must be a positive side or (height, width), got {image_size}")
    for name, rows in [("targets", targets), *((f"detections[{i}]", rows) for i, rows in enumerate(detections))]:
        if not isinstance(rows, Tensor) or rows.shape[1:] != (6,):
            raise ValueError(f"`{name}` must be a tensor of shape (N, 6), got {getattr(rows, 'shape', type(rows))}")
    image, order = targets[:, 0].long().sort(stable=True)
    starts = torch.searchsorted(image, torch.arange(len(detections) + 1, device=image.device)).tolist()
    if starts[0] or starts[-1] < len(image):
        raise ValueError(f"`targets` has image indices outside the {len(detections)} images of `detections`")
    if not len(detections):
        return [], []
    targets, counts = targets[order], [end - start for start, end in pairwise(starts)]
    boxes = _in_pixels(targets[:, 2:], moved(size.expand(2), targets.device)).split(counts)
    classes = join([rows[:, 5] for rows in detections]).long().split(list(map(len, detections)))
    return (
        [
            {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": own}
            for rows, own in zip(detections, classes, strict=True)
        ],
        [
            {"boxes": own, "labels": labels}
            for own, labels in zip(boxes, targets[:, 1].long().split(counts), strict=True)
        ],
    )


def _detr_tensors(outputs: Any) -> tuple[Tensor, Tensor]:
    """The logits in float32, and the boxes."""
    if isinstance(outputs, (tuple, list)):  # the model's outputs in their order, which may start with the losses
        given = [*(item for item in outputs if getattr(item, "ndim", 0) == 3), None, None][:2]
    else:
        keys = ("logits", "pred_boxes")
        given = [outputs.get(key) if isinstance(outputs, Mapping) else getattr(outputs, key, None) for key in keys]
    logits, boxes = (torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in given)
    if not isinstance(logits, Tensor) or not isinstance(boxes, Tensor):
        raise ValueError(
            "`outputs` must have the tensors `logits` and `pred_boxes`: the model's own, not post-processed"
        )
    if logits.ndim != 3 or boxes.shape != (*logits.shape[:2], 4):
        raise ValueError(
            "`logits` and `pred_boxes` must have shapes (B, Q, C) and (B, Q, 4), "
            f"got {tuple(logits.shape)} and {tuple(boxes.shape)}"
        )
    if boxes.dtype is torch.bfloat16:
        # The metric cannot give its own warning, because it sees these boxes only once they are widened.
        warnings.warn(
            "`pred_boxes` in bfloat16 keep 8 bits, so a box's centre is rounded to up to 1/256 of the image, which "
            "lowers mAP. Run the box head in float32.",
            stacklevel=3,
        )
    return logits.detach().float(), boxes.detach()


def _yolo_rows(batch: Mapping[str, Any]) -> Tensor:
    """An Ultralytics batch's labels in YOLOv5's layout."""
    for key in ("batch_idx", "cls", "bboxes"):
        if key not in batch:
            raise ValueError(f"targets[{key!r}] is missing; the keys are {list(batch)}")
    image, labels, boxes = batch["batch_idx"].reshape(-1, 1), batch["cls"].reshape(-1, 1), batch["bboxes"]
    if len(labels) != len(image) or boxes.shape != (len(image), 4):
        raise ValueError(
            "`batch_idx`, `cls` and `bboxes` (N, 4) must have one row for each object, "
            f"got {len(image)}, {len(labels)} and {tuple(boxes.shape)}"
        )
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    return torch.cat([column.to(boxes.device, dtype) for column in (image, labels, boxes)], 1)


def _joined(values: Sequence[Any], device: torch.device, *shape: int) -> Tensor:
    """`[n, *shape]` from each image's rows."""
    return moved(join([torch.as_tensor(value).reshape(-1, *shape) for value in values]), device)


def _rows_with(values: Sequence[Any], of_image: Tensor, *shape: int) -> tuple[Tensor, list[int], Tensor]:
    """All images' rows `[n, *shape]`, how many each image has, and for each row its image's one of `of_image`."""
    rows, counts = _joined(values, of_image.device, *shape), list(map(len, values))
    times = constant(counts, torch.int64, of_image.device)
    return rows, counts, repeat_each(of_image, times, sum(counts))


def _in_pixels(boxes: Tensor, size: Tensor) -> Tensor:
    """Normalised `cxcywh` `[..., 4]` as `xyxy` in images of `size` `[..., 2]` (height, width), in at least float32."""
    centre, sides = boxes.to(torch.promote_types(boxes.dtype, torch.float32)).split(2, -1)
    return torch.cat([centre - sides / 2, centre + sides / 2], -1) * size.flip(-1).tile(2)


def _padding_factors(pixel_mask: Tensor) -> Tensor:
    """`[B, 2]`: the padded height and width over each image's own."""
    own = torch.stack([pixel_mask[:, :, 0].sum(1), pixel_mask[:, 0].sum(1)], 1)
    return constant(pixel_mask.shape[1:], own.dtype, own.device) / own


def _look_padded(originals: Tensor, resized: Tensor) -> bool:
    """Whether images of different shapes share one size, and it is not the 640 x 640 that RT-DETR stretches to."""
    if len(originals) < 2:
        return False
    own_sizes, sizes = torch.stack([originals, resized]).tolist()
    shapes = [height / width for height, width in own_sizes]
    return sizes[0] != [640, 640] and all(size == sizes[0] for size in sizes) and max(shapes) > 1.02 * min(shapes)
