"""Find the rows that only pad a batch to a fixed size."""

from typing import cast

import torch
from torch import Tensor

from lightning_map.inputs.batch import VALID
from lightning_map.inputs.columns import Column, Ragged
from lightning_map.inputs.fields import Field
from lightning_map.ops import indices_of, rows_at


def may_have_padding(columns: dict[str, Column], blank_is_padding: bool) -> tuple[Tensor | None, Tensor | None]:
    """Whether there is a row that is not `valid`, and whether there is a box that could be blank; `None` for no."""
    valid, boxes = columns.get(VALID.key), columns.get("boxes")
    return (
        valid.count_nonzero() < len(valid) if isinstance(valid, Tensor) else None,
        _suspects(boxes).count_nonzero() if isinstance(boxes, Tensor) and blank_is_padding else None,
    )


def real_rows(columns: dict[str, Column], shapes: tuple[Field, ...]) -> Tensor:
    """The positions of the rows that are `valid`, less those with a box whose `shapes`, if given, are all blank."""
    valid, boxes = columns.get(VALID.key), columns.get("boxes")
    is_real = (
        valid.bool() if isinstance(valid, Tensor) else torch.ones_like(cast(Tensor, boxes)[:, 0], dtype=torch.bool)
    )
    if isinstance(boxes, Tensor) and shapes:
        suspects = indices_of(_suspects(boxes) & is_real)
        given = {field.key: columns[field.key] for field in shapes if field.key in columns}
        is_blank = torch.stack([_is_blank(column, suspects) for column in given.values()]).all(0)
        is_real = is_real.scatter(0, suspects, ~is_blank)
    return indices_of(is_real)


def _suspects(boxes: Tensor) -> Tensor:
    """Two equal coordinates, such as the top and the bottom, rule out nearly every real box."""
    far = min(3, boxes.shape[1] - 1)
    return boxes[:, far] == boxes[:, far // 2]


def _is_blank(column: Column, rows: Tensor) -> Tensor:
    """Which of the `rows` are empty, all 0 or all -1."""
    if isinstance(column, Ragged):
        return rows_at(column.counts, rows) == 0
    values = column[rows].double().unsqueeze(-1).flatten(1)
    return (values == 0).all(1) | (values == -1).all(1)
