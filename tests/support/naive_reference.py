"""The protocols and the diagnosis as plain loops, written from their published rules. It shares no code with the
package. Boxes are `xyxy`, and ties in score resolve by image and then by input order.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
RECALLS = np.linspace(0, 1, 101).tolist()
TENTHS = [0, 0.1, 0.2, 0.30000000000000004, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
OWN_INTERPOLATION = {
    "coco": "101-point",
    "lvis": "101-point",
    "voc07": "11-point",
    "voc12": "all-point",
    "yolov5": "yolov5",
    "ultralytics": "ultralytics",
}


@dataclass(frozen=True, eq=False)
class Thing:
    image: int
    box: list
    label: int
    score: float
    crowd: bool
    difficult: bool
    area: float


def things(index, item):
    """One image's detections by descending score, or its truths in input order."""
    boxes = item["boxes"].tolist()
    keys = ("labels", "scores", "iscrowd", "difficult", "area")
    columns = [item[key].tolist() if key in item else [0] * len(boxes) for key in keys]
    listed = [
        Thing(index, box, label, score, bool(crowd), bool(difficult), area or size(box))
        for box, label, score, crowd, difficult, area in zip(boxes, *columns)
    ]
    return sorted(listed, key=lambda thing: -thing.score)


def size(box, extra=0):
    return (box[2] - box[0] + extra) * (box[3] - box[1] + extra)


def overlap(detection, truth, protocol="coco"):
    a, b, extra = detection.box, truth.box, int(protocol.startswith("voc"))
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + extra) for i in (0, 1))
    shared = width * height
    union = size(a, extra) + size(b, extra) - shared
    if not shared:
        return 0.0
    if protocol in ("yolov5", "ultralytics"):
        return float(np.float32(shared) / (np.float32(union) + np.float32(1e-7)))
    return shared / (size(a) if truth.crowd and protocol == "coco" else union)


def match_voc(detections, truths, threshold, protocol):
    """Each detection's outcome (True, False, or None if it is ignored), and the truths that count."""
    taken, outcomes = set(), {}
    for detection in detections:
        own = [truth for truth in truths if truth.label == detection.label]
        best = max(own, key=lambda truth: overlap(detection, truth, protocol), default=None)
        if best is None or overlap(detection, best, protocol) < threshold:
            outcomes[detection] = False
        elif best.difficult or best.crowd:
            outcomes[detection] = None
        else:
            outcomes[detection] = best not in taken
            taken.add(best)
    return outcomes, [truth for truth in truths if not (truth.difficult or truth.crowd)]


def match_greedy(detections, truths, threshold, protocol, ignored=lambda truth: False):
    """The truth that each matched detection takes, trying the next best where the best is taken."""
    taken = {}
    for detection in detections:
        free = [
            truth
            for truth in (truths if protocol == "ultralytics" else reversed(truths))
            if truth.label == detection.label
            and (truth.crowd or truth not in taken.values())
            and overlap(detection, truth, protocol) >= threshold
        ]
        if free:
            taken[detection] = max(free, key=lambda truth: (not ignored(truth), overlap(detection, truth, protocol)))
    return taken


def match_image(index, pred, target, protocol, threshold, sizes, cap):
    detections, truths = things(index, pred), things(index, target)
    if protocol.startswith("voc"):
        return match_voc(detections, truths, threshold, protocol)
    if protocol in ("yolov5", "ultralytics"):
        truths = [replace(truth, difficult=False) for truth in truths if not truth.crowd]
        threshold = float(np.float32(threshold))
        if protocol == "yolov5":
            return match_voc(detections, truths, threshold, protocol)
        taken = match_greedy(detections, truths, threshold, protocol)
        return {detection: detection in taken for detection in detections}, truths

    unfinished = []
    if protocol == "lvis":
        truths = [truth for truth in truths if truth.area > 0]
        checked = {truth.label for truth in truths} | set(target["neg_category_ids"])
        detections = [found for found in detections[:cap] if found.area > 0 and found.label in checked]
        unfinished = target["not_exhaustive_category_ids"]

    def outside(thing):
        return not sizes[0] <= thing.area <= sizes[1]

    def ignored(truth):
        return truth.crowd or outside(truth) or (truth.difficult and protocol == "lvis")

    taken, outcomes = match_greedy(detections, truths, threshold, protocol, ignored), {}
    for detection in detections:
        if detection in taken:
            outcomes[detection] = None if ignored(taken[detection]) else True
        else:
            outcomes[detection] = None if outside(detection) or detection.label in unfinished else False
    return outcomes, [truth for truth in truths if not ignored(truth)]


def rankings(preds, target, protocol="coco", threshold=0.5, sizes=(0, 1e10), cap=300):
    """For each label: its `(score, is a hit)` by descending score, and how many truths count."""
    outcomes, truths = [], Counter()
    for index, pair in enumerate(zip(preds, target)):
        judged, counted = match_image(index, *pair, protocol, threshold, sizes, cap)
        outcomes += [(found.label, found.score, hit) for found, hit in judged.items() if hit is not None]
        truths.update(truth.label for truth in counted)
    labels = sorted({label for item in (*preds, *target) for label in item["labels"].tolist()})
    outcomes.sort(key=lambda outcome: -outcome[1])
    return {label: ([row[1:] for row in outcomes if row[0] == label], truths[label]) for label in labels}


def curve(ranking, truths):
    """`(recall, precision)` after each detection."""
    hits = np.cumsum([hit for _, hit in ranking]).tolist()
    return [(found / truths, found / rank) for rank, found in enumerate(hits, 1)]


def envelope(points, recall):
    return max((precision for reached, precision in points if reached >= recall), default=0)


def average_precision(ranking, truths, interpolation="101-point"):
    if not truths:
        return math.nan
    points = curve(ranking, truths)
    if not points:
        return 0.0
    if interpolation in ("101-point", "11-point"):
        return np.mean([envelope(points, recall) for recall in (TENTHS if interpolation == "11-point" else RECALLS)])
    knots = [(0, 1), *points]
    if interpolation == "all-point":
        return sum((b[0] - a[0]) * envelope(points, b[0]) for a, b in pairwise(knots))
    if interpolation == "trapezoid":
        return sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in pairwise(knots))
    knots += [(1, 0)] if interpolation == "yolov5" else [(points[-1][0], 0), (1, 0)]
    heights = [max(precision for _, precision in knots[index:]) for index in range(len(knots))]
    samples = np.interp(RECALLS, [recall for recall, _ in knots], heights)
    return sum((a + b) / 2 for a, b in pairwise(samples)) / 100


def counts(ranking, truths, confidence):
    """TP, FP and FN."""
    kept = [hit for score, hit in ranking if score >= confidence]
    return sum(kept), len(kept) - sum(kept), truths - sum(kept)


def f1(ranking, truths, confidence):
    tp, fp, fn = counts(ranking, truths, confidence)
    return 2 * tp / (2 * tp + fp + fn)


def yolo_curves(ranking, truths):
    """Precision and recall at 1,000 confidences, linear between the scores."""
    if not ranking:
        return np.zeros(1000), np.zeros(1000)
    grid, doubts = np.linspace(0, 1, 1000), [-score for score, _ in ranking]
    recall, precision = zip(*curve(ranking, truths))
    return np.interp(-grid, doubts, precision, left=1), np.interp(-grid, doubts, recall, left=0)


def confusion_matrix(preds, target, classes, confidence, iou):
    """For images without crowds, whose labels are 0 to `classes - 1`."""
    matrix = np.zeros((classes + 1, classes + 1), dtype=int)
    for index, (pred, truths) in enumerate(zip(preds, target)):
        free = things(index, truths)
        for detection in things(index, pred):
            if detection.score > confidence:
                close = [truth for truth in free if overlap(detection, truth) > iou]
                best = max(close, key=lambda truth: overlap(detection, truth), default=None)
                matrix[detection.label, best.label if best else classes] += 1
                free = [truth for truth in free if truth is not best]
        for truth in free:
            matrix[classes, truth.label] += 1
    return matrix


def error_type(detection, truths, taken):
    """TIDE's type for a detection that is no hit, and the truth that it aims at."""

    def best(candidates):
        truth = max(candidates, key=lambda truth: overlap(detection, truth), default=None)
        return truth, overlap(detection, truth) if truth else 0

    own, own_overlap = best([truth for truth in truths if truth.label == detection.label])
    other, other_overlap = best([truth for truth in truths if truth.label != detection.label])
    if 0.1 <= own_overlap <= 0.5:
        return "localization", own
    if other_overlap >= 0.5:
        return "class", other
    if best([truth for truth in taken if truth.label == detection.label])[1] >= 0.5:
        return "duplicate", None
    return "background" if best(truths)[1] <= 0.1 else "both", None


def errors(preds, target):
    """The count of each error type on COCO's matching, and the AP50 under each fix, or under `None`, with no fix."""
    rows, all_truths, missed = [], [], []
    for index, (pred, item) in enumerate(zip(preds, target)):
        detections, truths = things(index, pred), things(index, item)
        taken = match_greedy(detections, truths, 0.5, "coco", lambda truth: truth.crowd)
        truths = [truth for truth in truths if not truth.crowd]
        found = [truth for truth in taken.values() if not truth.crowd]
        claimed = set(found)
        for detection in detections:
            kind, aim = ("hit", None) if taken.get(detection) in found else error_type(detection, truths, found)
            repair = None if aim in claimed else aim
            claimed.add(aim)
            rows.append((detection, kind, repair, kind != "hit" and detection in taken))
        all_truths += truths
        missed += [truth for truth in truths if truth not in claimed]

    def fixed(fix):
        outcomes = []
        for detection, kind, repair, in_crowd in rows:
            if kind == fix and repair:
                # Among equal scores, a detection that changes class comes last.
                outcomes.append((-detection.score, fix == "class", repair.label, True))
            elif kind != fix and not in_crowd:
                outcomes.append((-detection.score, False, detection.label, kind == "hit"))
        outcomes.sort(key=lambda outcome: outcome[:2])
        figures = []
        for label in {truth.label for truth in all_truths}:
            left = sum(truth.label == label and not (fix == "missed" and truth in missed) for truth in all_truths)
            ranking = [(-doubt, hit) for doubt, _, own, hit in outcomes if own == label]
            if left or ranking:
                figures.append(average_precision(ranking, left) if left else 0)
        return np.mean(figures) if figures else math.nan

    tally = Counter(kind for _, kind, _, _ in rows) | Counter(missed=len(missed))
    kinds = ("class", "localization", "both", "duplicate", "background", "missed")
    return {kind: tally[kind] for kind in kinds}, {fix: fixed(fix) for fix in (None, *kinds)}
