"""What lies round the label files of a data set: `data.yaml`, class lists and the images."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_map.files.annotations import IMAGE_SUFFIXES, refuse
from lightning_map.files.descriptions import read_descriptions
from lightning_map.files.disk import files_in, read_text

YAML_SUFFIXES = (".yaml", ".yml")
_SPLITS = (("val", "validation", "valid"), ("test", "testing"), ("train", "training"))


def is_config(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in YAML_SUFFIXES


def spellings_of_split(split: str) -> tuple[str, ...]:
    """The given one first."""
    return (split, *next((spellings for spellings in _SPLITS if split in spellings), ()))


def keypoint_count(path: Path) -> int | None:
    shape = _read_yaml(path).get("kpt_shape")
    if shape and not (isinstance(shape, list) and str(shape[0]).isdecimal() and 0 < int(shape[0]) < 10_000):
        refuse(path, "'kpt_shape' must be the number of keypoints and of values for each, such as [17, 3]")
    return int(shape[0]) if shape else None


def numbers_as_names(path: Path) -> dict[int, str]:
    """For a `data.yaml` that has only `nc`, the number of its classes."""
    count = str(_read_yaml(path).get("nc", ""))
    return {number: str(number) for number in range(int(count))} if count.isdecimal() and len(count) < 7 else {}


def read_names(path: Path) -> dict[int, str]:
    """A class list: a name on each line, the `names` of a YAML file, or the ids of Open Images' descriptions."""
    if descriptions := read_descriptions(path):
        return dict(enumerate(descriptions))
    if path.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(filter(None, map(str.strip, read_text(path).splitlines()))))
    names = _read_yaml(path).get("names", [])
    names = [] if names in ("", "~", "null") else names
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(str(key).isdecimal() and isinstance(names[key], str) for key in names):
        refuse(path, "'names' must be a list of names, or map class numbers to names")
    return {int(number): name for number, name in names.items()}


def find_names(folder: Path) -> dict[int, str]:
    """The nearest class list: `classes.txt` or a `.names` file, in the folder or up to two above it."""
    folder = Path(os.path.abspath(folder))
    for place in (folder, *folder.parents[:2]):
        listed = files_in(place, ("classes.txt", ".names")) if os.access(place, os.R_OK) else []
        lists = [path for path in listed if path.name.lower() == "classes.txt" or path.suffix.lower() == ".names"]
        if lists:
            names = [read_names(path) for path in lists]
            return names[0] if all(other == names[0] for other in names) else {}
    return {}


def split_files(path: Path, split: str | None) -> tuple[list[Path], list[Path]]:
    """The label files and the image files of one split of a YOLO `data.yaml`."""
    config, split = _read_yaml(path), split or "val"
    entries = next(filter(None, map(config.get, spellings_of_split(split))), None)
    root = str(config.get("path", "")).replace("\\", "/")
    entries = [entries] if isinstance(entries, str) else entries
    if not (entries and isinstance(entries, list) and all(entry and isinstance(entry, str) for entry in entries)):
        refuse(path, f"has no {split!r} split; its keys are {list(config)}")
    labels: list[Path] = []
    images: list[Path] = []
    for entry in entries:
        entry = entry.replace("\\", "/")
        # `path` is often another machine's, and exports write "../valid/images" for a folder beside the file.
        places = [path.parent / root / entry, path.parent / entry, path.parent / entry.removeprefix("../")]
        if root:  # which Ultralytics looks for in the working directory, and then in its folder of data sets
            places[1:1] = [Path(root, entry), Path("datasets", root, entry)]
        places += [Path(entry), path.parent / entry.removeprefix("data/")]
        place = next((p for p in places if p.exists() or _swap(p, "images", "labels").is_dir()), None)
        if place is None:
            refuse(
                path,
                f"the {split!r} split is at {places[0]}, where there are no images or labels; is it the right split?",
            )
        if place.is_file():
            listed = _listed_images(place, path.parent)
            images += listed
            labels += filter(Path.exists, (_swap(image, "images", "labels").with_suffix(".txt") for image in listed))
            continue
        own_images = files_in(place, IMAGE_SUFFIXES, recursive=True)
        stems = {image.stem for image in own_images}
        own_labels = files_in(_swap(place, "images", "labels"), (".txt",), recursive=True)
        images += own_images
        labels += [label for label in own_labels if not stems or label.stem in stems]
    if not labels:
        refuse(path, f"the {split!r} split has no label files; they belong in 'labels', beside 'images'")
    return labels, images


def _listed_images(image_list: Path, config_folder: Path) -> list[Path]:
    """Lines may be relative to the list, the working directory or the `data.yaml`, and CVAT adds "data/"."""

    def locate(line: str) -> Path:
        roots = (image_list.parent, Path(), config_folder)
        places = (root / own for own in (line, line.removeprefix("data/")) for root in roots)
        found = (own for own in places if own.exists() or _swap(own, "images", "labels").with_suffix(".txt").exists())
        return next(found, image_list.parent / line)

    lines = (line.strip().replace("\\", "/") for line in read_text(image_list).splitlines())
    return [locate(line) for line in lines if Path(line).name]


def other_splits(path: Path, split: str | None) -> dict[str, set[str]]:
    """The names of the images in each other split that can be read."""
    stems = {}
    for other in ("val", "test", "train"):
        with suppress(ValueError, OSError):
            if other not in spellings_of_split(split or "val"):
                stems[other] = {file.stem for files in split_files(path, other) for file in files}
    return stems


def voc_annotations(folder: Path) -> Path | None:
    """The folder of XML files in the top folder of a VOC data set."""
    inner = (entry for entry in folder.iterdir() if entry.name.lower() == "annotations" and entry.is_dir())
    return next((entry for entry in inner if files_in(entry, (".xml",))), None)


def images_near(labels: Path) -> list[Path]:
    """The images in a label folder, in its twin under `images`, or in VOC's `JPEGImages`."""
    whole = Path(os.path.abspath(labels))
    folders = dict.fromkeys([whole, _swap(whole, "labels", "images"), whole.parent / "JPEGImages"])
    return [image for folder in folders if folder.is_dir() for image in files_in(folder, IMAGE_SUFFIXES)]


def _swap(path: Path, old: str, new: str) -> Path:
    """With the last folder called `old` renamed."""
    parts = list(path.parts)
    if old in parts:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # This loader leaves every value as text, so a class called "no" stays one, and it merges and runs nothing.
        config = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        refuse(path, f"cannot be read as YAML: {' '.join(str(error).split())}")
    if not isinstance(config, dict):
        refuse(path, "must map keys such as 'val' and 'names' to their values")
    return config
