"""Repeat objects for the ancestors or the descendants of their classes."""

from functools import lru_cache

import torch
from torch import Tensor

from lightning_map.inputs.instances import Instances, Objects
from lightning_map.ops import constant, expand_ranges, indices_of, mask_of, number_labels, rows_at
from lightning_map.protocols.hierarchy import Relatives


def with_relatives(objects: Objects, relatives: Relatives) -> tuple[Objects, Tensor]:
    """Each object, followed by a copy with the label of each of its relatives; and the row that each came from."""
    label, relative = _table(relatives, objects.label.device)
    distinct, (number,) = number_labels(objects.label)
    start, end = (rows_at(torch.searchsorted(label, distinct, right=right), number) for right in (False, True))
    row, link = expand_ranges(start, end - start + 1)
    is_copy = link > rows_at(start, row)
    labels = torch.where(is_copy, rows_at(relative, link), rows_at(objects.label, row))
    return Objects(rows_at(objects.image, row), labels), row


def add_ancestors(instances: Instances, ancestors: Relatives) -> None:
    """Make each ground truth one of every ancestor of its class too."""
    objects, row = with_relatives(instances.ground_truth, ancestors)
    instances.repeat_ground_truth(row, objects.label)


def are_no_confusion(instances: Instances, ancestors: Relatives, detection: Tensor, gt: Tensor) -> Tensor:
    """`[P]`: pairs of two classes that only the hierarchy brings together, such as "animal" on a dog."""
    found, true = rows_at(instances.detections.label, detection), rows_at(instances.ground_truth.label, gt)
    kinds, pair = with_relatives(Objects(gt, true), ancestors)
    is_ancestor = mask_of(rows_at(pair, indices_of(kinds.label == rows_at(found, pair))), len(gt))
    return (found != true) & (is_ancestor | rows_at(instances.is_repeated_gt, gt))


@lru_cache(maxsize=8)
def _table(relatives: Relatives, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ascending labels `[L]`, and after one spare row, the relative `[1 + L]` of each."""
    labels, others = zip((0, 0), *sorted(relatives), strict=True)
    return constant(labels[1:], torch.int64, device), constant(others, torch.int64, device)
