"""From a path of truths and paths of predictions to the state that `update` would have built."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from lightning_map.engine.pipeline import Job, examine
from lightning_map.files.annotations import Annotations, ImageInfo, refuse
from lightning_map.files.classes import Evidence, join_classes
from lightning_map.files.images import has_integer_ids, join_images, scale_to_pixels
from lightning_map.files.segmentations import encode_masks
from lightning_map.files.sources import AnyPath, FileOptions, read_ground_truth, read_predictions
from lightning_map.inputs.batch import Batch, as_state, read_batch
from lightning_map.inputs.columns import on_host
from lightning_map.settings import Settings

_EVIDENCE_TRUTHS = 2000


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    images: list[ImageInfo]
    #: One for each path of predictions, on the CPU.
    batches: list[Batch]


def load(truth: AnyPath, predictions: list[AnyPath], options: FileOptions, settings: Settings, by_file: bool) -> Loaded:
    """The returned settings add what the files say. With `by_file`, an LVIS file chooses its own protocol."""
    try:
        ground_truth = read_ground_truth(Path(truth), options, settings)
        sides = [read_predictions(Path(path), options, settings, ground_truth) for path in predictions]
        _check_ground_truth(ground_truth)
        images = join_images(ground_truth, sides, options)
        in_pixels = scale_to_pixels(ground_truth, sides, images, options)
    except OSError as error:
        refuse(error.filename or truth, f"cannot be read: {error.strerror}")

    if by_file and any(image.negative is not None for image in images):
        settings = replace(settings, protocol="lvis")
    settings = replace(settings, box_format=_agree_on_shape(ground_truth, sides))
    if not in_pixels:
        rules = settings.rules["bbox"]
        if rules.arithmetic == "voc":
            refuse(
                truth, f"has normalised boxes, but {rules.name} adds a pixel to each side; give the folder of images"
            )
        settings = replace(settings, area_ranges={area.name: (math.inf, math.inf) for area in rules.area_ranges[1:]})

    for side in sides:
        evidence = Evidence() if side.spells_classes else _evidence(ground_truth, side, images, settings)
        join_classes(ground_truth, side, evidence, is_stated=options.prediction_names is not None)
    settings = replace(settings, class_names=ground_truth.names | settings.names)
    if settings.federated and settings.class_frequencies is None:
        settings = replace(settings, class_frequencies=ground_truth.frequencies)
    return Loaded(settings, images, [_batch(ground_truth, side, images, settings) for side in sides])


def _check_ground_truth(ground_truth: Annotations) -> None:
    sides = ground_truth.boxes[:, 2:] if ground_truth.boxes.shape[1] == 4 else ground_truth.boxes[:, :0]
    ground_truth.refuse(
        ~np.isfinite(ground_truth.boxes).all(1) | (sides < 0).any(1), "the box is not finite, or has a negative side"
    )
    if ground_truth.has_category_ids and ground_truth.names:
        ground_truth.refuse(
            ~np.isin(ground_truth.label, list(ground_truth.names)), "its category_id is not among the 'categories'"
        )


def _agree_on_shape(ground_truth: Annotations, sides: list[Annotations]) -> str:
    """Give all sides the predictions' kind of box, and return its format."""
    widths = {side.boxes.shape[1] for side in sides if len(side.boxes)} or {ground_truth.boxes.shape[1]}
    for side in (ground_truth, *sides):
        if side.boxes.shape[1] == 4 and 8 in widths:
            x, y, width, height = side.boxes.T
            side.boxes = np.stack([x, y, x + width, y, x + width, y + height, x, y + height], 1)
        elif side.boxes.shape[1] == 8 and 8 not in widths:
            corners = side.boxes.reshape(-1, 4, 2)
            side.boxes = np.hstack([corners.min(1), np.ptp(corners, axis=1)])
    return "xyxyxyxy" if 8 in widths else "xywh"


def _evidence(ground_truth: Annotations, side: Annotations, images: list[ImageInfo], settings: Settings) -> Evidence:
    """Match the most confident predictions of some images to their truths, without regard to class."""
    sampled = np.zeros(len(images) + 1, dtype=bool)  # the last is for the objects of image -1
    sampled[: -1 : len(ground_truth.image) // _EVIDENCE_TRUTHS + 1] = True
    true, found = (np.flatnonzero(sampled[objects.image]) for objects in (ground_truth, side))
    found = np.sort(found[np.argsort(-side.columns["scores"][found], kind="stable")[: 5 * len(true)]])
    plain = Settings(settings.box_format, next(iter(settings.rules)), keypoint_sigmas=settings.sigmas)
    state = as_state(_batch(ground_truth, side, images, plain, (found, true)))
    confusions = examine(Job(state, plain, torch.device("cpu")), None, -math.inf, 0.5).confusions
    return Counter((predicted, true) for predicted, true in confusions.labels[confusions.present.all(1)].tolist())


def _batch(
    ground_truth: Annotations,
    side: Annotations,
    images: list[ImageInfo],
    settings: Settings,
    chosen: tuple[np.ndarray, np.ndarray] | None = None,
) -> Batch:
    """The state of all objects in the evaluated images, or of the `chosen` predictions and truths."""
    batch, sizes = read_batch([], [], settings), [image.size for image in images]
    found, true = chosen or (np.flatnonzero(side.image >= 0), np.flatnonzero(ground_truth.image >= 0))
    counts = {}
    for prefix, objects, rows in (("target", ground_truth, true), ("pred", side, found)):
        rows = rows[np.argsort(objects.image[rows], kind="stable")]
        counts[prefix] = np.bincount(objects.image[rows], minlength=len(images))
        for name, values in {"labels": objects.label, "boxes": objects.boxes, **objects.columns}.items():
            batch[f"{prefix}_{name}"] = torch.from_numpy(values.take(rows, axis=0))
        if "segm" in settings.rules:
            masks = encode_masks(objects, rows, objects.image[rows], sizes)
            batch |= {f"{prefix}_mask_changes": masks.changes, f"{prefix}_mask_counts": masks.counts}
    batch["counts"] = torch.from_numpy(np.stack([counts["pred"], counts["target"]], 1)).view(-1)
    if has_integer_ids(images):
        batch["image_id"] = on_host([image.id for image in images])
    if "segm" in settings.rules:
        batch["mask_sizes"] = on_host([size or (0, 0) for size in sizes]).reshape(-1, 2)
        batch["pred_area"] = batch["pred_boxes"][:, 2:].prod(1)
    if settings.federated:
        lists = [(image.negative or [], image.not_exhaustive, image.negative is not None) for image in images]
        batch["listed_counts"] = on_host([(len(neg), len(partial), given) for neg, partial, given in lists]).reshape(
            -1, 3
        )
        batch["neg_category_ids"] = on_host([label for negative, _, _ in lists for label in negative])
        batch["not_exhaustive_category_ids"] = on_host([label for _, partial, _ in lists for label in partial])
    return batch
