"""Segments and 3D boxes as plain loops, under COCO's, VOC's, ScanNet's and ActivityNet's rules, and LVIS's fixed AP.

Like the other plain loops, it shares no code with the package. Each `*_ap` gives `{label: [AP at each threshold]}`.
"""

import math
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import torch
from shapely import Polygon

from tests.support import naive_reference as naive


class Rules(NamedTuple):
    interpolation: str
    tries_next_best: bool
    must_exceed: bool = False
    later_first: bool = False


RULES = {
    "coco": Rules("101-point", tries_next_best=True),
    "voc12": Rules("all-point", tries_next_best=False),
    "scannet": Rules("all-point", tries_next_best=False, must_exceed=True),
    "activitynet": Rules("all-point", tries_next_best=True, later_first=True),
}


def objects(item, image=0):
    """One image's detections or truths, in input order."""
    boxes = map(tuple, item["boxes"].tolist())
    columns = [item.get(key, torch.zeros(len(item["labels"]))).tolist() for key in ("labels", "scores", "iscrowd")]
    return [
        naive.Thing(image, box, label, score, bool(crowd), False, size(box))
        for box, label, score, crowd in zip(boxes, *columns)
    ]


def size(box):
    """The length, area or volume of `start_end`, `xyxy`, `xyzxyz` or `xyzlwh_yaw`."""
    return math.prod(box[3:6]) if len(box) == 7 else shared_size(box, box)


@cache
def footprint(box):
    x, y, _, length, width, _, yaw = box
    corners = [(along * length / 2, across * width / 2) for along, across in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    cos, sin = math.cos(yaw), math.sin(yaw)
    return Polygon([(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in corners])


def shared_size(a, b):
    if len(a) != 7:
        axes = len(a) // 2
        return math.prod(max(0, min(a[axes + i], b[axes + i]) - max(a[i], b[i])) for i in range(axes))
    height = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    is_far = 2 * math.dist(a[:2], b[:2]) > math.hypot(*a[3:5]) + math.hypot(*b[3:5])
    if height <= 0 or is_far or not size(a) or not size(b):
        return 0
    return height * footprint(a).intersection(footprint(b)).area


def overlap(detection, truth, over_own_size=False):
    shared = shared_size(detection.box, truth.box)
    return shared and shared / (detection.area if over_own_size else detection.area + truth.area - shared)


def by_score(detections, later_first=False):
    return sorted(reversed(detections) if later_first else detections, key=lambda found: -found.score)


def judge(overlaps, threshold, rules, sizes):
    """Each detection's outcome (True, False, or None if it is ignored), from `{detection: {truth: overlap}}`."""
    taken, outcomes = set(), {}
    for detection, row in overlaps.items():
        close = [truth for truth, iou in row.items() if iou > threshold or (iou == threshold and not rules.must_exceed)]
        if rules.tries_next_best:
            free = [truth for truth in reversed(close) if truth.crowd or truth not in taken]
            best = max(free, key=lambda truth: (counts(truth, sizes), row[truth]), default=None)
        else:
            best = max(close, key=row.get, default=None)
        if best is None:
            outcomes[detection] = False if counts(detection, sizes) else None
        else:
            outcomes[detection] = best not in taken if counts(best, sizes) else None
            taken.add(best)
    return outcomes


def counts(thing, sizes):
    return not thing.crowd and sizes[0] <= thing.area <= sizes[1]


def shapes_ap(preds, target, protocol, thresholds, sizes=(0, math.inf), cap=None):
    """`cap` is the most detections for each image and class."""
    rules, truth_counts, detections, overlaps = RULES[protocol], Counter(), defaultdict(list), {}
    for image, (pred, item) in enumerate(zip(preds, target)):
        found, truths = objects(pred, image), objects(item, image)
        truth_counts.update(truth.label for truth in truths if counts(truth, sizes))
        for label in {thing.label for thing in found + truths}:
            own = [detection for detection in found if detection.label == label]
            for detection in by_score(own, rules.later_first)[:cap]:
                row = {t: overlap(detection, t, t.crowd and protocol == "coco") for t in truths if t.label == label}
                overlaps[detection] = {truth: iou for truth, iou in row.items() if iou}
            detections[label] += own

    result = {label: [] for label in sorted(detections)}
    for threshold in thresholds:
        outcomes = judge(overlaps, threshold, rules, sizes)
        for label, values in result.items():
            ranked = by_score(detections[label], rules.later_first)
            ranking = [(found.score, outcomes[found]) for found in ranked if outcomes.get(found) is not None]
            values.append(naive.average_precision(ranking, truth_counts[label], rules.interpolation))
    return result


def best_of_each_class(preds, cap):
    """The `preds`, less all but each class's `cap` best detections over all images."""
    kept, seen = [[] for _ in preds], Counter()
    rows = [
        (-score, image, row, label)
        for image, pred in enumerate(preds)
        for row, (score, label) in enumerate(zip(pred["scores"].tolist(), pred["labels"].tolist()))
    ]
    for _, image, row, label in sorted(rows):
        seen[label] += 1
        if seen[label] <= cap:
            kept[image].append(row)
    return [{key: values[own] for key, values in pred.items()} for pred, own in zip(preds, kept)]


def fixed_ap(preds, target, thresholds, cap, sizes=(0, 1e10)):
    kept = best_of_each_class(preds, cap)
    rankings = [naive.rankings(kept, target, "lvis", threshold, sizes, cap=None) for threshold in thresholds]
    return {label: [naive.average_precision(*own[label]) for own in rankings] for label in rankings[0]}
