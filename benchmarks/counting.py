"""Count what a GPU would pay for, on the CPU: kernel launches, and waits for the device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_map.ops import kernels

# Ops whose result, or whose result's shape, the host must wait for.
_WAITING = {"_local_scalar_dense", "nonzero", "bincount", "_unique2", "unique_consecutive", "equal", "masked_select"}
_FREE = {"empty", "empty_like", "new_empty", "lift_fresh", "_local_scalar_dense"}


class _Counting(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        self.counts["ops"] += not func.is_view and name not in _FREE
        self.counts["waits"] += name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        return func(*args, **kwargs)


@contextmanager
def as_on_a_gpu() -> Iterator[Counter[str]]:
    """Take the GPU's kernels and chunk size, and count `ops` (without views) and `waits`."""
    counts: Counter[str] = Counter()
    tolist = torch.Tensor.tolist

    def counted_tolist(tensor: torch.Tensor) -> Any:
        counts["waits"] += 1
        return tolist(tensor)

    with (
        patch.object(kernels, "on_cpu", lambda _: False),
        patch.object(torch.Tensor, "tolist", counted_tolist),
        _Counting(counts),
    ):
        yield counts
