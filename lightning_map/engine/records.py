"""The outcome of matching, with no shapes in it: all that ranks exchange, and all that curves are made from.

Every table is in the order of the images, and then of the input.
"""

from dataclasses import dataclass, replace
from operator import eq
from typing import TypeVar

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.ops import Table, compare, indices_of, order_by, ranges, rows_at, run_bounds

#: What a detection that matches in some lane has for `excused`: every bit, as its match record speaks for it.
MATCHED = -1


@dataclass(frozen=True)
class ImageRows(Table):
    """A table whose rows each belong to an image."""

    image: Tensor


_Rows = TypeVar("_Rows", bound=ImageRows)


@dataclass(frozen=True)
class DetectionRecords(ImageRows):
    label: Tensor
    score: Tensor
    #: How many detections come before it in the count towards the cap, up to the cap.
    position: Tensor
    #: Bit `a` is set where the detection is no false positive in area range `a`; or else `MATCHED`.
    excused: Tensor

    @property
    def matched(self) -> Tensor:
        return compare(eq, self.excused, MATCHED)


@dataclass(frozen=True)
class MatchRecords(ImageRows):
    """For each `MATCHED` detection, the words `[M, W]` of the lanes in which it is a true and a false positive."""

    tp: Tensor
    fp: Tensor


@dataclass(frozen=True)
class GroundTruthRecords(ImageRows):
    label: Tensor
    #: Bit `a` is set where the truth does not count in area range `a`.
    ignored: Tensor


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
        counted = (~self.detections.excused & (1 << area)).bool().scatter_(0, matched, tp | fp)
        return counted.new_zeros(counted.shape).scatter_(0, matched, tp), counted

    def limited(self, limit: int, lanes: Lanes) -> "Records":
        """As if matched under a lower cap, which changes nothing for the detections within it."""
        beyond = self.detections.position >= limit
        detections = replace(self.detections, excused=self.detections.excused.masked_fill(beyond, lanes.all_areas))
        matches = self.matches.filter(~rows_at(beyond, indices_of(self.detections.matched)))
        return Records(detections, matches, self.ground_truth)


def merge_rows(parts: list[_Rows], slots: list[Tensor], images: int) -> _Rows:
    """Join several processes' tables in image order. `slots[p][i]` is the new position of image `i` of part `p`, or -1
    if it is to be dropped.
    """
    moved = [replace(part, image=rows_at(slot, part.image)) for part, slot in zip(parts, slots, strict=True)]
    joined = type(parts[0]).cat(moved)
    # An image's rows lie together, so it is enough to sort the runs.
    bounds = run_bounds(joined.image)
    image = rows_at(joined.image, bounds[:-1])
    runs = indices_of(image >= 0)
    runs = rows_at(runs, order_by(rows_at(image, runs), images))
    return joined.at(ranges(rows_at(bounds, runs), rows_at(bounds.diff(), runs)))
