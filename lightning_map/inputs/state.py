"""Everything that one process has been given: the state of the metric, and what files are read into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_map.inputs.batch import VALID, Batch, join_batches
from lightning_map.inputs.fields import Layout
from lightning_map.inputs.image_ids import as_array, join_ids
from lightning_map.ops import chunk_size

_TINY_ROWS = 400
# 8,192 rows on a CPU. On a GPU, where dropping the padding means a wait, half a million.
_LOOSE_SHARE_OF_CHUNK = 32


class Share(NamedTuple):
    """Says that a stored state was that of one rank among several."""

    rank: int
    world_size: int
    has_images: bool


@dataclass
class State:
    layout: Layout
    batches: list[Batch] = field(default_factory=list)
    #: The stored shares that were loaded into it, which mean nothing without those of the other ranks.
    shares: frozenset[Share] = frozenset()
    #: Whether a box of all 0 or all -1 only pads a batch. In a file it is an object, as it is for pycocotools.
    may_be_padded: bool = True
    #: How many of the latest batches are yet to be joined, and their rows.
    _loose: int = 0
    _loose_rows: int = 0

    @property
    def image_count(self) -> int:
        return sum(batch.image_count for batch in self.batches)

    def image_ids(self) -> np.ndarray:
        """Of the images that have one."""
        return as_array(join_ids([batch.image_ids for batch in self.batches]))

    def append(self, batch: Batch) -> None:
        """Now and then, this joins the latest batches, so that neither tiny ones nor padding pile up."""
        self.batches.append(batch)
        preds, target = batch.preds, batch.target
        rows = sum(preds.counts) + sum(target.counts)
        is_padded = VALID.key in preds.columns or VALID.key in target.columns
        if not is_padded and rows > _TINY_ROWS and not self._loose:
            return
        self._loose, self._loose_rows = self._loose + 1, self._loose_rows + rows
        if self._loose_rows > chunk_size(preds.columns["labels"].device) // _LOOSE_SHARE_OF_CHUNK:  # type: ignore[union-attr]
            joined = join_batches(self.batches[-self._loose :], self.layout)
            joined = joined._replace(preds=joined.preds.without_invalid(), target=joined.target.without_invalid())
            self.batches[-self._loose :], self._loose, self._loose_rows = [joined], 0, 0

    def device(self, default: torch.device) -> torch.device:
        """Where the predictions are."""
        scores = (batch.preds.columns["scores"] for batch in self.batches)
        return next((part.device for part in scores if isinstance(part, Tensor) and part.numel()), default)

    def move_to(self, device: torch.device) -> None:
        self.batches = [batch.to(device) for batch in self.batches]


def check_complete(shares: Iterable[Share]) -> None:
    """Refuse the `shares` of all ranks unless they add up to whole states."""
    shares = set(shares)
    for world_size in {share.world_size for share in shares if share.has_images}:
        ranks = sorted({share.rank for share in shares if share.world_size == world_size})
        if len(ranks) < world_size:
            raise ValueError(
                f"The metric's state was saved on {world_size} ranks, but only the images of rank(s) {ranks} were "
                "loaded, so its mAP would be wrong. Load each rank's own state, or call `reset()` and validate again."
            )
