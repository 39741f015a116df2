"""A model family's outputs and targets as the `(preds, target)` of `update`, with `xyxy` boxes in pixels."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

__all__ = ["from_detr", "from_yolo"]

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
    official figure, build the labels from the annotations, as `examples/validate_detr.py` does.

    Args:
        outputs: Has `logits` `[B, Q, C]` and normalised `cxcywh` `pred_boxes` `[B, Q, 4]`, as keys or attributes.
        targets: For each image, `class_labels`, normalised `boxes` and `orig_size`; and if there are any, `image_id`,
            `iscrowd` and `area`. Areas are in pixels of the resized image's `size`, or without one, of the original.
        pixel_mask: The processor's `[B, H, W]`, if it padded the batch. It then normalises the labels to the padded
            size, whereas pretrained models predict relative to the image alone; the mask undoes that.
        sigmoid: For the models without a no-object class, such as Deformable DETR and RT-DETR, whose detections are
            the `top_k` best pairs of a query and a class.
        top_k: See `sigmoid`.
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

    preds, target = [], []
    for index, image in enumerate(targets):
        for key in ("class_labels", "boxes", "orig_size"):
            if key not in image:
                raise ValueError(f"Image {index} of the batch: targets[{index}][{key!r}] is missing")
        size = torch.as_tensor(image["orig_size"], device=boxes.device)
        padded = size if pixel_mask is None else size * _padding_factor(pixel_mask[index]).to(size.device)
        preds.append({"boxes": _in_pixels(boxes[index], size), "scores": scores[index], "labels": labels[index]})
        truth = {"boxes": _in_pixels(image["boxes"], padded), "labels": image["class_labels"]}
        truth |= {key: image[key] for key in ("image_id", "iscrowd", "area") if key in image}
        if "area" in image and "size" in image:
            resized = torch.as_tensor(image["size"], device=boxes.device)
            truth["area"] = image["area"] * (padded.prod() / resized.prod()).to(image["area"].device)
        target.append(truth)
    if pixel_mask is None and _look_padded(targets):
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
    """
    if isinstance(targets, Mapping):
        targets = _yolo_rows(targets)
    size = torch.as_tensor(image_size, device="cpu")
    if size.shape not in ((), (1,), (2,)) or (size <= 0).any():
        raise ValueError(f"`image_size` must be a positive side or (height, width), got {image_size}")
    for name, rows in [("targets", targets), *((f"detections[{i}]", rows) for i, rows in enumerate(detections))]:
        if not isinstance(rows, Tensor) or rows.shape[1:] != (6,):
            raise ValueError(f"`{name}` must be a tensor of shape (N, 6), got {getattr(rows, 'shape', type(rows))}")
    image = targets[:, 0].long()
    counts = image.clamp(-1, len(detections)).add(1).bincount(minlength=len(detections) + 2).tolist()
    if counts[0] or counts[-1]:
        raise ValueError(f"`targets` has image indices outside the {len(detections)} images of `detections`")
    targets = targets[image.argsort(stable=True)]
    if not len(detections):
        return [], []
    boxes = _in_pixels(targets[:, 2:], size.expand(2)).split(counts[1:-1])
    labels = targets[:, 1].long().split(counts[1:-1])
    return (
        [{"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()} for rows in detections],
        [{"boxes": own_boxes, "labels": own_labels} for own_boxes, own_labels in zip(boxes, labels, strict=True)],
    )


def _detr_tensors(outputs: Any) -> tuple[Tensor, Tensor]:
    """The logits in float32, and the boxes."""
    logits, boxes = (
        outputs.get(key) if isinstance(outputs, Mapping) else getattr(outputs, key, None)
        for key in ("logits", "pred_boxes")
    )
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


def _in_pixels(boxes: Tensor, size: Tensor) -> Tensor:
    """Normalised `cxcywh` `[n, 4]` as `xyxy` in an image of `size` (height, width), in at least float32."""
    boxes = boxes.reshape(-1, 4).to(torch.promote_types(boxes.dtype, torch.float32))
    corners: Tensor = box_convert(boxes, "cxcywh", "xyxy")
    return corners * size.flip(0).repeat(2).to(boxes.device)


def _padding_factor(pixel_mask: Tensor) -> Tensor:
    """`[2]`: the padded height and width over the image's own."""
    own = torch.stack([pixel_mask[:, 0].sum(), pixel_mask[0].sum()])
    return own.new_tensor(pixel_mask.shape) / own


def _look_padded(targets: Sequence[Mapping[str, Any]]) -> bool:
    """Whether images of different shapes share one `size`, and it is not the 640 x 640 that RT-DETR stretches to."""
    if len(targets) < 2 or not all("size" in image for image in targets):
        return False
    sizes = [torch.as_tensor(image[key]).tolist() for image in targets for key in ("size", "orig_size")]
    shapes = [height / width for height, width in sizes[1::2]]
    return sizes[0] != [640, 640] and all(size == sizes[0] for size in sizes[::2]) and max(shapes) > 1.02 * min(shapes)
