"""Columns, which have one row for each object or image, and how to join them without losing a bit."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_map.ops import moved, offsets, ranges, rows_at, working_device

EMPTY = torch.empty(0, dtype=torch.int64, device="cpu")
_kind_of = attrgetter("dtype", "is_cpu")


class Ragged(NamedTuple):
    """A column whose `n` rows differ in length."""

    #: Those of all rows, back to back.
    values: Tensor
    #: `[n]`: how many each row has.
    counts: Tensor


Column = Tensor | Ragged
_Column = TypeVar("_Column", bound=Column)


def join(parts: Sequence[Tensor], empty_dtype: torch.dtype = torch.float32) -> Tensor:
    """Concatenate tensors of any types and devices, losing nothing: `torch.cat` would put int64 into float16."""
    if not parts:
        return torch.empty(0, dtype=empty_dtype, device="cpu")
    sizes = list(map(Tensor.numel, parts))
    parts = list(compress(parts, sizes)) or parts[:1]  # one empty part would take `cat` off its fast path
    if len(set(map(_kind_of, parts))) > 1:
        device = next((part.device for part in parts if not part.is_cpu), parts[0].device)
        dtypes = {part.dtype for part in parts}
        widest = torch.float64 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64
        dtype = dtypes.pop() if len(dtypes) == 1 else widest
        device = working_device(device) if dtype is torch.float64 else device
        # In two steps: a single copy from MPS to float64 on the CPU can leave the result unwritten.
        parts = [moved(part, device).to(dtype) for part in parts]
    # Given a destination, `cat` is also safe from autocast, under which it refuses the other half type.
    return torch.cat(list(parts), out=parts[0].new_empty(0))


def join_column(parts: Sequence[Any]) -> Column:
    """One column from the same column of one or more batches."""
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    return Ragged(*map(join, zip(*parts, strict=True))) if isinstance(parts[0], Ragged) else join(parts)


def column_on(column: _Column, device: torch.device) -> _Column:
    if isinstance(column, Ragged):
        return Ragged(moved(column.values, device), moved(column.counts, device))  # type: ignore[return-value]
    return moved(column, device)  # type: ignore[return-value]


def column_at(column: Column, index: Tensor) -> Column:
    """The rows at the integer positions `index`, which is on the column's device."""
    if not isinstance(column, Ragged):
        return rows_at(column, index)
    counts = rows_at(column.counts, index)
    return Ragged(rows_at(column.values, ranges(rows_at(offsets(column.counts), index), counts)), counts)


def column_between(column: Column, start: int, end: int) -> Column:
    if not isinstance(column, Ragged):
        return column[start:end]
    counts, first = column.counts[start:end], int(column.counts[:start].sum())
    return Ragged(column.values[first : first + int(counts.sum())], counts)


def on_host(values: Sequence[Any]) -> Tensor:
    """Python integers, or rows of them, as an int64 tensor in host memory."""
    return torch.from_numpy(np.array(values, dtype=np.int64))


def widen(values: Tensor) -> Tensor:
    """`values` as float32 or float64, whichever holds them exactly."""
    exact_in_float32 = values.element_size() <= 2 or values.dtype == torch.float32
    return values.to(torch.float32 if exact_in_float32 else torch.float64)
