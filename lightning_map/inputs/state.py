"""Everything that one process has been given: the state of the metric, and what files are read into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_map.inputs.batch import Batch
from lightning_map.inputs.fields import Layout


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

    @property
    def image_count(self) -> int:
        return sum(batch.image_count for batch in self.batches)

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)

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
