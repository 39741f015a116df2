"""Tables with a row for each box, such as DeepForest's, Open Images' and TensorFlow's."""

import re
from pathlib import Path

import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, is_normalised, numbered, refuse, stem_of, to_xywh
from lightning_map.files.disk import steps_of_reading
from lightning_map.files.formats import refuse_format
from lightning_map.files.lines import is_number
from lightning_map.files.tables import Table

_IMAGE = ("imagepath", "filename", "filepath", "imagename", "image", "file", "path", "imageid")
_LABEL = ("label", "labelname", "classname", "class", "categoryname", "category", "name", "classid", "categoryid")
_SCORE = ("score", "confidence", "conf", "scores")
_FLAGS = {"iscrowd": ("iscrowd", "isgroupof"), "difficult": ("difficult",)}
_BOXES = {
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"): "xywh",
    **{
        (*near, *sides): name
        for sides in (("w", "h"), ("width", "height"))
        for near, name in (
            (("xcenter", "ycenter"), "cxcywh"),
            (("cx", "cy"), "cxcywh"),
            (("xmin", "ymin"), "xywh"),
            (("left", "top"), "xywh"),
            (("x", "y"), "xywh"),
        )
    },
}
_TRUE, _FALSE = ("1", "1.0", "true", "yes"), ("", "0", "0.0", "-1", "false", "no")


def read_box_table(path: Path, is_truth: bool, box_format: str | None) -> Annotations:
    """`box_format` is for columns called `x` and `y`, which may be a corner or the centre."""
    with steps_of_reading(path, 2) as step:
        table = Table(path, lambda row: _box_columns(row) is not None)
        step()
        header, box = _plain(table.header), _box_columns(table.header)
        where = f"{path}, line {table.header_line}"
        if box is None:
            refuse_format(
                where, f"has no header with columns such as xmin, ymin, xmax and ymax; got {table.header[:12]}"
            )

        def column(names: tuple[str, ...], meaning: str = "") -> list[int]:
            name = next((name for name in names if name in header), None)
            if name is None and meaning:
                refuse(where, f"has no column for {meaning}; its columns are {table.header}")
            if name is not None and header.count(name) > 1:
                refuse(where, f"has two columns called {table.header[header.index(name)]!r}")
            return [] if name is None else [header.index(name)]

        flags = {key: found[0] for key, names in _FLAGS.items() if is_truth and (found := column(names))}
        texts = column(_IMAGE, "the image, such as image_path") + column(_LABEL, "the class, such as label")
        numbers = [index for name in box for index in column((name,))]
        numbers += [] if is_truth else column(_SCORE, "the confidence, such as score")
        sides = () if "width" in box else ("height", "width")
        sizes = column(("imageheight", *sides[:1])) + column(("imagewidth", *sides[1:]))
        words, values = table.columns(texts + list(flags.values()), numbers + sizes)

    (image, files), (label, classes) = (_distinct(*own) for own in words[:2])
    is_id = header[texts[0]] == "imageid" and all(re.fullmatch(r"0|[1-9]\d{0,17}", file) for file in files)
    images = [ImageInfo(int(file)) if is_id else ImageInfo(stem=stem_of(file), file=file) for file in files]
    if len(sizes) == 2:
        stated = np.zeros((len(images), 2))
        stated[image] = values[:, -2:]
        for info, (height, width) in zip(images, stated.tolist(), strict=True):
            info.size = (height, width) if height > 0 and width > 0 else None
    is_open = box[0] == "x"
    read_as = (box_format if is_open else None) or _BOXES[box]
    side = Annotations(path, images, image, label, {}, to_xywh(values[:, :4], read_as), table.locate)
    side.assumed_format = read_as if is_open and not box_format else None
    if "" in files:
        side.refuse(image == files.index(""), "names no image")
    for key, (codes, distinct) in zip(flags, words[2:], strict=True):
        spelled = np.array([word.lower() for word in distinct], dtype=str)
        side.refuse(~np.isin(spelled, _TRUE + _FALSE)[codes], f"{table.header[flags[key]]!r} must be 0 or 1")
        side.columns[key] = np.isin(spelled, _TRUE)[codes]
    if not is_truth:
        side.columns["scores"] = values[:, 4]
    # A row with no box, or with four zeros as DeepForest writes it, stands for an image without objects.
    if not (values[:, 2] > 0).all():
        side.keep(np.nan_to_num(values[:, :4]).any(1))
    side.refuse(np.isnan(side.boxes), "a coordinate is missing")
    if not is_truth:
        side.refuse(np.isnan(side.columns["scores"]), "the confidence is missing")
    _number_classes(side, classes)
    side.normalised, side.is_results_list = is_normalised(side.boxes), not is_truth
    return side


def _number_classes(side: Annotations, classes: list[str]) -> None:
    if "" in classes:
        side.refuse(side.label == classes.index(""), "has no class")
    used = np.flatnonzero(np.bincount(side.label, minlength=len(classes)))
    words, numbers = [classes[index] for index in used], np.zeros(len(classes), dtype=np.int64)
    if all(is_number(word) and abs(float(word)) < 2**53 and float(word).is_integer() for word in words):
        numbers[used] = [int(float(word)) for word in words]
    else:
        numbers[used], side.names = numbered(words)
        side.spells_classes = True
    side.label = numbers[side.label]


def _distinct(codes: np.ndarray, words: list[str]) -> tuple[np.ndarray, list[str]]:
    """With only the `words` that are used, each once."""
    used = np.flatnonzero(np.bincount(codes, minlength=len(words)))
    numbers = np.zeros(len(words), dtype=np.int64)
    numbers[used], distinct = numbered([words[index] for index in used])
    return numbers[codes], list(distinct.values())


def _plain(header: list[str]) -> list[str]:
    return [re.sub(r"[\W_]+", "", name).lower() for name in header]


def _box_columns(header: list[str]) -> tuple[str, ...] | None:
    names = set(_plain(header))
    return next((box for box in _BOXES if names.issuperset(box)), None)
