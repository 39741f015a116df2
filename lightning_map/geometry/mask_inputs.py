"""Check the masks that users give, dense or as run lengths, and encode them as they arrive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_map.geometry.run_lengths import RunLengthError, read_run_lengths, size_of
from lightning_map.geometry.strips import MAX_SIDE, from_dense
from lightning_map.inputs.columns import Column, Ragged, join, on_host
from lightning_map.inputs.fields import Field
from lightning_map.inputs.sides import Side

_Size = tuple[int, int]


@dataclass(frozen=True)
class MaskField(Field):
    """Masks, kept as strips."""

    def read(self, side: Side, other: Side) -> Ragged:
        parts = list(_encode(side))
        values, counts = [part.values for part in parts], [part.counts for part in parts]
        return Ragged(join(values, torch.int32), join(counts, torch.int64))


@dataclass(frozen=True)
class MaskSizes(Field):
    """The height and width of each image's masks, on which both sides must agree; zeros if it has none."""

    shape: tuple[int, ...] = (2,)
    of: Literal["image"] = "image"

    def read(self, side: Side, other: Side) -> Tensor:
        sizes = []
        for index in range(len(side.counts)):
            found, true = _size(other, index), _size(side, index)
            if found and true and found != true:
                other.refuse(index, "masks", f"have size {found}, but the target's masks have size {true}")
            sizes.append(found or true or (0, 0))
        return on_host(sizes).reshape(-1, 2)


@dataclass(frozen=True)
class BoxesBesideMasks(Field):
    """They serve only to show which empty masks are padding, so any that do not fit are passed over."""

    def read(self, side: Side, other: Side) -> Column | None:
        try:
            return super().read(side, other)
        except ValueError:
            return None


def _size(side: Side, index: int) -> _Size | None:
    """Check one image's masks and return their size, or `None` if it has none."""
    masks = side.required(index, "masks")
    side.check_length(index, "masks", len(masks) if hasattr(masks, "__len__") else 0)
    if not side.counts[index]:
        return None
    if not isinstance(masks, (list, tuple)):
        shape = tuple(side.tensor(index, "masks", masks).shape)
        if len(shape) < 3 or shape[1:-2] not in ((), (1,)) or max(shape[-2:]) > MAX_SIDE:
            side.refuse(index, "masks", f"must be (N, H, W) or (N, 1, H, W), with sides to {MAX_SIDE:,}, got {shape}")
        return shape[-2], shape[-1]
    try:
        alike = masks[:1] if set(map(type, masks)) == {dict} and _have_one_size(masks) else masks
        sizes = {size_of(mask, number) for number, mask in enumerate(alike)}
    except RunLengthError as error:
        side.refuse(index, "masks", f"item {error.index} {error}")
    if len(sizes) > 1:
        side.refuse(index, "masks", f"differ in size: {sorted(sizes)}")
    return sizes.pop()


def _have_one_size(masks: Sequence[Any]) -> bool:
    """The usual case, without a Python step for each run-length mask."""
    try:
        sizes, _ = zip(*map(itemgetter("size", "counts"), masks), strict=True)
        return sizes.count(sizes[0]) == len(sizes)
    except (LookupError, TypeError, ValueError, RuntimeError):
        return False


def _encode(side: Side) -> Iterator[Ragged]:
    """Neighbouring images whose masks are of one kind are encoded together."""
    sizes = {index: size for index in range(len(side.counts)) if (size := _size(side, index))}
    given = {index: side.required(index, "masks") for index in sizes}
    dense = {
        index: side.tensor(index, "masks", masks).flatten(0, -3)
        for index, masks in given.items()
        if not isinstance(masks, (list, tuple))
    }
    kinds = {index: (sizes[index], masks.dtype, masks.device) for index, masks in dense.items()}
    for kind, images in groupby(sizes, kinds.get):
        if kind is not None:
            yield from from_dense([dense[index] for index in images])
            continue
        items = [(index, number, mask) for index in images for number, mask in enumerate(given[index])]
        try:
            yield read_run_lengths([mask for _, _, mask in items], [sizes[index] for index, _, _ in items])
        except RunLengthError as error:
            index, number, _ = items[error.index]
            side.refuse(index, "masks", f"item {number} {error}")
