"""Samples of a state, of a bounded size, on the host: a glance for every run, and a larger one for the search."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_map.analysis.wiring_readings import runs
from lightning_map.inputs.batch import Batch, Rows, join_batches
from lightning_map.inputs.columns import Column, column_at, join
from lightning_map.inputs.state import State
from lightning_map.ops import CPU, moved

_GLANCE_IMAGES, _GLANCE_BATCHES = 16, 4
_MOST_IMAGES, _MOST_OBJECTS, _MOST_ROWS_OF_AN_IMAGE, _STRETCHES = 256, 8_000, 10_000, 8
_MOST_DETECTIONS, _ENOUGH_IMAGES = 26_000, 32


class Glance(NamedTuple):
    """The `G` objects of the first few images, each beside the most confident detection of its image."""

    #: `[G, 4]` each.
    boxes: np.ndarray
    gt_boxes: np.ndarray
    #: `[G]`
    has_same_label: np.ndarray
    #: Where each image's objects start.
    starts: np.ndarray


def glance_at(state: State) -> Glance | None:
    """It waits for the device once. `None` if none of those images has both detections and objects."""
    parts: list[Tensor] = []
    counts: list[tuple[int, int]] = []
    for batch in state.batches[:_GLANCE_BATCHES]:
        if (images := _GLANCE_IMAGES - len(counts)) > 0:
            for rows, keys in ((batch.preds, ("boxes", "labels", "scores")), (batch.target, ("boxes", "labels"))):
                columns: Any = rows.columns
                end = sum(rows.counts[:images])
                parts += [columns[key] if batch.image_count <= images else columns[key][:end] for key in keys]
            counts += zip(batch.preds.counts[:images], batch.target.counts[:images], strict=True)
    arrays = _fetched(parts)
    boxes, labels, scores, gt_boxes, gt_labels = (np.concatenate(arrays[column::5]) for column in range(5))

    chosen, start, gt_start = [], 0, 0
    for found, true in counts:
        if found and true:
            chosen.append((start + scores[start : start + found].argmax(), gt_start, true))
        start, gt_start = start + found, gt_start + true
    if not chosen:
        return None
    best, gt_starts, objects = np.array(chosen).T
    detection, gt = np.repeat(best, objects), runs(gt_starts, objects)
    pairs = boxes.reshape(-1, 4)[detection].astype(float), gt_boxes.reshape(-1, 4)[gt].astype(float)
    return Glance(*pairs, labels[detection] == gt_labels[gt], np.cumsum(objects) - objects)


def sample_of(state: State) -> Batch:
    """Stretches of images from all over the state, which may be sorted by class or by size."""
    total, objects = state.image_count, sum(chain.from_iterable(batch.target.counts for batch in state.batches))
    wanted = min(total, _MOST_IMAGES, max(1, _MOST_OBJECTS * total // max(objects, 1)))
    # An untrained model is searched at every epoch, and its many detections would cost more than the evaluation.
    detections = sum(chain.from_iterable(batch.preds.counts for batch in state.batches))
    wanted = min(wanted, max(_ENOUGH_IMAGES, _MOST_DETECTIONS * total // max(detections, 1)))
    stretches = min(_STRETCHES, wanted)
    starts = np.arange(stretches) * total // stretches
    images = np.arange(total) if wanted == total else runs(starts, np.full(stretches, wanted // stretches))
    return join_batches(list(_parts(state, images)), state.layout).to(CPU)


def _parts(state: State, images: np.ndarray) -> Iterator[Batch]:
    starts = np.cumsum([0, *(batch.image_count for batch in state.batches)])
    owners = np.searchsorted(starts, images, "right") - 1
    for index in np.unique(owners):
        batch, own = state.batches[index], images[owners == index] - starts[index]
        fields = _columns_at(batch.images, own, batch.image_count)
        yield Batch(_rows_of(batch.preds, own), _rows_of(batch.target, own), fields, [])


def _rows_of(rows: Rows, images: np.ndarray) -> Rows:
    counts = np.array(rows.counts)
    kept = np.minimum(counts[images], _MOST_ROWS_OF_AN_IMAGE)
    index = runs((np.cumsum(counts) - counts)[images], kept)
    return Rows(kept.tolist(), _columns_at(rows.columns, index, counts.sum()))


def _columns_at(columns: dict[str, Column], index: np.ndarray, rows: int) -> dict[str, Column]:
    if len(index) == rows:
        return columns
    positions = torch.from_numpy(index)
    return {
        key: column_at(column, moved(positions, (column if isinstance(column, Tensor) else column.counts).device))
        for key, column in columns.items()
    }


def _fetched(parts: list[Tensor]) -> list[np.ndarray]:
    """Each of the `parts`, flat, after one transfer at most."""
    if all(part.is_cpu and part.dtype is not torch.bfloat16 for part in parts):
        return [part.numpy().ravel() for part in parts]
    joined = join([part.flatten() for part in parts]).cpu().double().numpy()
    return np.split(joined, np.cumsum([part.numel() for part in parts[:-1]]))
