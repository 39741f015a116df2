"""Move tensors between devices without losing a bit of them."""

from functools import cache

import torch
from torch import Tensor

CPU = torch.device("cpu")


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs and some of Intel's have none."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).add(1)
    except (TypeError, RuntimeError):
        return False
    return True


def working_device(device: torch.device) -> torch.device:
    """Where to evaluate data that is on `device`."""
    return device if has_float64(device) else CPU


def moved(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`, unless they are float64 and it has none."""
    if values.device == device or (values.dtype is torch.float64 and not has_float64(device)):
        return values
    # An upload need not wait, except on MPS, where it would race with the release of its source.
    return values.to(device, non_blocking=values.is_cpu and has_float64(device))


def read_numbers(*scalars: Tensor | None) -> list[float]:
    """The values of 0-d tensors on one device, for the price of one wait. `None` is read as 0."""
    given = [scalar for scalar in scalars if scalar is not None]
    values = iter(torch.stack(given).tolist() if given else ())
    return [0 if scalar is None else next(values) for scalar in scalars]


def read_tensors(*tensors: Tensor) -> list[Tensor]:
    """Tensors of 8-byte types, on the CPU, for the price of one wait."""
    if tensors[0].is_cpu:
        return list(tensors)
    parts = (
        torch.cat([tensor.flatten().view(torch.int64) for tensor in tensors]).cpu().split([t.numel() for t in tensors])
    )
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def constant(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Python numbers as a tensor on `device`, without the wait that `torch.tensor` costs there."""
    return moved(torch.tensor(values, dtype=dtype, device=CPU), device)
