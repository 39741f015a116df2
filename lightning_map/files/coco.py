"""COCO and LVIS JSON: annotation files, and results as a list or in an annotation file's layout."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, count
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, refuse, to_xywh
from lightning_map.files.disk import read_text, steps_of_reading, suffix_of
from lightning_map.files.formats import refuse_foreign_json, refuse_format
from lightning_map.files.json_text import NOT_FINITE, decode, line_at
from lightning_map.inputs.fields import Field, Layout

_Integer = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_CLASS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")
_Box = tuple[float, float, float, float]
_Corners = tuple[float, float, float, float, float, float, float, float]
_NO_BOX = (math.nan,) * 4


class _Image(msgspec.Struct):
    id: int | str
    file_name: str | None = None
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None
    neg_category_ids: list[_Integer] | None = None
    not_exhaustive_category_ids: list[_Integer] | None = None


class _Category(msgspec.Struct):
    id: _Integer
    name: str | int | None = None
    frequency: str | None = None


class _RawRecords(msgspec.Struct):
    annotations: list[msgspec.Raw] = []


def read_coco(path: Path, is_truth: bool, layout: Layout, box_format: str | None = None) -> Annotations:
    """Reads the fields that the `layout` asks for."""
    with steps_of_reading(path, 3) as step:
        annotations = _read(path, is_truth, layout.target if is_truth else layout.preds, step)
    if annotations.boxes.shape[1] == 4:
        annotations.boxes = to_xywh(annotations.boxes, box_format or "xywh")
        annotations.assumed_format = None if box_format else "xywh"
    if annotations.lists_all_images and (is_orphan := annotations.image < 0).any():
        first, problem = annotations.locate(int(is_orphan.argmax())), "image_id is not among the file's 'images'"
        if is_orphan.all() or not is_truth:
            refuse(first, f"its {problem}")
        message = f"{is_orphan.sum():,} annotation(s) whose {problem} are left out, as in pycocotools: see {first}."
        warnings.warn(message, stacklevel=2)
        annotations.keep(~is_orphan)
    return annotations


def _read(path: Path, is_truth: bool, wanted: dict[str, Field], step: Callable[[], object]) -> Annotations:
    data = _read_json(path)
    step()
    refuse_foreign_json(path, data)
    is_list = re.match(r"\s*\[", data) is not None
    if is_list and is_truth:
        if '"image_id"' not in data and re.search(r"\w", data):
            refuse_format(path, "is a JSON list of no known format")
        refuse(path, "is a list, as results are, but the ground truth needs 'images' and 'annotations'. It comes first")
    is_oriented = is_list and '"poly"' in data[:2000] and '"bbox"' not in data[:2000]  # as `yolo obb val` saves them
    record = _record_type(is_truth, wanted, is_oriented)
    whole = msgspec.defstruct(
        "File",
        [("images", list[dict[str, Any]]), ("annotations", list[record], []), ("categories", list[_Category], [])],  # type: ignore[valid-type]
    )
    content = decode(path, data, list[record] if is_list else whole, partial(_locate_invalid, path))  # type: ignore[valid-type]
    records = content if is_list else content.annotations
    step()

    def column(name: str, dtype: type) -> np.ndarray:
        return np.fromiter(map(attrgetter(name), records), dtype, len(records))

    def locate(index: int) -> str:
        return _locate(path, NOT_FINITE.sub("null", _read_json(path)).encode(), index)

    position: defaultdict[int | str, int] = defaultdict(count().__next__)
    image = np.fromiter(map(position.__getitem__, map(attrgetter("image_id"), records)), np.int64, len(records))
    if is_list:
        images = list(map(ImageInfo, position))
        if records and records[0].file_name:  # Ultralytics adds it, and its ids need not be the ground truth's
            for info, first in zip(images, np.unique(image, return_index=True)[1].tolist(), strict=True):
                info.file = records[first].file_name
                info.stem = _stem(info.file)
    # An id is the same as a number and as text.
    by_id = {str(info.id): info for info in images} if is_list else _listed_images(path, content.images)
    images, index_of = list(by_id.values()), {key: index for index, key in enumerate(by_id)}
    image = np.array([index_of.get(str(key), -1) for key in position], dtype=np.int64)[image]

    categories = [] if is_list else content.categories
    width = 8 if is_oriented else 4
    boxes: Iterable[Sequence[float]] = map(attrgetter("poly" if is_oriented else "bbox"), records)
    if wanted["boxes"].default is not None and not is_oriented:
        boxes = [box if box and len(box) == 4 else _NO_BOX for box in boxes]
    annotations = Annotations(
        path,
        images,
        image,
        column("category_id", np.int64),
        {category.id: str(category.id if category.name is None else category.name) for category in categories},
        np.fromiter(chain.from_iterable(boxes), np.float64, width * len(records)).reshape(-1, width),
        locate,
        lists_all_images=not is_list,
        has_category_ids=True,
        is_results_list=not (is_truth or categories),
        frequencies={
            category.id: category.frequency for category in categories if category.frequency in ("r", "c", "f")
        },
    )
    if is_truth:
        annotations.protocol = "lvis" if any("neg_category_ids" in info.fields for info in images) else None
        annotations.columns["area"] = np.nan_to_num(column("area", np.float64))
        annotations.columns |= {"iscrowd": column("iscrowd", bool), "difficult": column("ignore", bool)}
    else:
        annotations.columns["scores"] = column("score", np.float64)
    if "masks" in wanted:
        annotations.masks = list(map(attrgetter("segmentation"), records))
    if "keypoints" in wanted:
        keypoint_count = wanted["keypoints"].shape[0]
        points = list(map(attrgetter("keypoints"), records))
        problem = f"'keypoints' must be {keypoint_count} x 3 numbers; another skeleton needs its own sigmas"
        annotations.refuse(np.fromiter(map(len, points), np.int64) != 3 * keypoint_count, problem)
        flat = np.fromiter(chain.from_iterable(points), np.float64, 3 * keypoint_count * len(points))
        annotations.columns["keypoints"] = flat.reshape(-1, keypoint_count, 3)
    return annotations


def _record_type(is_truth: bool, wanted: dict[str, Field], is_oriented: bool) -> Any:
    """A type with just the fields that are needed, so that the decoder skips the rest."""
    fields: list[Any] = [("image_id", int | str), ("category_id", _Integer)]
    if is_oriented:
        fields.append(("poly", _Corners))
    elif wanted["boxes"].default is None:
        fields.append(("bbox", _Box))
    else:
        fields.append(("bbox", list[float] | None, None))
    if is_truth:
        fields += [("area", float | None, None), ("iscrowd", bool | int | None, 0), ("ignore", bool | int | None, 0)]
    else:
        fields += [("score", float), ("file_name", str | None, None)]
    if "masks" in wanted:
        fields.append(("segmentation", list[list[float] | float] | dict[str, Any]))
    if "keypoints" in wanted:
        fields.append(("keypoints", list[float]))
    return msgspec.defstruct("Record", fields, kw_only=True, gc=False)


def _listed_images(path: Path, entries: list[dict[str, Any]]) -> dict[str, ImageInfo]:
    """By id. An image may be listed twice, but two images cannot share an id."""
    try:
        images = msgspec.convert(entries, list[_Image], strict=False)
    except msgspec.ValidationError as error:
        refuse(path, str(error).replace("`$", "`$.images"))
    by_id: dict[str, ImageInfo] = {}
    for image, entry in zip(images, entries, strict=True):
        size = (image.height, image.width) if image.height and image.width else None
        lists = {key: labels for key in _CLASS_LISTS if (labels := getattr(image, key)) is not None}
        file = image.file_name or image.coco_url
        first = by_id.setdefault(str(image.id), ImageInfo(image.id, _stem(file), size, lists, file, entry))
        if (first.file, first.size) != (file, size):
            refuse(path, f"lists the image id {image.id!r} more than once, with different files or sizes")
    return by_id


def _read_json(path: Path) -> str:
    """JSON Lines become a list, with each record on the line that it had."""
    text = read_text(path)
    start = text[:1_000_000].lstrip()
    first = start[: start.find("\n") + 1].rstrip()
    has_lines = first[:1] + first[-1:] == "{}" and '"image_id"' in first and '"images"' not in first
    if has_lines or (suffix_of(path) in (".jsonl", ".ndjson") and not start.startswith("[")):
        return "[" + re.sub(r"\}(?=[ \t]*[\r\n]\s*\{)", "},", text) + "]"
    return text


def _stem(file_name: str | None) -> str | None:
    return PureWindowsPath(file_name).stem if file_name else None  # which splits at both kinds of slash


def _locate_invalid(path: Path, text: str, complaint: str) -> object:
    if "missing required field `images`" in complaint:
        refuse_format(path, "has no 'images', so it is not a COCO file; for LabelMe files, name their folder")
    record = re.search(r"`\$(?:\.annotations)?\[(\d+)\]", complaint)
    return _locate(path, text.encode(), int(record[1])) if record else path


def _locate(path: Path, data: bytes, index: int) -> str:
    try:
        content = msgspec.json.decode(data, type=list[msgspec.Raw] | _RawRecords)
    except (msgspec.DecodeError, RecursionError):
        return f"{path}, record {index + 1}"
    record = (content if isinstance(content, list) else content.annotations)[index]
    return f"{path}, line {line_at(data, data.find(bytes(record)))}, record {index + 1}"
