"""Whether two evaluations were of the same images and the same ground truth."""

from typing import NoReturn

import torch

from lightning_map.engine.pipeline import Evaluation

# What float32 can make of the same box in another format.
_ROUNDING = 3e-7


def check_same_ground_truth(ours: Evaluation, theirs: Evaluation, iou_type: str) -> None:
    ids = ours.image_ids.tolist()
    other_ids, positions = theirs.image_ids.tolist(), list(range(len(ids)))
    # Where one side has no ids, images pair up by position.
    if len(ids) != len(other_ids) or (ids != other_ids and positions not in (ids, other_ids)):
        _refuse("their images differ in number or in their ids")
    # Reports that version 0.1 pickled have no checksums.
    if all(iou_type in side.tables.checksums for side in (ours, theirs)):
        first, second = (side.tables.checksums[iou_type].value.cpu() for side in (ours, theirs))
        differing = (~torch.isclose(first, second, rtol=_ROUNDING, atol=0)).nonzero()[:, 0].tolist()
        if differing:
            _refuse(f"the shapes differ in {len(differing):,} image(s), such as {ids[differing[0]]!r}")
    tables = (vars(side.tables.by_class[iou_type].ground_truth).values() for side in (ours, theirs))
    if not all(torch.equal(first.cpu(), second.cpu()) for first, second in zip(*tables, strict=True)):
        _refuse("its labels, sizes or crowds differ")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"Reports can be compared only on the same images and ground truth, in the same order: {reason}")
