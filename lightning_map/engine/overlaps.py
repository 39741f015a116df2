"""The full matrix of overlaps in every group, for the extended summary."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.assignment import Assignment
from lightning_map.engine.pairs import Edges
from lightning_map.inputs.instances import ImageRows
from lightning_map.ops import indices_of, rows_at, sort_keys

Matrices = dict[tuple[int, int], Tensor | list[float]]


@dataclass(frozen=True)
class Overlaps(ImageRows):
    """One row for each pair. A group's rows are its `[detections, truths]` matrix, which has `width` columns."""

    label: Tensor
    width: Tensor
    overlap: Tensor

    @classmethod
    def of(cls, assignment: Assignment) -> "Overlaps":
        ground_truth = assignment.instances.ground_truth
        edges = Edges.cat(list(assignment.edges(-math.inf, with_unmatchable=True)))
        edges = edges.at(sort_keys(edges.row)[1])
        label = rows_at(assignment.labels_of(ground_truth), edges.gt)
        width = rows_at(edges.row.bincount(), edges.row)
        overlap = -edges.overlap if assignment.protocol.by_distance else edges.overlap
        return cls(rows_at(ground_truth.image, edges.gt), label, width, overlap.float())

    def matrices(self, images: int, labels: list[int], device: torch.device) -> Matrices:
        """As pycocotools has them: by `(image, label)`, with an empty list where either side has no objects."""
        matrices: Matrices = {(image, label): [] for image in range(images) for label in labels}
        keys = torch.stack([self.image, self.label, self.width], 1)
        first = indices_of(torch.cat([keys.new_ones(min(1, len(self))), keys.diff(dim=0).any(1)]))
        blocks = self.overlap.to(device, copy=True).tensor_split(first[1:].tolist())
        for (image, label, width), block in zip(rows_at(keys, first).tolist(), blocks, strict=False):
            matrices[image, label] = block.view(-1, width)
        return matrices
