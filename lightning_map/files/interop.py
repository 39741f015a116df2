"""COCO files to and from per-image mappings, for torchmetrics' `coco_to_tm` and `tm_to_coco`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from lightning_map.files.loading import load
from lightning_map.files.segmentations import compress
from lightning_map.files.sources import AnyPath, FileOptions
from lightning_map.geometry import geometry_of
from lightning_map.geometry.corners import corners_of, sides_of
from lightning_map.geometry.masks import stored_masks
from lightning_map.geometry.strips import to_dense
from lightning_map.inputs.batch import as_state
from lightning_map.inputs.instances import Instances, Objects
from lightning_map.settings import Settings

_Images = list[dict[str, Tensor]]


def read_coco(predictions: AnyPath, truth: AnyPath, settings: Settings) -> tuple[_Images, _Images]:
    """Every image of the truths, by ascending id, with float64 `xywh` boxes and uint8 masks."""
    loaded = load(truth, [predictions], FileOptions("coco", "coco"), settings, by_file=False)
    batch = loaded.batches[0]
    instances = Instances(as_state(batch), torch.device("cpu"))
    sides = []
    for prefix, counts in zip(("pred", "target"), batch["counts"].view(-1, 2).T.tolist(), strict=True):
        keys = ["labels", *(["scores"] if prefix == "pred" else ["iscrowd", "area"])]
        keys += ["boxes"] * (list(settings.rules) != ["segm"]) + ["keypoints"] * ("keypoints" in settings.rules)
        columns = {key: batch[f"{prefix}_{key}"].split(counts) for key in keys}
        images = [{key: parts[index] for key, parts in columns.items()} for index in range(len(counts))]
        if "segm" in settings.rules:
            masks = _dense_masks(instances, prefix)
            for image, count, size in zip(images, counts, batch["mask_sizes"].tolist(), strict=True):
                own = [next(masks) for _ in range(count)]
                image["masks"] = torch.stack(own).byte() if own else torch.zeros((0, *size), dtype=torch.uint8)
        sides.append(images)
    for image, image_id in zip(sides[1], batch["image_id"], strict=False):
        image["image_id"] = image_id
    return sides[0], sides[1]


def write_coco(instances: Instances, settings: Settings, name: AnyPath) -> None:
    if settings.rotated:
        raise ValueError("COCO files cannot hold rotated boxes")
    ids = instances.image_ids.tolist()
    ids = ids if len(set(ids)) == instances.image_count else list(range(instances.image_count))
    images = [{"id": image_id} for image_id in ids]
    if "segm" in settings.rules:
        for image, (height, width) in zip(images, instances.column("mask_sizes").tolist(), strict=True):
            image |= {"height": height, "width": width}

    ground_truth, detections = instances.ground_truth, instances.detections
    iou_type = "segm" if "segm" in settings.rules else settings.choose_iou_type(None)
    geometry = geometry_of(iou_type, settings)(instances, settings, settings.rules[iou_type])
    columns = {
        "id": list(range(1, len(ground_truth) + 1)),
        "area": ground_truth.area.where(ground_truth.area > 0, geometry.gt_areas).tolist(),
        "iscrowd": ground_truth.crowd.int().tolist(),
    }
    labels = sorted({*ground_truth.label.tolist(), *detections.label.tolist(), *settings.names})
    target = {
        "info": {},
        "images": images,
        "categories": [{"id": label, "name": settings.name_of(label)} for label in labels],
        "annotations": _records(instances, settings, "target", ground_truth, ids, columns),
    }
    preds = _records(instances, settings, "pred", detections, ids, {"score": detections.score.tolist()})
    for suffix, content in (("preds", preds), ("target", target)):
        Path(f"{name}_{suffix}.json").write_bytes(msgspec.json.encode(content))


def _records(
    instances: Instances, settings: Settings, prefix: str, objects: Objects, ids: list[int], more: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    columns = {
        "image_id": [ids[image] for image in objects.image.tolist()],
        "category_id": objects.label.tolist(),
    } | more
    if any(part.numel() for part in instances.state.get(f"{prefix}_boxes", [])):
        boxes = instances.optional(f"{prefix}_boxes", 4).double()
        x, y, _, _ = corners_of(boxes, settings.box_format).unbind(1)
        columns["bbox"] = torch.stack([x, y, *sides_of(boxes, settings.box_format)], 1).tolist()
    if "segm" in settings.rules:
        columns["segmentation"] = list(map(compress, _dense_masks(instances, prefix)))
    if "keypoints" in settings.rules:
        points = instances.column(f"{prefix}_keypoints")
        columns |= {"keypoints": points.flatten(1).tolist(), "num_keypoints": (points[..., 2] > 0).sum(1).tolist()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _dense_masks(instances: Instances, prefix: str) -> Iterator[Tensor]:
    masks, sizes = stored_masks(instances, prefix), instances.column("mask_sizes").tolist()
    image = (instances.detections if prefix == "pred" else instances.ground_truth).image.tolist()
    for changes, position in zip(masks.changes.split(masks.counts.tolist()), image, strict=False):
        yield to_dense(changes, *sizes[position])
