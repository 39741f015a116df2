"""Why detections are wrong: the error types of TIDE (Bolya et al., 2020), and what each costs in AP."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.assignment import Assignment
from lightning_map.engine.average_precision import score
from lightning_map.engine.lanes import Lanes
from lightning_map.engine.ordering import Ordering
from lightning_map.engine.pairs import Edges
from lightning_map.engine.records import MATCHED, DetectionRecords, GroundTruthRecords, MatchRecords, Records
from lightning_map.inputs.columns import widen
from lightning_map.inputs.instances import ImageRows, Instances
from lightning_map.ops import (
    chunk_size,
    indices_of,
    mask_of,
    order_by_descending,
    rows_at,
    run_starts,
)
from lightning_map.protocols import Protocol

ERROR_TYPES = ("class", "localization", "both", "duplicate", "background", "missed")
_CLASS, _LOCALIZATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED, _TRUE_POSITIVE, _LEFT_OUT = range(8)
# A detection is on the background if no IoU is above the first, or no distance within the second times the threshold.
_BACKGROUND_IOU, _BACKGROUND_DISTANCES = 0.1, 3


def background_overlap(protocol: Protocol) -> float:
    return -_BACKGROUND_DISTANCES * protocol.main_threshold if protocol.by_distance else _BACKGROUND_IOU


@dataclass(frozen=True)
class Verdicts(ImageRows):
    """One row for each detection, in input order."""

    label: Tensor
    score: Tensor
    #: An index into `ERROR_TYPES`, or a true positive, or left out by the protocol.
    kind: Tensor
    #: Whether it is a true or a false positive, not ignored.
    counted: Tensor
    #: Whether fixing its type of error makes it a true positive, with the label of what it aims at.
    repairable: Tensor
    #: `[N, d]`: the geometry's `shown_boxes`.
    box: Tensor

    @property
    def is_error(self) -> Tensor:
        return self.kind < _MISSED

    def stands_out(self, confidence: float) -> Tensor:
        """The detections worth drawing: those kept at `confidence`, and the best try at each object not found."""
        return (self.counted & (self.score >= confidence)) | self.repairable

    @property
    def is_tp(self) -> Tensor:
        return self.kind == _TRUE_POSITIVE


@dataclass(frozen=True)
class GroundTruthVerdicts(ImageRows):
    label: Tensor
    #: Whether it is a false negative unless it is found, not ignored.
    counted: Tensor
    #: The detection that found it: its int32 position in the image, and its score, or NaN if there is none.
    finder: Tensor
    found_at: Tensor
    #: Counted, but neither found nor the aim of a class or localization error.
    missed: Tensor
    box: Tensor


@dataclass(frozen=True)
class Aims(ImageRows):
    """A detection and a ground truth, each by its int32 position within the image, which holds on any rank."""

    detection: Tensor
    gt: Tensor
    overlap: Tensor

    @staticmethod
    def between(instances: Instances, detection: Tensor, gt: Tensor, overlap: Tensor) -> "Aims":
        """From rows `[n]` of the `instances`."""
        image = rows_at(instances.detections.image, detection)
        detection, gt = detection - rows_at(instances.detection_starts, image), gt - rows_at(instances.gt_starts, image)
        return Aims(image, detection.int(), gt.int(), overlap.float())

    def rows(self, starts: Tensor, gt_starts: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `between`, for tables in which each image begins at its `starts` and `gt_starts`."""
        return rows_at(starts, self.image) + self.detection, rows_at(gt_starts, self.image) + self.gt


def judge(assignment: Assignment, pooled: Assignment, pairs: Edges) -> tuple[Verdicts, GroundTruthVerdicts]:
    """Give every detection that is no true positive the first error type that applies.

    `assignment` has one threshold and one area range; `pairs` are the edges of `pooled` from `background_overlap` up,
    with the ground truth that counts.
    """
    detections, ground_truth = assignment.instances.detections, assignment.instances.ground_truth
    threshold, is_counted = assignment.protocol.least_overlaps[0], assignment.gt_ignored == 0
    background = background_overlap(assignment.protocol)
    matches = assignment.match()
    is_tp, counted = assignment.records(matches).outcomes(assignment.lanes, 0)
    absorbed = rows_at(matches.detection, indices_of(rows_at(is_counted, matches.gt) & (matches.tp[:, 0] == 0)))
    matches = matches.filter(matches.tp[:, 0])
    taken = mask_of(matches.gt, len(ground_truth))

    detection = rows_at(pooled.groups.detection, pairs.row)
    same = rows_at(detections.label, detection) == rows_at(ground_truth.label, pairs.gt)
    close = pairs.overlap >= threshold
    own_overlap, own_gt = best_pairs(pairs, detection, indices_of(same), len(detections))
    other_overlap, other_gt = best_pairs(pairs, detection, indices_of(~same & close), len(detections))
    loose = (own_overlap >= background) & (own_overlap <= threshold)

    # From the last type to the first, so that the first that applies is left standing.
    kind = torch.full_like(detections.image, _BACKGROUND, dtype=torch.uint8)
    kind.index_fill_(0, rows_at(detection, indices_of(pairs.overlap > background)), _BOTH)
    kind.index_fill_(0, rows_at(detection, indices_of(same & close & rows_at(taken, pairs.gt))), _DUPLICATE)
    kind.masked_fill_(other_overlap > -math.inf, _CLASS).masked_fill_(loose, _LOCALIZATION).masked_fill_(
        is_tp, _TRUE_POSITIVE
    )
    kind.index_fill_(0, absorbed, _LEFT_OUT)
    for left_out in (assignment.groups.beyond_limit, assignment.dropped):
        if left_out is not None:
            kind.masked_fill_(left_out, _LEFT_OUT)

    hits = Aims.between(assignment.instances, matches.detection, matches.gt, matches.overlap)
    finder = torch.zeros_like(ground_truth.image).scatter_(0, matches.gt.long(), hits.detection)
    found_at = detections.score.new_full(taken.shape, math.nan)
    found_at.scatter_(0, matches.gt.long(), rows_at(detections.score, matches.detection))
    aiming = indices_of(kind <= _LOCALIZATION)
    aim = torch.where(rows_at(loose, aiming), rows_at(own_gt, aiming), rows_at(other_gt, aiming))
    repairable, missed = _repairable_and_missed(detections.score, aiming, aim, is_counted & ~taken)
    box, gt_box = map(widen, assignment.geometry.shown_boxes())
    return (
        Verdicts(detections.image, detections.label, detections.score, kind, counted, repairable, box),
        GroundTruthVerdicts(ground_truth.image, ground_truth.label, is_counted, finder, found_at, missed, gt_box),
    )


def leave_out(
    beyond: Tensor, verdicts: Verdicts, ground_truth: GroundTruthVerdicts, aims: Aims, images: int
) -> tuple[Verdicts, GroundTruthVerdicts]:
    """As if the detections `beyond` `[N]`, which are the least confident of their classes, had never been made."""
    starts, gt_starts = verdicts.starts(images), ground_truth.starts(images)
    is_lost = rows_at(pad(beyond, (0, 1)), rows_at(starts, ground_truth.image) + ground_truth.finder)
    kind, found_at = verdicts.kind.masked_fill(beyond, _LEFT_OUT), ground_truth.found_at.masked_fill(is_lost, math.nan)
    aiming, aim = aims.rows(starts, gt_starts)
    may_repair = indices_of(rows_at(kind, aiming) <= _LOCALIZATION)
    aiming, aim = rows_at(aiming, may_repair), rows_at(aim, may_repair)
    repairable, missed = _repairable_and_missed(verdicts.score, aiming, aim, ground_truth.counted & found_at.isnan())
    return (
        replace(verdicts, kind=kind, counted=verdicts.counted & ~beyond, repairable=repairable),
        replace(ground_truth, found_at=found_at, missed=missed),
    )


def _repairable_and_missed(scores: Tensor, aiming: Tensor, aim: Tensor, is_free: Tensor) -> tuple[Tensor, Tensor]:
    """`[N]` and `[G]`. Of the errors `aiming` at one ground truth that `is_free`, the first by score is repairable."""
    queue = order_by_descending(rows_at(scores, aiming), aim, len(is_free))
    aiming, aim = rows_at(aiming, queue), rows_at(aim, queue)
    repaired = rows_at(aiming, indices_of(run_starts(aim) & rows_at(is_free, aim)))
    return mask_of(repaired, len(scores)), is_free & ~mask_of(aim, len(is_free))


def find_aims(pooled: Assignment, pairs: Edges, verdicts: Verdicts, ground_truth: GroundTruthVerdicts) -> Aims:
    """The ground truth that gives each error its type; a background error has none. `pairs` are of what counts."""
    detection = rows_at(pooled.groups.detection, pairs.row)
    kind = rows_at(verdicts.kind, detection)
    same = rows_at(verdicts.label, detection) == rows_at(ground_truth.label, pairs.gt)
    is_taken = ~rows_at(ground_truth.found_at, pairs.gt).isnan()
    decisive = (kind == _BOTH) | torch.where(
        same, (kind == _LOCALIZATION) | ((kind == _DUPLICATE) & is_taken), kind == _CLASS
    )
    overlap, gt = best_pairs(pairs, detection, indices_of(decisive), len(verdicts))
    aiming = indices_of(overlap > -math.inf)
    return Aims.between(pooled.instances, aiming, rows_at(gt, aiming), rows_at(overlap, aiming))


def best_pairs(pairs: Edges, detection: Tensor, rows: Tensor, detections: int) -> tuple[Tensor, Tensor]:
    """Among the given rows, each detection's highest overlap, or -inf, and the first ground truth that has it."""
    pairs, detection = pairs.at(rows), rows_at(detection, rows)
    overlap = pairs.overlap.new_full((detections,), -math.inf).scatter_reduce_(0, detection, pairs.overlap, "amax")
    best = indices_of(pairs.overlap == rows_at(overlap, detection))
    gt = pairs.gt.new_zeros(detections)
    return overlap, gt.scatter_reduce_(0, rows_at(detection, best), rows_at(pairs.gt, best), "amin", include_self=False)


def error_counts(verdicts: Verdicts, ground_truth: GroundTruthVerdicts) -> dict[str, int]:
    counts = verdicts.kind.bincount(minlength=_MISSED).tolist()[:_MISSED]
    return dict(zip(ERROR_TYPES, [*counts, int(ground_truth.missed.sum())], strict=True))


def repairs(verdicts: Verdicts, ground_truth: GroundTruthVerdicts, aims: Aims, images: int) -> Verdicts:
    """The repairable detections, in their order, each with the label of the ground truth that it aims at."""
    aiming, aim = aims.rows(verdicts.starts(images), ground_truth.starts(images))
    repaired = indices_of(rows_at(verdicts.repairable, aiming))
    return replace(verdicts.at(rows_at(aiming, repaired)), label=rows_at(ground_truth.label, rows_at(aim, repaired)))


def error_costs(
    verdicts: Verdicts, repaired: Verdicts, ground_truth: GroundTruthVerdicts, protocol: Protocol
) -> tuple[float, dict[str, float]]:
    """The mean AP, and what it would gain if each type of error alone were fixed.

    Rows are in image order, and `repaired` are the `repairs`.
    """
    ordering = _with_every_fix(verdicts, repaired.filter(repaired.kind == _CLASS), ground_truth, protocol)
    # Scoring all in one pass nearly halves a small diagnosis, but would double the memory of a large one.
    if len(verdicts) > chunk_size(verdicts.image.device):
        scored = [score(_one_lane(ordering, fix, protocol)) for fix in range(ordering.lanes.areas)]
    else:
        scored = [score(ordering)]
    per_class = torch.cat([part.average_precision[0] for part in scored])
    objects = torch.cat([part.ground_truth for part in scored])
    # A class that loses all its ground truth to a fix still scores 0 for its false positives.
    emptied = (objects[_MISSED] == 0) & (objects[-1] > 0) & (ordering.class_starts.diff() > 0)
    per_class[_MISSED].masked_fill_(emptied, 0)
    means = per_class.nanmean(1)
    costs = (means[:-1] - means[-1]).clamp_(min=0)
    return float(means[-1]), dict(zip(ERROR_TYPES, costs.tolist(), strict=True))


def _with_every_fix(
    verdicts: Verdicts, moved: Verdicts, ground_truth: GroundTruthVerdicts, protocol: Protocol
) -> Ordering:
    """`moved` are the detections that the fix of class errors gives another label, with that label.

    A fix only changes which objects count and which are true positives, so each is a *lane*, as an area range is
    elsewhere, with the unfixed baseline after them.
    """
    fixes = len(ERROR_TYPES) + 1
    every_fix = (1 << fixes) - 1
    own_fix = (1 << verdicts.kind) & ((1 << _MISSED) - 1)
    tp = (own_fix * verdicts.repairable).masked_fill_(verdicts.is_tp, every_fix)
    ignored = own_fix.masked_fill(~verdicts.counted, every_fix)

    # A detection that is repaired into another class needs a second row, sorted into that class.
    moves = verdicts.repairable & (verdicts.kind == _CLASS)
    image, scores = torch.cat([verdicts.image, moved.image]), torch.cat([verdicts.score, moved.score])
    tp = torch.cat([tp.masked_fill_(moves, 0), torch.full_like(moved.kind, 1 << _CLASS)])
    ignored = torch.cat([ignored, torch.full_like(moved.kind, every_fix)])

    matched = indices_of(tp)
    words, fp = (rows_at(bits, matched).long()[:, None] for bits in (tp, ~(tp | ignored) & every_fix))
    ignored = ignored.char().index_fill_(0, matched, MATCHED)
    records = Records(
        DetectionRecords(image, torch.cat([verdicts.label, moved.label]), scores, torch.zeros_like(tp), ignored),
        MatchRecords(rows_at(image, matched), words, fp),
        GroundTruthRecords(ground_truth.image, ground_truth.label, ground_truth.missed.char() << _MISSED),
    )
    return Ordering.of(records, replace(protocol, area_ranges=protocol.area_ranges * fixes, max_detections=()))


def _one_lane(ordering: Ordering, lane: int, protocol: Protocol) -> Ordering:
    """With `lane` shifted into the lowest bit, the only one that the `protocol`'s single area range reads."""
    matches, ground_truth = ordering.matches, ordering.records.ground_truth
    return replace(
        ordering,
        records=replace(ordering.records, ground_truth=replace(ground_truth, ignored=ground_truth.ignored >> lane)),
        lanes=Lanes(replace(protocol, max_detections=()), ordering.lanes.device),
        ignored=ordering.ignored >> lane,
        matches=replace(matches, tp=matches.tp >> lane, fp=matches.fp >> lane),
    )
