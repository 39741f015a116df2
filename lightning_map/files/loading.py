"""From a path of ground truth and paths of predictions to the state that `update` would have built."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from lightning_map.files import datasets
from lightning_map.files.activitynet import keep_subset, warn_of_other_videos
from lightning_map.files.annotations import Annotations, ImageInfo, envelopes, refuse
from lightning_map.files.classes import Evidence, join_classes, warn_of_misspelt_classes
from lightning_map.files.cleaning import check_ground_truth, load_as_yolo_does
from lightning_map.files.descriptions import describe_classes
from lightning_map.files.fitting import SEGMENTS, fit_settings
from lightning_map.files.images import distinct_names, has_integer_ids, join_images
from lightning_map.files.open_images import OpenImages
from lightning_map.files.options import AnyPath, FileOptions
from lightning_map.files.pictures import ImageFiles, scale_to_pixels
from lightning_map.files.readings import settle_box_formats
from lightning_map.files.segmentations import encode_masks
from lightning_map.files.sources import read_ground_truth, read_predictions
from lightning_map.inputs.batch import Batch, Rows
from lightning_map.inputs.columns import Column, on_host
from lightning_map.inputs.fields import Layout
from lightning_map.inputs.image_ids import as_array
from lightning_map.inputs.sides import PerImage
from lightning_map.inputs.state import State
from lightning_map.settings import Settings

_EVIDENCE_OBJECTS = 2000

#: Matches the objects of a state without regard to class, and counts which labels meet.
Witness = Callable[[State, Settings], Evidence]


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    #: `[images]`: their integer ids if all have one, and else their names.
    image_ids: np.ndarray
    #: One for each path of predictions, on the CPU, with the images in the order that breaks ties.
    states: list[State]
    images: list[ImageInfo]
    image_files: ImageFiles
    #: Otherwise all was normalised, and every image has been taken to be a square of `NOMINAL_SIDE`.
    in_pixels: bool

    @cached_property
    def image_paths(self) -> dict[int | str, Path]:
        """By image id, the files that can be found."""
        paths = zip(self.image_ids.tolist(), map(self.image_files.find, self.images), strict=True)
        return {image_id: path for image_id, path in paths if path is not None}


def load(
    truth: AnyPath,
    predictions: list[AnyPath],
    options: FileOptions,
    settings: Settings,
    witness: Witness,
    by_file: bool,
) -> Loaded:
    """The returned settings add what the files say. With `by_file`, the ground truth chooses the protocol."""
    try:
        if settings.scoring.first_protocol.arithmetic == "yolo":
            settings = _with_yolo_sigmas(settings, Path(truth))
        ground_truth = read_ground_truth(Path(truth), options, settings.layout)
        settings = fit_settings(settings, ground_truth, options, by_file)
        rules, open_images = settings.scoring.first_protocol, OpenImages(ground_truth, options)
        sides = [read_predictions(Path(path), options, settings.layout, ground_truth) for path in predictions]
        renamed = describe_classes([ground_truth, *sides], Path(options.names)) if options.names else {}
        if ground_truth.has_segments:
            keep_subset(ground_truth, sides[0], options.split)
            options = replace(options, join_by=options.join_by or "id")  # YouTube's ids may differ only in case
        if rules.arithmetic == "yolo" and ground_truth.is_yolo:
            load_as_yolo_does(ground_truth, rules.name)
        check_ground_truth(ground_truth, settings.layout.target["boxes"].default is None)
        images = _join_or_suggest_split(ground_truth, sides, options)
        image_files = ImageFiles(ground_truth, options.images)
        in_pixels = scale_to_pixels(ground_truth, sides, images, image_files)
    except OSError as error:
        refuse(error.filename or truth, f"cannot be read: {error.strerror}")

    for side in sides if settings.layout.preds["boxes"].default is None else []:
        settle_box_formats(ground_truth, side, side is sides[0] and options.prediction_box_format is None)
    for side in sides if ground_truth.has_segments else []:
        warn_of_other_videos(side, images)
    settings = replace(settings, box_format=_agree_on_shape(ground_truth, sides))
    if not in_pixels:
        if rules.arithmetic == "voc":
            refuse(
                truth, f"has normalised boxes, but {rules.name} adds a pixel to each side; give the folder of images"
            )
        settings = replace(settings, area_ranges={area.name: (math.inf, math.inf) for area in rules.area_ranges[1:]})

    warn_of_misspelt_classes(ground_truth)
    for side in sides:
        evidence = Evidence() if side.spells_classes else witness(*_sample(ground_truth, side, images, settings))
        join_classes(ground_truth, side, evidence, is_stated=options.prediction_names is not None)
    settings = replace(settings, class_names=ground_truth.names | settings.scoring.class_names)
    parents, lists = open_images.by_label(images, renamed, settings.layout)
    settings = replace(settings, class_hierarchy=parents)
    if settings.scoring.class_frequencies is not None and settings.class_frequencies is None:
        settings = replace(settings, class_frequencies=ground_truth.frequencies)
    ids = as_array([image.id or 0 for image in images] if has_integer_ids(images) else [*distinct_names(images)])
    states = [_state(ground_truth, side, images, settings.layout, lists) for side in sides]
    return Loaded(settings, ids, states, images, image_files, in_pixels)


def _with_yolo_sigmas(settings: Settings, truth: Path) -> Settings:
    """Ultralytics gives the keypoints of any skeleton but COCO's equal shares of 1."""
    if "keypoints" in settings.layout.target and settings.keypoint_sigmas is None and datasets.is_config(truth):
        count = datasets.keypoint_count(truth)
        if count and count != settings.layout.target["keypoints"].shape[0]:
            return replace(settings, keypoint_sigmas=[1 / count] * count)
    return settings


def _join_or_suggest_split(
    ground_truth: Annotations, sides: list[Annotations], options: FileOptions
) -> list[ImageInfo]:
    try:
        return join_images(ground_truth, sides, options)
    except ValueError as error:
        splits = (
            datasets.other_splits(ground_truth.path, options.split) if datasets.is_config(ground_truth.path) else {}
        )
        predicted = {image.name.lstrip("0") for image in sides[0].images}
        for split, stems in splits.items():
            is_own = predicted <= {image.name.lstrip("0") for image in ground_truth.images}
            if not is_own and predicted <= {stem.lstrip("0") for stem in stems}:
                raise ValueError(f"{error}. The predictions fit the {split!r} split: give --split {split}") from None
        raise


def _agree_on_shape(ground_truth: Annotations, sides: list[Annotations]) -> str:
    """Give all sides the predictions' kind of box, and return its format."""
    if ground_truth.has_segments:
        return SEGMENTS
    widths = {side.boxes.shape[1] for side in sides if len(side.boxes)} or {ground_truth.boxes.shape[1]}
    for side in (ground_truth, *sides):
        if side.boxes.shape[1] == 4 and 8 in widths:
            x, y, width, height = side.boxes.T
            side.boxes = np.stack([x, y, x + width, y, x + width, y + height, x, y + height], 1)
        elif side.boxes.shape[1] == 8 and 8 not in widths:
            side.boxes = envelopes(side.boxes)
    return "xyxyxyxy" if 8 in widths else "xywh"


def _sample(
    ground_truth: Annotations, side: Annotations, images: list[ImageInfo], settings: Settings
) -> tuple[State, Settings]:
    """The ground truth and the most confident predictions of some images, under plain settings."""
    sampled = np.zeros(len(images) + 1, dtype=bool)  # the last is for the objects of image -1
    sampled[: -1 : len(ground_truth.image) // _EVIDENCE_OBJECTS + 1] = True
    true, found = (np.flatnonzero(sampled[objects.image]) for objects in (ground_truth, side))
    found = np.sort(found[np.argsort(-side.columns["scores"][found], kind="stable")[: 5 * len(true)]])
    plain = Settings(settings.layout.box_format, settings.first_geometry, keypoint_sigmas=settings.keypoint_sigmas)
    return _state(ground_truth, side, images, plain.layout, {}, (found, true)), plain


def _state(
    ground_truth: Annotations,
    side: Annotations,
    images: list[ImageInfo],
    layout: Layout,
    image_fields: dict[str, Column],
    chosen: tuple[np.ndarray, np.ndarray] | None = None,
) -> State:
    """Of all objects in the evaluated images, or of the `chosen` predictions and ground truth.

    `image_fields` are columns that stand in for the `fields` of the images.
    """
    sizes = [image.size for image in images]

    def rows_of(objects: Annotations, rows: np.ndarray) -> Rows:
        rows = rows[np.argsort(objects.image[rows], kind="stable")]
        given = {"labels": objects.label, "boxes": objects.boxes, **objects.columns}
        columns: dict[str, Column] = {key: torch.from_numpy(values.take(rows, axis=0)) for key, values in given.items()}
        if "masks" in layout.target:
            columns["masks"] = encode_masks(objects, rows, objects.image[rows], sizes)
            columns["result_area"] = torch.from_numpy(objects.boxes[rows, 2:].prod(1))
        return Rows(np.bincount(objects.image[rows], minlength=len(images)).tolist(), columns)

    found, true = chosen or (np.flatnonzero(side.image >= 0), np.flatnonzero(ground_truth.image >= 0))
    target, preds = rows_of(ground_truth, true), rows_of(side, found)
    described = dict(image_fields)
    if "masks" in layout.target:
        described["mask_sizes"] = on_host([size or (0, 0) for size in sizes]).reshape(-1, 2)
    if unread := layout.image.keys() - described.keys():
        listed = PerImage("target", [{"image_id": 0} | image.fields for image in images], layout.image_keys)
        described |= {key: column for key in unread if (column := layout.image[key].read(listed, listed)) is not None}
    return State(layout, [Batch(preds, target, described, [])], may_be_padded=False)
