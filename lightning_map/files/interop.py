"""COCO files to and from per-image mappings, for torchmetrics' `coco_to_tm` and `tm_to_coco`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from lightning_map.files.loading import Loaded
from lightning_map.files.options import AnyPath
from lightning_map.files.segmentations import compress
from lightning_map.geometry import Boxes
from lightning_map.geometry.corners import corners_of, sides_of
from lightning_map.geometry.strips import to_dense
from lightning_map.inputs.instances import Columns, Instances, Objects
from lightning_map.inputs.state import State
from lightning_map.ops import CPU
from lightning_map.settings import Settings

_Images = list[dict[str, Any]]


def as_mappings(loaded: Loaded) -> tuple[_Images, _Images]:
    """`(preds, target)` for every image of the ground truth, with float64 `xywh` boxes and uint8 masks."""
    instances, layout = Instances(loaded.states[0], CPU), loaded.settings.layout
    shapes = [key for key, field in layout.target.items() if field.default is None and key != "masks"]
    sides = []
    for columns, objects, starts, keys in (
        (instances.detection_fields, instances.detections, instances.detection_starts, ["scores"]),
        (instances.gt_fields, instances.ground_truth, instances.gt_starts, ["iscrowd", "area"]),
    ):
        counts = starts.diff().tolist()
        split = {key: columns[key].split(counts) for key in ("labels", *keys, *shapes)}
        images = [{key: parts[index] for key, parts in split.items()} for index in range(len(counts))]
        if "masks" in columns:
            masks, sizes = _dense_masks(instances, columns, objects), instances.image_fields["mask_sizes"].tolist()
            for image, count, size in zip(images, counts, sizes, strict=True):
                own = [next(masks) for _ in range(count)]
                image["masks"] = torch.stack(own).byte() if own else torch.zeros((0, *size), dtype=torch.uint8)
        sides.append(images)
    if loaded.image_ids.dtype != object:
        for image, image_id in zip(sides[1], torch.from_numpy(loaded.image_ids), strict=True):
            image["image_id"] = image_id
    return sides[0], sides[1]


def write_coco(state: State, settings: Settings, name: AnyPath) -> None:
    if settings.box_format not in Boxes.widths:
        raise ValueError(f"COCO files cannot hold rotated boxes, 3D boxes or segments, got {settings.box_format!r}")
    instances, ids = Instances(state, CPU), state.image_ids().tolist()
    ids = ids if len(set(ids)) == instances.image_count else list(range(instances.image_count))
    images = [{"id": image_id} for image_id in ids]
    if "mask_sizes" in instances.image_fields:
        for image, (height, width) in zip(images, instances.image_fields["mask_sizes"].tolist(), strict=True):
            image |= {"height": height, "width": width}

    ground_truth, detections, scoring = instances.ground_truth, instances.detections, settings.scoring
    # COCO's `area` is the mask's, if there is one.
    kinds = settings.geometries.values()
    kind = max(kinds, key=lambda kind: any(field.key == "masks" for field in kind.fields_for(settings.shape_options)))
    columns = {
        "id": list(range(1, len(ground_truth) + 1)),
        "area": kind(instances, settings.shape_options, scoring.protocols[kind.name]).gt_sizes.tolist(),
        "iscrowd": ground_truth.crowd.int().tolist(),
    }
    labels = sorted({*ground_truth.label.tolist(), *detections.label.tolist(), *scoring.class_names})
    target = {
        "info": {},
        "images": images,
        "categories": [{"id": label, "name": scoring.name_of(label)} for label in labels],
        "annotations": _records(instances, settings, instances.gt_fields, ground_truth, ids, columns),
    }
    scores = {"score": detections.score.tolist()}
    preds = _records(instances, settings, instances.detection_fields, detections, ids, scores)
    for suffix, content in (("preds", preds), ("target", target)):
        Path(f"{name}_{suffix}.json").write_bytes(msgspec.json.encode(content))


def _records(
    instances: Instances, settings: Settings, fields: Columns, objects: Objects, ids: list[Any], more: dict[str, Any]
) -> list[dict[str, Any]]:
    columns = {"image_id": [ids[image] for image in objects.image.tolist()], "category_id": objects.label.tolist()}
    columns |= more
    # Beside masks alone, a box would change how pycocotools sizes them.
    boxes = settings.layout.target.get("boxes")
    if boxes is not None and boxes.default is None and "boxes" in fields:
        given = fields["boxes"].double().nan_to_num(0) if fields.fields["boxes"].default else fields["boxes"].double()
        x, y, _, _ = corners_of(given, settings.box_format).unbind(1)
        columns["bbox"] = torch.stack([x, y, *sides_of(given, settings.box_format)], 1).tolist()
    if "masks" in fields:
        columns["segmentation"] = list(map(compress, _dense_masks(instances, fields, objects)))
    if "keypoints" in fields:
        points = fields["keypoints"]
        columns |= {"keypoints": points.flatten(1).tolist(), "num_keypoints": (points[..., 2] > 0).sum(1).tolist()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _dense_masks(instances: Instances, fields: Columns, objects: Objects) -> Iterator[Tensor]:
    masks, sizes = fields["masks"], instances.image_fields["mask_sizes"].tolist()
    for changes, image in zip(masks.values.split(masks.counts.tolist()), objects.image.tolist(), strict=False):
        yield to_dense(changes, *sizes[image])
