"""Text formats: YOLO and plain lines for each image, DOTA labels, and the devkits' files for each class."""

import re
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

import numpy as np

from lightning_map.files.annotations import (
    Annotations,
    ImageInfo,
    is_normalised,
    numbered,
    refuse,
    share_inside,
    to_xywh,
)
from lightning_map.files.formats import refuse_foreign_line
from lightning_map.files.lines import Lines, is_number
from lightning_map.files.readings import refuse_inverted
from lightning_map.files.yolo import Hints, read_yolo, refuse_track_ids

PER_CLASS_NAME = re.compile(r"(?:comp\d\S*?_det_[a-z]+|task[12])_(.+)", re.IGNORECASE)
_DOTA_HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_DIFFICULT = re.compile(r"\s+difficult\s*$", re.IGNORECASE)
_ENOUGH_BOXES = 20  # to tell one layout from another


def read_per_image(
    folder: Path, files: list[Path], is_truth: bool, kind: str | None, box_format: str | None, hints: Hints
) -> Annotations:
    """`kind` is `"yolo"`, `"text"`, or `None` to tell them apart by their values."""
    lines, columns = Lines(files), {}
    names: dict[int, str] = {}
    width = 4 if is_truth else 5
    table = lines.all_numbers(1 + width)
    if table is not None:
        label, values = lines.class_numbers(table[:, 0]), table[:, 1:]
    else:
        refuse_foreign_line(lines.locate(0), lines.texts[0])
        if kind != "text" and _has_longer_yolo_lines(lines, 1 + width):
            return read_yolo(folder, lines, is_truth, hints)
        if is_truth:
            columns["difficult"] = np.array([_DIFFICULT.search(text) is not None for text in lines.texts])
            lines.texts = [_DIFFICULT.sub("", text) for text in lines.texts]
        label, names, values = _classes_and_values(lines, width)

    if is_truth:
        boxes, normalised = values, kind == "yolo" or is_normalised(values)
        may_be_plain = kind == "text" or (kind is None and (bool(names) or len(values) >= _ENOUGH_BOXES))
    else:
        score_last = kind == "yolo" or (kind is None and _has_score_last(folder, values, bool(names), box_format))
        boxes, columns["scores"] = (values[:, :4], values[:, 4]) if score_last else (values[:, 1:], values[:, 0])
        normalised, may_be_plain = score_last or is_normalised(boxes), not score_last
    is_stated = box_format is not None
    if normalised and not (may_be_plain and box_format and _fits(boxes, box_format)):
        box_format = "cxcywh"  # the format given may be meant for the other side, in pixels
    boxes = to_xywh(boxes, box_format or "xyxy")

    images = [ImageInfo(stem=path.stem, file=str(path)) for path in files]
    side = Annotations(folder, images, lines.file, label, names, boxes, lines.locate, columns)
    side.normalised, side.spells_classes = normalised, bool(names)
    side.is_yolo = normalised and box_format == "cxcywh" and kind != "text" and not names
    if not is_stated and (not normalised or (may_be_plain and (kind == "text" or bool(names) or not is_truth))):
        side.assumed_format = box_format or "xyxy"
    if not normalised and (is_truth or is_stated):
        refuse_inverted(side, box_format or "xyxy")
    if not is_truth and not may_be_plain:
        refuse_track_ids(side)
    if normalised and kind != "yolo" and len(boxes) >= _ENOUGH_BOXES and share_inside(boxes) < 0.6:
        refuse(folder, f"has normalised boxes, but read as {box_format}, many leave the image; set the box format")
    return side


def _has_longer_yolo_lines(lines: Lines, length: int) -> bool:
    """Whether the lines are of numbers alone, and some have more than a box."""
    if not all(map(is_number, lines.texts[0].split())):
        return False
    longer = next((words for words in map(str.split, lines.texts) if len(words) > length), None)
    return longer is not None and all(map(is_number, longer))


def _classes_and_values(lines: Lines, width: int) -> tuple[np.ndarray, dict[int, str], np.ndarray]:
    layout = "a class and four coordinates" if width == 4 else "a class, four coordinates and a confidence"
    hint = "" if width == 4 else ", which YOLO saves with --save-conf or save_conf=True"
    words, values = lines.named_numbers(width, layout + hint)
    label, names = numbered(words)
    for number, name in names.items():
        first, *rest = name.split()
        if rest and is_number(rest[-1]) and (is_number(first) or not rest[-1].isdigit()):
            lines.refuse(int((label == number).argmax()), f"too many values: expected {layout}")
    numeric = np.array(list(map(is_number, names.values())))
    if numeric.all():
        return lines.class_numbers(np.array(words, dtype=np.float64)), {}, values
    return label, names, values


def _fits(boxes: np.ndarray, box_format: str) -> bool:
    """Whether normalised boxes make as much sense in `box_format` as they do as centre and size."""
    given, centred = to_xywh(boxes, box_format), to_xywh(boxes, "cxcywh")
    return not len(boxes) or share_inside(given) >= share_inside(centred)


def _has_score_last(folder: Path, values: np.ndarray, has_names: bool, box_format: str | None) -> bool:
    """Whether five values are YOLO's box and score, not a score and a box."""
    if not len(values) or not is_normalised(values[:, :4]):
        if len(values) and (np.abs(values[:, 4]) <= 1).all() and (values[:, 0] > 1).any():
            refuse(folder, "seems to have boxes in pixels with the confidence last; it must follow the class")
        return False
    as_yolo = share_inside(to_xywh(values[:, :4], "cxcywh"))
    as_plain = max(share_inside(to_xywh(values[:, 1:], layout)) for layout in ("cxcywh", box_format or "cxcywh"))
    if has_names:  # which YOLO never writes
        return as_yolo > as_plain + 0.2
    if as_plain <= as_yolo + 0.05:
        return True
    if box_format == "cxcywh" or (len(values) >= _ENOUGH_BOXES and as_plain > 0.95 and as_yolo < 0.8):
        return False
    refuse(folder, "may have the confidence last or first; set the prediction format to 'yolo' or 'text'")


def is_dota(text: str) -> bool:
    """Whether a file's text starts as a DOTA label file does."""
    first = text.lstrip().partition("\n")[0]
    words = first.split()
    return bool(_DOTA_HEADER.match(first)) or (len(words) > 8 and is_number(words[0]) and not is_number(words[8]))


def read_dota(folder: Path, files: list[Path]) -> Annotations:
    lines = Lines(files, lambda text: text.strip() and not _DOTA_HEADER.match(text))
    rows = [text.split() for text in lines.texts]
    rows = [row if len(row) > 9 and is_number(row[-1]) else [*row, "0"] for row in rows]
    expected = "eight coordinates, a class, and 0 or 1 for difficult"
    values = lines.numbers([[*row[:8], row[-1]] if len(row) > 9 else [] for row in rows], 9, expected)
    label, names = numbered([" ".join(row[8:-1]) for row in rows])
    images, columns = [ImageInfo(stem=path.stem) for path in files], {"difficult": values[:, 8] != 0}
    return Annotations(
        folder, images, lines.file, label, names, values[:, :8], lines.locate, columns, spells_classes=True
    )


def read_per_class(folder: Path, files: list[Path]) -> Annotations:
    """Each line is an image, a score, and either VOC's two corners or DOTA's four."""
    lines = Lines(files)
    first = lines.texts[0].split() if lines.texts else []
    is_rotated = len(first) > 9 and all(map(is_number, first[-9:]))
    expected = f"an image, a confidence and {'eight' if is_rotated else 'four'} coordinates"
    stems, values = lines.named_numbers(9 if is_rotated else 5, expected)
    position = {stem: index for index, stem in enumerate(_image_order(stems, lines.file))}
    image = np.fromiter(map(position.__getitem__, stems), np.int64, len(stems))
    of_file, names = numbered([match[1] if (match := PER_CLASS_NAME.fullmatch(p.stem)) else p.stem for p in files])
    if len(names) < len(files):
        twice = [path.name for path, label in zip(files, of_file, strict=True) if (of_file == label).sum() > 1]
        refuse(folder, f"has several files for one class, such as {twice[0]}; keep one set of results in the folder")
    boxes = values[:, 1:] if is_rotated else to_xywh(values[:, 1:], "xyxy")
    images = [ImageInfo(stem=stem) for stem in position]
    side = Annotations(folder, images, image, of_file[lines.file], names, boxes, lines.locate, {"scores": values[:, 0]})
    side.spells_classes = side.orders_images = True
    return side


def _image_order(stems: list[str], file: np.ndarray) -> list[str]:
    """An order of the images that agrees with every file's, if there is one: the devkits break ties by line."""
    graph: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(stems, ()))
    for (own_file, stem), (next_file, next_stem) in pairwise(dict.fromkeys(zip(file.tolist(), stems, strict=True))):
        if own_file == next_file:
            graph.add(next_stem, stem)
    try:
        return list(graph.static_order())
    except CycleError:
        return sorted(set(stems))
