"""Why detections are wrong: the error types of TIDE (Bolya et al., 2020), and what each costs in AP."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_map.engine.assignment import Assignment
from lightning_map.engine.average_precision import score
from lightning_map.engine.pairs import Edges
from lightning_map.engine.ranking import Ranking
from lightning_map.engine.records import MATCHED, DetectionRecords, ImageRows, MatchRecords, Records, TruthRecords
from lightning_map.protocols import Protocol
from lightning_map.segments import descending, mark, run_starts, take, where

ERROR_TYPES = ("class", "localization", "both", "duplicate", "background", "missed")
_CLASS, _LOCALIZATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED, _HIT, _LEFT_OUT = range(8)
BACKGROUND_OVERLAP = 0.1


@dataclass(frozen=True)
class Verdicts(ImageRows):
    """One row for each detection, in input order."""

    label: Tensor
    score: Tensor
    #: An index into `ERROR_TYPES`, or a hit, or left out by the cap.
    kind: Tensor
    #: Whether it is a true or a false positive, not ignored.
    counted: Tensor
    #: Whether fixing its type of error makes it a hit, and the label that it then has.
    repairable: Tensor
    repaired_label: Tensor

    @property
    def hit(self) -> Tensor:
        return self.kind == _HIT


@dataclass(frozen=True)
class CountedTruths(ImageRows):
    label: Tensor
    #: Neither found, nor the aim of a class or localization error.
    missed: Tensor


def judge(assignment: Assignment, pooled: Assignment, pairs: Edges) -> tuple[Verdicts, CountedTruths]:
    """Give every detection that is no hit the first error type that applies.

    `assignment` has one threshold and one area range; `pairs` are the edges of `pooled` from `BACKGROUND_OVERLAP` up.
    """
    detections, truths = assignment.instances.detections, assignment.instances.truths
    threshold, is_counted = assignment.protocol.least_overlaps[0], assignment.ignored == 0
    matches = assignment.match()
    hit, counted = assignment.records(matches).outcomes(assignment.lanes, 0)
    taken = mark(matches.truth, len(truths))

    pairs = pairs.filter(take(is_counted, pairs.truth))
    detection = take(pooled.groups.detection, pairs.row)
    same = take(detections.label, detection) == take(truths.label, pairs.truth)
    close = pairs.overlap >= threshold
    own_overlap, own_truth = _best(pairs, detection, where(same), len(detections))
    other_overlap, other_truth = _best(pairs, detection, where(~same & close), len(detections))
    loose = (own_overlap >= BACKGROUND_OVERLAP) & (own_overlap <= threshold)

    # From the last type to the first, so that the first that applies is left standing.
    kind = torch.full_like(detections.image, _BACKGROUND, dtype=torch.uint8)
    kind.index_fill_(0, take(detection, where(pairs.overlap > BACKGROUND_OVERLAP)), _BOTH)
    kind.index_fill_(0, take(detection, where(same & close & take(taken, pairs.truth))), _DUPLICATE)
    kind.masked_fill_(other_overlap >= 0, _CLASS).masked_fill_(loose, _LOCALIZATION).masked_fill_(hit, _HIT)
    if assignment.groups.cut is not None:
        kind.masked_fill_(assignment.groups.cut, _LEFT_OUT)

    # Of the errors that aim at one free truth, only the most confident can be repaired.
    aiming = where(kind <= _LOCALIZATION)
    aim = torch.where(take(loose, aiming), take(own_truth, aiming), take(other_truth, aiming))
    queue = descending(take(detections.score, aiming), aim, len(truths))
    aiming, aim = take(aiming, queue), take(aim, queue)
    first = where(run_starts(aim) & ~take(taken, aim))
    repaired = take(aiming, first)
    repaired_label = detections.label.scatter(0, repaired, take(truths.label, take(aim, first)))

    repairable, missed = mark(repaired, len(detections)), ~taken & ~mark(aim, len(truths))
    return (
        Verdicts(detections.image, detections.label, detections.score, kind, counted, repairable, repaired_label),
        CountedTruths(truths.image, truths.label, missed).filter(is_counted),
    )


def _best(pairs: Edges, detection: Tensor, rows: Tensor, detections: int) -> tuple[Tensor, Tensor]:
    """Among the given rows, each detection's highest overlap (-1 if it has none) and the first truth that has it."""
    pairs, detection = pairs.select(rows), take(detection, rows)
    overlap = pairs.overlap.new_full((detections,), -1).scatter_reduce_(0, detection, pairs.overlap, "amax")
    best = where(pairs.overlap == take(overlap, detection))
    truth = pairs.truth.new_zeros(detections)
    return overlap, truth.scatter_reduce_(0, take(detection, best), take(pairs.truth, best), "amin", include_self=False)


def error_counts(verdicts: Verdicts, truths: CountedTruths) -> dict[str, int]:
    counts = verdicts.kind.bincount(minlength=_MISSED).tolist()[:_MISSED]
    return dict(zip(ERROR_TYPES, [*counts, int(truths.missed.sum())], strict=True))


def error_costs(verdicts: Verdicts, truths: CountedTruths, protocol: Protocol) -> tuple[float, dict[str, float]]:
    """The mean AP, and what it would gain if each type of error alone were fixed. Rows are in image order.

    A fix only changes which objects count and which are hits, just as an area range does. So each fix is scored as
    one, with the unfixed baseline after them.
    """
    fixes = len(ERROR_TYPES) + 1
    every_fix = (1 << fixes) - 1
    own_fix = (1 << verdicts.kind) & ((1 << _MISSED) - 1)
    hits = (own_fix * verdicts.repairable).masked_fill_(verdicts.hit, every_fix)
    excused = own_fix.masked_fill(~verdicts.counted, every_fix)

    # A detection that is repaired into another class needs a second row, ranked in that class.
    moves = verdicts.repairable & (verdicts.kind == _CLASS)
    moved = verdicts.filter(moves)
    image, scores = torch.cat([verdicts.image, moved.image]), torch.cat([verdicts.score, moved.score])
    hits = torch.cat([hits.masked_fill_(moves, 0), torch.full_like(moved.kind, 1 << _CLASS)])
    excused = torch.cat([excused, torch.full_like(moved.kind, every_fix)])

    matched = where(hits)
    words, false = (take(bits, matched).long()[:, None] for bits in (hits, ~(hits | excused) & every_fix))
    excused = excused.char().index_fill_(0, matched, MATCHED)
    records = Records(
        DetectionRecords(
            image, torch.cat([verdicts.label, moved.repaired_label]), scores, torch.zeros_like(hits), excused
        ),
        MatchRecords(take(image, matched), words, false),
        TruthRecords(truths.image, truths.label, truths.missed.char() << _MISSED),
    )
    ranking = Ranking.of(records, replace(protocol, area_ranges=protocol.area_ranges * fixes, caps=()))
    scored = score(ranking)
    per_class = scored.average_precision[0]
    # A class that loses all its truths to a fix still scores 0 for its false positives.
    emptied = (scored.truths[_MISSED] == 0) & (scored.truths[-1] > 0) & (ranking.class_starts.diff() > 0)
    per_class[_MISSED].masked_fill_(emptied, 0)
    means = per_class.nanmean(1)
    costs = (means[:-1] - means[-1]).clamp_(min=0)
    return float(means[-1]), dict(zip(ERROR_TYPES, costs.tolist(), strict=True))
