"""The Rust evaluators, each by its fastest route from the same tensors to COCO's summary figures."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import hotcoco
import numpy as np
import torch
import ultrafast_pycocotools as ultrafast

from tests.support.workloads import Images

STEPS = ("evaluate", "accumulate", "summarize")


def column(images: Images, key: str) -> np.ndarray:
    """One field of all objects, from per-image mappings or from whole batches."""
    if "valid" not in images[0]:
        return torch.cat([image[key] for image in images]).cpu().numpy()
    values, valid = (
        torch.cat([batch[name].flatten(0, 1) for batch in images]).cpu().numpy() for name in (key, "valid")
    )
    return values if valid.all() else values.compress(valid, 0)


def counts(images: Images) -> Sequence[int]:
    if "valid" not in images[0]:
        return [image["labels"].shape[0] for image in images]
    return torch.cat([batch["valid"].sum(1) for batch in images]).tolist()


def image_ids(images: Images) -> np.ndarray:
    each = counts(images)
    return np.repeat(np.arange(len(each)), each)


def xywh(images: Images) -> np.ndarray:
    boxes = column(images, "boxes").astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def results_array(preds: Images) -> np.ndarray:
    return np.column_stack([image_ids(preds), xywh(preds), column(preds, "scores"), column(preds, "labels")])


def records(images: Images, **more: list[Any]) -> list[dict[str, Any]]:
    """One COCO record for each object, with a field for each of `more`."""
    columns = {"image_id": image_ids(images).tolist(), "category_id": column(images, "labels").tolist(), **more}
    if "scores" in images[0]:
        columns["score"] = column(images, "scores").tolist()
    else:
        columns["iscrowd"] = column(images, "iscrowd").tolist()
        columns["id"] = list(range(1, len(columns["iscrowd"]) + 1))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def dataset(target: Images, size: tuple[int, int] = (480, 640), **more: list[Any]) -> dict[str, Any]:
    labels = np.arange(column(target, "labels").max() + 1)
    return {
        "images": [{"id": index, "height": size[0], "width": size[1]} for index in range(len(counts(target)))],
        "categories": [{"id": label, "name": str(label)} for label in labels.tolist()],
        "annotations": records(target, **more) if more else [],
    }


def box_fields(images: Images) -> dict[str, list[Any]]:
    boxes = xywh(images)
    return {"bbox": boxes.tolist(), "area": (boxes[:, 2] * boxes[:, 3]).tolist()}


def silent(call: Callable[..., Any], *args: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return call(*args)


def evaluated(
    library: Any,
    truth: Any,
    results: Any,
    iou_type: str = "bbox",
    limits: list[int] | None = None,
    steps: Sequence[str] = STEPS,
) -> Any:
    """Run a library that has pycocotools' interface."""
    evaluator = library.COCOeval(truth, silent(truth.loadRes, results), iou_type)
    if limits:
        params = evaluator.params
        params.maxDets = limits
        evaluator.params = params
    for step in steps:
        silent(getattr(evaluator, step))
    return evaluator


def hotcoco_evaluator(
    preds: Images, target: Images, limits: list[int] | None = None, steps: Sequence[str] = STEPS
) -> Any:
    index = dataset(target)
    columns = image_ids(target), column(target, "labels"), xywh(target)
    truth = hotcoco.COCO.from_arrays(index["images"], index["categories"], *columns, iscrowd=column(target, "iscrowd"))
    return evaluated(hotcoco, truth, results_array(preds), limits=limits, steps=steps)


def hotcoco_boxes(preds: Images, target: Images, limits: list[int]) -> list[float]:
    return list(hotcoco_evaluator(preds, target, limits).stats)


def ultrafast_boxes(preds: Images, target: Images, limits: list[int]) -> list[float]:
    truth = silent(ultrafast.COCO, dataset(target, **box_fields(target)))
    return list(evaluated(ultrafast, truth, results_array(preds), limits=limits).stats)


LIBRARIES = {"hotcoco": hotcoco, "ultrafast": ultrafast}
BOX_PEERS = {"hotcoco": hotcoco_boxes, "ultrafast": ultrafast_boxes}
