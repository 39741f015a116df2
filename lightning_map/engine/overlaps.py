"""The full matrix of overlaps in every group, for the extended summary."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, product

import torch
from torch import Tensor

from lightning_map.engine.assignment import Assignment
from lightning_map.inputs.instances import ImageRows
from lightning_map.ops import indices_of, rows_at, run_starts, sort_keys

_Key = tuple[int, int]


@dataclass(frozen=True)
class Overlaps(ImageRows):
    """One row for each pair. A group's rows are its `[detections, ground truths]` matrix, which has `width` columns."""

    label: Tensor
    width: Tensor
    overlap: Tensor

    @classmethod
    def of(cls, assignment: Assignment) -> "Overlaps":
        ground_truth = assignment.instances.ground_truth
        edges = assignment.edges(-math.inf, with_unmatchable=True)
        edges = edges.at(sort_keys(edges.row)[1])
        label = rows_at(assignment.labels_of(ground_truth), edges.gt)
        width = rows_at(edges.row.bincount(), edges.row)
        overlap = -edges.overlap if assignment.protocol.by_distance else edges.overlap
        return cls(rows_at(ground_truth.image, edges.gt), label, width, overlap.float())


class Matrices(Mapping[_Key, Tensor | list[float]]):
    """As pycocotools has them: by `(image, label)`, with an empty list where either side has no objects.

    Nearly all are empty, so only the others are kept.
    """

    def __init__(self, overlaps: Overlaps, images: int, labels: list[int], device: torch.device) -> None:
        self._images, self._labels = range(images), dict.fromkeys(labels)
        self._values = overlaps.overlap.to(device, copy=True)
        first = indices_of(run_starts(overlaps.image) | run_starts(overlaps.label))
        groups, bounds = overlaps.at(first), pairwise([*first.tolist(), len(overlaps)])
        keys = zip(groups.image.tolist(), groups.label.tolist(), strict=True)
        self._filled = dict(zip(keys, zip(bounds, groups.width.tolist(), strict=True), strict=True))

    def __getitem__(self, key: _Key) -> Tensor | list[float]:
        if key in self._filled:
            (start, end), width = self._filled[key]
            return self._values[start:end].view(-1, width)
        if not (isinstance(key, tuple) and len(key) == 2 and key[0] in self._images and key[1] in self._labels):
            raise KeyError(key)
        return []

    def __iter__(self) -> Iterator[_Key]:
        return product(self._images, self._labels)

    def __len__(self) -> int:
        return len(self._images) * len(self._labels)

    def __repr__(self) -> str:
        return f"<{len(self):,} overlap matrices by (image, label), {len(self._filled):,} of them not empty>"
