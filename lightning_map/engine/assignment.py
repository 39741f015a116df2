"""Apply one protocol to one process's objects: who is ignored, who matches whom, and the records of that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.matching import match
from lightning_map.engine.pairs import Edges, find_edges
from lightning_map.engine.ranking import Ranking
from lightning_map.engine.records import DetectionRecords, MatchRecords, Records, TruthRecords
from lightning_map.geometry import Geometry
from lightning_map.instances import CheckedClasses, Instances
from lightning_map.protocols import Protocol
from lightning_map.segments import Table, expand, mark, offsets, put, run_starts, sort, take, where


@dataclass(frozen=True)
class Matches(Table):
    """A detection's row, a truth, and the words `[n, W]` of the lanes in which they match."""

    row: Tensor
    truth: Tensor
    lanes: Tensor


class Assignment:
    """One ranking of the detections, and what the protocol makes of each truth. The flags are `Ranking`'s."""

    def __init__(
        self, instances: Instances, geometry: Geometry, protocol: Protocol, pooled: bool = False, complete: bool = False
    ) -> None:
        self.instances = instances
        self.geometry = geometry
        self.protocol = protocol
        self.pooled = pooled
        self.lanes = Lanes(protocol, instances.device)
        self.ranking = Ranking(instances, protocol, pooled, complete or protocol.federated)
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
        for edges in find_edges(self.ranking, self.geometry, truth_image, self.usable, self.region, least):
            if self.broken is not None and not with_broken:
                edges = edges.filter(~take(self.broken, take(self.ranking.grouped.detection, edges.row)))
            yield edges

    def match(self, blocks: Iterable[Edges] | None = None) -> Matches:
        """Match the given edges, or by default all that pass the lowest threshold."""
        found = []
        for block in self.edges(min(self.protocol.least_overlaps)) if blocks is None else blocks:
            edges, matched = match(block, self.lanes, self.ignored, self.reusable, self.ranking.truth_start)
            found.append(Matches(edges.row, edges.truth, matched).filter(matched.amax(1)))
        return Matches.cat(found)

    def records(self, matches: Matches) -> Records:
        """What the curves need of the matches."""
        ranking, instances = self.ranking, self.instances
        place, order = sort(take(ranking.grouped.place, matches.row).int())
        first = run_starts(place)
        places, row = take(place, where(first)).long(), put(first.cumsum(0) - 1, order)
        ignored = matches.lanes & self.lanes.of_areas(take(self.ignored, matches.truth))
        # A detection wins each lane at most once, so the sum of its matches' words is their union.
        hits, ignored = (
            torch.stack([torch.zeros_like(places).scatter_add_(0, row, word) for word in words.unbind(1)], 1)
            for words in (matches.lanes ^ ignored, ignored)
        )
        score = take(instances.detections.score, ranking.order)
        return Records(
            ranking.classes.labels,
            offsets(ranking.classes.detection_counts),
            DetectionRecords(ranking.image, score, ranking.rank, self.excused()),
            MatchRecords(places, hits, ignored),
            TruthRecords(instances.truths.image, ranking.classes.of_truth, self.ignored),
        )

    def outcomes(self, matches: Matches) -> tuple[Tensor, Tensor]:
        """`[N]` each, in input order and in the first lane: true positives, and true or false positives."""
        hit, counted = self.records(matches).outcomes(self.lanes, 0)
        return put(hit, self.ranking.order), put(counted, self.ranking.order)

    def excused(self) -> Tensor:
        """`[N]`, by place: bit `a` is set where a detection that matches nothing is no false positive in range `a`."""
        ranking, areas = self.ranking, self.geometry.detection_areas
        excused = take(self.lanes.outside(areas), ranking.order)
        if ranking.cut:
            excused.masked_fill_(ranking.rank >= self.protocol.caps[-1], self.lanes.all_areas)
        if self.instances.checked is not None and not self.pooled:
            unverified = self._unverified(self.instances.checked) | take(areas <= 0, ranking.order)
            excused.masked_fill_(unverified, self.lanes.all_areas)
        return excused

    def _unverified(self, checked: CheckedClasses) -> Tensor:
        """`[N]`, by place: detections of a class that nobody searched their image for, or not to the end."""
        ranking = self.ranking

        def within(start: Tensor, count: Tensor) -> Tensor:
            # Each run once, however many objects name it.
            length = start.new_zeros(len(ranking.grouped) + 1).scatter_reduce_(0, start, count, "amax")
            start = where(length)
            return mark(take(ranking.grouped.place, expand(start, take(length, start))[1]), ranking.order.shape[0])

        present = within(ranking.truth_start, ranking.truth_count * self.usable)
        searched = present | within(*ranking.runs_of(checked.negative)) | ~take(checked.listed, ranking.image)
        return ~searched | within(*ranking.runs_of(checked.not_exhaustive))
