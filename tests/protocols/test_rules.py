"""Each rule of each protocol on a case small enough to work out by hand. Changing any one rule fails one of them."""

from collections import defaultdict
from dataclasses import fields, replace
from typing import Literal, get_args, get_origin

import pytest
import torch

from lightning_map.protocols import INTERPOLATIONS, PROTOCOLS, AreaRange, Protocol
from tests.support.scenes import filled, image, quietly, ranking

VOC, YOLO = ("voc07", "voc12"), ("yolov5", "ultralytics")
LVIS = ("lvis", "lvis-fixed")
#: Those that go by IoU, each made to take the 2D boxes of these cases.
RULES = {name: replace(protocol, shapes=()) for name, protocol in PROTOCOLS.items() if not protocol.by_distance}
#: These show only with other shapes or more arguments, and have tests of their own.
TESTED_ELSEWHERE = ("name", "by_distance", "shapes", "preferred_threshold", "classes", "errors", "ancestors")
SQUARE, FAR = [0, 0, 100, 100], [300, 300, 400, 400]


def report(protocol, preds, target, **arguments):
    return quietly(filled(preds, target, protocol=protocol, **arguments).report)


def counts(protocol, found, true, labels=None, **more):
    """`(tp, fp, fn)` at IoU 0.5 for one image, whose detections are by descending score."""
    arguments = {key: more.pop(key) for key in ("box_format", "max_detection_thresholds") if key in more}
    pred = image(found, labels, scores=[0.9 - 0.1 * index for index in range(len(found))])
    pred["boxes"] = torch.tensor(found, dtype=torch.float64)
    point = report(protocol, [pred], [image(true, labels, **more)], iou_thresholds=[0.5], **arguments).operating_point(
        0
    )
    return int(point.tp.sum()), int(point.fp.sum()), int(point.fn.sum())


def average_precision(protocol, objects, outcomes):
    return round(report(protocol, *ranking(objects, outcomes), iou_thresholds=[0.5]).scalars()["map"], 4)


def recall(protocol, preds, target, **arguments):
    return float(report(protocol, preds, target, iou_thresholds=[0.5], **arguments).operating_point(0).recall)


def first_precision(protocol, preds, target):
    return float(report(protocol, preds, target, iou_thresholds=[0.5]).raw_pr_curve(0).precision[0])


def keys(protocol):
    return report(protocol, *ranking(1, [True])).scalars()


FOUND, MISSED = (1, 0, 0), (0, 1, 1)
#: What to measure, what most protocols give, and what the others give.
CASES = {
    "an IoU of just 0.5": (lambda p: counts(p, [[0, 0, 100, 50]], [SQUARE]), FOUND, {("dota", "scannet"): MISSED}),
    "0.5 with both end pixels": (lambda p: counts(p, [[0, 0, 99, 49]], [[0, 0, 99, 99]]), MISSED, {VOC: FOUND}),
    "0.5 in float32": (lambda p: counts(p, [[0, 0, 100, 50 - 1e-8]], [SQUARE]), MISSED, {VOC + YOLO: FOUND}),
    "a second choice": (
        lambda p: counts(p, [SQUARE] * 2, [SQUARE, [0, 0, 100, 90]]),
        (1, 1, 1),
        {("coco", *LVIS, "ultralytics", "activitynet"): (2, 0, 0)},
    ),
    "a tie": (
        lambda p: counts(p, [[20, 0, 120, 100], [50, 0, 150, 100]], [SQUARE, [40, 0, 140, 100]]),
        (2, 0, 0),
        {("coco", *LVIS, "activitynet"): (1, 1, 1)},
    ),
    "inside and on a crowd": (
        lambda p: counts(p, [[0, 0, 10, 10], SQUARE], [SQUARE], iscrowd=[1]),
        (0, 1, 0),
        {("coco", *LVIS, "scannet", "activitynet"): (0, 0, 0), YOLO: (0, 2, 0), ("openimages",): FOUND},
    ),
    "twice on a difficult object": (
        lambda p: counts(p, [SQUARE] * 2, [SQUARE], difficult=[1]),
        (1, 1, 0),
        {LVIS: (0, 1, 0), (*VOC, "dota"): (0, 0, 0)},
    ),
    "rotated, with an IoU of 0.43": (
        lambda p: counts(p, [[90, 50, 100, 100, 0]], [[50, 50, 100, 100, 0]], box_format="cxcywhr"),
        MISSED,
        {("ultralytics",): FOUND},
    ),
    "two classes and room for one detection": (
        lambda p: counts(p, [SQUARE, FAR], [SQUARE, FAR], [0, 1], max_detection_thresholds=[1]),
        (2, 0, 0),
        {("lvis",): (1, 0, 1)},
    ),
    "a class that is not labelled to the end": (
        lambda p: counts(p, [FAR], [SQUARE], not_exhaustive_category_ids=[0]),
        MISSED,
        {LVIS: (0, 0, 1)},
    ),
    "a class that the image says nothing of": (
        lambda p: counts(p, [FAR], []),
        (0, 1, 0),
        {("openimages",): (0, 0, 0)},
    ),
    "an inverted box": (
        lambda p: counts(p, [[400, 300, 300, 400]], [SQUARE]),
        MISSED,
        {("coco", *LVIS, "openimages"): (0, 0, 1)},
    ),
    "a huge box": (
        lambda p: counts(p, [[0, 0, 2e5, 2e5]], [[0, 0, 2e5, 2e5]]),
        FOUND,
        {("coco", *LVIS): (0, 0, 0)},
    ),
    "just over 0.5": (lambda p: counts(p, [[0, 0, 100, 50 + 1e-8]], [SQUARE]), FOUND, {}),
    "thresholds": (
        lambda p: len(report(p, *ranking(1, [True])).iou_thresholds),
        10,
        {(*VOC, "dota", "openimages"): 1, ("scannet",): 2},
    ),
    "six of ten found": (
        lambda p: average_precision(p, 10, [True] * 6),
        0.604,
        {
            ("voc07",): 0.6364,
            ("dota",): 0.5455,
            ("voc12", "openimages", "scannet", "activitynet"): 0.6,
            ("yolov5",): 0.8,
            ("ultralytics",): 0.595,
        },
    ),
    "recall keys": (
        lambda p: [key for key in keys(p) if key.startswith("mar") and not key[-1].isalpha()],
        [],
        {
            ("coco",): ["mar_1", "mar_10", "mar_100"],
            ("lvis",): ["mar_300"],
            ("lvis-fixed", "openimages"): ["mar_10000"],
        },
    ),
    "frequency keys": (lambda p: "map_rare" in keys(p), False, {LVIS: True}),
    "a key for IoU 0.25": (lambda p: "map_25" in keys(p), False, {("scannet",): True}),
    "two images and room for one detection": (
        lambda p: recall(p, *[[image([SQUARE], scores=[0.9])] * 2] * 2, max_detection_thresholds=[1]),
        1,
        {("lvis-fixed",): 0.5},
    ),
    "a right and a wrong detection with equal scores": (
        lambda p: first_precision(p, [image([SQUARE, FAR], scores=[0.9, 0.9])], [image([SQUARE])]),
        1,
        {("activitynet",): 0},
    ),
    "the best confidence is a score": (lambda p: abs(keys(p)["confidence"] - 0.9) < 1e-6, True, {YOLO: False}),
}


def expected(case, name):
    _, usual, exceptions = CASES[case]
    return next((value for names, value in exceptions.items() if name in names), usual)


@pytest.mark.parametrize("case", CASES)
def test_rules(case):
    assert {name: CASES[case][0](rules) for name, rules in RULES.items()} == {
        name: expected(case, name) for name in RULES
    }


def other_values(field, value):
    if isinstance(value, bool):
        return [not value]
    if get_origin(field.type) is Literal:
        choices = get_args(field.type)
    else:
        choices = [getattr(protocol, field.name) for protocol in RULES.values()]
        choices += {"interpolation": [INTERPOLATIONS["11-point"]], "area_ranges": [(AreaRange("all", 0, 9),)]}.get(
            field.name, []
        )
    return [choice for choice in dict.fromkeys(choices) if choice != value]


@pytest.fixture(scope="module")
def cases_by_field():
    """All cases for each field. One that notices a change moves to the front, as it will likely notice the next."""
    return defaultdict(lambda: list(CASES))


@pytest.mark.parametrize("name", RULES)
def test_every_changed_rule_is_noticed(name, cases_by_field):
    protocol, unnoticed = RULES[name], []
    for field in (field for field in fields(Protocol) if field.name not in TESTED_ELSEWHERE):
        for value in other_values(field, getattr(protocol, field.name)):
            changed, cases = replace(protocol, **{field.name: value}), cases_by_field[field.name]
            if noticed := next((case for case in cases if CASES[case][0](changed) != expected(case, name)), None):
                cases.insert(0, cases.pop(cases.index(noticed)))
            else:
                unnoticed.append((field.name, value))
    # An ignored group is a region but for rare cases, which the tests of Open Images have.
    assert unnoticed == [("crowds", "ignored_group")] * (protocol.crowds == "region")
