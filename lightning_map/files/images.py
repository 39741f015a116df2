"""Line the predictions' images up with the ground truth's."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, closest_path, folded, refuse
from lightning_map.files.disk import read_text
from lightning_map.files.options import FileOptions
from lightning_map.files.readings import settle_image_join

_Key = Callable[[ImageInfo], Hashable]


def join_images(ground_truth: Annotations, sides: list[Annotations], options: FileOptions) -> list[ImageInfo]:
    """The images to evaluate, in the order that breaks ties. Each side's `image` then indexes them, or is -1."""
    images = list(ground_truth.images)
    positions = [np.arange(len(images)), *(_find_all(side, ground_truth, images, options.join_by) for side in sides)]
    kept = list(range(len(images)))
    if options.image_list is not None:
        kept = _listed(Path(options.image_list), images)
    kept = [index for index in kept if not images[index].is_skipped]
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
    return all(isinstance(image.id, int) and abs(image.id) < 1 << 63 for image in images)


def distinct_names(images: list[ImageInfo]) -> list[str]:
    """Their names, with as many folders as tell apart those that share one."""
    names = [image.name for image in images]
    for depth in range(2, 10):
        counts = Counter(names)
        if len(counts) == len(names):
            break
        names = [
            "/".join([*PureWindowsPath(image.file).parts[-depth:-1], image.name])
            if counts[name] > 1 and image.file
            else name
            for image, name in zip(images, names, strict=True)
        ]
    return names


def _find_all(side: Annotations, ground_truth: Annotations, images: list[ImageInfo], join_by: str | None) -> np.ndarray:
    """The position in `images` of each of the side's, adding those that have no label file."""
    if not side.images:
        return np.empty(0, dtype=np.int64)
    found = _find_best(side, ground_truth, images, join_by)
    if (found == -1).all():
        examples = f"one here is {side.images[0].name!r}" + (f", one there {images[0].name!r}" if images else "")
        refuse(side.path, f"has no image in common with {ground_truth.path}: {examples}")
    is_numbered = has_integer_ids(images)
    for index in np.flatnonzero(found < 0).tolist():
        image = side.images[index]
        if found[index] == -2:
            refuse(ground_truth.path, f"has several images called {image.name!r}, so predictions cannot be told apart")
        if ground_truth.lists_all_images:
            side.refuse(side.image == index, f"the image {image.name!r} is not among those of {ground_truth.path}")
        found[index] = len(images)
        images.append(ImageInfo(image.id if is_numbered else None, image.name, image.size, file=image.file))
    for position, count in Counter(found.tolist()).most_common(1):
        if count > 1 and side.images[0].stem is not None:
            refuse(side.path, f"has several files or entries for the image {images[position].name!r}")
    for image, position in zip(side.images, found.tolist(), strict=True):
        images[position].size = images[position].size or image.size
    return found


def _find_best(
    side: Annotations, ground_truth: Annotations, images: list[ImageInfo], join_by: str | None
) -> np.ndarray:
    by_id = _find(side.images, _name if join_by == "id" and side.images[0].id is None else _id, images, _id)
    if join_by == "id":
        return by_id
    by_name = find_by_name(side.images, images)
    if join_by == "name" or not ground_truth.images:
        return by_name
    # Names come first where both sides have them: two such files need not number their images alike.
    if side.images[0].stem is not None and ground_truth.images[0].stem is not None:
        for index in np.flatnonzero((by_name == -2) & (by_id >= 0)).tolist():
            if _name(images[by_id[index]]) == _name(side.images[index]):
                by_name[index] = by_id[index]
        return by_name
    is_open = (by_id >= 0).all() and (by_name >= 0).all() and (by_id != by_name).any()
    if is_open and len(images) == len(ground_truth.images):
        return by_name if settle_image_join(ground_truth, side, by_id, by_name) else by_id
    return _more_found(by_id, by_name)


def find_by_name(wanted: list[ImageInfo], images: list[ImageInfo]) -> np.ndarray:
    """Each by the strictest spelling of its name that leads to an image still free, or all by id if that finds more."""
    found = np.full(len(wanted), -1)
    for own, theirs in ((attrgetter("name"),) * 2, (_name, _name), (_name_without_suffix, _name), (_number, _number)):
        if len(sought := np.flatnonzero(found == -1)):
            looser = _find([wanted[index] for index in sought.tolist()], own, images, theirs)
            found[sought] = np.where(np.isin(looser, found[found >= 0]), -1, looser)
    if (found == -2).any():
        namesakes = defaultdict(list)
        for position, image in enumerate(images):
            namesakes[_name(image)].append(position)
        for index in np.flatnonzero(found == -2).tolist():
            own_file, positions = (
                wanted[index].file,
                namesakes[_name(wanted[index])] or namesakes[_name_without_suffix(wanted[index])],
            )
            if positions and (closest := closest_path(own_file, [images[p].file for p in positions])) is not None:
                found[index] = positions[closest]
    return _more_found(found, _find(wanted, _name, images, _id)) if (found == -1).any() else found


def find_by_id(wanted: list[ImageInfo], images: list[ImageInfo]) -> np.ndarray:
    """All by id, or by name if that finds more."""
    return _more_found(_find(wanted, _name, images, _id), find_by_name(wanted, images))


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
    wanted = [ImageInfo(stem=line.strip(), file=line.strip()) for line in read_text(path).splitlines() if line.strip()]
    found = find_by_name(wanted, images)
    if not (found >= 0).any():
        refuse(path, "names none of the images")
    unknown = [image.name for image, position in zip(wanted, found, strict=True) if position < 0]
    if unknown:
        message = (
            f"{len(unknown):,} image(s) of {path}, such as {unknown[0]!r}, have neither ground truth nor predictions."
        )
        warnings.warn(message, stacklevel=2)
    return sorted(set(found[found >= 0].tolist()))


def _id(image: ImageInfo) -> str | None:
    return None if image.id is None else str(image.id)


def _name(image: ImageInfo) -> str:
    return folded(image.name)


def _name_without_suffix(image: ImageInfo) -> str:
    return folded(PureWindowsPath(image.name).stem)


def _number(image: ImageInfo) -> str | None:
    """YOLO's JSON gives 000000000139.jpg the id 139."""
    return image.name.lstrip("0") if image.name.isdecimal() else None
