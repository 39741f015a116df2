"""nuScenes' mAP, errors and NDS as a plain loop. Labels index `CLASSES`, and boxes are `xyzlwh_yaw`."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tests.support.naive_reference import curve
from tests.support.naive_shapes import by_score

RANGES = dict.fromkeys(["car", "truck", "bus", "trailer", "construction_vehicle"], 50)
RANGES |= {"pedestrian": 40, "motorcycle": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}
CLASSES = list(RANGES)
DISTANCES = [0.5, 1, 2, 4]
ERRORS = ["ate", "ase", "aoe", "ave", "aae"]
UNDEFINED = {"traffic_cone": ["aoe", "ave", "aae"], "barrier": ["ave", "aae"]}
RECALLS = [k * 0.01 for k in range(101)]


@dataclass(eq=False)
class Box:
    sample: int
    box: list
    label: int
    score: float
    velocity: list
    attribute: int
    points: int


def is_in_rack(box, rack):
    x, y, z = (box[i] - rack[i] for i in range(3))
    cos, sin = math.cos(rack[6]), math.sin(rack[6])
    return all(abs(offset) <= side / 2 for offset, side in zip((x * cos + y * sin, y * cos - x * sin, z), rack[3:6]))


def kept(sample, item, truth):
    """The boxes of one side of a sample that pass the filters."""
    defaults = {
        "boxes": None,
        "labels": 0,
        "scores": 0,
        "velocities": [math.nan] * 2,
        "attributes": -1,
        "num_points": 1,
    }
    columns = [item[key].tolist() if key in item else [value] * len(item["labels"]) for key, value in defaults.items()]
    ego = truth["ego_position"].tolist() if "ego_position" in truth else [0, 0]
    racks = truth["bicycle_racks"].tolist() if "bicycle_racks" in truth else []
    return [
        own
        for own in (Box(sample, *row) for row in zip(*columns))
        if math.dist(own.box[:2], ego[:2]) < RANGES[CLASSES[own.label]]
        and own.points != 0
        and not (CLASSES[own.label].endswith("cycle") and any(is_in_rack(own.box, rack) for rack in racks))
    ]


def distance(a, b):
    return math.dist(a.box[:2], b.box[:2])


def match(ranked, truths, threshold):
    """The truth that each hit takes. `truths` has a list for each sample."""
    taken, free = {}, [list(own) for own in truths]
    for detection in ranked:
        nearest = min(free[detection.sample], key=lambda truth: distance(detection, truth), default=None)
        if nearest and distance(detection, nearest) < threshold:
            taken[detection] = nearest
            free[detection.sample].remove(nearest)
    return taken


def read(x, xs, ys, beyond):
    j = bisect_right(xs, x) - 1
    if j < 0:
        return ys[0]
    if j == len(xs) - 1:
        return ys[j] if x == xs[j] else beyond
    return ys[j] + (ys[j + 1] - ys[j]) / (xs[j + 1] - xs[j]) * (x - xs[j])


def errors_of(detection, truth):
    found, true = detection.box, truth.box
    shared = math.prod(map(min, found[3:6], true[3:6]))
    period = math.pi if CLASSES[truth.label] == "barrier" else 2 * math.pi
    return {
        "ate": distance(detection, truth),
        "ase": 1 - shared / (math.prod(found[3:6]) + math.prod(true[3:6]) - shared),
        "aoe": abs(math.remainder(found[6] - true[6], period)),
        "ave": math.dist(detection.velocity, truth.velocity),
        "aae": math.nan if truth.attribute < 0 else float(detection.attribute != truth.attribute),
    }


def running_mean(values):
    means, total, count = [], 0, 0
    for value in values:
        if not math.isnan(value):
            total, count = total + value, count + 1
        means.append(total / max(count, 1))
    return means if count else [1] * len(values)


def score_class(ranked, truths, threshold):
    """`(AP, errors)`"""
    taken, worst = match(ranked, truths, threshold), dict.fromkeys(ERRORS, 1.0)
    if not taken:
        return 0.0, worst
    recall, precision = zip(*curve([(found.score, found in taken) for found in ranked], sum(map(len, truths))))
    ap = fmean(max(read(point, recall, precision, 0) - 0.1, 0) for point in RECALLS[11:]) / 0.9

    all_scores = [found.score for found in ranked]
    scores = [read(point, recall, all_scores, 0) for point in RECALLS[11:]]
    while scores and not scores[-1]:
        scores.pop()
    if not scores:
        return ap, worst
    rising, each = [hit.score for hit in reversed(taken)], [errors_of(*pair) for pair in taken.items()]
    means = {name: running_mean([own[name] for own in each])[::-1] for name in ERRORS}
    return ap, {name: fmean(read(score, rising, ys, ys[-1]) for score in scores) for name, ys in means.items()}


def nuscenes(preds, target):
    """`({label: [AP at each distance]}, {label: {name: error}}, the overall values)`"""
    detections = [own for sample, pair in enumerate(zip(preds, target)) for own in kept(sample, *pair)]
    truths = [kept(sample, item, item) for sample, item in enumerate(target)]
    aps, errors = {}, {}
    for label, name in enumerate(CLASSES):
        ranked = by_score([found for found in detections if found.label == label], later_first=True)
        own = [[truth for truth in sample if truth.label == label] for sample in truths]
        scored = {threshold: score_class(ranked, own, threshold) for threshold in DISTANCES}
        aps[label] = [ap for ap, _ in scored.values()]
        errors[label] = scored[2][1] | dict.fromkeys(UNDEFINED.get(name, []), math.nan)
    overall = {f"m{name}": np.nanmean([own[name] for own in errors.values()]) for name in ERRORS}
    mean_ap = np.mean(list(aps.values()))
    nds = (5 * mean_ap + sum(max(0, 1 - error) for error in overall.values())) / 10
    return aps, errors, overall | {"map": mean_ap, "nds": nds}
