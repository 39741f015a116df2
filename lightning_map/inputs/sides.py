"""The predictions or the targets of one batch, in either layout, checked from shapes and types alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, contains, itemgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.columns import join

#: One mapping for each image, or one for the whole batch.
Images = Sequence[Any] | Mapping[str, Any]

_HINTS = {
    "class_labels": "; `adapters.from_detr` converts Hugging Face targets",
    "cls": "; `adapters.from_yolo` converts YOLO batches",
}
# Where `torch.cat` brings mixed types to one of these, `join` would do no better.
_WIDEST_TYPES = (torch.int64, torch.float64)
_LABEL_TYPES = (torch.int64, torch.int32)
_dtype_of = attrgetter("dtype")


class Side(ABC):
    """`name` is `"preds"` or `"target"`. `labels` `[n]` are of all objects, and each image has `counts` of them."""

    name: str
    labels: Tensor
    counts: list[int]

    @abstractmethod
    def has(self, key: str) -> bool:
        """Whether any image has the field."""

    @abstractmethod
    def column(self, key: str, shape: tuple[int, ...], default: float | None = None) -> Tensor:
        """A copy `[n, *shape]` of one field of every object. With a `default`, some images may lack it."""

    @abstractmethod
    def each_image(self, key: str) -> Sequence[Any]:
        """Each image's value as it was given, or `None` where it has none."""

    @abstractmethod
    def as_given(self, key: str) -> Sequence[Any]:
        """The objects that hold the field, be it one for each image or one for all."""

    @abstractmethod
    def refuse(self, index: int, key: str, problem: str) -> NoReturn: ...

    def tensor(self, index: int, key: str, value: Any) -> Tensor:
        """A `value` that was given as a tensor, an array or a list, as a plain tensor."""
        try:
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            self.refuse(index, key, f"must be a tensor of numbers, got {type(value).__name__}")
        if tensor.is_complex():
            self.refuse(index, key, f"must be real numbers, got {tensor.dtype}")
        return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)

    def shaped(self, index: int, key: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        """A `value` that must have this `shape`."""
        tensor = self.tensor(index, key, value)
        if tensor.shape != shape:
            self.refuse(index, key, f"must have shape {_spelled(*shape)} for each image, got {tuple(tensor.shape)}")
        return tensor

    def rows(self, index: int, key: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        """A `value` that must be `[n, *shape]`, or empty in any way."""
        tensor = self.tensor(index, key, value)
        if not tensor.numel():
            tensor = tensor.reshape(0, *shape)
        if tensor.ndim == 0 or tensor.shape[1:] != shape:
            self.refuse(index, key, f"must have shape {_spelled('N', *shape)}, got {tuple(tensor.shape)}")
        return tensor

    def integers(self, key: str, values: Sequence[Any]) -> tuple[Tensor, list[int]]:
        """Each image's list of integers in `values`, joined, and the length of each."""
        joined, counts = _join_plain(values)
        if joined is not None and joined.dtype in _LABEL_TYPES and joined.ndim == 1:
            return joined if joined.dtype is torch.int64 else joined.long(), counts
        tensors = [self.tensor(index, key, value) for index, value in enumerate(values)]
        for index, tensor in enumerate(tensors):
            if tensor.numel() and tensor.is_floating_point():
                self.refuse(index, key, f"must be integers, got {tensor.dtype}")
            if tensor.numel() and tensor.ndim != 1:
                self.refuse(index, key, f"must have shape (N,), got {tuple(tensor.shape)}")
        return join([tensor.reshape(-1).long() for tensor in tensors], torch.int64), list(map(Tensor.numel, tensors))

    def check_length(self, index: int, key: str, length: int) -> None:
        if length != self.counts[index]:
            self.refuse(index, key, f"has length {length}, but 'labels' has length {self.counts[index]}")

    def refuse_missing(self, index: int, key: str, given: Mapping[str, Any]) -> NoReturn:
        hint = next((hint for other, hint in _HINTS.items() if other in given), "")
        self.refuse(index, key, f"is missing; the keys are {list(given)}{hint}")

    @abstractmethod
    def required(self, index: int, key: str) -> Any:
        """One image's value of a field that it must have."""


class PerImage(Side):
    """One mapping for each image. A target with nothing but `image_keys`, its id among them, has no objects."""

    def __init__(self, name: str, images: Sequence[Any], image_keys: frozenset[str]) -> None:
        self.name = name
        self.images = images
        self.image_keys = image_keys
        if images and isinstance(images[0], Tensor):  # which would take a key for an index
            self.required(0, "labels")
        try:
            labels = list(map(itemgetter("labels"), images))
        except (LookupError, TypeError):
            labels = [self.required(index, "labels") for index in range(len(images))]
        self.labels, self.counts = self.integers("labels", labels)

    def has(self, key: str) -> bool:
        return any(map(contains, self.images, repeat(key)))

    def column(self, key: str, shape: tuple[int, ...], default: float | None = None) -> Tensor:
        joined, sizes = _join_plain(map(itemgetter(key), self.images))
        if joined is not None and joined.shape[1:] == shape:
            size = math.prod(shape)
            if sizes == ([count * size for count in self.counts] if shape else self.counts):
                return joined
        parts = [self._checked(index, key, shape, default) for index in range(len(self.images))]
        return join(parts).reshape(-1, *shape)

    def each_image(self, key: str) -> Sequence[Any]:
        return [image.get(key) for image in self.images]

    as_given = each_image

    def required(self, index: int, key: str) -> Any:
        image = self.images[index]
        if not isinstance(image, Mapping):
            raise ValueError(
                f"Image {index} of the batch: {self.name}[{index}] must be a mapping such as "
                f"{{'boxes': ..., 'labels': ...}}, got {type(image).__name__}"
            )
        if key in image:
            return image[key]
        if "image_id" in image and self.image_keys.issuperset(image):
            return []
        self.refuse_missing(index, key, image)

    def refuse(self, index: int, key: str, problem: str) -> NoReturn:
        raise ValueError(f"Image {index} of the batch: {self.name}[{index}][{key!r}] {problem}")

    def _checked(self, index: int, key: str, shape: tuple[int, ...], default: float | None) -> Tensor:
        if default is not None and self.images[index].get(key) is None:
            return filled((self.counts[index], *shape), default, self.labels.device)
        value = self.rows(index, key, self.required(index, key), shape)
        self.check_length(index, key, value.shape[0])
        return value


class WholeBatch(Side):
    """One mapping, whose fields are `[B, N, ...]` for `B` images of `N` rows each."""

    def __init__(self, name: str, batch: Mapping[str, Any]) -> None:
        self.name = name
        self.batch = batch
        labels = self._tensor("labels")
        if labels.ndim != 2:
            self.refuse(0, "labels", f"must have shape (B, N), got {tuple(labels.shape)}. Put a single image in a list")
        if labels.is_floating_point() and labels.numel():
            self.refuse(0, "labels", f"must be integers, got {labels.dtype}")
        self.shape = labels.shape
        self.counts = [self.shape[1]] * self.shape[0]
        self.row_count = self.shape.numel()
        self.labels = torch.view_copy(labels if labels.dtype is torch.int64 else labels.long(), (self.row_count,))

    def has(self, key: str) -> bool:
        return self.batch.get(key) is not None

    def column(self, key: str, shape: tuple[int, ...], default: float | None = None) -> Tensor:
        value = self._tensor(key)
        if value.shape != (*self.shape, *shape):
            wanted = f"{_spelled('B', 'N', *shape)}, where 'labels' has (B, N) = {tuple(self.shape)}"
            self.refuse(0, key, f"must have shape {wanted}, got {tuple(value.shape)}")
        return torch.view_copy(value, (self.row_count, *shape))

    def each_image(self, key: str) -> Sequence[Any]:
        values = self.batch.get(key)
        if values is None:
            return [None] * len(self.counts)
        if isinstance(values, str) or not getattr(values, "ndim", hasattr(values, "__len__")):
            self.refuse(0, key, f"must have an entry for each image, got {values!r}")
        if len(values) != len(self.counts):
            self.refuse(0, key, f"has length {len(values)}, but the batch has {len(self.counts)} images")
        return values  # type: ignore[no-any-return]

    def as_given(self, key: str) -> Sequence[Any]:
        return [self.batch.get(key)]

    def required(self, index: int, key: str) -> Any:
        if key not in self.batch:
            self.refuse_missing(index, key, self.batch)
        return self.each_image(key)[index]

    def refuse(self, index: int, key: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.name}[{key!r}], given for the whole batch, {problem}")

    def _tensor(self, key: str) -> Tensor:
        value = self.batch.get(key)
        if type(value) is Tensor and not value.dtype.is_complex:
            return value
        if key not in self.batch:
            self.refuse_missing(0, key, self.batch)
        return self.tensor(0, key, value)


def filled(shape: tuple[int, ...], default: float, device: torch.device) -> Tensor:
    """Rows that stand in for an optional field, in a type that widens no other rows more than it must."""
    return torch.full(shape, default, dtype=torch.bool if default in (0, 1) else torch.float32, device=device)


def _join_plain(given: Iterable[Any]) -> tuple[Tensor | None, list[int]]:
    """The usual case, without a Python step for each image: the joined tensors, and each one's size."""
    try:
        values = list(given)
        if not isinstance(values[0], Tensor):
            return _join_on_host(values)
        joined = torch.cat(values)
        is_exact = joined.dtype in _WIDEST_TYPES or set(map(_dtype_of, values)) == {joined.dtype}
        if is_exact and not _is_wrapped(joined) and not joined.is_complex():
            return joined, list(map(Tensor.numel, values))
    except (LookupError, TypeError, ValueError, RuntimeError):
        pass  # the careful way will name the cause
    return None, []


def _join_on_host(values: list[Any]) -> tuple[Tensor | None, list[int]]:
    """The same for NumPy arrays, and for lists."""
    kinds = set(map(type, values))
    if kinds == {np.ndarray}:
        joined = np.ascontiguousarray(np.concatenate(list(filter(len, values))))
    elif kinds <= {list, tuple}:
        joined = np.array(list(chain.from_iterable(values)) or np.empty(0, np.int64))
    else:
        return None, []
    row_size = math.prod(joined.shape[1:])
    return torch.from_numpy(joined) if joined.dtype.kind in "biuf" else None, [len(rows) * row_size for rows in values]


def _is_wrapped(tensor: Tensor) -> bool:
    """Whether it is of a subclass that intercepts torch's functions, as torchvision's do."""
    return type(tensor) is not Tensor and torch.overrides.has_torch_function_unary(tensor)


def _spelled(*sizes: object) -> str:
    return f"({', '.join(map(str, sizes))}{',' * (len(sizes) == 1)})"
