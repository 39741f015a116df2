"""Single ops, each by the fastest kernel of its device. Where that is NumPy's, it runs on the tensor's own memory.

Each choice here saves 4% to 16% of `compute` on a CPU, or a wait on a GPU: see docs/architecture.md.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

# A CPU is fastest while its temporaries stay in cache; a GPU pays for launches, not bytes.
CPU_CHUNK = 1 << 18
GPU_CHUNK = 1 << 24

_FEW_BOUNDS, _SCAN_WIDTH = 32, 4096


def on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def chunk_size(device: torch.device) -> int:
    """How many elements to work on at a time."""
    return CPU_CHUNK if device.type == "cpu" else GPU_CHUNK


def is_many(elements: int, device: torch.device) -> bool:
    """Whether it pays to spend some dozen ops on sparing most of the work for so many."""
    return elements > chunk_size(device) // 8


def rows_at(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, several times faster."""
    if values.ndim == 2 and on_cpu(values):  # torch has a fast path for one axis only
        if values.shape[1] == 1:
            return values.select(1, 0).index_select(0, index).unsqueeze_(1)
        if values.dtype in (torch.float32, torch.float64) and values.is_contiguous():
            return torch.from_numpy(values.numpy().take(index.numpy(), 0))
    return values.index_select(0, index)


def unpermute(values: Tensor, index: Tensor) -> Tensor:
    """The inverse of `rows_at` for a permutation: `result[index] = values`."""
    return torch.empty_like(values).scatter_(0, index, values)


def indices_of(mask: Tensor, count: int | None = None) -> Tensor:
    """Positions of the non-zero elements of a 1-D tensor. Passing their `count` saves a wait for the device."""
    if on_cpu(mask):
        return torch.from_numpy(mask.numpy().astype(bool, copy=False).nonzero()[0])
    if count is None:
        return mask.nonzero().squeeze(1)
    return torch.searchsorted(mask.bool().cumsum(0), torch.arange(1, count + 1, device=mask.device))


def count_each(keys: Tensor, bound: int, mask: Tensor | None = None) -> Tensor:
    """`[bound]` int32: how often each key is among the `keys` `[n]`, or among those where `mask` `[n]` holds."""
    ones = torch.ones_like(keys, dtype=torch.int32) if mask is None else mask.int()
    return ones.new_zeros(bound).scatter_add_(0, keys.long(), ones)  # `bincount` would wait for the device twice


def running_max(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values.cummax(0)` of 1-D integers."""
    length = values.shape[0]
    if on_cpu(values) or length <= _SCAN_WIDTH:
        return values.cummax(0)
    # CUDA scans a row with one block of threads, so it is given many rows, and then their maxima.
    within, index = pad(values, (0, -length % _SCAN_WIDTH)).view(-1, _SCAN_WIDTH).cummax(1)
    index += torch.arange(0, length, _SCAN_WIDTH, device=values.device)[:, None]
    best, best_row = running_max(within[:-1, -1])
    index[1:] = torch.where(within[1:] < best[:, None], index[:, -1][best_row, None], index[1:])
    index = index.view(-1)[:length]
    return values.index_select(0, index), index


def mask_of(index: Tensor, length: int) -> Tensor:
    """The inverse of `indices_of`: a `[length]` mask that holds at `index`."""
    return index.new_zeros(length, dtype=torch.bool).index_fill_(0, index.long(), True)


def repeat_each(values: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    """Each row of `values`, `counts` times. Passing the `total` saves a wait for the device."""
    if on_cpu(values) and total != 0:
        return torch.from_numpy(values.numpy().repeat(counts.numpy(), 0))
    return values.repeat_interleave(counts, 0, output_size=total)


def compare(relation: Callable[[Any, Any], Any], values: Tensor, other: Tensor | float) -> Tensor:
    """A comparison from `operator`, of a long tensor with one like it or with a number that its type holds."""
    if not on_cpu(values):
        return cast(Tensor, relation(values, other))
    return torch.from_numpy(relation(values.numpy(), other.numpy() if isinstance(other, Tensor) else other))


def count_reached(values: Tensor, bounds: Tensor) -> Tensor:
    """How many of the ascending `bounds` each of the 1-D `values` reaches, as int32."""
    if on_cpu(values) and bounds.shape[0] <= _FEW_BOUNDS:
        reached = values.numpy() >= bounds.numpy()[:, None]
        return torch.from_numpy(reached.view(np.uint8).sum(0, dtype=np.uint8).astype(np.int32))
    return torch.bucketize(values, bounds, right=True, out_int32=True)
