"""Parallel columns as one record."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_map.ops.kernels import indices_of, rows_at

_Table = TypeVar("_Table", bound="Table")


@dataclass(frozen=True)
class Table:
    """Base of the records whose fields are all tensors of one length."""

    def __len__(self) -> int:
        return int(next(iter(vars(self).values())).shape[0])

    def at(self: _Table, index: Tensor) -> _Table:
        """The rows at the integer positions `index`."""
        return type(self)(*[rows_at(column, index) for column in vars(self).values()])

    def filter(self: _Table, keep: Tensor) -> _Table:
        """The rows where the boolean `keep` holds."""
        return self.at(indices_of(keep))

    @classmethod
    def cat(cls: type[_Table], tables: list[_Table]) -> _Table:
        if len(tables) == 1:
            return tables[0]
        return cls(*map(torch.cat, zip(*(vars(table).values() for table in tables), strict=True)))
