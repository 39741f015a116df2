"""COCO and LVIS JSON: annotation files, and results as a list or in an annotation file's layout."""

import codecs
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, refuse
from lightning_map.files.disk import read_bytes
from lightning_map.inputs.fields import Field, Layout

_Integer = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_CLASS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")
_Box = tuple[float, float, float, float]
_NO_BOX = (math.nan,) * 4


class _Image(msgspec.Struct):
    id: _Integer | str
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


def read_coco(path: Path, is_truth: bool, layout: Layout) -> Annotations:
    """Reads the fields that the `layout` asks for."""
    wanted = layout.target if is_truth else layout.preds
    data = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    record = _record_type(is_truth, wanted)
    whole = msgspec.defstruct(
        "File",
        [("images", list[_Image]), ("annotations", list[record], []), ("categories", list[_Category], [])],  # type: ignore[valid-type]
    )
    is_list = re.match(rb"\s*\[", data) is not None
    if is_list and is_truth:
        refuse(path, "is a list, as results are, but the ground truth needs 'images' and 'annotations'. It comes first")
    content = _decode(path, data, list[record] if is_list else whole)  # type: ignore[valid-type]
    records = content if is_list else content.annotations

    def column(name: str, dtype: type) -> np.ndarray:
        return np.fromiter(map(attrgetter(name), records), dtype, len(records))

    def locate(index: int) -> str:
        return _locate(path, read_bytes(path).removeprefix(codecs.BOM_UTF8), index)

    # Numbers the images as they first appear, after any that the file lists.
    images = [] if is_list else list(map(_info, content.images))
    position: defaultdict[int | str | None, int] = defaultdict(count(len(images)).__next__)
    position.update({image.id: index for index, image in enumerate(images)})
    if len(position) < len(images):
        repeated = next(image.id for index, image in enumerate(images) if position[image.id] != index)
        refuse(path, f"lists the image id {repeated!r} more than once")
    image = np.fromiter(map(position.__getitem__, map(attrgetter("image_id"), records)), np.int64, len(records))
    if is_list:
        images = list(map(ImageInfo, position))
        if records and records[0].file_name:  # Ultralytics adds it, and its ids need not be the ground truth's
            for info, first in zip(images, np.unique(image, return_index=True)[1].tolist(), strict=True):
                info.stem = _stem(records[first].file_name)
    elif len(position) > len(images):
        index = int((image >= len(images)).argmax())
        refuse(locate(index), f"image_id {records[index].image_id!r} is not among the file's 'images'")

    categories = [] if is_list else content.categories
    boxes: Iterable[Sequence[float]] = map(attrgetter("bbox"), records)
    if wanted["boxes"].default is not None:
        boxes = [box if box and len(box) == 4 else _NO_BOX for box in boxes]
    annotations = Annotations(
        path,
        images,
        image,
        column("category_id", np.int64),
        {category.id: str(category.id if category.name is None else category.name) for category in categories},
        np.fromiter(chain.from_iterable(boxes), np.float64, 4 * len(records)).reshape(-1, 4),
        locate,
        lists_all_images=not is_list,
        has_category_ids=True,
        is_results_list=not (is_truth or categories),
        frequencies={
            category.id: category.frequency for category in categories if category.frequency in ("r", "c", "f")
        },
    )
    if is_truth:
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


def _record_type(is_truth: bool, wanted: dict[str, Field]) -> Any:
    """A type with just the fields that are needed, so that the decoder skips the rest."""
    fields: list[Any] = [("image_id", _Integer | str), ("category_id", _Integer)]
    if wanted["boxes"].default is None:
        fields.append(("bbox", _Box))
    else:
        fields.append(("bbox", list[float] | None, None))
    if is_truth:
        fields += [("area", float | None, None), ("iscrowd", bool | int | None, 0), ("ignore", bool | int | None, 0)]
    else:
        fields += [("score", float), ("file_name", str | None, None)]
    if "masks" in wanted:
        fields.append(("segmentation", list[list[float]] | dict[str, Any]))
    if "keypoints" in wanted:
        fields.append(("keypoints", list[float]))
    return msgspec.defstruct("Record", fields, kw_only=True, gc=False)


def _info(image: _Image) -> ImageInfo:
    size = (image.height, image.width) if image.height and image.width else None
    lists = {key: labels for key in _CLASS_LISTS if (labels := getattr(image, key)) is not None}
    return ImageInfo(image.id, _stem(image.file_name or image.coco_url), size, lists)


def _stem(file_name: str | None) -> str | None:
    return PureWindowsPath(file_name).stem if file_name else None  # which splits at both kinds of slash


def _decode(path: Path, data: bytes, expected: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=expected, strict=False)
    except msgspec.ValidationError as error:
        record = re.search(r"`\$(?:\.annotations)?\[(\d+)\]", str(error))
        refuse(_locate(path, data, int(record[1])) if record else path, str(error))
    except msgspec.DecodeError as error:
        byte = re.search(r"byte (\d+)", str(error))
        offset = int(byte[1]) if byte else len(data)
        is_not_finite = data[offset : offset + 8].startswith((b"NaN", b"Infinity"))
        problem = "has NaN or Infinity, which JSON cannot hold; the model may have diverged" if is_not_finite else error
        refuse(f"{path}, line {_line_at(data, offset)}", str(problem))
    except RecursionError:
        refuse(path, "is nested more deeply than the limit of about 1,000 levels")
    except UnicodeDecodeError:
        refuse(path, "is not UTF-8 text; save it as UTF-8")


def _locate(path: Path, data: bytes, index: int) -> str:
    try:
        content = msgspec.json.decode(data, type=list[msgspec.Raw] | _RawRecords)
    except (msgspec.DecodeError, RecursionError):
        return f"{path}, record {index + 1}"
    record = (content if isinstance(content, list) else content.annotations)[index]
    return f"{path}, line {_line_at(data, data.find(bytes(record)))}, record {index + 1}"


def _line_at(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1
