"""Line the predictions' images up with the ground truth's."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from lightning_map.files import datasets
from lightning_map.files.annotations import Annotations, ImageInfo, refuse
from lightning_map.files.disk import files_in, read_text, with_progress
from lightning_map.files.sources import FileOptions

# Where no image size is known, normalised boxes are scaled by this, YOLO's input size. No IoU changes.
NOMINAL_SIDE = 640.0

_Key = Callable[[ImageInfo], Hashable]


def join_images(ground_truth: Annotations, sides: list[Annotations], options: FileOptions) -> list[ImageInfo]:
    """The images to evaluate, in the order that breaks ties. Each side's `image` then indexes them, or is -1."""
    images = list(ground_truth.images)
    positions = [np.arange(len(images)), *(_find_all(side, ground_truth, images) for side in sides)]
    kept = list(range(len(images)))
    if options.image_list is not None:
        kept = _listed(Path(options.image_list), images)
    ids = [image.id for image in images]
    keys: list[Any] = ids if has_integer_ids(images) else [str(image.id or image.stem) for image in images]
    if sides[0].orders_images and not has_integer_ids(images):
        written = {position: index for index, position in enumerate(positions[1].tolist())}
        keys = [(written.get(position, len(written)), key) for position, key in enumerate(keys)]
    kept.sort(key=keys.__getitem__)
    slot = np.full(len(images), -1)
    slot[kept] = np.arange(len(kept))
    for side, position in zip([ground_truth, *sides], positions, strict=True):
        side.image = slot[position][side.image]

    labelled = np.unique(ground_truth.image[ground_truth.image >= 0])
    for side in sides:
        bare = int((~np.isin(labelled, side.image)).sum())
        if len(side.image) and bare > len(labelled) / 2:
            message = f"{bare:,} of the {len(labelled):,} images with ground truth have no predictions in {side.path}"
            warnings.warn(
                f"{message}, and count as false negatives. To evaluate a subset, give an image list.", stacklevel=2
            )
    return [images[index] for index in kept]


def has_integer_ids(images: list[ImageInfo]) -> bool:
    return all(isinstance(image.id, int) for image in images)


def scale_to_pixels(
    ground_truth: Annotations, sides: list[Annotations], images: list[ImageInfo], options: FileOptions
) -> bool:
    """Scale normalised boxes by their images' sizes. Returns false if all are normalised and sizes are unknown."""
    filled = [side for side in (ground_truth, *sides) if len(side.boxes)]
    normalised = [side for side in filled if side.normalised]
    if not normalised:
        return True
    used = np.unique(np.concatenate([side.image for side in normalised]))
    needed = [images[index] for index in used[used >= 0] if images[index].size is None]
    files = ground_truth.image_files
    if options.images is not None:
        files = files_in(Path(options.images), datasets.IMAGE_SUFFIXES, recursive=True)
    by_stem = {_folded(file.stem): file for file in files if file.exists()}
    missing = [image.name for image in needed if _folded(image.name) not in by_stem]
    if missing and (options.images is not None or len(normalised) < len(filled)):
        problem = f"has normalised boxes, but the size of image {missing[0]!r} is unknown; give the folder of images"
        refuse(normalised[0].path, problem)
    if not missing:
        for image in with_progress(needed, "Reading image sizes"):
            image.size = datasets.image_size(by_stem[_folded(image.name)])
    sizes = np.array([(NOMINAL_SIDE,) * 2 if missing else image.size or (0, 0) for image in images]).reshape(-1, 2)
    for side in normalised:
        side.boxes = side.boxes * np.tile(sizes[:, ::-1], 2)[side.image]
    return not missing


def _find_all(side: Annotations, ground_truth: Annotations, images: list[ImageInfo]) -> np.ndarray:
    """The position in `images` of each of the side's, adding those that have no label file."""
    if not side.images:
        return np.empty(0, dtype=np.int64)
    found = _find_by_name(side.images, images)
    # Ids come first, unless both sides name their images: two such files need not number them alike.
    if side.images[0].stem is None or not ground_truth.images or ground_truth.images[0].stem is None:
        found = _more_found(_find(side.images, _id, images, _id), found)
    if (found == -1).all():
        examples = f"one here is {side.images[0].name!r}" + (f", one there {images[0].name!r}" if images else "")
        refuse(side.path, f"has no image in common with {ground_truth.path}: {examples}")
    for index in np.flatnonzero(found < 0).tolist():
        image = side.images[index]
        if found[index] == -2:
            refuse(ground_truth.path, f"has several images called {image.name!r}, so predictions cannot be told apart")
        if ground_truth.lists_all_images:
            side.refuse(side.image == index, f"the image {image.name!r} is not among those of {ground_truth.path}")
        found[index] = len(images)
        images.append(ImageInfo(stem=image.name, size=image.size))
    for position, count in Counter(found.tolist()).most_common(1):
        if count > 1 and side.images[0].stem is not None:
            refuse(side.path, f"has several files or entries for the image {images[position].name!r}")
    for image, position in zip(side.images, found.tolist(), strict=True):
        images[position].size = images[position].size or image.size
    return found


def _find_by_name(wanted: list[ImageInfo], images: list[ImageInfo]) -> np.ndarray:
    """Each by the strictest spelling of its name that leads to an image still free, or all by id if that finds more."""
    found = np.full(len(wanted), -1)
    for own, theirs in ((attrgetter("name"),) * 2, (_name, _name), (_name_without_suffix, _name), (_number, _number)):
        if (found == -1).any():
            looser = _find(wanted, own, images, theirs)
            found = np.where((found == -1) & ~np.isin(looser, found[found >= 0]), looser, found)
    return _more_found(found, _find(wanted, _name, images, _id)) if (found == -1).any() else found


def _more_found(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return second if (second != -1).sum() > (first != -1).sum() else first


def _find(wanted: list[ImageInfo], own: _Key, images: list[ImageInfo], theirs: _Key) -> np.ndarray:
    """Positions in `images`; -1 where there is none, and -2 where there are several."""
    position: dict[Hashable, int] = {}
    for index, key in enumerate(map(theirs, images)):
        position[key] = -2 if key in position else index
    position.pop(None, None)
    return np.array([position.get(key, -1) for key in map(own, wanted)], dtype=np.int64)


def _listed(path: Path, images: list[ImageInfo]) -> list[int]:
    wanted = [ImageInfo(stem=line.strip()) for line in read_text(path).splitlines() if line.strip()]
    found = _find_by_name(wanted, images)
    if not (found >= 0).any():
        refuse(path, "names none of the images")
    unknown = [image.name for image, position in zip(wanted, found, strict=True) if position < 0]
    if unknown:
        message = (
            f"{len(unknown):,} image(s) of {path}, such as {unknown[0]!r}, have neither ground truth nor predictions."
        )
        warnings.warn(message, stacklevel=2)
    return sorted(set(found[found >= 0].tolist()))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _id(image: ImageInfo) -> str | None:
    return None if image.id is None else str(image.id)


def _name(image: ImageInfo) -> str:
    return _folded(image.name)


def _name_without_suffix(image: ImageInfo) -> str:
    return _folded(PureWindowsPath(image.name).stem)


def _number(image: ImageInfo) -> str | None:
    """YOLO's JSON gives 000000000139.jpg the id 139."""
    return image.name.lstrip("0") if image.name.isdecimal() else None
