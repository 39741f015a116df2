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
from lightning_map.engine.records import MATCHED, DetectionRecords, MatchRecords, Records, TruthRecords
from lightning_map.geometry import Geometry
from lightning_map.instances import CheckedClasses, Instances, Objects
from lightning_map.protocols import Protocol
from lightning_map.segments import Table, count_before, mark, ranges, take, where


@dataclass(frozen=True)
class Matches(Table):
    """A detection, a truth, and the words `[n, W]` of the lanes in which they match."""

    detection: Tensor
    truth: Tensor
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

        truths = instances.truths
        areas = torch.where(truths.area > 0, truths.area, geometry.truth_areas)
        never = torch.zeros_like(truths.crowd)
        difficult = never if protocol.difficult == "counted" else truths.difficult
        dropped = truths.crowd if protocol.crowds == "dropped" else never
        if protocol.federated:
            dropped = dropped | (areas <= 0)
        no_miss = truths.crowd | difficult | dropped
        #: `[G]` each: truths that take part at all, that excuse what lies inside them, and that are never used up.
        self.usable = ~dropped
        self.region = truths.crowd if protocol.crowds == "region" else never
        self.reusable = truths.crowd | difficult if protocol.difficult == "excuses_all" else truths.crowd
        if geometry.unlabelled is not None:
            no_miss |= geometry.unlabelled
        #: `[G]`: bit `a` is set where the truth does not count in area range `a`.
        self.ignored = self.lanes.outside(areas).masked_fill_(no_miss, self.lanes.all_areas)

    def edges(self, least: float, with_broken: bool = False) -> Iterator[Edges]:
        """The pairs that overlap by `least` or more, for some whole images at a time."""
        truth_image = self.instances.truths.image
        for edges in find_edges(self.groups, self.geometry, truth_image, self.usable, self.region, least):
            if self.broken is not None and not with_broken:
                edges = edges.filter(~take(self.broken, take(self.groups.detection, edges.row)))
            yield edges

    def match(self, blocks: Iterable[Edges] | None = None) -> Matches:
        """Match the given edges, or by default all that pass the lowest threshold."""
        found = []
        for block in self.edges(min(self.protocol.least_overlaps)) if blocks is None else blocks:
            edges, matched = match(block, self.lanes, self.ignored, self.reusable, self.groups.truth_start)
            won = where(matched.amax(1))
            detection = take(self.groups.detection, take(edges.row, won))
            found.append(Matches(detection, take(edges.truth, won), take(matched, won)))
        return Matches.cat(found)

    def records(self, matches: Matches) -> Records:
        """What the curves need of the matches."""
        found, true = self.instances.detections, self.instances.truths
        is_matched = mark(matches.detection, len(found))
        matched, record = where(is_matched), count_before(is_matched, matches.detection)

        def union(words: Tensor) -> Tensor:
            # A detection wins each lane at most once, so the sum of its matches' words will do.
            sums = words.new_zeros(matched.shape[0], words.shape[1])
            return sums.scatter_add_(0, record[:, None].expand_as(words), words)

        excused = self.excused()
        hits = union(matches.lanes & self.lanes.of_areas(~take(self.ignored, matches.truth))[:, None])
        false = ~union(matches.lanes) & self.lanes.of_areas(~take(excused, matched))[:, None]
        excused.index_fill_(0, matched, MATCHED)
        return Records(
            DetectionRecords(found.image, self.labels_of(found), found.score, self.groups.rank, excused),
            MatchRecords(take(found.image, matched), hits, false),
            TruthRecords(true.image, self.labels_of(true), self.ignored),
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
            start = where(length)
            return mark(take(groups.detection, ranges(start, take(length, start))), image.shape[0])

        negative, not_exhaustive = (within(*runs) for runs in groups.checked)
        present = within(groups.truth_start, groups.truth_count * self.usable)
        return ~(present | negative | ~take(checked.listed, image)) | not_exhaustive
