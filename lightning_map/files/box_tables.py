"""Tables with a row for each box, such as DeepForest's, Open Images' and TensorFlow's."""

import re
from pathlib import Path

import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, is_normalised, numbered, refuse, stem_of, to_xywh
from lightning_map.files.disk import steps_of_reading
from lightning_map.files.formats import refuse_format
from lightning_map.files.lines import is_number
from lightning_map.files.submissions import read_prediction_strings
from lightning_map.files.tables import Table, plain_names

IMAGE_COLUMNS = ("imagepath", "filename", "filepath", "imagename", "image", "file", "path", "imageid")
LABEL_COLUMNS = (
    "label",
    "labelname",
    "classname",
    "class",
    "categoryname",
    "category",
    "name",
    "classid",
    "categoryid",
)
SCORE_COLUMNS = ("score", "confidence", "conf", "scores")
_OPEN_IMAGES = {"imageid", "labelname", "isgroupof"}
_SUBMITTED = "predictionstring"
_FLAGS = {"iscrowd": ("iscrowd", "isgroupof"), "difficult": ("difficult",)}
_BOXES: dict[tuple[str, ...], str] = {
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
        table = Table(path, lambda row: _box_columns(row) is not None or _SUBMITTED in plain_names(row))
        step()
        header, box = plain_names(table.header), _box_columns(table.header)
        where = f"{path}, line {table.header_line}"
        if box is None and _SUBMITTED in header:
            if is_truth:
                refuse(where, "has a PredictionString, as a submission does, but the ground truth comes first")
            return _read_submission(table)
        if box is None and {"imageid", "labelname", "confidence"} <= set(header):
            refuse(where, "has no boxes, but labels of whole images; give those as --image-labels, beside the boxes")
        if box is None:
            refuse_format(
                where, f"has no header with columns such as xmin, ymin, xmax and ymax; got {table.header[:12]}"
            )

        flags = {key: found[0] for key, names in _FLAGS.items() if is_truth and (found := table.find(names))}
        texts = _image_column(table) + table.find(LABEL_COLUMNS, "the class, such as label")
        numbers = [index for name in box for index in table.find((name,))]
        numbers += [] if is_truth else table.find(SCORE_COLUMNS, "the confidence, such as score")
        sides = () if "width" in box else ("height", "width")
        sizes = table.find(("imageheight", *sides[:1])) + table.find(("imagewidth", *sides[1:]))
        words, values = table.columns(texts + list(flags.values()), numbers + sizes)

    (image, files), (label, classes) = (distinct(*own) for own in words[:2])
    is_open = box[0] == "x"
    read_as = (box_format if is_open else None) or _BOXES[box]
    images = named_images(table.header[texts[0]], files)
    side = Annotations(path, images, image, label, {}, to_xywh(values[:, :4], read_as), table.locate)
    side.protocol = "openimages" if _OPEN_IMAGES.issubset(header) else None
    side.assumed_format = read_as if is_open and not box_format else None
    if len(sizes) == 2:
        _set_sizes(side, values[:, -2:])
    for key, (codes, cells) in zip(flags, words[2:], strict=True):
        spelled = np.array([word.lower() for word in cells], dtype=str)
        side.refuse(~np.isin(spelled, _TRUE + _FALSE)[codes], f"{table.header[flags[key]]!r} must be 0 or 1")
        side.columns[key] = np.isin(spelled, _TRUE)[codes]
    return _finished(side, files, classes, values, is_truth)


def named_images(column: str, cells: list[str]) -> list[ImageInfo]:
    """From the distinct `cells` of the `column` that names the images."""
    is_id = plain_names([column]) == ["imageid"] and all(re.fullmatch(r"0|[1-9]\d{0,17}", cell) for cell in cells)
    return [ImageInfo(int(cell)) if is_id else ImageInfo(stem=stem_of(cell), file=cell) for cell in cells]


def _image_column(table: Table) -> list[int]:
    return table.find(IMAGE_COLUMNS, "the image, such as image_path")


def _read_submission(table: Table) -> Annotations:
    (column,) = _image_column(table)
    words, values = read_prediction_strings(table, column, *table.find((_SUBMITTED,)))
    (image, files), (label, classes) = (distinct(*own) for own in words)

    def locate(index: int) -> str:
        return f"{table.path}, image {files[image[index]]!r}"

    images = named_images(table.header[column], files)
    side = Annotations(table.path, images, image, label, {}, to_xywh(values[:, :4], "xyxy"), locate)
    return _finished(side, files, classes, values, False)


def _finished(
    side: Annotations, files: list[str], classes: list[str], values: np.ndarray, is_truth: bool
) -> Annotations:
    """Checks the rows, whose `image` and `label` index `files` and `classes`. `values` start with the box and score."""
    if "" in files:
        side.refuse(side.image == files.index(""), "names no image")
    if not is_truth:
        side.columns["scores"] = values[:, 4]
    # A row with no box, or with four zeros as DeepForest writes it, stands for an image without objects.
    if not (values[:, 2] > 0).all():
        side.keep(np.nan_to_num(values[:, :4]).any(1))
    side.refuse(np.isnan(side.boxes), "a coordinate is missing")
    if not is_truth:
        side.refuse(np.isnan(side.columns["scores"]), "the confidence is missing")
    number_classes(side, classes)
    side.normalised, side.is_results_list = is_normalised(side.boxes), not is_truth
    return side


def _set_sizes(side: Annotations, sizes: np.ndarray) -> None:
    """From each row's height and width, unless those are the box's and not the image's."""
    if len(sizes) and (np.abs(sizes[:, ::-1] - side.boxes[:, 2:]) <= 1.5).all(1).mean() < 0.9:
        stated = np.zeros((len(side.images), 2))
        stated[side.image] = sizes
        for info, (height, width) in zip(side.images, stated.tolist(), strict=True):
            info.size = (height, width) if height > 0 and width > 0 else None


def number_classes(side: Annotations, classes: list[str]) -> None:
    """Turn labels that index `classes` into the numbers that those spell, or else into numbers for their names."""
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


def distinct(codes: np.ndarray, words: list[str]) -> tuple[np.ndarray, list[str]]:
    """With only the `words` that are used, each once."""
    used = np.flatnonzero(np.bincount(codes, minlength=len(words)))
    numbers = np.zeros(len(words), dtype=np.int64)
    numbers[used], names = numbered([words[index] for index in used])
    return numbers[codes], list(names.values())


def _box_columns(header: list[str]) -> tuple[str, ...] | None:
    names = set(plain_names(header))
    return next((box for box in _BOXES if names.issuperset(box)), None)
