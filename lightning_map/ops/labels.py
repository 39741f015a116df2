"""Labels, which may be any integers, as small numbers that can index a table."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.ops.kernels import indices_of, mask_of, rows_at

_SPARE_NUMBERS = 4096
_TABLE_PER_KEY = 32  # bytes; a larger table of all keys would dwarf the keys themselves


def number_labels(*columns: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The ascending label of each number, and the numbers of each of the 1-D `columns`. Some may go unused."""
    ends = [end for labels in columns if labels.numel() for end in labels.aminmax()]
    values = torch.stack(ends).tolist() if ends else [0]
    sizes = [labels.shape[0] for labels in columns]
    if min(values) >= 0 and max(values) <= sum(sizes) + _SPARE_NUMBERS:
        return torch.arange(max(values) + 1, device=columns[0].device), list(columns)
    labels, numbers = torch.cat(columns).unique(return_inverse=True)
    return labels, list(numbers.split(sizes))


def distinct_labels(*columns: Tensor) -> Tensor:
    """The labels in any of the 1-D `columns`, ascending."""
    labels, numbers = number_labels(*columns)
    return rows_at(labels, indices_of(mask_of(torch.cat(numbers), labels.shape[0])))


def pair_keys(pairs: Sequence[tuple[Tensor, Tensor]], images: int) -> tuple[int, list[Tensor]]:
    """A bound, and for each pair of columns `(image, label)`, keys below it that ascend by image and then label."""
    labels, numbers = number_labels(*(label for _, label in pairs))
    bound = images * labels.shape[0]
    dtype = torch.int32 if bound < 1 << 31 else torch.int64
    return bound, [
        number.to(dtype, copy=True).add_(image, alpha=labels.shape[0])
        for (image, _), number in zip(pairs, numbers, strict=True)
    ]


def is_among(keys: Tensor, members: list[Tensor], bound: int) -> Tensor:
    """Which `keys` `[n]` are in any of the 1-D `members`. All lie in `[0, bound)`."""
    if bound <= _TABLE_PER_KEY * keys.shape[0]:
        return rows_at(mask_of(torch.cat(members), bound), keys)
    known = pad(torch.cat(members).sort().values, (0, 1), value=bound)
    return rows_at(known, torch.searchsorted(known, keys)) == keys
