"""One field of many per-image mappings as one tensor, checked from shapes and types alone."""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter, contains, itemgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.columns import EMPTY, join

Images = Sequence[Mapping[str, Any]]

_IMAGE_LEVEL_KEYS = {"image_id", "neg_category_ids", "not_exhaustive_category_ids"}
_HINTS = {
    "class_labels": "; `adapters.from_detr` converts Hugging Face targets",
    "cls": "; `adapters.from_yolo` converts YOLO batches",
}
# Where `torch.cat` brings mixed types to one of these, `join` would do no better.
_WIDEST_TYPES = (torch.int64, torch.float64)
_dtype_of = attrgetter("dtype")


class Side:
    """The predictions or the targets of one batch. `counts` has the number of objects in each image."""

    def __init__(self, name: str, images: Images) -> None:
        self.name = name
        self.images = images
        self.labels, self.counts = self.integers("labels")

    def integers(self, key: str, optional: bool = False) -> tuple[Tensor, list[int]]:
        """A 1-D integer field of any length, and that length in each image. An absent optional field is empty."""
        joined, sizes = self._join_plain(key)
        if joined is not None and joined.dtype is torch.int64 and joined.ndim == 1:
            return joined, sizes
        values = [
            EMPTY if optional and key not in image else self.tensor(index, key)
            for index, image in enumerate(self.images)
        ]
        for index, value in enumerate(values):
            if value.numel() and value.is_floating_point():
                self.refuse(index, key, f"must be integers, got {value.dtype}")
            if value.numel() and value.ndim != 1:
                self.refuse(index, key, f"must have shape (N,), got {tuple(value.shape)}")
        return join([value.reshape(-1).long() for value in values], torch.int64), list(map(Tensor.numel, values))

    def column(self, key: str, *shape: int, optional: bool = False) -> Tensor:
        """The field `key` of every object, `[sum(counts), *shape]`, as a copy.

        An optional field is zero in the images that lack it, and `EMPTY` if they all do.
        """
        if optional and not any(map(contains, self.images, repeat(key))):
            return EMPTY
        joined, sizes = self._join_plain(key)
        if joined is not None:
            if not shape and joined.ndim == 1 and sizes == self.counts:
                return joined
            size = math.prod(shape)
            if joined.shape[1:] == shape and sizes == [count * size for count in self.counts]:
                return joined
        return join([self._checked(index, key, shape, optional) for index in range(len(self.images))]).reshape(
            -1, *shape
        )

    def get(self, index: int, key: str) -> Any:
        """A required field of one image. A target that only names its image has no objects."""
        image = self.images[index]
        if not isinstance(image, Mapping):
            raise ValueError(
                f"Image {index} of the batch: {self.name}[{index}] must be a mapping such as "
                f"{{'boxes': ..., 'labels': ...}}, got {type(image).__name__}"
            )
        if key in image:
            return image[key]
        if self.name == "target" and "image_id" in image and _IMAGE_LEVEL_KEYS.issuperset(image):
            return []
        hint = next((hint for other, hint in _HINTS.items() if other in image), "")
        self.refuse(index, key, f"is missing; the keys are {list(image)}{hint}")

    def tensor(self, index: int, key: str) -> Tensor:
        """A required field of one image, given as a tensor, an array or a list, as a plain tensor."""
        value = self.get(index, key)
        try:
            tensor = value.as_subclass(Tensor) if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            self.refuse(index, key, f"must be a tensor of numbers, got {type(value).__name__}")
        if tensor.is_complex():
            self.refuse(index, key, f"must be real numbers, got {tensor.dtype}")
        return tensor

    def check_length(self, index: int, key: str, length: int) -> None:
        if length != self.counts[index]:
            self.refuse(index, key, f"has length {length}, but 'labels' has length {self.counts[index]}")

    def refuse(self, index: int, key: str, problem: str) -> NoReturn:
        raise ValueError(f"Image {index} of the batch: {self.name}[{index}][{key!r}] {problem}")

    def _join_plain(self, key: str) -> tuple[Tensor | None, list[int]]:
        """The usual case, without a Python step for each image: the joined tensors, and each one's size."""
        try:
            values = list(map(itemgetter(key), self.images))
            joined = torch.cat(values)
            is_exact = joined.dtype in _WIDEST_TYPES or set(map(_dtype_of, values)) == {joined.dtype}
            if is_exact and type(joined) is Tensor and not joined.is_complex():
                return joined, list(map(Tensor.numel, values))
        except (LookupError, TypeError, ValueError, RuntimeError):
            pass  # the careful way will name the cause
        return None, []

    def _checked(self, index: int, key: str, shape: tuple[int, ...], optional: bool) -> Tensor:
        if optional and self.images[index].get(key) is None:
            return self.labels.new_zeros((self.counts[index], *shape), dtype=torch.bool)
        value = self.tensor(index, key)
        if not value.numel():
            value = value.reshape(0, *shape)
        if value.ndim == 0 or value.shape[1:] != shape:
            wanted = f"(N, {', '.join(map(str, shape))})" if shape else "(N,)"
            self.refuse(index, key, f"must have shape {wanted}, got {tuple(value.shape)}")
        self.check_length(index, key, value.shape[0])
        return value
