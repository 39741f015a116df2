"""Put detections in the two orders that the engine needs.

- *Ranked*: by class, then by descending score, then by input order. A position in it is a detection's *place*.
- *Grouped*: by image, then as ranked. A *group*, the detections of one class in one image, is one run of it, and a
  position in it is a *row*.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.instances import Instances, Objects
from lightning_map.protocols import Protocol
from lightning_map.segments import (
    Table,
    descending,
    find_runs,
    mark,
    owners,
    put,
    run_bounds,
    run_positions,
    sort,
    take,
    where,
)


@dataclass(frozen=True)
class Classes:
    """The `K` labels seen, ascending, and each object's int32 index into them."""

    labels: Tensor
    of_detection: Tensor
    of_truth: Tensor
    detection_counts: Tensor

    @classmethod
    def of(cls, found: Tensor, true: Tensor) -> "Classes":
        """From the detections' and the truths' labels."""
        ends = [end for labels in (found, true) if labels.numel() for end in labels.aminmax()]
        values = torch.stack(ends).tolist() if ends else [0]
        if min(values) < 0 or max(values) > found.numel() + true.numel() + 4096:
            labels, index = torch.cat([found, true]).unique(return_inverse=True)
            of_detection, of_truth = index.int().split([found.numel(), true.numel()])
            return cls(labels, of_detection, of_truth, of_detection.bincount(minlength=labels.numel()))
        counts = found.bincount(minlength=max(values) + 1)
        seen = counts.bool().index_fill_(0, true, True)
        index, labels = seen.cumsum(0, dtype=torch.int32) - 1, where(seen)
        return cls(labels, take(index, found), take(index, true), take(counts, labels))

    def __len__(self) -> int:
        return self.labels.shape[0]


@dataclass(frozen=True)
class Grouped(Table):
    group: Tensor
    detection: Tensor
    place: Tensor


class Ranking:
    """Both orders of one process's detections.

    With `pooled`, all objects are of one class. Unless it is `complete`, a group that has no truth and is within the
    cap may be left out of `grouped`, and its detections then have rank 0.
    """

    def __init__(self, instances: Instances, protocol: Protocol, pooled: bool, complete: bool) -> None:
        detections, truths, images = instances.detections, instances.truths, instances.image_count
        labels = (detections.label, truths.label)
        self.classes = classes = Classes.of(*(map(torch.zeros_like, labels) if pooled else labels))
        self._groups = images * len(classes)
        cap = protocol.caps[-1] if protocol.caps and instances.most_detections > protocol.caps[-1] else None

        #: `[N]`: the detection at each place, and its image.
        self.order = descending(detections.score, classes.of_detection, len(classes))
        self.image = take(detections.image, self.order)
        group = self._group(self.image, owners(classes.detection_counts.int(), len(detections)))
        truth_group = self._group(truths.image, classes.of_truth)
        if complete:
            place = torch.arange(len(detections), device=group.device)
        else:
            place = self._places_that_matter(group, truth_group, cap)
        group, place = sort(take(group, place), place)
        self._bounds = run_bounds(group)
        self.grouped = Grouped(group, take(self.order, place), place)

        #: `[N]`: at each place, how many detections come before it in the count towards the cap, up to the cap.
        most = protocol.caps[-1] if protocol.caps else 0
        self.rank = torch.zeros_like(self.image, dtype=torch.uint8 if most < 256 else torch.int32)
        if most and not protocol.cap_per_image:
            self.rank.scatter_(0, place, run_positions(group, self._bounds).clamp_(max=most).to(self.rank.dtype))
        elif cap or len(protocol.caps) > 1:
            by_image = descending(detections.score, detections.image, images)
            self.rank.copy_(take(put(run_positions(detections.image).clamp_(max=most), by_image), self.order))
        #: How many detections are beyond the cap. They are not in `grouped`.
        self.cut = int((self.rank == cap).count_nonzero()) if cap else 0
        if cap and self.cut:
            self.grouped = self.grouped.filter(take(self.rank, place) < cap)
            self._bounds = run_bounds(self.grouped.group)

        #: `[G]`: the run of `grouped` that shares each truth's image and class.
        self.truth_start, self.truth_count = find_runs(self.grouped.group, self._bounds, truth_group)

    def runs_of(self, objects: Objects) -> tuple[Tensor, Tensor]:
        """`(start, count)` of the run of `grouped` that shares each object's image and label."""
        labels = self.classes.labels
        index, known = find_runs(labels, run_bounds(labels), objects.label)
        start, count = find_runs(self.grouped.group, self._bounds, self._group(objects.image, index))
        return start, count * known

    def _group(self, image: Tensor, class_index: Tensor) -> Tensor:
        return class_index.to(torch.int32 if self._groups < 1 << 31 else torch.int64).add(
            image, alpha=len(self.classes)
        )

    def _places_that_matter(self, group: Tensor, truth_group: Tensor, cap: int | None) -> Tensor:
        """The places in groups that have a truth or exceed the cap, and in a few that share a hash with one."""
        slots = 1 << min(self._groups, 2 * group.shape[0]).bit_length()
        slot = group & (slots - 1)
        matters = mark(truth_group & (slots - 1), slots)
        if cap:
            matters |= slot.bincount(minlength=slots) > cap
        return where(take(matters, slot))
