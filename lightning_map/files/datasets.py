"""What lies round the label files of a data set: `data.yaml`, class lists and the images."""

import os
from pathlib import Path
from typing import Any

import yaml

from lightning_map.files.annotations import refuse
from lightning_map.files.disk import files_in, read_text

YAML_SUFFIXES = (".yaml", ".yml")
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".heic",
    ".jp2",
    ".dng",
    ".mpo",
    ".pfm",
)
_EXIF_ORIENTATION, _TURNED = 274, (5, 6, 7, 8)


def read_names(path: Path) -> dict[int, str]:
    """A class list: a name on each line, or the `names` of a YAML file."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(filter(None, map(str.strip, read_text(path).splitlines()))))
    names = _read_yaml(path).get("names", [])
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(str(key).isdecimal() and isinstance(names[key], str) for key in names):
        refuse(path, "'names' must be a list of names, or map class numbers to names")
    return {int(number): name for number, name in names.items()}


def find_names(folder: Path) -> dict[int, str]:
    """The nearest class list: `classes.txt` or a `.names` file, in the folder or up to two above it."""
    folder = Path(os.path.abspath(folder))
    for place in (folder, *folder.parents[:2]):
        listed = files_in(place, (".txt", ".names")) if os.access(place, os.R_OK) else []
        lists = [path for path in listed if path.name.lower() == "classes.txt" or path.suffix.lower() == ".names"]
        if lists:
            names = [read_names(path) for path in lists]
            return names[0] if all(other == names[0] for other in names) else {}
    return {}


def split_files(path: Path, split: str) -> tuple[list[Path], list[Path]]:
    """The label files and the image files of one split of a YOLO `data.yaml`."""
    config = _read_yaml(path)
    entries, root = config.get(split), config.get("path", "")
    entries = [entries] if isinstance(entries, str) else entries
    if not (entries and isinstance(entries, list) and all(entry and isinstance(entry, str) for entry in entries)):
        refuse(path, f"has no {split!r} split; its keys are {list(config)}")
    labels: list[Path] = []
    images: list[Path] = []
    for entry in entries:
        entry = entry.replace("\\", "/")
        # `path` is often another machine's, and exports write "../valid/images" for a folder beside the file.
        places = [path.parent / str(root) / entry, path.parent / entry, path.parent / entry.removeprefix("../")]
        place = next((p for p in places if p.exists() or _swap(p, "images", "labels").is_dir()), None)
        if place is None:
            refuse(
                path,
                f"the {split!r} split is at {places[0]}, where there are no images or labels; is it the right split?",
            )
        if place.is_file():
            listed = [place.parent / line.strip() for line in read_text(place).splitlines() if line.strip()]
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


def images_near(labels: Path) -> list[Path]:
    """The images in a label folder, or in its twin under `images`."""
    folders = {labels, _swap(Path(os.path.abspath(labels)), "labels", "images")}
    return [image for folder in folders if folder.is_dir() for image in files_in(folder, IMAGE_SUFFIXES)]


def image_size(path: Path) -> tuple[int, int]:
    """Height and width, as the image is shown."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            # Only JPEG keeps its orientation in the header; asking other formats would decode them.
            is_turned = image.format in ("JPEG", "MPO") and image.getexif().get(_EXIF_ORIENTATION) in _TURNED
            return (image.width, image.height) if is_turned else (image.height, image.width)
    except (OSError, Image.DecompressionBombError) as error:
        refuse(path, f"its size cannot be read: {error}")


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
