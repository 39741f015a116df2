"""The outcome of matching, with no shapes in it: all that ranks exchange, and all that curves are made from.

Every table is in the order of the images, and then of the input.
"""

from dataclasses import dataclass, replace
from operator import eq, ge, le

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.inputs.instances import ImageRows
from lightning_map.ops import compare, constant, indices_of, rows_at

#: What a detection that matches in some lane has for `ignored`: every bit, as its match record speaks for it.
MATCHED = -1


@dataclass(frozen=True)
class DetectionRecords(ImageRows):
    label: Tensor
    score: Tensor
    #: How many detections come before it in the count towards the maximum number, up to that number.
    position: Tensor
    #: Bit `a` is set where the detection is no false positive in area range `a`; or else `MATCHED`.
    ignored: Tensor

    @property
    def matched(self) -> Tensor:
        return compare(eq, self.ignored, MATCHED)


@dataclass(frozen=True)
class MatchRecords(ImageRows):
    """For each `MATCHED` detection, the words `[M, W]` of the lanes in which it is a true and a false positive."""

    tp: Tensor
    fp: Tensor


@dataclass(frozen=True)
class GroundTruthRecords(ImageRows):
    label: Tensor
    #: Bit `a` is set where the ground truth does not count in area range `a`.
    ignored: Tensor


@dataclass(frozen=True)
class TruePositives(ImageRows):
    """One row for each true positive over all sizes, at the protocol's main threshold."""

    #: float32
    iou: Tensor


@dataclass(frozen=True)
class TruePositiveErrors(ImageRows):
    """For the same rows, `[TP, E]` float64: each of the protocol's `errors`."""

    values: Tensor


@dataclass(frozen=True)
class Records:
    detections: DetectionRecords
    matches: MatchRecords
    ground_truth: GroundTruthRecords

    @property
    def device(self) -> torch.device:
        return self.detections.image.device

    def outcomes(self, lanes: Lanes, threshold: int, area: int = 0) -> tuple[Tensor, Tensor]:
        """`[N]` each, in one lane: true positives, and true or false positives."""
        matched = indices_of(self.detections.matched)
        tp, fp = (lanes.holds(words, threshold, area) for words in (self.matches.tp, self.matches.fp))
        counted = (~self.detections.ignored & (1 << area)).bool().scatter_(0, matched, tp | fp)
        return counted.new_zeros(counted.shape).scatter_(0, matched, tp), counted

    def ignoring(self, areas: int, lanes: Lanes) -> "Records":
        """With all ground truth ignored in the area ranges whose bits are set in `areas`."""
        kept = lanes.of_areas(constant([~areas], torch.int64, self.device))
        matches, ground_truth = self.matches, self.ground_truth
        matches, ground_truth = (
            replace(matches, tp=matches.tp & kept, fp=matches.fp & kept),
            replace(ground_truth, ignored=ground_truth.ignored | areas),
        )
        return Records(self.detections, matches, ground_truth)

    def of_labels(self, low: int, high: int) -> "Records":
        """Those with labels from `low` to `high`, both included."""
        found, true = (
            compare(ge, table.label, low) & compare(le, table.label, high)
            for table in (self.detections, self.ground_truth)
        )
        matches = self.matches.filter(rows_at(found, indices_of(self.detections.matched)))
        return Records(self.detections.filter(found), matches, self.ground_truth.filter(true))

    def limited(self, limit: int, lanes: Lanes) -> "Records":
        """As if matched under a lower maximum number of detections, which changes nothing for those within it."""
        beyond = self.detections.position >= limit
        detections = replace(self.detections, ignored=self.detections.ignored.masked_fill(beyond, lanes.all_areas))
        matches = self.matches.filter(~rows_at(beyond, indices_of(self.detections.matched)))
        return Records(detections, matches, self.ground_truth)
