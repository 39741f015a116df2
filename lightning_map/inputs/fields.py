"""What a geometry or a protocol declares that it needs from each batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.columns import Column, Ragged, join, on_host
from lightning_map.inputs.sides import Side


@dataclass(frozen=True)
class Field:
    """A key of the mappings that `update` takes, with a row of some `shape` for each object.

    Args:
        key: Its name in the mappings.
        shape: Of one row, such as `(4,)` for boxes.
        of: Who has it. `"image"` is for a target's fields that describe the whole image.
        default: Makes it optional: the value of the rows that lack it.
    """

    key: str
    shape: tuple[int, ...] = ()
    of: Literal["both", "preds", "target", "image"] = "both"
    default: float | None = None

    def read(self, side: Side, other: Side) -> Column | None:
        """This field of one side of a batch, as a copy; `None` if it is optional and absent."""
        if self.default is not None and not side.has(self.key):
            return None
        return side.column(self.key, self.shape, self.default)


@dataclass(frozen=True)
class ImageField(Field):
    """One row for each image, which is all zeros where it is not given."""

    of: Literal["image"] = "image"

    def read(self, side: Side, other: Side) -> Tensor:
        blank = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        given = enumerate(side.each_image(self.key))
        rows = [blank if row is None else side.shaped(index, self.key, row, self.shape) for index, row in given]
        return join(rows).view(-1, *self.shape)


@dataclass(frozen=True)
class RowList(Field):
    """An optional list of rows for each image, kept as their numbers in turn."""

    of: Literal["image"] = "image"

    def read(self, side: Side, other: Side) -> Ragged:
        given = enumerate(side.each_image(self.key))
        lists = [
            side.rows(index, self.key, () if rows is None else rows, self.shape).flatten() for index, rows in given
        ]
        return Ragged(join(lists), on_host(list(map(Tensor.numel, lists))))


@dataclass(frozen=True)
class LabelList(Field):
    """An optional list of labels for each image."""

    of: Literal["image"] = "image"

    def read(self, side: Side, other: Side) -> Ragged:
        lists = [() if labels is None else labels for labels in side.each_image(self.key)]
        labels, counts = side.integers(self.key, lists)
        return Ragged(labels, on_host(counts))


@dataclass(frozen=True)
class Presence(Field):
    """Whether each image has any of the fields `subjects`, even an empty one."""

    of: Literal["image"] = "image"
    subjects: tuple[str, ...] = ()

    def read(self, side: Side, other: Side) -> Column:
        has = [False] * len(side.counts)
        for key in self.subjects:
            if not all(has):
                has = [known or value is not None for known, value in zip(has, side.each_image(key), strict=True)]
        return torch.from_numpy(np.array(has, dtype=bool))


_COMMON = (
    Field("scores", of="preds"),
    *(Field(key, of="target", default=0) for key in ("iscrowd", "difficult", "area")),
)


@dataclass(frozen=True)
class Layout:
    """What a state keeps, and the settings without which its numbers mean nothing."""

    #: Of the geometries.
    shapes: tuple[Field, ...]
    #: Of the protocol.
    extras: tuple[Field, ...]
    box_format: str

    @cached_property
    def preds(self) -> dict[str, Field]:
        return self._fields("both", "preds")

    @cached_property
    def target(self) -> dict[str, Field]:
        return self._fields("both", "target")

    @cached_property
    def image(self) -> dict[str, Field]:
        return self._fields("image")

    @cached_property
    def image_keys(self) -> frozenset[str]:
        """All that a target may have if it is to stand for an image without objects."""
        return frozenset({"image_id", "tags", "neg_category_ids", "not_exhaustive_category_ids", *self.image})

    def covers(self, other: "Layout") -> bool:
        """Whether batches that were read for this layout have all that the `other` needs."""
        return all(
            key in ours and ours[key].shape == field.shape and (ours[key].default is None or field.default is not None)
            for ours, theirs in ((self.preds, other.preds), (self.target, other.target), (self.image, other.image))
            for key, field in theirs.items()
        )

    def _fields(self, *owners: str) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        for field in (*_COMMON, *self.extras, *self.shapes):
            # Two geometries may share a field, which is then required if either requires it.
            if field.of in owners and (field.key not in fields or fields[field.key].default is not None):
                fields[field.key] = field
        return fields
