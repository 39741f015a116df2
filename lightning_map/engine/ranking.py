"""Put detections in the two orders that the engine needs.

- *Ranked*: by class, then by descending score, then by input order. A position in it is a detection's *place*.
- *Grouped*: by image, then as ranked. A *group*, the detections of one class in one image, is one run of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.instances import Instances, Objects
from lightning_map.protocols import Protocol
from lightning_map.segments import Table, argsort, descending, find_runs, put, refine, run_positions, take, where


@dataclass(frozen=True)
class Classes:
    """The `K` labels seen, ascending, and each object's index into them."""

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
    """The detections within the cap, in grouped order."""

    group: Tensor
    detection: Tensor
    place: Tensor


class Ranking:
    """Both orders of one process's detections. With `pooled`, all objects are of one class."""

    def __init__(self, instances: Instances, protocol: Protocol, pooled: bool = False) -> None:
        detections, truths = instances.detections, instances.truths
        labels = (detections.label, truths.label)
        self.classes = classes = Classes.of(*(map(torch.zeros_like, labels) if pooled else labels))
        self._group_type = torch.int32 if instances.image_count * len(classes) < 1 << 31 else torch.int64

        by_score = descending(detections.score)
        #: `[N]`: the detection at each place, and its image.
        self.order = refine(by_score, classes.of_detection, len(classes))
        self.image = take(detections.image, self.order)
        place = argsort(self.image, instances.image_count)
        detection = take(self.order, place)
        group = self._group(detections.image, take(classes.of_detection, detection))
        self.grouped = Grouped(group, detection, place)

        #: `[N]`: at each place, how many detections come before it in the count towards the cap.
        if protocol.cap_per_image:
            by_image = refine(by_score, detections.image, instances.image_count)
            rank = take(put(run_positions(detections.image), by_image), detection)
        else:
            rank = run_positions(group)
        self.rank = put(rank, place)
        self.cut = int((rank >= protocol.caps[-1]).count_nonzero()) if protocol.caps else 0
        if self.cut:
            self.grouped = self.grouped.filter(rank < protocol.caps[-1])

        #: `[G]`: the run of `grouped` that shares each truth's image and class.
        self.truth_start, self.truth_count = find_runs(self.grouped.group, self._group(truths.image, classes.of_truth))

    def runs_of(self, objects: Objects) -> tuple[Tensor, Tensor]:
        """`(start, count)` of the run of `grouped` that shares each object's image and label."""
        index, known = find_runs(self.classes.labels, objects.label)
        start, count = find_runs(self.grouped.group, self._group(objects.image, index))
        return start, count * known

    def _group(self, image: Tensor, class_index: Tensor) -> Tensor:
        return class_index.to(self._group_type).add(image, alpha=len(self.classes))
