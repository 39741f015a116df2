"""Find an image's photo by its id, and turn whatever form it has into RGB pixels and back."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_OVERSHOOT = 0.2  # of the range of brightness, which resampling can pass at sharp edges
_MOST_DEVIATIONS = 16  # no normalised pixel is further from the mean, so a larger value is out of 255
_PHOTO_KEYS = ("image", "img", "pixel_values")


class _Indexed(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


#: A folder, a data set or a mapping, or a function of the image id.
PhotoSource = str | PathLike[str] | _Indexed | Callable[[Any], Any]


def photo_reader(images: PhotoSource) -> Callable[[int | str], Image.Image]:
    find: Callable[[Any], Any]
    if isinstance(images, (str, PathLike)):
        find = _Folder(Path(images)).find
    elif isinstance(images, Mapping):
        find = partial(_entry, images)
    elif callable(images):
        find = images
    elif hasattr(images, "__getitem__"):
        find = _DataSet(images).find
    else:
        hint = " Pass the loader's `dataset`." if hasattr(images, "dataset") else ""
        raise TypeError(
            f"`images` must be a folder, a data set or a function of the image id, got {type(images).__name__}.{hint}"
        )
    return lambda image_id: as_photo(_photo_in(find(image_id)))


def as_photo(image: Any) -> Image.Image:
    """A path, a PIL image, or an array or a tensor `[H, W]`, `[C, H, W]` or `[H, W, C]`, as a new RGB image."""
    if isinstance(image, (str, PathLike)):
        try:
            with Image.open(Path(image)) as opened:
                ImageOps.exif_transpose(opened, in_place=True)
                return as_photo(opened)
        except Image.DecompressionBombError as error:
            raise ValueError(f"{image} is too large to draw: {error}") from None
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):  # `convert` would clip those of 16 or 32 bits
            return image.convert("RGB")
        image = np.asarray(image)
    if not isinstance(image, (Tensor, np.ndarray)):
        raise TypeError(f"An image must be a path, a PIL image, an array or a tensor, got {type(image).__name__}")
    pixels = _channels_last(image)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    if pixels.dtype != np.uint8:
        pixels = (_brightness(np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)).clip(0, 1) * 255).round()
    return Image.fromarray(np.ascontiguousarray(pixels, np.uint8))


def in_kind_of(original: Any, photo: Image.Image) -> Any:
    """`photo` as a tensor or an array laid out like `original`, if that is one. Floats are in [0, 1]."""
    if not isinstance(original, (Tensor, np.ndarray)):
        return photo
    pixels = np.array(photo)
    pixels = pixels if _has_channels_last(original.shape) else np.ascontiguousarray(pixels.transpose(2, 0, 1))
    if isinstance(original, np.ndarray):
        return (pixels / 255).astype(original.dtype) if original.dtype.kind == "f" else pixels
    tensor = torch.from_numpy(pixels)
    return ((tensor / 255).to(original.dtype) if original.is_floating_point() else tensor).to(original.device)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (shape[-1] <= 4 and shape[-3] not in (1, 3))


def _channels_last(image: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    pixels = image[..., None] if image.ndim == 2 else image[0] if image.ndim == 4 and len(image) == 1 else image
    if pixels.ndim == 3 and not _has_channels_last(image.shape):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise ValueError(f"An image must be [H, W], or [C, H, W] or [H, W, C] with up to 4 channels, got {image.shape}")
    return pixels


def _brightness(pixels: np.ndarray) -> np.ndarray:
    """`[H, W, 3]` floats brought to about [0, 1], by undoing the scaling that their range points to."""

    def fits(values: np.ndarray) -> bool:
        return bool(values.min() >= -_OVERSHOOT and values.max() <= 1 + _OVERSHOOT)

    if fits(pixels):
        return pixels
    if pixels.max() > _MOST_DEVIATIONS:
        guesses = [pixels / 255]
    else:
        guesses = [pixels / 2 + 0.5] * bool(np.abs(pixels).max() <= 1.01) + [pixels * _IMAGENET_STD + _IMAGENET_MEAN]
    low, high = pixels.min(), pixels.max()
    return next(filter(fits, guesses), (pixels - low) / max(high - low, 1e-12))


def _entry(images: Mapping[Any, Any], image_id: int | str) -> Any:
    try:
        return images[image_id]
    except KeyError:
        raise KeyError(f"`images` has no photo for the image id {image_id!r}") from None


def _photo_in(sample: Any) -> Any:
    """The photo in a data set's sample, such as `(image, target)`."""
    if isinstance(sample, (tuple, list)) and sample:
        return _photo_in(sample[0])
    if isinstance(sample, Mapping):
        return next((sample[key] for key in _PHOTO_KEYS if key in sample), sample)
    return sample


def _id_in(sample: Any) -> Any:
    """The `image_id` that a sample or its target has, or `None`."""
    if isinstance(sample, (tuple, list)):
        return next((found for found in map(_id_in, sample) if found is not None), None)
    if not isinstance(sample, Mapping):
        return None
    if "image_id" not in sample:
        return _id_in([sample.get("target"), sample.get("labels")])
    given = sample["image_id"]
    return given.item() if hasattr(given, "item") else str(given) if isinstance(given, PathLike) else given


class _DataSet:
    def __init__(self, samples: Any) -> None:
        self.samples = samples
        listed = getattr(samples, "ids", ())  # as torchvision's `CocoDetection` has them
        self.indices = {
            image_id: index for index, image_id in enumerate(listed.tolist() if hasattr(listed, "tolist") else listed)
        }
        self.length = len(samples) if hasattr(samples, "__len__") else None
        self.unread: Iterator[int] = iter(range(self.length or 0))

    def find(self, image_id: int | str) -> Any:
        if image_id in self.indices:
            return self.samples[self.indices[image_id]]
        if self.length is None or (isinstance(image_id, int) and 0 <= image_id < self.length):
            sample = self.samples[image_id]
            if _id_in(sample) in (None, image_id):
                return sample
        for index in self.unread:
            sample = self.samples[index]
            if (found := _id_in(sample)) is None:
                break
            self.indices[found] = index
            if found == image_id:
                return sample
        raise ValueError(
            f"The data set has no sample with the image id {image_id!r}, as its index or as its `image_id`. "
            "Pass a function from the id to the image instead."
        )


class _Folder:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise FileNotFoundError(f"`images` is not a folder: {str(folder)!r}")
        self.folder = folder
        self.suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        self.paths: dict[int | str, list[Path]] = {}
        for path in sorted(folder.rglob("*")):
            if path.suffix.lower() in self.suffixes and not path.name.startswith("."):
                number = path.stem.rpartition("_")[2]  # COCO_val2014_000000000139
                self.paths.setdefault(path.stem.casefold(), []).append(path)
                if number.isdecimal():
                    self.paths.setdefault(int(number), []).append(path)

    def find(self, image_id: int | str) -> Path:
        name = Path(str(image_id))
        stem = name.stem if name.suffix.lower() in self.suffixes else name.name
        paths = self.paths.get(stem.casefold(), [])
        if stem.isdecimal() and not paths:
            paths = self.paths.get(int(stem), [])
        if not paths:
            raise FileNotFoundError(
                f"No image in {str(self.folder)!r} is named after the image id {image_id!r}. Give each target an "
                "`image_id` that names its file, or pass a function from the id to the image."
            )

        def distance(path: Path) -> tuple[bool, bool, bool, int]:
            in_its_folder = path.parent.as_posix().endswith(name.parent.as_posix())
            return not in_its_folder, path.name != name.name, path.stem != stem, len(path.parts)

        best, *others = sorted(paths, key=distance)
        for other in others:
            # One name with two suffixes is one photo, but `left_7` and `right_7` are two.
            if distance(other) == distance(best) and other.with_suffix("") != best.with_suffix(""):
                raise ValueError(f"The image id {image_id!r} could mean {str(best)!r} or {str(other)!r}")
        return best
