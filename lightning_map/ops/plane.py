"""Vectors in the plane."""

import torch
from torch import Tensor


def lengths(vectors: Tensor) -> Tensor:
    """`[n]` from `[n, 2]`, rounded alike on every device, which `norm` and `hypot` are not."""
    x, y = vectors.unbind(1)
    return (x * x).add_(y * y).sqrt_()


def turned(points: Tensor, angle: Tensor) -> Tensor:
    """`points` `[2, ..., n]`, turned about the origin from +x towards +y by `angle` `[n]`."""
    (x, y), cos, sin = points, angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos])
