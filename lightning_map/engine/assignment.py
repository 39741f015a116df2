"""Apply one protocol to one process's objects: who is ignored, who matches whom, and the records of that."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import torch
from torch import Tensor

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
    TruePositives,
)
from lightning_map.geometry import Geometry
from lightning_map.inputs.instances import Objects
from lightning_map.ops import Table, count_before, indices_of, mask_of, order_by, rows_at
from lightning_map.protocols import Protocol


@dataclass(frozen=True)
class Matches(Table):
    """A detection, a ground truth, the words `[n, W]` of the lanes in which they match, and their overlap."""

    detection: Tensor
    gt: Tensor
    lanes: Tensor
    overlap: Tensor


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
        self._dropped = _any(*(rule.dropped_detections(instances, geometry) for rule in protocol.exclusions))
        #: `[N]`, if there are any: the detections that can match nothing.
        self.unmatchable = _any(broken, self._dropped)
        for finding, flags in (("not_finite", broken), ("beyond_limit", self.groups.beyond_limit)):
            if flags is not None:
                instances.count_later(finding, flags)

        crowd = instances.ground_truth.crowd
        difficult = None if protocol.difficult == "counted" else instances.ground_truth.difficult
        #: `[G]` each, if there are any: ground truth that takes no part, and that is a crowd region.
        self.dropped_gt = _any(
            crowd if protocol.crowds == "dropped" else None,
            *(rule.dropped_ground_truth(instances, geometry) for rule in protocol.exclusions),
        )
        self.is_region = crowd if protocol.crowds == "region" else torch.zeros_like(crowd)
        #: `[G]`: ground truth that any number of detections may match.
        self.reusable = crowd | instances.ground_truth.difficult if protocol.difficult == "ignores_all" else crowd
        never_counts = reduce(or_, _given(difficult, self.dropped_gt, geometry.unlabelled), crowd)
        #: `[G]`: bit `a` is set where the ground truth is ignored in area range `a`.
        self.gt_ignored = self.lanes.outside(geometry.gt_sizes).masked_fill_(never_counts, self.lanes.all_areas)

    @cached_property
    def detection_ignored(self) -> Tensor:
        """`[N]`: bit `a` is set where a detection that matches nothing is no false positive in area range `a`."""
        ignored = self.lanes.outside(self.geometry.detection_areas)
        rules = () if self.pooled else self.protocol.exclusions  # they go by class
        masks = (rule.ignored_detections(self.instances, self.geometry) for rule in rules)
        for mask in _given(self.groups.beyond_limit, self._dropped, *masks):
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
        groups, edges = self.groups, self.edges(min(self.protocol.least_overlaps)) if edges is None else edges
        claimed = Claimed(self.gt_ignored, self.reusable, groups.gt_start)
        edges, lanes = match(edges, self.lanes, claimed, groups.detection.shape[0])
        won = indices_of(lanes.amax(1))
        edges = edges.at(won)
        return Matches(rows_at(groups.detection, edges.row), edges.gt, rows_at(lanes, won), edges.overlap)

    def records(self, matches: Matches) -> Records:
        """What the curves need of the matches."""
        found, true = self.instances.detections, self.instances.ground_truth
        is_matched = mask_of(matches.detection, len(found))
        matched, record = indices_of(is_matched), count_before(is_matched, matches.detection)

        def union(words: Tensor) -> Tensor:
            # A detection wins each lane at most once, so the sum of its matches' words will do.
            sums = words.new_zeros(matched.shape[0], words.shape[1])
            return sums.scatter_add_(0, record[:, None].expand_as(words), words)

        tp = union(matches.lanes & self.lanes.of_areas(~rows_at(self.gt_ignored, matches.gt))[:, None])
        fp = ~union(matches.lanes) & self.lanes.of_areas(~rows_at(self.detection_ignored, matched))[:, None]
        ignored = self.detection_ignored.index_fill(0, matched, MATCHED)
        return Records(
            DetectionRecords(found.image, self.labels_of(found), found.score, self.groups.position, ignored),
            MatchRecords(rows_at(found.image, matched), tp, fp),
            GroundTruthRecords(true.image, self.labels_of(true), self.gt_ignored),
        )

    def true_positives(self, matches: Matches) -> TruePositives:
        """What calibration and LRP need of the matches."""
        found = self.instances.detections
        in_lane = self.lanes.holds(matches.lanes, self.protocol.iou_index(0.5) or 0, 0)
        rows = indices_of(in_lane & (rows_at(self.gt_ignored, matches.gt) & 1 == 0))
        rows = rows_at(rows, order_by(rows_at(matches.detection, rows), len(found)))
        return TruePositives(
            rows_at(found.image, rows_at(matches.detection, rows)), rows_at(matches.overlap, rows).float()
        )

    def labels_of(self, objects: Objects) -> Tensor:
        return torch.zeros_like(objects.label) if self.pooled else objects.label


def _given(*masks: Tensor | None) -> list[Tensor]:
    return [mask for mask in masks if mask is not None]


def _any(*masks: Tensor | None) -> Tensor | None:
    return reduce(or_, _given(*masks)) if _given(*masks) else None
