"""How far scores are from what they promise: a share of true positives (D-ECE), or an IoU (LaECE)."""

from dataclasses import dataclass
from operator import ge

import numpy as np
import torch
from torch import Tensor

from lightning_map.analysis.confidence import Sweep
from lightning_map.ops import compare, constant, count_reached, indices_of, rows_at, segment_sums

ECE_BINS, LAECE_BINS = 10, 25


@dataclass(frozen=True)
class Bins:
    """Float64 `[K, B]` each, for each class and each of `B` equal ranges of scores, from the lowest."""

    detections: Tensor
    #: The sums of their scores, and of what those should equal.
    scores: Tensor
    targets: Tensor

    def pooled(self) -> "Bins":
        """With all classes as one."""
        return Bins(*(values.sum(0, keepdim=True) for values in vars(self).values()))

    def errors(self) -> Tensor:
        """`[K]`: NaN for a class without detections."""
        return (self.scores - self.targets).abs().sum(1) / self.detections.sum(1)

    def mean_error(self) -> float:
        """As in the reference, a class whose error is exactly 0 is left out, unless all are."""
        errors = self.errors()
        return float(errors[errors > 0].mean() if (errors > 0).any() else errors.nanmean())


def binned(sweep: Sweep, ious: Tensor | None, confidence: float) -> tuple[Bins, Bins | None]:
    """On the CPU, the bins against being a true positive, and against `ious` `[TP]`, which are in the sweep's order.

    They hold the positives that score `confidence` or more, in the classes that have ground truth.
    """
    rows = indices_of(compare(ge, sweep.score, confidence) & sweep.spread(sweep.ground_truth > 0))
    score, class_index = rows_at(sweep.score, rows), rows_at(sweep.class_index, rows)
    low, high = torch.stack(score.aminmax()).tolist() if rows.numel() else (0, 1)
    if low < 0 or high > 1:
        raise ValueError(f"Calibration needs scores from 0 to 1, but they run from {low:.4g} to {high:.4g}")
    hits = indices_of(rows_at(sweep.is_tp, rows))
    classes, negated, wide = sweep.ground_truth.shape[0], -score, score.double()

    def against(targets: Tensor, count: int) -> Bins:
        # A bin includes its upper edge, in the precision of the scores. As those descend, each bin is one run.
        edges = constant((-np.linspace(0, 1, count + 1)[-2:0:-1]).tolist(), score.dtype, score.device)
        cell = count_reached(negated, edges).add_(class_index, alpha=count)
        bounds = torch.searchsorted(cell, torch.arange(classes * count + 1, dtype=cell.dtype, device=cell.device))
        sums = (
            bounds.diff().double(),
            segment_sums(wide, bounds),
            segment_sums(targets, torch.searchsorted(hits, bounds)),
        )
        return Bins(*torch.stack(sums).cpu().view(3, classes, count).flip(2))

    by_outcome = against(wide.new_ones(hits.shape), ECE_BINS)
    if ious is None:
        return by_outcome, None
    kept_ious = rows_at(ious, torch.searchsorted(sweep.tp_rows, rows_at(rows, hits)))
    return by_outcome, against(kept_ious.double(), LAECE_BINS)
