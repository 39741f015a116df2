"""Order the records of all processes: by class, then by descending score, then by image and input order.

A position in this order is a detection's *place*.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import eq, ne

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.records import MATCHED, MatchRecords, Records
from lightning_map.ops import (
    compare,
    constant,
    count_before,
    count_each,
    indices_of,
    number_labels,
    offsets,
    order_by_descending,
    rows_at,
)
from lightning_map.protocols import Protocol


@dataclass(frozen=True)
class Ordering:
    records: Records
    lanes: Lanes
    #: `[K]` labels of either side or of the protocol, ascending, and the `[K + 1]` places where their detections start.
    classes: Tensor
    class_starts: Tensor
    #: `[N]` each: the detection at each place, and its `ignored`.
    order: Tensor
    ignored: Tensor
    #: `[M]` each: the ascending places of the detections that match, and their records.
    place: Tensor
    matches: MatchRecords
    #: `[G]`: each ground truth's index into `classes`.
    gt_class: Tensor

    @classmethod
    def of(cls, records: Records, protocol: Protocol) -> "Ordering":
        detections = records.detections
        own = [constant(protocol.labels, torch.int64, records.device)] if protocol.labels else []
        labels, (found, true, *own) = number_labels(detections.label, records.ground_truth.label, *own)
        counts = count_each(found, labels.shape[0])
        is_seen = counts.bool().index_fill_(0, torch.cat([true, *own]) if own else true, True)
        seen = indices_of(is_seen)

        lanes, score, kept = Lanes(protocol, records.device), detections.score, None
        if protocol.exclusions:  # which often leave out half of all detections, and those need no place
            kept = indices_of(compare(ne, detections.ignored, lanes.all_areas))
            score, found = rows_at(score, kept), rows_at(found, kept)
            counts = count_each(found, labels.shape[0])
        order = order_by_descending(score, found, labels.shape[0], kept, protocol.equal_scores == "last")
        ignored = rows_at(detections.ignored, order)
        place = indices_of(compare(eq, ignored, MATCHED), len(records.matches))
        return cls(
            records,
            lanes,
            classes=rows_at(labels, seen),
            class_starts=offsets(rows_at(counts, seen)),
            order=order,
            ignored=ignored,
            place=place,
            matches=records.matches.at(count_before(detections.matched, rows_at(order, place))),
            gt_class=rows_at(offsets(is_seen), true),
        )

    @cached_property
    def gt_counts(self) -> Tensor:
        """`[A, K]`: the ground truth objects that count."""
        counts = self.lanes.inside(self.records.ground_truth.ignored).long()
        totals = counts.new_zeros(self.lanes.areas, self.classes.shape[0])
        return totals.scatter_add_(1, self.gt_class.expand_as(counts), counts)

    def has_ap(self, gt_counts: Tensor) -> Tensor:
        """`[..., A, K]`: the classes that have ground truth, and over all sizes, the protocol's own classes too."""
        protocol, device = self.lanes.protocol, self.lanes.device
        if not protocol.labels or not len(self.records.ground_truth) + len(self.records.detections):
            return gt_counts > 0
        is_whole = constant([[size == protocol.area_ranges[0]] for size in protocol.area_ranges], torch.bool, device)
        return (gt_counts > 0) | (is_whole & torch.isin(self.classes, constant(protocol.labels, torch.int64, device)))

    def headline(self) -> "Ordering":
        """With only what the values over all sizes need."""
        protocol = replace(self.lanes.protocol, area_ranges=self.lanes.protocol.area_ranges[:1], max_detections=())
        return replace(self, lanes=Lanes(protocol, self.lanes.device, self.lanes.per_word))
