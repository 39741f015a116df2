"""Counts, precision, recall and F1 as the confidence threshold comes down, at one IoU threshold."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.ordering import Ordering
from lightning_map.inputs.instances import shown_scores
from lightning_map.ops import (
    count_before,
    indices_of,
    offsets,
    order_by_descending,
    ordered_bits,
    owners,
    repeat_each,
    rows_at,
    run_starts,
    run_sums,
)

GRID_POINTS = 1000
_SMOOTHING = 101
_BAND_BITS = 12  # of a float32: eight bands for each doubling
_FIXED_POINT = 1 << 40  # sums of F1 in integers do not depend on their order


class Sweep:
    """The true and false positives of `K` classes, each class by descending score."""

    def __init__(self, ordering: Ordering, threshold: int) -> None:
        is_tp, counted = ordering.records.outcomes(ordering.lanes, threshold)
        place = indices_of(rows_at(counted, ordering.order))
        detection = rows_at(ordering.order, place)
        self._detection, self._is_tp_by_detection = detection, is_tp
        self.ground_truth = ordering.gt_counts[0]
        self.starts = torch.searchsorted(place, ordering.class_starts)
        #: `[n]` each: the score and class of a positive, and the positives and true positives of its class up to it.
        self.score = shown_scores(rows_at(ordering.records.detections.score, detection))
        self.class_index = owners(self.starts.diff().int(), place.shape[0])
        self.kept = torch.arange(1, place.shape[0] + 1, dtype=torch.int32, device=place.device)
        self.kept -= self.spread(self.starts[:-1].int())
        self.is_tp = rows_at(is_tp, detection)
        running = pad(self.is_tp, (1, 0)).cumsum(0, dtype=torch.int32)
        self.tp = running[1:] - self.spread(rows_at(running, self.starts[:-1]))

    @cached_property
    def tp_rows(self) -> Tensor:
        """`[TP]`: which of the positives are true."""
        return indices_of(self.is_tp)

    def in_order(self, values: Tensor) -> Tensor:
        """`values` `[TP]` of the true positives, from the order of the records into that of `tp_rows`."""
        return rows_at(values, count_before(self._is_tp_by_detection, rows_at(self._detection, self.tp_rows)))

    def grid(self) -> Tensor:
        """`[GRID_POINTS]` ascending confidences that cover [0, 1] and every finite score."""
        low, high = pad(self.score.nan_to_num(0, 0, 0), (0, 1)).aminmax()
        steps = torch.arange(GRID_POINTS, dtype=torch.float64, device=self.score.device) * (1 / (GRID_POINTS - 1))
        return steps * (high.clamp(min=1) - low) + low

    def counts(self, confidences: Tensor) -> tuple[Tensor, Tensor]:
        """`[K, Q]` each: how many positives and true positives reach each of the ascending `confidences` `[Q]`."""
        width = confidences.shape[0] + 1
        passed = torch.bucketize(self.score.to(confidences.dtype), confidences, right=True)
        cells = passed.add_(self.class_index, alpha=width).bincount(minlength=self.ground_truth.shape[0] * width)
        kept = self.starts.diff()[:, None] - cells.view(-1, width).cumsum(1)[:, :-1]
        return kept, self._at(self.tp, kept).long()

    def counts_by_class(self, confidences: Tensor) -> tuple[Tensor, Tensor]:
        """`[K, 1]` each: the same, where each class has its own one of `confidences` `[K]`."""
        kept = run_sums(self.score >= self.spread(confidences), self.starts)[:, None]
        return kept, self._at(self.tp, kept).long()

    def best_confidence(self) -> float:
        """The score to cut at for the highest mean F1; NaN if nothing is ever found."""
        fixed = (self._f1 * _FIXED_POINT).long()
        gains = fixed.sub_(pad(fixed, (1, 0)).index_fill_(0, self.starts, 0)[:-1])
        order = _contenders(self.score, gains)
        order = rows_at(order, order_by_descending(rows_at(self.score, order)))
        score = rows_at(self.score, order)
        totals = offsets(rows_at(gains, order))
        totals[1:] *= run_starts(score).roll(-1)  # a threshold cannot part equal scores
        best = int(totals.argmax())
        return float(score[best - 1]) if best else torch.nan

    def best_confidence_per_class(self) -> Tensor:
        """`[K]` float64: the score to cut at for each class's highest F1; NaN for a class that is never found."""
        f1 = self._f1 * run_starts(pad(self.score, (0, 1))).index_fill_(0, self.starts, True)[1:]
        index = self.class_index.long()
        best = f1.new_zeros(self.ground_truth.shape).scatter_reduce_(0, index, f1, "amax")
        top = indices_of(f1 == self.spread(best.masked_fill(best == 0, torch.nan)))
        scores = rows_at(self.score, top).double()
        return best.fill_(torch.nan).scatter_reduce_(0, rows_at(index, top), scores, "amax", include_self=False)

    def interpolated(self, confidences: Tensor) -> tuple[Tensor, Tensor]:
        """`[K, Q]` each: precision and recall as YOLO reads them, linear between one positive's score and the next."""
        kept, tp = self.counts(confidences)
        total = self.starts.diff()[:, None]
        following = (kept + 1).minimum(total)
        score, next_score = (self._at(self.score, count).double() for count in (kept, following))
        share = ((score - confidences) / (score - next_score)).nan_to_num_(0, 0, 0).mul_(kept > 0)
        tp, next_tp = tp.double(), self._at(self.tp, following).double()
        precision = torch.lerp((tp / kept).nan_to_num_(1.0), next_tp / following, share)
        return precision.masked_fill_(total == 0, 0), tp.lerp_(next_tp, share).div_(self.ground_truth[:, None])

    @cached_property
    def _f1(self) -> Tensor:
        return self.tp.double().mul_(2).div_(self.spread(self.ground_truth.double()).add_(self.kept))

    def spread(self, values: Tensor) -> Tensor:
        """`[n]`: each class's one of `values` `[K]`, at all of its positives."""
        return repeat_each(values, self.starts.diff(), self.score.shape[0])

    def _at(self, values: Tensor, kept: Tensor) -> Tensor:
        """`[K, Q]`: the value at each class's last kept positive, or 0 where none is kept."""
        index = (self.starts[:-1, None] + kept).mul_(kept > 0)
        return rows_at(pad(values, (1, 0)), index.view(-1)).view(kept.shape)


def _contenders(score: Tensor, gains: Tensor) -> Tensor:
    """The positions of the highest scores, down to where the running total of their `gains` can no longer peak.

    Sorting only these saves a sixth of a report.
    """
    band = ordered_bits(score.float()).bitwise_right_shift_(32 - _BAND_BITS).long().add_(1 << _BAND_BITS - 1)
    net, rise = (gains.new_zeros(1 << _BAND_BITS).scatter_add_(0, band, part) for part in (gains, gains.clamp(min=0)))
    after = net.sum() - offsets(net)
    could_peak = (after[1:] + rise >= after.max()).byte()
    return indices_of(band >= could_peak.argmax())


def f1_score(precision: Tensor, recall: Tensor) -> Tensor:
    """Their harmonic mean: 0 where both are 0, NaN where either is."""
    return 2 * precision * recall / (precision + recall).clamp(min=1e-300)


def smoothed_peak(curve: Tensor) -> int:
    """Where a `[Q]` curve peaks under YOLO's moving average."""
    margin = _SMOOTHING // 2
    extended = torch.cat([curve[:1].expand(margin), curve, curve[-1:].expand(margin)])
    return int(extended.unfold(0, _SMOOTHING, 1).sum(1).argmax())
