"""Make and join columns of numbers without losing a bit of them."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_map.ops import allocate

EMPTY = torch.empty(0, dtype=torch.int64, device="cpu")


def join(parts: list[Tensor], empty_dtype: torch.dtype = torch.float32) -> Tensor:
    """Concatenate tensors of any types and devices, losing nothing: `torch.cat` would put int64 into float16."""
    if not parts:
        return torch.empty(0, dtype=empty_dtype, device="cpu")
    sizes = list(map(Tensor.numel, parts))
    parts = list(compress(parts, sizes)) or parts[:1]  # one empty part would take `cat` off its fast path
    if len(set(map(attrgetter("dtype", "is_cpu"), parts))) > 1:
        device = next((part.device for part in parts if not part.is_cpu), parts[0].device)
        dtypes = {part.dtype for part in parts}
        widest = torch.float64 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64
        dtype = dtypes.pop() if len(dtypes) == 1 else widest
        if device.type == "mps" and dtype == torch.float64:
            device = torch.device("cpu")
        parts = [part.to(device, dtype, non_blocking=device.type != "cpu") for part in parts]
    # Given a destination, `cat` is also safe from autocast, under which it refuses the other half type.
    return torch.cat(parts, out=allocate(sum(sizes), parts[0].dtype, parts[0])[:0])


def on_host(values: Sequence[Any]) -> Tensor:
    """Python integers, or rows of them, as an int64 tensor in host memory."""
    return torch.from_numpy(np.array(values, dtype=np.int64))


def widen(values: Tensor) -> Tensor:
    """`values` as float32 or float64, whichever holds them exactly."""
    exact_in_float32 = values.element_size() <= 2 or values.dtype == torch.float32
    return values.to(torch.float32 if exact_in_float32 else torch.float64)
