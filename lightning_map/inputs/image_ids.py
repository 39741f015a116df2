"""Image ids, which are integers or strings."""

from collections.abc import Sequence
from itertools import chain
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.columns import join
from lightning_map.inputs.sides import Side
from lightning_map.ops import moved

#: The ids of a batch, of the images that have one. They stay a tensor if they came as such, to spare a wait.
BatchIds = Tensor | list[int | str]


def read_ids(target: Side) -> BatchIds:
    if not target.has("image_id"):
        return []
    ids = target.each_image("image_id")
    if isinstance(ids, Tensor):
        return ids.flatten().to(torch.int64, copy=True) if _are_integers(ids, len(ids)) else []
    if all(isinstance(value, Tensor) and _are_integers(value, 1) for value in ids):
        return join([value if value.ndim == 1 else value.reshape(1) for value in ids]).long()
    return [plain for plain in map(plain_id, ids) if plain is not None]


def join_ids(parts: Sequence[BatchIds]) -> BatchIds:
    parts = [part for part in parts if len(part)]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if parts and len(tensors) == len(parts):
        return join(tensors)
    return list(chain.from_iterable(part.tolist() if isinstance(part, Tensor) else part for part in parts))


def as_array(ids: BatchIds) -> np.ndarray:
    """`[images]` int64 if that holds them all, and else Python objects."""
    if isinstance(ids, Tensor):
        return ids.cpu().numpy()
    fits = all(type(value) is int and -(1 << 63) <= value < 1 << 63 for value in ids)
    return np.array(ids, dtype=np.int64 if fits else object)


def shown_ids(ids: np.ndarray, device: torch.device) -> Tensor | np.ndarray:
    """As results have them: integers as a tensor, and others as an array."""
    return ids if ids.dtype == object else moved(torch.from_numpy(ids), device)


def some_ids(ids: Sequence[object], most: int = 5) -> str:
    """The first few, for a message."""
    return f"[{', '.join([*map(repr, ids[:most]), *['…'] * (len(ids) > most)])}]"


def _are_integers(ids: Tensor, count: int) -> bool:
    return ids.numel() == count and not ids.is_floating_point()


def plain_id(value: object) -> int | str | None:
    """One integer or string, bare or alone in a tensor, an array or a list; `None` for anything else."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)) and len(value) == 1:
        return plain_id(value[0])
    if isinstance(value, PurePath):
        return str(value)
    return int(value) if isinstance(value, int) else str(value) if isinstance(value, str) else None
