"""Tags: a user's names for what an image shows, such as `{"time": "night", "camera": 3}`."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.columns import join
from lightning_map.inputs.sides import Side, WholeBatch

#: `None` where an image lacks the tag.
TagValue = str | int | float | bool | None
#: By name, a value for each image.
Tags = dict[str, list[TagValue]]
#: The same for one batch. Values stay a tensor if they came as such, to spare a wait.
BatchTags = Mapping[str, Tensor | list[TagValue]]


def read_tags(target: Side) -> BatchTags | None:
    if not target.has("tags"):
        return None
    given = target.batch["tags"] if isinstance(target, WholeBatch) else None
    if not isinstance(given, Mapping):
        given = _by_name(target)
    return {str(name): _column(target, name, values) for name, values in given.items()} or None


def join_tags(parts: Sequence[BatchTags | None], image_counts: Sequence[int]) -> BatchTags | None:
    """The tags of several batches, of which each has `image_counts` images."""
    joined: dict[str, Tensor | list[TagValue]] = {}
    for name in dict.fromkeys(chain.from_iterable(filter(None, parts))):
        columns = [(tags or {}).get(name, [None] * count) for tags, count in zip(parts, image_counts, strict=True)]
        joined[name] = join(columns) if _are_alike(columns) else list(chain.from_iterable(map(_listed, columns)))  # type: ignore[arg-type]
    return joined or None


def listed_tags(tags: BatchTags | None) -> Tags:
    return {name: _listed(values) for name, values in (tags or {}).items()}


def tags_at(tags: Tags, images: np.ndarray) -> Tags:
    """Those of the images at some positions, less the tags that none of them has."""
    positions = images.tolist() if tags else []
    chosen = {name: list(map(tags[name].__getitem__, positions)) for name in tags}
    return {name: values for name, values in chosen.items() if values.count(None) < len(values)}


def plain_tag(value: object) -> TagValue:
    """One value as a built-in type, which JSON and a safe `torch.load` can hold. NaN stands for none."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and math.prod(value.shape) == 1:
        (value,) = _numbers(value.flatten()) if isinstance(value, Tensor) else [value.item()]
    if isinstance(value, Enum):
        return plain_tag(value.value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, PurePath):
        return str(value)
    raise ValueError(f"must be one string, number or bool for each image, got {type(value).__name__}")


def _by_name(target: Side) -> dict[Any, list[Any]]:
    images = target.each_image("tags")
    for index, tags in enumerate(images):
        if tags is not None and not isinstance(tags, Mapping):
            target.refuse(index, "tags", f"must be a mapping such as {{'time': 'night'}}, got {type(tags).__name__}")
    names = dict.fromkeys(chain.from_iterable(filter(None, images)))
    return {name: [tags.get(name) if tags else None for tags in images] for name in names}


def _column(target: Side, name: object, values: Any) -> Tensor | list[TagValue]:
    images = len(target.counts)
    if not isinstance(name, str):
        index = 0 if isinstance(target, WholeBatch) else next((i for i, v in enumerate(values) if v is not None), 0)
        target.refuse(index, "tags", f"must have strings for keys, got {name!r}")
    if isinstance(values, str) or not getattr(values, "ndim", isinstance(values, Sequence)) or len(values) != images:
        target.refuse(
            0, "tags", f"must have a list or a tensor under {name!r}, with a value for each of {images} images"
        )
    if isinstance(values, Tensor) and values.numel() == images and not values.is_complex():
        return values.as_subclass(Tensor).flatten().clone()
    if _are_alike(values) and all(value.numel() == 1 and not value.is_complex() for value in values):
        return join([value.as_subclass(Tensor).reshape(1) for value in values])
    column = []
    for index, value in enumerate(values):
        try:
            column.append(plain_tag(value))
        except ValueError as error:
            target.refuse(index, "tags", f"has {name!r}, which {error}")
    return column


def _are_alike(values: Sequence[Any]) -> bool:
    """Whether all are tensors of one type, so that joining them changes no value."""
    return all(map(torch.is_tensor, values)) and len({value.dtype for value in values}) == 1


def _listed(values: Tensor | list[TagValue]) -> list[TagValue]:
    return list(map(plain_tag, _numbers(values))) if isinstance(values, Tensor) else values


def _numbers(values: Tensor) -> list[Any]:
    """A float32 is read as its shortest decimal, so that the slice of 0.1 is found under 0.1."""
    numbers: list[Any] = values.tolist()
    return [float(str(np.float32(number))) for number in numbers] if values.dtype is torch.float32 else numbers
