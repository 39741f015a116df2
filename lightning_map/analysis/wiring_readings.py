"""Ways to read predictions and their ground truth, and how well each puts confident detections on their objects.

All of it works on plain numpy arrays. Boxes are `[n, 4]` floats, and may be of any value: callers silence numpy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

FORMATS = ("xyxy", "xywh", "cxcywh")
COCO_IDS = np.setdiff1d(np.arange(1, 91), (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))
#: No reading is believed on fewer objects.
FEWEST_OBJECTS = 10

_MOST_DETECTIONS, _MOST_PAIRS, _MOST_VOTES, _LARGEST_SHIFT = 400, 30_000, 500, 10
_SAME_SCALE = 0.04  # votes within 4% of each other agree
_COST_OF_A_CHANGE = 1.1  # a reading must be this much better for each thing that it changes


class Pairing(NamedTuple):
    """`P` pairs: the most confident detections, each with every ground truth of its image."""

    #: `[P]` each: their rows.
    detection: np.ndarray
    gt: np.ndarray
    #: `[G]`, ascending.
    gt_image: np.ndarray
    #: How many detections take part.
    detection_count: int

    @classmethod
    def of(cls, image: np.ndarray, scores: np.ndarray, gt_image: np.ndarray) -> "Pairing":
        """From the detections' `image` and `scores` `[N]`. An image gives no more detections than it has objects."""
        objects = np.bincount(gt_image, minlength=image.max(initial=0) + 1)
        order = np.lexsort((-scores, image))
        place = np.arange(len(order)) - np.searchsorted(image[order], image[order])
        best = order[place < np.minimum(objects[image[order]], max(4, _MOST_PAIRS // max(len(gt_image), 1)))]
        best = best[np.argsort(-scores[best], kind="stable")[: np.clip(len(best) // 2, 50, _MOST_DETECTIONS)]]
        counts = objects[image[best]]
        gt = runs(np.searchsorted(gt_image, image[best]), counts)
        return cls(np.repeat(best, counts), gt, gt_image, len(best))

    def credit(self, overlaps: np.ndarray) -> np.ndarray:
        """`[G]` from `[P]`: how well each object is found, from 0 at an overlap of 0.5 to 1 at an overlap of 1."""
        credit, lands = np.zeros(len(self.gt_image)), overlaps > 0.5
        np.maximum.at(credit, self.gt[lands], 2 * overlaps[lands] - 1)
        return credit

    def lands_enough(self, credit: np.ndarray) -> bool:
        """Whether the detections are those of a model that has learnt something."""
        return bool(np.count_nonzero(credit) >= FEWEST_OBJECTS and credit.sum() >= 0.1 * self.detection_count)

    def is_clearly_better(self, credit: np.ndarray, other: np.ndarray) -> bool:
        """Whether one reading's `credit` `[G]` beats the `other` by more than luck or fine tuning could."""
        gained, lost = int((credit > other + 0.2).sum()), int((other > credit + 0.2).sum())
        is_ahead = gained >= max(FEWEST_OBJECTS, 4 * lost) and credit.sum() >= 1.3 * other.sum()
        return bool(is_ahead) and self.lands_enough(credit)

    def across_images(self) -> "Pairing":
        """The same detections, each with the objects of another image: what lands there lands by chance."""
        images, starts, counts = np.unique(self.gt_image, return_index=True, return_counts=True)
        detection, first = np.unique(self.detection, return_index=True)
        other = (np.searchsorted(images, self.gt_image[self.gt[first]]) + len(images) // 2) % len(images)
        return self._replace(detection=np.repeat(detection, counts[other]), gt=runs(starts[other], counts[other]))


@dataclass(frozen=True)
class BoxReading:
    """What the numbers of the boxes mean."""

    pred_format: str
    gt_format: str
    #: Whether the predictions have y before x.
    is_swapped: bool = False
    #: What the predictions' x and y must be multiplied by: `[2]`, or `[N, 2]` if that differs from image to image.
    scale: np.ndarray | None = None

    @property
    def is_scaled_by_image(self) -> bool:
        return self.scale is not None and self.scale.ndim == 2

    def pred_corners(self, boxes: np.ndarray) -> np.ndarray:
        corners = to_corners(boxes[:, [1, 0, 3, 2]] if self.is_swapped else boxes, self.pred_format)
        return corners if self.scale is None else corners * np.tile(self.scale, 2)

    def overlaps(self, boxes: np.ndarray, gt_boxes: np.ndarray, pairing: Pairing) -> np.ndarray:
        """`[P]`"""
        return iou(self.pred_corners(boxes)[pairing.detection], to_corners(gt_boxes, self.gt_format)[pairing.gt])


class LabelReading(NamedTuple):
    #: What is done to the predicted labels, such as "lowered by 1".
    change: str
    #: `[N]`: the labels after that.
    labels: np.ndarray


def runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts` consecutive integers from each of the `starts`, back to back."""
    rows: np.ndarray = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    return rows


def to_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return boxes
    low = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.hstack([low, low + boxes[:, 2:]])


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`[n]` from two `[n, 4]` of corners."""
    sides = np.maximum(np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2]), 0)
    shared, areas = sides[:, 0] * sides[:, 1], ((b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1]) for b in (first, second))
    overlaps: np.ndarray = shared / (sum(areas) - shared)
    return overlaps


def evident_format(boxes: np.ndarray, declared: str, least_evidence: float = 15) -> str:
    """The format that ground truth `[G, 4]` is in by its numbers alone; the `declared` one unless they rule it out.

    Each format has a limit that its boxes keep: `x1 < x2`, `w / 2 <= cx`, or `x + w <= the image's width`. Boxes may
    keep one by accident, as large objects keep `x < w`. So it counts only if the same numbers, paired at random, would
    break it at least `least_evidence` times.
    """
    if declared == "xyxy":  # other formats have negative sides then, which the metric refuses
        return declared
    boxes = boxes[(boxes[:, 2] > 0) & (boxes[:, 3] > 0)]
    if len(boxes) < 2:
        return declared
    first, second = boxes[:, :2].T, boxes[:, 2:].T

    def keeps(floor: np.ndarray, values: np.ndarray) -> bool:
        """Whether `values >= floor` `[2, G]`, nearly always and not by accident."""
        by_chance = sum(np.searchsorted(np.sort(values[axis]), floor[axis]).mean() for axis in (0, 1))
        return bool(by_chance >= least_evidence + 2.5 * np.count_nonzero(values < floor))

    def fills(shares: np.ndarray) -> bool:
        """Whether boxes lie both near a limit and far from it. Centred objects in images of many sizes do not."""
        return bool(min(np.mean(shares > 0.8), np.mean(shares < 0.2)) >= 0.02)

    if (second >= first).all():
        return "xyxy" if keeps(first, second) and fills(first / second) else declared
    if declared == "xywh":
        return "cxcywh" if keeps(0.49 * second, first) and fills(second / first / 2) else declared
    if np.count_nonzero(first < 0.4 * second) < max(least_evidence, 0.03 * first.size):
        return declared
    edge = np.quantile(first + second, 0.99, axis=1, keepdims=True)
    return "xywh" if keeps(first, 1.001 * edge - second) else declared


def distinct_boxes(boxes: np.ndarray) -> np.ndarray:
    """One of each group of like boxes: what a still camera sees again and again is evidence only once."""
    cells = np.floor(boxes * 16 / np.abs(boxes).max(initial=0))
    return boxes[np.unique(cells, axis=0, return_index=True)[1]]


def better_boxes(
    boxes: np.ndarray, image: np.ndarray, gt_boxes: np.ndarray, pairing: Pairing, given: BoxReading
) -> BoxReading | None:
    """A reading of `boxes` `[N, 4]` in `image` `[N]` that is clearly better than the `given` one, labels aside."""
    rows, detection = np.unique(pairing.detection, return_inverse=True)
    confident, pairing = boxes[rows], pairing._replace(detection=detection)

    def credit_of(reading: BoxReading, pairs: Pairing = pairing) -> np.ndarray:
        if reading.scale is not None and reading.is_scaled_by_image:
            reading = replace(reading, scale=reading.scale[rows])
        return pairs.credit(reading.overlaps(confident, gt_boxes, pairs))

    def merit(reading: BoxReading) -> float:
        changes = reading.pred_format != given.pred_format, reading.gt_format != given.gt_format, reading.is_swapped
        return float(credit_of(reading).sum() / _COST_OF_A_CHANGE ** (sum(changes) + (reading.scale is not None)))

    # One format on both sides is left to `evident_format`: a wrong one can make boxes overlap more.
    readings = [BoxReading(ours, theirs) for ours in FORMATS for theirs in FORMATS if ours != theirs]
    by_image = []
    for reading in (BoxReading(name, given.gt_format, swap) for name in FORMATS for swap in (False, True)):
        readings.append(reading)
        corners = reading.pred_corners(confident)[detection], to_corners(gt_boxes, given.gt_format)[pairing.gt]
        if scales := _scales(*corners, pairing.gt_image[pairing.gt], int(image.max()) + 1):
            readings.append(replace(reading, scale=scales[0]))
            by_image.append(replace(reading, scale=scales[1][image]))

    best = max(readings, key=merit)
    best = best if pairing.is_clearly_better(credit_of(best), credit_of(given)) else given
    if by_image:
        # An image's own scale is bound to fit one object, so only the others speak for it.
        fitted = max(by_image, key=merit)
        if pairing.is_clearly_better(*(_without_best(credit_of(one), pairing.gt_image) for one in (fitted, best))):
            best = fitted
    if best is given:
        return None
    # Where objects are always in one place, a scale can put even an untrained model's boxes on them.
    has_one_image = pairing.gt_image[0] == pairing.gt_image[-1]
    by_chance = credit_of(best, pairing.across_images())
    return best if has_one_image or pairing.is_clearly_better(credit_of(best), by_chance) else None


def better_labels(
    labels: np.ndarray, gt_labels: np.ndarray, overlaps: np.ndarray, pairing: Pairing
) -> LabelReading | None:
    """A reading of `labels` `[N]` that is clearly better than they are, given the pairs' `overlaps` `[P]`."""
    located = pairing.credit(overlaps)
    if not pairing.lands_enough(located):
        return None

    def credit_of(labels: np.ndarray) -> np.ndarray:
        return pairing.credit(overlaps * (labels[pairing.detection] == gt_labels[pairing.gt]))

    best = max(_label_readings(labels), key=lambda reading: credit_of(reading.labels).sum())
    credit = credit_of(best.labels)
    if not pairing.is_clearly_better(credit, credit_of(labels)):
        return None
    # A model that calls everything by one name agrees with the commonest class after some shift, but only by chance.
    found, true = best.labels[pairing.detection[overlaps > 0.5]], np.sort(gt_labels[located > 0])
    by_chance = np.mean(np.searchsorted(true, found, "right") - np.searchsorted(true, found)) / len(true)
    agreement = credit.sum() / located.sum()
    has_one_class = np.ptp(gt_labels) == 0 and by_chance == 1 and abs(best.labels[0] - labels[0]) == 1
    return best if has_one_class or agreement - by_chance > 0.5 * (1 - by_chance) + 1e-6 else None


def _label_readings(labels: np.ndarray) -> Iterator[LabelReading]:
    for shift in range(1, _LARGEST_SHIFT + 1):
        yield LabelReading(f"lowered by {shift}", labels - shift)
        yield LabelReading(f"raised by {shift}", labels + shift)
    for first in (0, 1):
        positions, ids = f"positions among COCO's 80 classes ({first} to {first + 79})", "COCO's category ids (1 to 90)"
        as_ids = np.where((labels >= first) & (labels < first + 80), COCO_IDS.take(labels - first, mode="clip"), -1)
        yield LabelReading(f"mapped from {positions} to {ids}", as_ids)
        as_positions = np.where(np.isin(labels, COCO_IDS), np.searchsorted(COCO_IDS, labels) + first, -1)
        yield LabelReading(f"mapped from {ids} to {positions}", as_positions)


def _scales(found: np.ndarray, true: np.ndarray, image: np.ndarray, images: int) -> tuple[np.ndarray, ...]:
    """The scale `[2]` that most pairs of corners `[P, 4]` vote for, and that `[images, 2]` of each image, if any do."""
    votes = np.log(true[:, 2:] / found[:, 2:])
    # A box's side as a share of its far corner is the same at any scale, so it shows which pairs may be one object.
    unlike = np.abs(np.log((true[:, 2:] - true[:, :2]) / (found[:, 2:] - found[:, :2])) - votes).sum(1)
    voters = np.argsort(unlike)[: min(_MOST_VOTES, np.count_nonzero(unlike < 0.5))]
    if len(voters) < FEWEST_OBJECTS:
        return ()
    votes, image = votes[voters].astype(np.float32), image[voters]
    agree = np.maximum(*(np.abs(axis[:, None] - axis) for axis in votes.T)) < _SAME_SCALE
    overall = votes[agree.sum(1).argmax()]
    for _ in range(3):
        overall = np.median(votes[np.abs(votes - overall).max(1) < 1.5 * _SAME_SCALE], axis=0)

    agree &= image[:, None] == image
    support, each = agree.sum(1), np.tile(overall, (images, 1))
    strongest = np.argsort(-support, kind="stable")
    voted, first = np.unique(image[strongest], return_index=True)
    each[voted] = agree[strongest[first]] @ votes / support[strongest[first], None]
    return np.exp(np.full(2, overall.mean()) if np.ptp(overall) < 0.01 else overall), np.exp(each)


def _without_best(credit: np.ndarray, gt_image: np.ndarray) -> np.ndarray:
    """`credit` `[G]`, less that of each image's best found object."""
    order = np.lexsort((-credit, gt_image))
    rest = credit.copy()
    rest[order[np.unique(gt_image[order], return_index=True)[1]]] = 0
    return rest
