"""What Open Images has beside its boxes: the class hierarchy, and the labels that were verified for each image."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_map.files.annotations import Annotations, ImageInfo, refuse
from lightning_map.files.box_tables import IMAGE_COLUMNS, LABEL_COLUMNS, SCORE_COLUMNS, distinct, named_images
from lightning_map.files.disk import read_text
from lightning_map.files.images import find_by_id
from lightning_map.files.json_text import decode
from lightning_map.files.options import AnyPath, FileOptions
from lightning_map.files.tables import Table, plain_names
from lightning_map.inputs.columns import Column, Ragged
from lightning_map.inputs.fields import Layout
from lightning_map.protocols.hierarchy import links_in

_SAMPLED_IMAGES = 200
_NONE = np.empty(0, dtype=np.int64)


def takes_image_labels(layout: Layout) -> bool:
    return "pos_category_ids" in layout.image


class OpenImages:
    """Reads what the options name, if anything, and adds to the ground truth the images and classes it brings."""

    def __init__(self, ground_truth: Annotations, options: FileOptions) -> None:
        self.ground_truth = ground_truth
        self.labels = None if options.image_labels is None else _read_labels(Path(options.image_labels), ground_truth)
        self.hierarchy = None if options.class_hierarchy is None else _read_hierarchy(options.class_hierarchy)
        if self.hierarchy is not None:
            self.hierarchy.add_classes_to(ground_truth)

    def by_label(
        self, images: list[ImageInfo], renamed: dict[str, str], layout: Layout
    ) -> tuple[dict[int, list[int]] | None, dict[str, Column]]:
        """Once classes are joined, and some `renamed`: each label's parents, and the fields of the `images`."""
        label_of = _labels_by_name(self.ground_truth)
        label_of |= {name: label_of[shown] for name, shown in renamed.items() if shown in label_of}
        parents = None if self.hierarchy is None else self.hierarchy.by_label(label_of)
        if parents:
            _warn_if_expanded(self.ground_truth, parents)
        if self.labels is not None:
            return parents, self.labels.as_fields(images, label_of)
        if not takes_image_labels(layout) or any(image.fields for image in images):
            return parents, {}
        warnings.warn(
            "Without --image-labels, only classes with a box in an image can have false positives there, so mAP is "
            "higher than the official Open Images value.",
            stacklevel=2,
        )
        # Empty lists change nothing, but spare the metric's warning, which speaks of targets.
        return parents, _as_lists(_NONE, _NONE, _NONE, len(images))


@dataclass(frozen=True)
class _ImageLabels:
    """`n` statements that a class is in an image, or is not."""

    #: `[n]` indices into `images`, which are the ground truth's own.
    image: np.ndarray
    images: list[ImageInfo]
    #: `[n]` indices into `classes`, which are as the file spells them.
    label: np.ndarray
    classes: list[str]
    #: `[n]`
    is_positive: np.ndarray
    path: Path

    def as_fields(self, evaluated: list[ImageInfo], label_of: dict[str, int]) -> dict[str, Column]:
        """The targets' lists of labels. A class that nothing else names can change nothing, and is left out."""
        is_known = np.array([name in label_of for name in self.classes], dtype=bool)
        if not is_known.any():
            examples = f"{self.classes[:3]} here, {list(label_of)[:3]} there"
            refuse(self.path, f"has no class in common with the boxes: {examples}")
        position = {id(info): index for index, info in enumerate(evaluated)}
        image = np.array([position.get(id(info), -1) for info in self.images], dtype=np.int64)[self.image]
        label = np.array([label_of.get(name, 0) for name in self.classes], dtype=np.int64)[self.label]
        is_kept = is_known[self.label] & (image >= 0)
        return _as_lists(image[is_kept], label[is_kept], self.is_positive[is_kept], len(evaluated))


def _as_lists(image: np.ndarray, label: np.ndarray, is_positive: np.ndarray, image_count: int) -> dict[str, Column]:
    """From `[n]` each, the fields that a target's positive and negative labels would give."""
    order = np.argsort(image, kind="stable")
    fields: dict[str, Column] = {"lists_labels": torch.ones(image_count, dtype=torch.bool)}
    for key, sign in (("pos_category_ids", True), ("neg_category_ids", False)):
        rows = order[is_positive[order] == sign]
        counts = np.bincount(image[rows], minlength=image_count)
        fields[key] = Ragged(torch.from_numpy(label[rows]), torch.from_numpy(counts))
    return fields


def _read_labels(path: Path, ground_truth: Annotations) -> _ImageLabels:
    """Images that have labels but no box are added to the ground truth, unless it lists all of its own."""
    table = Table(path, lambda row: not set(plain_names(row)).isdisjoint(LABEL_COLUMNS))
    if "xmin" in plain_names(table.header):
        refuse(path, "has boxes, but image labels have just an ImageID, a LabelName and a Confidence")
    texts = table.find(IMAGE_COLUMNS, "the image, such as ImageID") + table.find(LABEL_COLUMNS, "the LabelName")
    words, values = table.columns(texts, table.find(SCORE_COLUMNS, "the Confidence, which is 1 or 0"))
    (image, files), (label, classes) = (distinct(*own) for own in words)
    for is_bad, problem in (
        (~np.isin(values[:, 0], (0, 1)), "the confidence must be 1 or 0; labels that a machine gave are not verified"),
        (np.array([not file for file in files], dtype=bool)[image], "names no image"),
        (np.array([not name for name in classes], dtype=bool)[label], "has no class"),
    ):
        if is_bad.any():
            refuse(table.locate(int(is_bad.argmax())), problem)

    own = named_images(table.header[texts[0]], files)
    found = find_by_id(own, ground_truth.images)
    if not (found >= 0).any():
        refuse(path, f"has no image in common with {ground_truth.path}")
    images = [ground_truth.images[index] if index >= 0 else info for info, index in zip(own, found, strict=True)]
    if not ground_truth.lists_all_images:
        ground_truth.images += [info for info, index in zip(own, found, strict=True) if index == -1]
    return _ImageLabels(image, images, label, classes, values[:, 0] == 1, path)


@dataclass(frozen=True)
class _Hierarchy:
    #: Of every class that it has, as it spells them.
    parents: dict[str, list[str]]
    #: Its file, or else the argument's name.
    source: object

    def add_classes_to(self, ground_truth: Annotations) -> None:
        """Name the ancestors that have no box of their own, so that they can be given their descendants'."""
        names, known = ground_truth.names, _labels_by_name(ground_truth)
        if not names:
            refuse(ground_truth.path, "has only class numbers; with a hierarchy, give the class list as the names")
        if known.keys().isdisjoint(self.parents):
            examples = f"{list(self.parents)[:3]} here, {list(names.values())[:3]} there"
            refuse(self.source, f"has no class in common with {ground_truth.path}: {examples}")
        ground_truth.names = names | dict(enumerate(sorted(self.parents.keys() - known), max(known.values()) + 1))

    def by_label(self, label_of: dict[str, int]) -> dict[int, list[int]]:
        return {label_of[name]: [label_of[parent] for parent in parents] for name, parents in self.parents.items()}


def _read_hierarchy(given: AnyPath | Mapping[Any, Any]) -> _Hierarchy:
    """A JSON file of what `class_hierarchy` may be, or that itself."""
    source: object = "`class_hierarchy`"
    if not isinstance(given, Mapping):
        source = path = Path(given)
        given = decode(path, read_text(path), dict[str, Any])
    parents: dict[str, list[str]] = {}
    try:
        for child, parent in links_in(given):
            parents.setdefault(str(child), []).append(str(parent))
            parents.setdefault(str(parent), [])
    except ValueError as error:
        refuse(source, str(error))
    return _Hierarchy(parents, source)


def _labels_by_name(ground_truth: Annotations) -> dict[str, int]:
    """Where the boxes' file numbers its classes, the other files may give a class by its name or by its number."""
    numbers = [] if ground_truth.spells_classes else [*ground_truth.names, *np.unique(ground_truth.label).tolist()]
    return {name: label for label, name in [*((n, str(n)) for n in numbers), *ground_truth.names.items()]}


def _warn_if_expanded(ground_truth: Annotations, parents: dict[int, list[int]]) -> None:
    """The challenge's files come in two forms, and the one that already has the ancestors would get them twice."""
    rows = np.flatnonzero(np.isin(ground_truth.image, np.unique(ground_truth.image)[-_SAMPLED_IMAGES:]))
    columns = ground_truth.image[rows], ground_truth.label[rows], ground_truth.boxes[rows]
    boxes = {(image, label, tuple(box)) for image, label, box in zip(*(own.tolist() for own in columns), strict=True)}
    implied = {(image, parent, box) for image, label, box in boxes for parent in parents.get(label, ())}
    if implied and implied <= boxes:
        warnings.warn(
            f"{ground_truth.path} already repeats its boxes for their parent classes, and the hierarchy repeats them "
            "again, which lowers mAP. With expanded files, leave out --class-hierarchy.",
            stacklevel=2,
        )
