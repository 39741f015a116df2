"""Find the image files, and scale normalised shapes by their sizes."""

import os
import warnings
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np

from lightning_map.files.annotations import IMAGE_SUFFIXES, Annotations, ImageInfo, closest_path, folded, refuse
from lightning_map.files.disk import files_in, with_progress
from lightning_map.files.options import AnyPath
from lightning_map.files.readings import Sample

# Where no image size is known, normalised boxes are scaled by this, YOLO's input size. No IoU changes.
NOMINAL_SIDE = 640.0
_EXIF_ORIENTATION, _TURNED = 274, (5, 6, 7, 8)
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257


class ImageFiles:
    """The images in the `folder` that the user gave, or else near the ground truth. Nothing is listed until asked."""

    def __init__(self, ground_truth: Annotations, folder: AnyPath | None) -> None:
        self.folder = None if folder is None else Path(folder)
        self._near = ground_truth.image_files
        self._source = ground_truth.path

    def find(self, image: ImageInfo) -> Path | None:
        if image.file and image.file.lower().endswith(IMAGE_SUFFIXES):
            for root in self._roots:
                if os.path.isfile(path := root / image.file.replace("\\", "/")):
                    return path
        files = self._by_stem.get(folded(image.name), [])
        index = closest_path(image.file, list(map(str, files))) if len({file.parent for file in files}) > 1 else 0
        return files[index] if files and index is not None and files[index].exists() else None

    @cached_property
    def _roots(self) -> list[Path]:
        """What a file name in the ground truth may be relative to."""
        if self.folder is not None:
            return [self.folder]
        beside, split = Path(os.path.abspath(self._source)).parent, self._source.stem.rpartition("_")[2]
        places = [root / name for root in (beside, beside.parent) for name in (split, f"images/{split}", "images", "")]
        return list(filter(os.path.isdir, places))

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        by_stem = defaultdict(list)
        for file in self._near if self.folder is None else files_in(self.folder, IMAGE_SUFFIXES, recursive=True):
            by_stem[folded(file.stem)].append(file)
        return by_stem


def scale_to_pixels(
    ground_truth: Annotations, sides: list[Annotations], images: list[ImageInfo], files: ImageFiles
) -> bool:
    """Scale normalised shapes by their images' sizes. Returns false if all are normalised and sizes are unknown."""
    filled = [side for side in (ground_truth, *sides) if len(side.boxes)]
    normalised = [side for side in filled if side.normalised]
    if not normalised:
        return True
    used = np.unique(np.concatenate([side.image for side in normalised]))
    paths = {index: files.find(images[index]) for index in used[used >= 0].tolist()}
    missing = [images[index].name for index, path in paths.items() if path is None and images[index].size is None]
    is_mixed = len(normalised) < len(filled)
    needs_sizes = any(side.masks or "keypoints" in side.columns for side in normalised)
    if missing and (files.folder is not None or is_mixed or needs_sizes):
        problem = f"has normalised boxes, but the size of image {missing[0]!r} is unknown; give the folder of images"
        refuse(normalised[0].path, problem)

    contested = {}
    for index in with_progress([] if missing else paths, "Reading image sizes"):
        image, path = images[index], paths[index]
        if path is not None and image.size is None:
            image.size = image_size(path)
        elif path is not None and is_mixed and (size := _size_if_readable(path)) not in (None, image.size):
            contested[index] = size
    if contested:
        _settle_sizes(ground_truth, sides[0], images, contested)
    sizes = np.array([(NOMINAL_SIDE,) * 2 if missing else image.size or (0, 0) for image in images]).reshape(-1, 2)
    for side in normalised if images else []:
        scale = sizes[:, ::-1][side.image]
        side.boxes = side.boxes * np.tile(scale, side.boxes.shape[1] // 2)
        if "keypoints" in side.columns:
            side.columns["keypoints"][..., :2] *= scale[:, None]
        side.masks = [
            [(own[0].reshape(-1, 2) * by).ravel().tolist()] for own, by in zip(side.masks, scale, strict=False)
        ]
    return not missing


def _settle_sizes(
    ground_truth: Annotations,
    side: Annotations,
    images: list[ImageInfo],
    contested: dict[int, tuple[int, int] | None],
) -> None:
    """Take the files' sizes over the stated ones, unless those fit better, as when the files are smaller copies."""
    gt_image = np.where(np.isin(ground_truth.image, list(contested)), ground_truth.image, -1)
    sample = Sample.of(side.image, side.columns["scores"], gt_image)

    def credit(changed: dict[int, tuple[int, int] | None]) -> float:
        sizes = np.array([changed.get(index, image.size) or (0, 0) for index, image in enumerate(images)])[:, ::-1]
        found, true = (
            own.boxes[rows] * (np.tile(sizes[own.image[rows]], own.boxes.shape[1] // 2) if own.normalised else 1)
            for own, rows in ((side, sample.found), (ground_truth, sample.true))
        )
        return float(sample.credit(found, true).sum())

    takes_files = credit(contested) >= credit({})
    first = next(iter(contested))
    stated, actual = (
        " x ".join(f"{n:g}" for n in (size or ())[::-1]) for size in (images[first].size, contested[first])
    )
    warnings.warn(
        f"The stated size of {len(contested):,} image(s) is not that of the file: {images[first].name!r} is said to "
        f"be {stated}, but is {actual}. The {'actual' if takes_files else 'stated'} sizes are used.",
        stacklevel=2,
    )
    if takes_files:
        for index, size in contested.items():
            images[index].size = size


def _size_if_readable(path: Path) -> tuple[int, int] | None:
    try:
        return image_size(path)
    except ValueError:
        return None


def image_size(path: Path) -> tuple[int, int]:
    """Height and width, as the image is shown."""
    from PIL import Image, TiffImagePlugin

    if path.suffix.lower() in (".heic", ".heif"):
        from pi_heif import register_heif_opener

        register_heif_opener()
    # Only the header is read, so Pillow's guard against decoding enormous images has nothing to guard.
    most_pixels, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as image:
            width, height = image.size
            if isinstance(image, TiffImagePlugin.TiffImageFile):  # whose `size` only some versions of Pillow turn
                width, height = image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT]
            exif = Image.Image.getexif(image)  # PNG's own method would decode the pixels
            return (width, height) if exif.get(_EXIF_ORIENTATION) in _TURNED else (height, width)
    except (OSError, SyntaxError) as error:
        refuse(path, f"its size cannot be read: {error}")
    finally:
        Image.MAX_IMAGE_PIXELS = most_pixels
