"""Tell the format of a path, and read it."""

from collections import Counter
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lightning_map.choices import FORMATS
from lightning_map.files import datasets, text
from lightning_map.files.annotations import Annotations, ImageInfo, refuse
from lightning_map.files.coco import read_coco
from lightning_map.files.disk import files_in, read_text
from lightning_map.files.voc import read_voc
from lightning_map.settings import Settings, check_choice

AnyPath = str | PathLike[str]

_LISTS_OF_IMAGES = ("train", "val", "valid", "test", "trainval")


@dataclass(frozen=True)
class FileOptions:
    """How to read the files; `evaluate_files` documents each."""

    truth_format: str | None = None
    prediction_format: str | None = None
    box_format: str | None = None
    split: str = "val"
    names: AnyPath | None = None
    prediction_names: AnyPath | None = None
    images: AnyPath | None = None
    image_list: AnyPath | None = None

    def __post_init__(self) -> None:
        for name in ("truth_format", "prediction_format"):
            check_choice(name, getattr(self, name) or "coco", FORMATS)
        check_choice("box_format", self.box_format or "xyxy", ("xyxy", "xywh", "cxcywh"))


def read_ground_truth(path: Path, options: FileOptions, settings: Settings) -> Annotations:
    kind = _file_kind(path, options.truth_format, settings)
    if kind == "coco":
        ground_truth = read_coco(path, True, settings.layout)
    elif path.is_file() and path.suffix.lower() in datasets.YAML_SUFFIXES:
        ground_truth = _read_split(path, options.split)
    else:
        folder, files = _label_files(path, {"voc": (".xml",), None: (".xml", ".txt")}.get(kind, (".txt",)))
        xml = [file for file in files if file.suffix.lower() == ".xml"]
        if not files:
            refuse(path, "has no label files")
        if xml:
            ground_truth = read_voc(folder, xml)
        elif kind == "dota" or (kind is None and text.is_dota(next(filter(str.strip, map(read_text, files)), ""))):
            ground_truth = text.read_dota(folder, files)
        else:
            ground_truth = text.read_per_image(folder, files, True, kind, options.box_format)
            ground_truth.names = ground_truth.names or ({} if options.names else datasets.find_names(folder))
        ground_truth.image_files = datasets.images_near(folder)
    if options.names and not ground_truth.spells_classes and not ground_truth.names:
        ground_truth.names = datasets.read_names(Path(options.names))
    return ground_truth


def read_predictions(path: Path, options: FileOptions, settings: Settings, ground_truth: Annotations) -> Annotations:
    kind = _file_kind(path, options.prediction_format, settings)
    if kind == "coco":
        predictions = read_coco(path, False, settings.layout)
    else:
        folder, files = _label_files(path, (".txt",))
        if not files and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            refuse(path, "has no .txt files of predictions; for a COCO results file, name the file itself")
        stems, devkit = {file.stem for file in files}, [f for f in files if text.PER_CLASS_NAME.fullmatch(f.stem)]
        names_classes = devkit or not stems.isdisjoint(ground_truth.names.values())
        names_images = not stems.isdisjoint(image.stem for image in ground_truth.images)
        if kind in ("voc", "dota") or (kind is None and names_classes and not names_images):
            return text.read_per_class(folder, devkit or files)
        predictions = text.read_per_image(folder, files, False, kind, options.box_format)
        predictions.names = predictions.names or (datasets.find_names(folder) if ground_truth.names else {})
    shares_ids = predictions.has_category_ids and (predictions.names or ground_truth.has_category_ids)
    given = options.prediction_names or (None if shares_ids else options.names)
    if given and not predictions.spells_classes:
        predictions.names = datasets.read_names(Path(given))
    return predictions


def _file_kind(path: Path, given: str | None, settings: Settings) -> str | None:
    if not path.exists():
        refuse(path, "does not exist")
    kind = given or ("coco" if path.is_file() and path.suffix.lower() == ".json" else None)
    shapes = {field.key for field in settings.layout.shapes if field.default is None and field.of != "image"}
    if kind != "coco" and shapes != {"boxes"}:
        refuse(path, "can give only boxes: masks and keypoints are read from COCO JSON")
    if unknown := shapes - {"boxes", "masks", "keypoints"}:
        refuse(path, f"cannot give the field {unknown.pop()!r}, which the IoU type needs")
    return kind


def _read_split(path: Path, split: str) -> Annotations:
    labels, images = datasets.split_files(path, split)
    ground_truth = text.read_per_image(path, list(filter(_is_labels, labels)), True, "yolo", None)
    background = Counter(image.stem for image in images) - Counter(image.name for image in ground_truth.images)
    ground_truth.images += [ImageInfo(stem=stem) for stem in background.elements()]
    ground_truth.names, ground_truth.image_files, ground_truth.lists_all_images = (
        datasets.read_names(path),
        images,
        bool(images),
    )
    return ground_truth


def _label_files(path: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[Path]]:
    """The folder that has the label files, which may be the only such one below `path`, and those files."""
    if path.is_file():
        if path.suffix.lower() not in suffixes:
            refuse(path, "is of no known format; expected a .json file, a data.yaml, or a folder of .txt or .xml files")
        return path.parent, [path]
    files = list(filter(_is_labels, files_in(path, suffixes)))
    files = files or list(filter(_is_labels, files_in(path, suffixes, recursive=True)))
    folders = sorted({file.parent for file in files})
    if len(folders) > 1:
        refuse(path, f"has label files in several folders, such as {folders[0]} and {folders[1]}; name one")
    return (folders[0] if folders else path), files


def _is_labels(path: Path) -> bool:
    """Whether a file is not one of the class lists, image lists and notes that tools leave among labels."""
    stem = path.stem.lower()
    if stem in _LISTS_OF_IMAGES:
        return not read_text(path).rstrip().lower().endswith(datasets.IMAGE_SUFFIXES)
    return stem != "classes" and not stem.startswith("readme")
