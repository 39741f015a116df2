"""Find the rows that only pad a batch to a fixed size."""

from torch import Tensor

from lightning_map.inputs.batch import VALID
from lightning_map.inputs.columns import Column, Ragged
from lightning_map.inputs.fields import Field
from lightning_map.ops import indices_of, mask_of, rows_at


def may_be_padding(columns: dict[str, Column]) -> Tensor | None:
    """Whether there is a box that could be blank."""
    boxes = columns.get("boxes")
    return _suspects(boxes).any() if isinstance(boxes, Tensor) else None


def real_rows(columns: dict[str, Column], shapes: tuple[Field, ...]) -> Tensor | None:
    """The positions of the rows that are objects, or `None` if all are.

    A row is padding if it is not `valid`, or if it has a box and all of its `shapes` are blank.
    """
    valid, boxes = columns.get(VALID.key), columns.get("boxes")
    is_real = valid.bool() if isinstance(valid, Tensor) else None
    if isinstance(boxes, Tensor) and shapes:
        suspect = _suspects(boxes)
        blank = indices_of(suspect if is_real is None else suspect & is_real)
        for key in {field.key for field in shapes if field.key in columns} if blank.numel() else ():
            column = columns[key]
            is_blank = rows_at(column.counts, blank) == 0 if isinstance(column, Ragged) else _is_blank(column[blank])
            blank = blank[is_blank]
        if blank.numel():
            is_filled = ~mask_of(blank, boxes.shape[0])
            is_real = is_filled if is_real is None else is_filled & is_real
    if is_real is None:
        return None
    rows = indices_of(is_real)
    return None if rows.shape == is_real.shape else rows


def _suspects(boxes: Tensor) -> Tensor:
    """Two equal coordinates, such as the top and the bottom, rule out nearly every real box."""
    far = min(3, boxes.shape[1] - 1)
    return boxes[:, far] == boxes[:, far // 2]


def _is_blank(rows: Tensor) -> Tensor:
    """Which of `[n, ...]` are all 0 or all -1."""
    rows = rows.double().unsqueeze(-1).flatten(1)
    return (rows == 0).all(1) | (rows == -1).all(1)
