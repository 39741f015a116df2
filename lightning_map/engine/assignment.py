"""Apply one protocol to one process's objects: who is ignored, who matches whom, and the records of that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.groups import Groups
from lightning_map.engine.lanes import Lanes
from lightning_map.engine.matching import match
from lightning_map.engine.pairs import Edges, find_edges
from lightning_map.engine.records import MATCHED, DetectionRecords, GroundTruthRecords, MatchRecords, Records
from lightning_map.geometry import Geometry
from lightning_map.inputs.instances import CheckedClasses, Instances, Objects
from lightning_map.ops import Table, count_before, indices_of, mask_of, ranges, rows_at
from lightning_map.protocols import Protocol


@dataclass(frozen=True)
class Matches(Table):
    """A detection, a truth, and the words `[n, W]` of the lanes in which they match."""

    detection: Tensor
    gt: Tensor
    lanes: Tensor


class Assignment:
    """One grouping of the detections, and what the protocol makes of each truth. The flags are those of `Groups`."""

    def __init__(
        self, instances: Instances, geometry: Geometry, protocol: Protocol, pooled: bool = False, complete: bool = False
    ) -> None:
        self.instances = instances
        self.geometry = geometry
        self.protocol = protocol
        self.pooled = pooled
        self.lanes = Lanes(protocol, instances.device)
        self.groups = Groups(instances, protocol, pooled, complete)
        self.broken = geometry.broken
        if instances.has_unscored:
            unscored = instances.detections.score == -math.inf
            self.broken = unscored if self.broken is None else self.broken | unscored

        ground_truth = instances.ground_truth
        areas = torch.where(ground_truth.area > 0, ground_truth.area, geometry.gt_areas)
        never = torch.zeros_like(ground_truth.crowd)
        difficult = never if protocol.difficult == "counted" else ground_truth.difficult
        dropped = ground_truth.crowd if protocol.crowds == "dropped" else never
        if protocol.federated:
            dropped = dropped | (areas <= 0)
        never_missed = ground_truth.crowd | difficult | dropped
        #: `[G]` each: truths that take part at all, that excuse what lies inside them, and that are never used up.
        self.usable = ~dropped
        self.region = ground_truth.crowd if protocol.crowds == "region" else never
        self.reusable = ground_truth.crowd | difficult if protocol.difficult == "excuses_all" else ground_truth.crowd
        if geometry.unlabelled is not None:
            never_missed |= geometry.unlabelled
        #: `[G]`: bit `a` is set where the truth does not count in area range `a`.
        self.ignored = self.lanes.outside(areas).masked_fill_(never_missed, self.lanes.all_areas)

    def edges(self, least: float, with_broken: bool = False) -> Iterator[Edges]:
        """The pairs that overlap by `least` or more, for some whole images at a time."""
        gt_image = self.instances.ground_truth.image
        for edges in find_edges(self.groups, self.geometry, gt_image, self.usable, self.region, least):
            if self.broken is not None and not with_broken:
                edges = edges.filter(~rows_at(self.broken, rows_at(self.groups.detection, edges.row)))
            yield edges

    def match(self, blocks: Iterable[Edges] | None = None) -> Matches:
        """Match the given edges, or by default all that pass the lowest threshold."""
        found = []
        for block in self.edges(min(self.protocol.least_overlaps)) if blocks is None else blocks:
            edges, matched = match(block, self.lanes, self.ignored, self.reusable, self.groups.gt_start)
            won = indices_of(matched.amax(1))
            detection = rows_at(self.groups.detection, rows_at(edges.row, won))
            found.append(Matches(detection, rows_at(edges.gt, won), rows_at(matched, won)))
        return Matches.cat(found)

    def records(self, matches: Matches) -> Records:
        """What the curves need of the matches."""
        found, true = self.instances.detections, self.instances.ground_truth
        is_matched = mask_of(matches.detection, len(found))
        matched, record = indices_of(is_matched), count_before(is_matched, matches.detection)

        def union(words: Tensor) -> Tensor:
            # A detection wins each lane at most once, so the sum of its matches' words will do.
            sums = words.new_zeros(matched.shape[0], words.shape[1])
            return sums.scatter_add_(0, record[:, None].expand_as(words), words)

        excused = self.excused()
        tp = union(matches.lanes & self.lanes.of_areas(~rows_at(self.ignored, matches.gt))[:, None])
        fp = ~union(matches.lanes) & self.lanes.of_areas(~rows_at(excused, matched))[:, None]
        excused.index_fill_(0, matched, MATCHED)
        return Records(
            DetectionRecords(found.image, self.labels_of(found), found.score, self.groups.position, excused),
            MatchRecords(rows_at(found.image, matched), tp, fp),
            GroundTruthRecords(true.image, self.labels_of(true), self.ignored),
        )

    def labels_of(self, objects: Objects) -> Tensor:
        return torch.zeros_like(objects.label) if self.pooled else objects.label

    def excused(self) -> Tensor:
        """`[N]`: bit `a` is set where a detection that matches nothing is no false positive in area range `a`."""
        areas = self.geometry.detection_areas
        excused = self.lanes.outside(areas)
        if self.groups.cut is not None:
            excused.masked_fill_(self.groups.cut, self.lanes.all_areas)
        if self.instances.checked is not None and not self.pooled:
            excused.masked_fill_(self._unverified(self.instances.checked) | (areas <= 0), self.lanes.all_areas)
        return excused

    def _unverified(self, checked: CheckedClasses) -> Tensor:
        """`[N]`: detections of a class that nobody searched their image for, or not to the end."""
        groups, image = self.groups, self.instances.detections.image

        def within(start: Tensor, count: Tensor) -> Tensor:
            # Each run once, however many objects name it.
            length = start.new_zeros(groups.detection.shape[0] + 1).scatter_reduce_(0, start, count, "amax")
            start = indices_of(length)
            return mask_of(rows_at(groups.detection, ranges(start, rows_at(length, start))), image.shape[0])

        negative, not_exhaustive = (within(*runs) for runs in groups.checked)
        present = within(groups.gt_start, groups.gt_count * self.usable)
        return ~(present | negative | ~rows_at(checked.listed, image)) | not_exhaustive
