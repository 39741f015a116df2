"""Everything that one process has been given: the state of the metric, and what files are read into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from lightning_map.inputs.batch import VALID, Batch, join_batches
from lightning_map.inputs.columns import join
from lightning_map.inputs.fields import Layout
from lightning_map.inputs.image_ids import as_array, join_ids
from lightning_map.inputs.tags import Tags, join_tags, listed_tags
from lightning_map.ops import chunk_size

_TINY_ROWS = 1000
# Batches are tidied every 16,384 rows on a CPU, and every million on a GPU, where counting their padding means a wait.
_LOOSE_SHARE_OF_CHUNK = 16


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
    #: How many of the latest batches are yet to be tidied, and their rows.
    _loose: int = 0
    _loose_rows: int = 0

    @property
    def image_count(self) -> int:
        return sum(len(batch.preds.counts) for batch in self.batches)

    def image_ids(self) -> np.ndarray:
        """Of the images that have one."""
        return as_array(join_ids([batch.image_ids for batch in self.batches]))

    def tags(self) -> Tags:
        parts = [batch.tags for batch in self.batches]
        return listed_tags(join_tags(parts, [batch.image_count for batch in self.batches])) if any(parts) else {}

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)
        self._loose += 1
        self._loose_rows += sum(batch.preds.counts) + sum(batch.target.counts)
        if self._loose_rows > chunk_size(batch.device) // _LOOSE_SHARE_OF_CHUNK:
            self._tidy()

    def device(self, default: torch.device) -> torch.device:
        """Where the predictions are."""
        return next((batch.device for batch in self.batches if any(batch.preds.counts)), default)

    def _tidy(self) -> None:
        """Join the latest batches if they are tiny or mostly padding, so that neither piles up."""
        loose, rows = self.batches[-self._loose :], self._loose_rows
        self._loose = self._loose_rows = 0
        masks = [side.columns[VALID.key] for batch in loose for side in batch[:2] if VALID.key in side.columns]
        valid = join(masks)  # type: ignore[arg-type]
        if rows < _TINY_ROWS * len(loose) or (masks and 3 * (len(valid) - int(valid.count_nonzero())) > 2 * rows):
            joined = join_batches(loose, self.layout)
            preds, target = joined.preds.without_invalid(), joined.target.without_invalid()
            self.batches[-len(loose) :] = [joined._replace(preds=preds, target=target)]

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
