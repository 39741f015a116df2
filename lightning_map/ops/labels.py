"""Labels, which may be any integers, as small numbers that can index a table."""

import torch
from torch import Tensor

from lightning_map.ops import indices_of, mask_of, rows_at

_SPARE_NUMBERS = 4096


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
