"""A batch of per-image mappings as flat columns: the metric's state. No value is read, so no device is waited for."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_map.geometry import geometry_of
from lightning_map.inputs.columns import EMPTY, join, on_host
from lightning_map.inputs.fields import Images, Side
from lightning_map.settings import Settings

Batch = dict[str, Tensor]

#: Columns made from shapes, which stay in host memory wherever the metric moves.
HOST_COLUMNS = ("counts", "listed_counts", "mask_sizes")


def read_batch(preds: Images, target: Images, settings: Settings) -> Batch:
    """Check a batch and copy it into columns, each of which joins with other batches' along its first axis.

    `counts` has each image's number of detections, then of truths. Columns named `pred_*` have a row for each
    detection, `target_*` for each truth; `image_id` has one for each image, unless some image has no integer id.
    """
    for name, images in (("preds", preds), ("target", target)):
        if type(images) is not list and (not isinstance(images, Sequence) or isinstance(images, str)):
            raise ValueError(f"`{name}` must be a sequence with one mapping per image, got {type(images).__name__}")
    if len(preds) != len(target):
        raise ValueError(f"`preds` and `target` must have the same length, got {len(preds)} and {len(target)} images")

    detections, ground_truth = Side("preds", preds), Side("target", target)
    batch = {
        "counts": _interleaved(detections.counts, ground_truth.counts),
        "pred_labels": detections.labels,
        "pred_scores": detections.column("scores"),
        "target_labels": ground_truth.labels,
        "target_iscrowd": ground_truth.column("iscrowd", optional=True),
        "target_difficult": ground_truth.column("difficult", optional=True),
        "target_area": ground_truth.column("area", optional=True),
        "image_id": _image_ids(target),
    }
    if settings.federated:
        batch |= _listed_classes(ground_truth)
    for iou_type in settings.rules:
        batch |= geometry_of(iou_type, settings).read(detections, ground_truth, settings)
    return batch


def state_layout(settings: Settings) -> dict[str, torch.Size]:
    """The columns that `read_batch` gives, and the shape of a row in each."""
    return {name: column.shape[1:] for name, column in read_batch([], [], settings).items()}


def as_state(batch: Batch) -> dict[str, list[Tensor]]:
    return {name: [column] for name, column in batch.items()}


def _interleaved(first: list[int], second: list[int]) -> Tensor:
    values = first + second
    values[::2], values[1::2] = first, second
    return torch.frombuffer(array("q", values), dtype=torch.int64) if values else EMPTY


def _image_ids(target: Images) -> Tensor:
    ids = [image["image_id"] for image in target if "image_id" in image]
    if not ids:
        return EMPTY
    if all(map(_is_integer, ids)):
        return on_host(ids)
    tensors = list(map(_id_tensor, ids))
    return join(tensors).long() if all(map(Tensor.numel, tensors)) else EMPTY


def _id_tensor(value: object) -> Tensor:
    """`[1]` for one integer, bare or in a tensor, an array or a list; `EMPTY` for anything else."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_floating_point():
            return EMPTY
        return value if value.ndim == 1 else value.reshape(1)  # a reshape for each image would slow `update`
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, (list, tuple)) and len(value) == 1:
        return _id_tensor(value[0])
    return on_host([value]) if _is_integer(value) else EMPTY


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and -(1 << 63) <= int(value) < 1 << 63


def _listed_classes(ground_truth: Side) -> Batch:
    """LVIS's two lists. `listed_counts` `[images, 3]` has their lengths, and whether the image gives negatives."""
    negative, negative_counts = ground_truth.integers("neg_category_ids", optional=True)
    partial, partial_counts = ground_truth.integers("not_exhaustive_category_ids", optional=True)
    given = ["neg_category_ids" in image for image in ground_truth.images]
    return {
        "listed_counts": on_host((negative_counts, partial_counts, given)).T,
        "neg_category_ids": negative,
        "not_exhaustive_category_ids": partial,
    }
