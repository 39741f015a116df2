"""Counts and rates at confidence thresholds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.analysis.confidence import Sweep, f1_score


@dataclass(frozen=True)
class OperatingPoint:
    """Counts and rates at a confidence threshold, from `Report.operating_point` or `Report.confidence_curves`.

    Tensors are `[K]` for `K` classes, or `[K, Q]` for `Q` thresholds. Rates are NaN for a class without ground truth,
    and the means leave such a class out. Precision is 0 where no detection is kept.
    """

    #: The threshold. It is a scalar, `[Q]`, or `[K]` if each class has its own.
    confidence: Tensor
    #: The number of true positives of each class.
    tp: Tensor
    #: The number of false positives of each class.
    fp: Tensor
    #: The number of false negatives of each class.
    fn: Tensor
    #: The precision of each class, TP / (TP + FP).
    precision: Tensor
    #: The recall of each class, TP / (TP + FN).
    recall: Tensor

    def at(self, index: int) -> "OperatingPoint":
        """Return the operating point at one of the `Q` thresholds."""
        return OperatingPoint(*(values[..., index] for values in vars(self).values()))

    @property
    def f1(self) -> Tensor:
        """The F1 score of each class."""
        return f1_score(self.precision, self.recall)

    @property
    def macro_precision(self) -> Tensor:
        """The mean of the classes' precision."""
        return self.precision.nanmean(0)

    @property
    def macro_recall(self) -> Tensor:
        """The mean of the classes' recall."""
        return self.recall.nanmean(0)

    @property
    def macro_f1(self) -> Tensor:
        """The mean of the classes' F1."""
        return self.f1.nanmean(0)

    @property
    def macro_f1_squared(self) -> Tensor:
        """The square of `macro_f1`, which some benchmarks report."""
        return self.macro_f1**2

    @property
    def micro_precision(self) -> Tensor:
        """The precision from the counts of all classes together."""
        return self.tp.sum(0).double() / (self.tp + self.fp).sum(0).clamp(min=1)

    @property
    def micro_recall(self) -> Tensor:
        """The recall from the counts of all classes together."""
        return self.tp.sum(0).double() / (self.tp + self.fn).sum(0)

    @property
    def micro_f1(self) -> Tensor:
        """The F1 score of `micro_precision` and `micro_recall`."""
        return f1_score(self.micro_precision, self.micro_recall)


def counted_points(sweep: Sweep, confidences: Tensor) -> OperatingPoint:
    # Compared as `scores >= confidence` would be, in the precision of the scores.
    return _from_counts(sweep, confidences, *sweep.counts(confidences.to(sweep.score.dtype)))


def point_by_class(sweep: Sweep, confidences: Tensor) -> OperatingPoint:
    """With a threshold `[K]` for each class. No score reaches NaN."""
    if confidences.shape != sweep.ground_truth.shape:
        wanted = f"one for each of the report's {sweep.ground_truth.shape[0]} classes"
        raise ValueError(f"`confidence` must be a number, or have {wanted}, got shape {tuple(confidences.shape)}")
    confidences = confidences.detach().to(sweep.score.device).double()
    point = _from_counts(sweep, confidences[:, None], *sweep.counts_by_class(confidences.to(sweep.score.dtype)))
    return point.at(0)


def _from_counts(sweep: Sweep, confidences: Tensor, kept: Tensor, tp: Tensor) -> OperatingPoint:
    ground_truth = sweep.ground_truth[:, None]
    precision = (tp.double() / kept.clamp(min=1)).masked_fill_(ground_truth == 0, torch.nan)
    return OperatingPoint(confidences, tp, kept - tp, ground_truth - tp, precision, tp.double() / ground_truth)


def interpolated_points(sweep: Sweep, confidences: Tensor) -> OperatingPoint:
    """As YOLO has it: rates interpolated between scores, and counts worked back from them."""
    precision, recall = sweep.interpolated(confidences)
    ground_truth = sweep.ground_truth[:, None]
    tp = (recall * ground_truth).nan_to_num_(0).round_()
    fp = (tp / (precision + 1e-16) - tp).round_().long()
    precision.masked_fill_(ground_truth == 0, torch.nan)
    return OperatingPoint(confidences, tp.long(), fp, ground_truth - tp.long(), precision, recall)
