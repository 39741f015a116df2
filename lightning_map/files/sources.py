"""Tell the format of a path, and read it."""

import warnings
from collections import Counter
from pathlib import Path

from lightning_map.files import datasets, text
from lightning_map.files.activitynet import is_activitynet, read_activitynet
from lightning_map.files.annotations import IMAGE_SUFFIXES, Annotations, ImageInfo, envelopes, refuse
from lightning_map.files.box_tables import read_box_table
from lightning_map.files.coco import read_coco
from lightning_map.files.disk import files_in, read_text, suffix_of
from lightning_map.files.drawn import read_cvat, read_labelme
from lightning_map.files.formats import refuse_format
from lightning_map.files.options import FileOptions
from lightning_map.files.voc import parse_xml, read_voc
from lightning_map.files.yolo import Hints
from lightning_map.inputs.fields import Layout

_LISTS_OF_IMAGES = ("train", "val", "valid", "test", "trainval")
_BY_SUFFIX = {".json": "coco", ".jsonl": "coco", ".ndjson": "coco", ".csv": "csv", ".tsv": "csv"}
_SUFFIXES = {"voc": (".xml",), "cvat": (".xml",), "labelme": (".json",), None: (".xml", ".txt", ".json")}


def read_ground_truth(path: Path, options: FileOptions, layout: Layout) -> Annotations:
    kind, hints = _file_kind(path, options.truth_format, layout), Hints(layout, options.yolo_task)
    if kind == "activitynet":
        return read_activitynet(path, True)
    if options.split is not None and not datasets.is_config(path):
        warnings.warn(f"The split is not used, as {path} is no data.yaml and no ActivityNet file.", stacklevel=2)
    if kind == "coco":
        ground_truth = read_coco(path, True, layout)
    elif kind == "csv":
        ground_truth = read_box_table(path, True, options.box_format)
    elif datasets.is_config(path):
        ground_truth = _read_split(path, options, hints._replace(keypoint_count=datasets.keypoint_count(path)))
    else:
        ground_truth = _read_labels(path, kind, options, hints)
    if options.names and not ground_truth.spells_classes and not ground_truth.names:
        ground_truth.names = datasets.read_names(Path(options.names))
    return _with_wanted_shapes(ground_truth, options, layout)


def read_predictions(path: Path, options: FileOptions, layout: Layout, ground_truth: Annotations) -> Annotations:
    kind = _file_kind(path, options.prediction_format, layout)
    box_format = options.prediction_box_format or options.box_format
    if ground_truth.has_segments:
        if kind not in ("activitynet", "coco"):  # any JSON file, as one without segments cannot be told
            refuse(path, f"must be ActivityNet's JSON, as {ground_truth.path} has segments in time")
        predictions = read_activitynet(path, False)
    elif kind == "activitynet":
        refuse(path, f"has ActivityNet's segments in time, but {ground_truth.path} has shapes in images")
    elif kind == "coco":
        predictions = read_coco(path, False, layout, options.prediction_box_format)
    elif kind == "csv":
        predictions = read_box_table(path, False, box_format)
    else:
        # Predictions for images of one name must keep the images' folders.
        may_nest = len({image.stem for image in ground_truth.images}) < len(ground_truth.images)
        folder, files = _label_files(path, (".txt",), may_nest)
        if not files and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            refuse(path, "has no .txt files of predictions; for a COCO results file or a table, name the file itself")
        stems, devkit = {file.stem for file in files}, [f for f in files if text.PER_CLASS_NAME.fullmatch(f.stem)]
        names_classes = devkit or not stems.isdisjoint(ground_truth.names.values())
        names_images = not stems.isdisjoint(image.stem for image in ground_truth.images)
        if kind in ("voc", "dota") or (kind is None and names_classes and not names_images):
            return _with_wanted_shapes(text.read_per_class(folder, devkit or files), options, layout)
        hints = Hints(layout, options.yolo_task, ground_truth.keypoint_count)
        predictions = text.read_per_image(folder, files, False, kind, box_format, hints)
        if not predictions.names and ground_truth.names and not ground_truth.has_only_class_count:
            predictions.names = datasets.find_names(folder)
            predictions.has_found_names = bool(predictions.names)
    shares_ids = predictions.has_category_ids and (predictions.names or ground_truth.has_category_ids)
    given = options.prediction_names or (None if shares_ids else options.names)
    if given and not predictions.spells_classes:
        predictions.names, predictions.has_found_names = datasets.read_names(Path(given)), False
    return _with_wanted_shapes(predictions, options, layout)


def _file_kind(path: Path, given: str | None, layout: Layout) -> str | None:
    if not path.exists():
        refuse(path, "does not exist")
    if unknown := _needed_shapes(layout) - {"boxes", "masks", "keypoints"}:
        refuse(path, f"cannot give the field {unknown.pop()!r}, which the IoU type needs")
    kind = given or (_BY_SUFFIX.get(suffix_of(path)) if path.is_file() else None)
    return "activitynet" if kind == "coco" and not given and is_activitynet(read_text(path, only_start=True)) else kind


def _needed_shapes(layout: Layout) -> set[str]:
    return {field.key for field in layout.shapes if field.default is None and field.of != "image"}


def _with_wanted_shapes(side: Annotations, options: FileOptions, layout: Layout) -> Annotations:
    needed = _needed_shapes(layout) - {"boxes"}
    if len(side.label) and (absent := needed - side.columns.keys() - ({"masks"} if side.masks else set())):
        refuse(side.path, f"can give no {absent.pop()}: those are read from COCO JSON and YOLO text")
    if "keypoints" in needed and not len(side.label):
        side.columns["keypoints"] = side.boxes.reshape(0, *layout.target["keypoints"].shape)
    if needed or options.yolo_task not in (None, "obb"):
        side.boxes = envelopes(side.boxes)
    return side


def _read_labels(path: Path, kind: str | None, options: FileOptions, hints: Hints) -> Annotations:
    """A folder of label files, or one of them."""
    if path.is_dir() and kind in (None, "voc") and (inner := datasets.voc_annotations(path)):
        path = inner
    folder, files = _label_files(path, _SUFFIXES.get(kind, (".txt",)))
    if not files:
        refuse_format(path, "has no label files")
    xml, texts = ([file for file in files if suffix_of(file) == suffix] for suffix in (".xml", ".txt"))
    if len(xml) == 1 and (root := parse_xml(xml[0])).tag == "annotations":
        ground_truth = read_cvat(xml[0], root)
    elif xml:
        ground_truth = read_voc(folder, xml)
    elif not texts:
        ground_truth = read_labelme(folder, files)
    elif kind == "dota" or (kind is None and text.is_dota(next(filter(str.strip, map(read_text, texts)), ""))):
        ground_truth = text.read_dota(folder, texts)
    else:
        ground_truth = text.read_per_image(folder, texts, True, kind, options.box_format, hints)
        ground_truth.names = ground_truth.names or ({} if options.names else datasets.find_names(folder))
    ground_truth.image_files = datasets.images_near(folder)
    return ground_truth


def _read_split(path: Path, options: FileOptions, hints: Hints) -> Annotations:
    labels, images = datasets.split_files(path, options.split)
    ground_truth = text.read_per_image(path, list(filter(_is_labels, labels)), True, "yolo", None, hints)
    background = Counter(image.stem for image in images) - Counter(image.name for image in ground_truth.images)
    labelled = {(label.parent.name, label.stem) for label in labels} if background else set()
    bare = (image for image in images if image.stem in background)
    for image in sorted(bare, key=lambda image: (image.parent.name, image.stem) in labelled):
        if background[image.stem]:
            background[image.stem] -= 1
            ground_truth.images.append(ImageInfo(stem=image.stem, file=str(image)))
    ground_truth.names = datasets.read_names(path)
    if not (ground_truth.names or options.names):
        ground_truth.names, ground_truth.has_only_class_count = datasets.numbers_as_names(path), True
    ground_truth.image_files, ground_truth.lists_all_images = images, bool(images)
    return ground_truth


def _label_files(path: Path, suffixes: tuple[str, ...], may_nest: bool = False) -> tuple[Path, list[Path]]:
    """The folder that has the label files, which may be the only such one below `path`, and those files."""
    if path.is_file():
        if suffix_of(path) not in suffixes:
            refuse_format(path, "is of no known format")
        return path.parent, [path]
    # JSON is tried last, as tools leave notes in it beside their labels.
    tries = [(own, deep) for own in (set(suffixes) - {".json"}, set(suffixes) & {".json"}) for deep in (False, True)]
    files = next(filter(None, (list(filter(_is_labels, files_in(path, *own))) for own in tries if own[0])), [])
    folders = sorted({file.parent for file in files})
    if len(folders) > 1 and not may_nest:
        refuse(path, f"has label files in several folders, such as {folders[0]} and {folders[1]}; name one")
    return (folders[0] if len(folders) == 1 else path), files


def _is_labels(path: Path) -> bool:
    """Whether a file is not one of the class lists, image lists and notes that tools leave among labels."""
    stem = path.stem.lower()
    if stem in _LISTS_OF_IMAGES:
        return not read_text(path).rstrip().lower().endswith(IMAGE_SUFFIXES)
    return stem not in ("classes", "labelmap") and not stem.startswith("readme")
