"""Apply one protocol to one process's objects: who is ignored, who matches whom, and the records of that."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import torch
from torch import Tensor

from lightning_map.engine.absorption import absorb
from lightning_map.engine.groups import Groups
from lightning_map.engine.lanes import Lanes
from lightning_map.engine.matching import Claimed, match
from lightning_map.engine.pairs import Edges, find_edges
from lightning_map.engine.records import (
    MATCHED,
    DetectionRecords,
    GroundTruthRecords,
    MatchRecords,
    Records,
    TruePositiveErrors,
    TruePositives,
)
from lightning_map.geometry import Geometry, Pairs
from lightning_map.inputs.instances import Objects
from lightning_map.ops import Table, count_before, indices_of, mask_of, order_by, rows_at
from lightning_map.protocols import Protocol


@dataclass(frozen=True)
class Matches(Table):
    """A detection, a ground truth, and their overlap."""

    detection: Tensor
    gt: Tensor
    overlap: Tensor
    #: Words `[n, W]`: the lanes in which they match, and those of them in which that is a true positive.
    lanes: Tensor
    tp: Tensor


class Assignment:
    """One grouping of the detections, and what the protocol makes of each object. The flags are those of `Groups`."""

    def __init__(self, geometry: Geometry, protocol: Protocol, pooled: bool = False, complete: bool = False) -> None:
        self.instances = instances = geometry.instances
        self.geometry = geometry
        self.protocol = protocol
        self.pooled = pooled
        self.lanes = Lanes(protocol, instances.device)
        self.groups = Groups(instances, protocol, pooled, complete)
        broken = _any(geometry.broken, instances.detections.score == -math.inf if instances.has_nan_scores else None)
        #: `[N]` each, if there are any: the detections that take no part, and all that can match nothing.
        self.dropped = _any(*(rule.dropped_detections(instances, geometry) for rule in protocol.exclusions))
        self.unmatchable = _any(broken, geometry.inverted, self.dropped)
        findings = {"not_finite": broken, "negative_size": geometry.inverted, "beyond_limit": self.groups.beyond_limit}
        for finding, flags in findings.items():
            if flags is not None:
                instances.count_later(finding, flags)

        crowd = instances.ground_truth.crowd
        difficult = None if protocol.difficult == "counted" else instances.ground_truth.difficult
        #: `[G]` each, if there are any: ground truth that takes no part, and that is a crowd region.
        self.dropped_gt = _any(
            crowd if protocol.crowds == "dropped" else None,
            *(rule.dropped_ground_truth(instances, geometry) for rule in protocol.exclusions),
        )
        self.is_region = torch.zeros_like(crowd) if protocol.crowds in ("difficult", "dropped") else crowd
        #: `[G]`: ground truth that any number of detections may match.
        self.reusable = crowd | instances.ground_truth.difficult if protocol.difficult == "ignores_all" else crowd
        ignored_crowd = torch.zeros_like(crowd) if protocol.crowds == "group" else crowd
        never_counts = reduce(or_, _given(difficult, self.dropped_gt, geometry.unlabelled), ignored_crowd)
        #: `[G]`: bit `a` is set where the ground truth is ignored in area range `a`.
        self.gt_ignored = self.lanes.outside(geometry.gt_sizes).masked_fill_(never_counts, self.lanes.all_areas)

    @cached_property
    def detection_ignored(self) -> Tensor:
        """`[N]`: bit `a` is set where a detection that matches nothing is no false positive in area range `a`."""
        ignored = self.lanes.outside(self.geometry.detection_areas)
        rules = () if self.pooled else self.protocol.exclusions  # they go by class
        masks = (rule.ignored_detections(self.instances, self.geometry) for rule in rules)
        for mask in _given(self.groups.beyond_limit, self.dropped, *masks):
            ignored.masked_fill_(mask, self.lanes.all_areas)
        return ignored

    def edges(self, least: float, with_unmatchable: bool = False) -> Edges:
        """The pairs that overlap by `least` or more."""
        edges = find_edges(self.groups, self.geometry, self.dropped_gt, self.is_region, least)
        if self.unmatchable is None or with_unmatchable:
            return edges
        return edges.filter(~rows_at(self.unmatchable, rows_at(self.groups.detection, edges.row)))

    def match(self, edges: Edges | None = None) -> Matches:
        """Match the given edges, or by default all that pass the lowest threshold."""
        edges = self.edges(min(self.protocol.least_overlaps)) if edges is None else edges
        if self.protocol.crowds not in ("group", "ignored_group"):
            return self._matches(*self._match_greedily(edges))
        to_group = rows_at(self.is_region, edges.gt)
        single, taken = self._match_greedily(edges.filter(~to_group))
        scores = rows_at(self.instances.detections.score, self.groups.detection)
        grouped, absorbed, finds = absorb(edges.filter(to_group), self.lanes, single, taken, scores)
        return self._matches(Edges.cat([single, grouped]), torch.cat([taken, absorbed]), torch.cat([taken, finds]))

    def records(self, matches: Matches) -> Records:
        """What the curves need of the matches."""
        found, true = self.instances.detections, self.instances.ground_truth
        is_matched = mask_of(matches.detection, len(found))
        matched, record = indices_of(is_matched), count_before(is_matched, matches.detection)

        def union(words: Tensor) -> Tensor:
            # A detection wins each lane at most once, so the sum of its matches' words will do.
            sums = words.new_zeros(matched.shape[0], words.shape[1])
            return sums.scatter_add_(0, record[:, None].expand_as(words), words)

        tp = union(matches.tp)
        fp = ~union(matches.lanes) & self.lanes.of_areas(~rows_at(self.detection_ignored, matched))[:, None]
        ignored = self.detection_ignored.index_fill(0, matched, MATCHED)
        return Records(
            DetectionRecords(found.image, self.labels_of(found), found.score, self.groups.position, ignored),
            MatchRecords(rows_at(found.image, matched), tp, fp),
            GroundTruthRecords(true.image, self.labels_of(true), self.gt_ignored),
        )

    def true_positives(self, matches: Matches) -> TruePositives:
        """What calibration and LRP need of the matches."""
        hits = self._main_hits(matches)
        return TruePositives(rows_at(self.instances.detections.image, hits.detection), hits.overlap.float())

    def errors(self, matches: Matches) -> TruePositiveErrors:
        """What a detection score needs of the matches."""
        hits = self._main_hits(matches)
        errors = self.geometry.errors(Pairs(hits.detection, hits.gt, rows_at(self.is_region, hits.gt), -math.inf))
        values = torch.stack([errors[error.name] for error in self.protocol.errors], 1)
        return TruePositiveErrors(rows_at(self.instances.detections.image, hits.detection), values)

    def labels_of(self, objects: Objects) -> Tensor:
        return torch.zeros_like(objects.label) if self.pooled else objects.label

    def _match_greedily(self, edges: Edges) -> tuple[Edges, Tensor]:
        claimed = Claimed(self.gt_ignored, self.reusable, self.groups.gt_start)
        return match(edges, self.lanes, claimed, self.groups.detection.shape[0])

    def _matches(self, edges: Edges, lanes: Tensor, finds: Tensor | None = None) -> Matches:
        """Those `edges` that match in any of their `lanes`. By default, each match `finds` its ground truth."""
        won = indices_of(lanes.amax(1))
        edges, lanes = edges.at(won), rows_at(lanes, won)
        counts = self.lanes.of_areas(~rows_at(self.gt_ignored, edges.gt))[:, None]
        tp = counts & (lanes if finds is None else rows_at(finds, won))
        return Matches(rows_at(self.groups.detection, edges.row), edges.gt, edges.overlap, lanes, tp)

    def _main_hits(self, matches: Matches) -> Matches:
        """The true positives over all sizes at the main threshold, in the order of the detections."""
        rows = indices_of(self.lanes.holds(matches.tp, self.protocol.main_index))
        return matches.at(rows_at(rows, order_by(rows_at(matches.detection, rows), len(self.instances.detections))))


def _given(*masks: Tensor | None) -> list[Tensor]:
    return [mask for mask in masks if mask is not None]


def _any(*masks: Tensor | None) -> Tensor | None:
    return reduce(or_, _given(*masks)) if _given(*masks) else None
