"""Rank the records of all processes: by class, then by descending score, then by image and input order.

A position in this order is a detection's *place*.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import eq

from torch import Tensor

from lightning_map.engine.labels import number_labels
from lightning_map.engine.lanes import Lanes
from lightning_map.engine.records import MATCHED, MatchRecords, Records
from lightning_map.protocols import Protocol
from lightning_map.segments import compare, count_before, descending, expand, in_each_row, offsets, owners, take, where


@dataclass(frozen=True)
class Ranking:
    records: Records
    lanes: Lanes
    #: `[K]` labels seen on either side, ascending, and the `[K + 1]` places at which their detections start.
    classes: Tensor
    class_starts: Tensor
    #: `[N]` each: the detection at each place, and its `excused`.
    order: Tensor
    excused: Tensor
    #: `[M]` each: the ascending places of the detections that match, and their records.
    place: Tensor
    matches: MatchRecords
    #: `[G]`: each truth's index into `classes`.
    truth_class: Tensor

    @classmethod
    def of(cls, records: Records, protocol: Protocol) -> "Ranking":
        detections = records.detections
        labels, (found, true) = number_labels(detections.label, records.truths.label)
        counts = found.bincount(minlength=labels.shape[0])
        is_seen = counts.bool().index_fill_(0, true, True)
        seen = where(is_seen)

        order = descending(detections.score, found, labels.shape[0])
        excused = take(detections.excused, order)
        place = where(compare(eq, excused, MATCHED))
        return cls(
            records,
            Lanes(protocol, records.device),
            classes=take(labels, seen),
            class_starts=offsets(take(counts, seen)),
            order=order,
            excused=excused,
            place=place,
            matches=records.matches.select(count_before(detections.matched, take(order, place))),
            truth_class=take(offsets(is_seen), true),
        )

    @cached_property
    def truth_counts(self) -> Tensor:
        """`[A, K]`: the truths that count."""
        areas, classes = self.lanes.areas, self.classes.shape[0]
        cell = in_each_row(self.truth_class, areas, classes).view(-1)
        counts = self.lanes.inside(self.records.truths.ignored).view(-1).long()
        return cell.new_zeros(areas * classes).scatter_add_(0, cell, counts).view(areas, classes)

    def headline(self) -> "Ranking":
        """With only what the figures over all sizes need."""
        protocol = replace(self.lanes.protocol, area_ranges=self.lanes.protocol.area_ranges[:1], caps=())
        return replace(self, lanes=Lanes(protocol, self.lanes.device, self.lanes.per_word))

    def repeated(self, times: Tensor) -> "Ranking":
        """As if image `i` had been seen `times[i]` times."""
        copies = take(take(times, self.records.detections.image), self.order)
        first_copy, original = offsets(copies), owners(copies)
        match, place = expand(take(first_copy, self.place), take(copies, self.place).long())
        truth = owners(take(times, self.records.truths.image))
        return replace(
            self,
            records=replace(self.records, truths=self.records.truths.select(truth)),
            class_starts=take(first_copy, self.class_starts),
            order=take(self.order, original),
            excused=take(self.excused, original),
            place=place,
            matches=self.matches.select(match),
            truth_class=take(self.truth_class, truth),
        )
