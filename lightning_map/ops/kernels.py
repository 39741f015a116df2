"""Single ops, each by the fastest kernel of its device. Where that is NumPy's, it runs on the tensor's own memory."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

# A CPU is fastest while its temporaries stay in cache; a GPU pays for launches, not bytes.
CPU_CHUNK = 1 << 18
GPU_CHUNK = 1 << 24

_FEW_BOUNDS = 32
_HUGE_PAGES_FROM = 1 << 22  # bytes


def on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def chunk_size(like: Tensor) -> int:
    """How many elements to work on at a time, on the device of `like`."""
    return CPU_CHUNK if on_cpu(like) else GPU_CHUNK


def allocate(length: int, dtype: torch.dtype, like: Tensor) -> Tensor:
    """An uninitialised 1-D tensor on the device of `like`."""
    if on_cpu(like) and length * dtype.itemsize >= _HUGE_PAGES_FROM:
        # NumPy asks for huge pages. Faulting in small ones costs more than filling them.
        return torch.from_numpy(np.empty(length * dtype.itemsize, np.uint8)).view(dtype)
    return like.new_empty(length, dtype=dtype)


def rows_at(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, several times faster."""
    if values.ndim == 2 and on_cpu(values):  # torch has a fast path for one axis only
        if values.shape[1] == 1:
            return values.select(1, 0).index_select(0, index).unsqueeze_(1)
        if values.dtype is torch.float32 and values.is_contiguous():
            return torch.from_numpy(values.numpy().take(index.numpy(), 0))
    return values.index_select(0, index)


def unpermute(values: Tensor, index: Tensor) -> Tensor:
    """The inverse of `rows_at` for a permutation: `result[index] = values`."""
    return torch.empty_like(values).scatter_(0, index, values)


def indices_of(mask: Tensor) -> Tensor:
    """Positions of the non-zero elements of a 1-D tensor."""
    if on_cpu(mask):
        return torch.from_numpy(mask.numpy().astype(bool, copy=False).nonzero()[0])
    return mask.nonzero().squeeze(1)


def mask_of(index: Tensor, length: int) -> Tensor:
    """The inverse of `indices_of`: a `[length]` mask that holds at `index`."""
    return index.new_zeros(length, dtype=torch.bool).index_fill_(0, index.long(), True)


def repeat_each(values: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    """Each of the 1-D `values`, `counts` times. Passing the `total` saves a wait for the device."""
    if on_cpu(values) and total != 0:
        return torch.from_numpy(values.numpy().repeat(counts.numpy()))
    return values.repeat_interleave(counts, output_size=total)


def compare(relation: Callable[[Any, float], Any], values: Tensor, bound: float) -> Tensor:
    """A comparison from `operator`, between a long tensor of integers or float64 and a number."""
    return (
        torch.from_numpy(relation(values.numpy(), bound)) if on_cpu(values) else cast(Tensor, relation(values, bound))
    )


def count_reached(values: Tensor, bounds: Tensor) -> Tensor:
    """How many of the ascending `bounds` each of the 1-D `values` reaches, as int32."""
    if on_cpu(values) and bounds.shape[0] <= _FEW_BOUNDS:
        reached = values.numpy() >= bounds.numpy()[:, None]
        return torch.from_numpy(reached.view(np.uint8).sum(0, dtype=np.uint8).astype(np.int32))
    return torch.bucketize(values, bounds, right=True, out_int32=True)
