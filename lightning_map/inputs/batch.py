"""One call of `update` as flat columns. No value is read, so no device is waited for."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, repeat
from operator import contains, itemgetter
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lightning_map.inputs.columns import Column, column_at, column_between, column_on, join_column
from lightning_map.inputs.fields import Field, Layout
from lightning_map.inputs.foreign import as_mapping
from lightning_map.inputs.image_ids import BatchIds, join_ids, read_ids
from lightning_map.inputs.sides import Images, PerImage, Side, WholeBatch, filled
from lightning_map.inputs.tags import BatchTags, join_tags, read_tags
from lightning_map.ops import CPU, constant, indices_of, moved

#: Marks the real rows of a whole batch.
VALID = Field("valid", default=1)
LABELS = Field("labels")


class Rows(NamedTuple):
    """The objects of one side, image after image."""

    #: How many each image has.
    counts: list[int]
    #: `labels`, and each field that was given.
    columns: dict[str, Column]

    def between(self, first: int, end: int) -> "Rows":
        counts, start = self.counts[first:end], sum(self.counts[:first])
        return Rows(
            counts, {key: column_between(column, start, start + sum(counts)) for key, column in self.columns.items()}
        )

    def without_invalid(self) -> "Rows":
        """Without the rows that are not `valid`. Finding them waits for their device."""
        columns = dict(self.columns)
        valid = columns.pop(VALID.key, None)
        if not isinstance(valid, Tensor) or (real := indices_of(valid)).shape == valid.shape:
            return Rows(self.counts, columns)
        counts = torch.searchsorted(real, constant([0, *accumulate(self.counts)], torch.int64, real.device)).diff()
        columns = {key: column_at(column_on(column, real.device), real) for key, column in columns.items()}
        return Rows(counts.tolist(), columns)


class Batch(NamedTuple):
    preds: Rows
    target: Rows
    #: The fields that have a row for each image.
    images: dict[str, Column]
    image_ids: BatchIds
    tags: BatchTags | None = None

    @property
    def image_count(self) -> int:
        return len(self.preds.counts)

    @property
    def device(self) -> torch.device:
        """That of the scores."""
        return cast(Tensor, self.preds.columns["scores"]).device

    def between(self, first: int, end: int) -> "Batch":
        """The images `first:end`, without their ids and tags."""
        images = {key: column_between(column, first, end) for key, column in self.images.items()}
        return Batch(self.preds.between(first, end), self.target.between(first, end), images, [])

    def to(self, device: torch.device) -> "Batch":
        def on_device(columns: dict[str, Column]) -> dict[str, Column]:
            return {key: column_on(column, device) for key, column in columns.items()}

        preds, target = (Rows(rows.counts, on_device(rows.columns)) for rows in (self.preds, self.target))
        ids = moved(self.image_ids, device) if isinstance(self.image_ids, Tensor) else self.image_ids
        tags = self.tags and {k: moved(v, device) if isinstance(v, Tensor) else v for k, v in self.tags.items()}
        return Batch(preds, target, on_device(self.images), ids, tags)


def read_batch(preds: Images, target: Images, layout: Layout) -> Batch:
    """Check a batch, and copy the fields of the `layout`."""
    found, true = _side("preds", preds, layout), _side("target", target, layout)
    if len(found.counts) != len(true.counts):
        lengths = f"{len(found.counts)} and {len(true.counts)}"
        raise ValueError(f"`preds` and `target` must have the same length, got {lengths} images")
    return Batch(
        _rows(layout.preds, found, true),
        _rows(layout.target, true, found),
        _columns(layout.image, true, found),
        read_ids(true),
        read_tags(true),
    )


def join_batches(batches: Sequence[Batch], layout: Layout) -> Batch:
    if len(batches) <= 1:
        return batches[0] if batches else read_batch([], [], layout)
    preds, target, images, ids, tags = zip(*batches, strict=True)
    return Batch(
        _join_rows(preds, layout.preds),
        _join_rows(target, layout.target),
        {key: join_column([columns[key] for columns in images]) for key in layout.image},
        join_ids(ids),
        join_tags(tags, [batch.image_count for batch in batches]) if any(tags) else None,
    )


def _side(name: str, images: Images, layout: Layout) -> Side:
    if type(images) is dict or (type(images) is not list and isinstance(images, Mapping)):
        return WholeBatch(name, images)
    if type(images) is list or (isinstance(images, Sequence) and not isinstance(images, str)):
        if images and type(images[0]) is not dict:
            images = [as_mapping(image, layout) for image in images]
        return PerImage(name, images, layout.image_keys if name == "target" else frozenset())
    raise ValueError(
        f"`{name}` must be a sequence with one mapping for each image, or one mapping for the whole batch, "
        f"got {type(images).__name__}"
    )


def _rows(fields: dict[str, Field], side: Side, other: Side) -> Rows:
    columns = _columns(fields, side, other)
    columns["labels"] = side.labels
    if type(side) is WholeBatch and side.has(VALID.key):
        columns[VALID.key] = side.column(VALID.key, ())
    return Rows(side.counts, columns)


def _columns(fields: dict[str, Field], side: Side, other: Side) -> dict[str, Column]:
    return {key: column for key, field in fields.items() if (column := field.read(side, other)) is not None}


def _join_rows(parts: Sequence[Rows], fields: dict[str, Field]) -> Rows:
    given = [part.columns for part in parts]
    columns = {}
    for field in (LABELS, *fields.values(), VALID):
        present = sum(map(contains, given, repeat(field.key)))
        if present == len(parts):
            columns[field.key] = join_column(list(map(itemgetter(field.key), given)))
        elif present:
            columns[field.key] = join_column([_given_or_default(part, field) for part in parts])
    return Rows(list(chain.from_iterable(part.counts for part in parts)), columns)


def _given_or_default(rows: Rows, field: Field) -> Column:
    if field.key in rows.columns:
        return rows.columns[field.key]
    return filled((sum(rows.counts), *field.shape), field.default or 0, CPU)
