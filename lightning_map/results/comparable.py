"""Which images two evaluations share, with the same ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_map.engine.pipeline import Evaluation
from lightning_map.engine.records import DetectionRecords, GroundTruthRecords
from lightning_map.engine.selection import rows_of_images
from lightning_map.inputs.image_ids import some_ids
from lightning_map.ops import mask_of, run_lengths

_Labelled = TypeVar("_Labelled", DetectionRecords, GroundTruthRecords)

# What float32 can make of the same box in another format.
_ROUNDING = 3e-7

#: Why an image is left out of a comparison, and the words for it.
REASONS = {
    "only_in_report": "only this report has",
    "only_in_baseline": "only the baseline has",
    "different_labels": "the labels, sizes or crowds differ in",
    "different_shapes": "the shapes differ in",
}


@dataclass(frozen=True)
class Pairing:
    #: The other side, with our numbers for its classes.
    baseline: Evaluation
    #: `[images]` each: where the images that agree are on either side.
    ours: np.ndarray
    theirs: np.ndarray
    #: The ids of the others, under those of the `REASONS` that apply.
    left_out: dict[str, list[int | str]]


def pair_images(ours: Evaluation, theirs: Evaluation, iou_type: str, on_common: bool) -> Pairing:
    """Raises `ValueError` if any image is left out, or with `on_common`, if all are."""
    ids, other_ids = ours.image_ids.tolist(), theirs.image_ids.tolist()
    position = {image_id: index for index, image_id in enumerate(other_ids)}
    partners = [[position.get(image_id, -1) for image_id in ids]]
    # A side without ids shows positions. Real ids can look the same, so the ground truth decides.
    positions = list(range(len(ids)))
    if len(ids) == len(other_ids) and ids != other_ids and positions in (ids, other_ids):
        partners.insert(0, positions)
    pairings = (
        _pairing(ours, baseline, iou_type, np.array(partner, dtype=np.int64))
        for baseline in _numberings(theirs, ours.scoring.class_names)
        for partner in partners
    )
    pairing = max(pairings, key=lambda pairing: len(pairing.ours))
    if pairing.left_out and not (on_common and len(pairing.ours)):
        rest = len(pairing.ours)
        remedy = f"Pass `on_common=True`, or to the command --on-common, to compare on the other {rest:,}"
        advice = remedy if rest else "They agree on no image"
        raise ValueError(
            f"Reports can be compared only on the same images and ground truth: {described(pairing.left_out)}. {advice}"
        )
    return pairing


def described(left_out: dict[str, list[int | str]]) -> str:
    return "; ".join(f"{REASONS[reason]} {len(ids):,} image(s), {some_ids(ids)}" for reason, ids in left_out.items())


def _numberings(theirs: Evaluation, our_names: dict[int, str]) -> Iterator[Evaluation]:
    """As it is, and with our label for each name: files that spell out their classes number them alphabetically."""
    yield theirs
    names, our_label = theirs.scoring.class_names, {name: label for label, name in our_names.items()}
    moves = {label: our_label[name] for label, name in names.items() if our_label.get(name, label) != label}
    if not moves or len(our_label) < len(our_names) or len(set(names.values())) < len(names):
        return
    unused = count(max([*names, *our_names]) + 1)
    moves |= {label: next(unused) for label, name in names.items() if name not in our_label}

    def moved(table: _Labelled) -> _Labelled:
        labels, index = table.label.long().unique(return_inverse=True)
        return replace(table, label=labels.new_tensor([moves.get(label, label) for label in labels.tolist()])[index])

    by_class = {
        name: replace(records, detections=moved(records.detections), ground_truth=moved(records.ground_truth))
        for name, records in theirs.tables.by_class.items()
    }
    scoring = replace(theirs.scoring, class_names={moves.get(label, label): name for label, name in names.items()})
    yield replace(theirs, scoring=scoring, tables=replace(theirs.tables, by_class=by_class))


def _pairing(ours: Evaluation, theirs: Evaluation, iou_type: str, partner: np.ndarray) -> Pairing:
    """`partner` `[images]` is where each of our images is among theirs, or -1."""
    first, second = np.flatnonzero(partner >= 0), partner[partner >= 0]
    sides = [(ours.tables, torch.from_numpy(first).int()), (theirs.tables, torch.from_numpy(second).int())]
    ground_truth = [
        rows_of_images(GroundTruthRecords(*map(Tensor.cpu, vars(tables.by_class[iou_type].ground_truth).values())), at)
        for tables, at in sides
    ]
    relabelled = _differing(ground_truth[0], ground_truth[1], len(first)).numpy()
    reshaped = np.zeros_like(relabelled)
    # Reports that version 0.1 pickled have no checksums.
    if all(iou_type in tables.checksums for tables, _ in sides):
        sums, other_sums = (tables.checksums[iou_type].value.cpu()[at] for tables, at in sides)
        reshaped = ~torch.isclose(sums, other_sums, rtol=_ROUNDING, atol=0).numpy() & ~relabelled
    ids = ours.image_ids
    groups = ids[partner < 0], np.delete(theirs.image_ids, second), ids[first[relabelled]], ids[first[reshaped]]
    left_out = {reason: group.tolist() for reason, group in zip(REASONS, groups, strict=True) if len(group)}
    agree = ~(relabelled | reshaped)
    return Pairing(theirs, first[agree], second[agree], left_out)


def _differing(ours: GroundTruthRecords, theirs: GroundTruthRecords, images: int) -> Tensor:
    """`[images]`: where the number of objects differs, or any one's label or the ranges in which it counts."""
    differs = run_lengths(ours.image, images) != run_lengths(theirs.image, images)
    ours, theirs = (table.filter(~differs[table.image]) for table in (ours, theirs))
    return differs | mask_of(ours.image[(ours.label != theirs.label) | (ours.ignored != theirs.ignored)], images)
