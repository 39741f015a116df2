"""Cut a state into *blocks* of whole images, which are matched independently: on a core each, and in bounded memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import torch

from lightning_map.inputs.batch import Batch
from lightning_map.inputs.state import State
from lightning_map.ops import chunk_size, useful_threads

# Work is counted in detections. A block has at most a million on a CPU, which bounds its memory.
_PAIRS_PER_DETECTION, _CHUNKS_PER_BLOCK = 32, 4


def blocks_of(state: State, device: torch.device) -> list[tuple[int, State]]:
    """At least one block, each with the position of its first image."""
    sides = [batch.preds for batch in state.batches], [batch.target for batch in state.batches]
    found, true = (np.fromiter(chain.from_iterable(rows.counts for rows in side), np.int64) for side in sides)
    work = np.cumsum(found + true + found * true // _PAIRS_PER_DETECTION)
    total = int(work[-1]) if len(work) else 0
    threads = useful_threads(total, device)
    count = threads * -(-total // (threads * _CHUNKS_PER_BLOCK * chunk_size(device)))
    if count <= 1:
        return [(0, state)]
    cuts = np.unique([0, *np.searchsorted(work, np.arange(1, count) * total // count), len(work)]).tolist()
    starts = np.cumsum([0, *(batch.image_count for batch in state.batches)])
    return [(first, replace(state, batches=list(_between(state, starts, first, end)))) for first, end in pairwise(cuts)]


def _between(state: State, starts: np.ndarray, first: int, end: int) -> Iterator[Batch]:
    """The batches, or parts of them, that hold the images `first:end`. Each batch's images begin at its `starts`."""
    for index in range(int(np.searchsorted(starts, first, "right")) - 1, int(np.searchsorted(starts, end))):
        batch, start = state.batches[index], int(starts[index])
        is_inside = first <= start and start + batch.image_count <= end
        yield batch if is_inside else batch.between(max(first - start, 0), end - start)
