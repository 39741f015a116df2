"""Segments and 3D boxes, with and without yaw: their overlap, their size, and what is refused."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.functional import mean_average_precision
from tests.support import naive_shapes as naive
from tests.support.scenes import assert_identical, computed, filled, image, quietly
from tests.support.shape_checks import assert_ap, assert_task, report_of
from tests.support.shape_scenes import SHAPES, THRESHOLDS, shape_task, turned_boxes

#: A sound box, and the same with a negative size.
BOXES = {
    "start_end": ([1, 3], [3, 1]),
    "xyzxyz": ([1, 1, 1, 3, 3, 3], [1, 3, 3, 3, 1, 1]),
    "xyzlwh_yaw": ([2, 2, 2, 2, 2, 2, 0], [2, 2, 2, -2, -2, 2, 0]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("protocol", ["coco", "voc12", "its own"])
def test_ap_equals_a_plain_loop(shape, protocol):
    own = "activitynet" if shape == "segments" else "scannet"
    assert_task(shape_task(shape, own if protocol == "its own" else protocol), range(10))


@pytest.mark.parametrize("shape", ["segments", "volumes", "unturned"])
def test_own_ranges_go_by_length_or_volume_and_caps_apply(shape):
    task, edge = shape_task(shape, "coco"), 3 if shape == "segments" else 24
    ranges = {"short": (0, edge), "long": (edge, 1000)}
    for seed in range(4):
        sides = task.scene(seed)
        result = report_of(*sides, area_ranges=ranges, max_detection_thresholds=[2], **task.arguments)
        plain_loop = partial(naive.shapes_ap, *sides, "coco", THRESHOLDS, cap=2)
        assert_ap(result, plain_loop())
        for name, sizes in ranges.items():
            assert result.scalars()[f"map_{name}"] == pytest.approx(np.nanmean(list(plain_loop(sizes).values())))


@pytest.mark.parametrize("box_format", BOXES)
def test_cocos_size_ranges_are_undefined(box_format):
    box = [BOXES[box_format][0]]
    result = computed([image(box, scores=[0.5])], [image(box)], box_format=box_format)
    assert result["map"] == 1
    assert {float(result[f"{key}_{size}"]) for key in ("map", "mar") for size in ("small", "medium", "large")} == {-1}


@pytest.mark.parametrize(
    ("protocol", "shape", "thresholds"),
    [("activitynet", "segments", np.linspace(0.5, 0.95, 10).tolist()), ("scannet", "turned", [0.25, 0.5])],
)
def test_a_protocol_brings_its_box_format_and_thresholds(protocol, shape, thresholds):
    task = shape_task(shape, protocol, thresholds)
    sides = task.scene(0)
    result = mean_average_precision(*sides, protocol=protocol)
    assert_identical(result, computed(*sides, **task.arguments))
    first = np.nanmean([own[0] for own in task.plain_loop(*sides).values()])
    assert float(result[f"map_{round(100 * thresholds[0])}"]) == pytest.approx(first)


@pytest.mark.parametrize(("true", "recall"), [([[0, 4], [2, 6]], 1), ([[2, 6], [0, 4]], 0.5)])
def test_activitynet_takes_the_last_of_equal_truths(true, recall):
    """The second detection reaches only the truth from 0 to 4."""
    preds = [image([[1, 5], [0, 4]], scores=[0.9, 0.8])]
    assert computed(preds, [image(true)], protocol="activitynet", iou_thresholds=[0.5])["mar"] == recall


def yawed_ious(found, true, device):
    """Each pair is an image."""
    preds = [
        {"boxes": torch.tensor(box)[None], "scores": torch.ones(1), "labels": torch.zeros(1).long()} for box in found
    ]
    target = [{"boxes": torch.tensor(box)[None], "labels": torch.zeros(1).long()} for box in true]
    ious = computed(preds, target, device, batch=len(preds), box_format="xyzlwh_yaw", extended_summary=True)["ious"]
    return [ious[index, 0].item() for index in range(len(preds))]


def moved(boxes, along=0.0, across=0.0, up=0.0, scale=1.0, turn=0.0):
    """By multiples of each box's own sides."""
    x, y, z, length, width, height, yaw = boxes.T
    u, v = along * length, across * width
    centres = [x + u * np.cos(yaw) - v * np.sin(yaw), y + u * np.sin(yaw) + v * np.cos(yaw), z + up * height]
    return np.column_stack([*centres, boxes[:, 3:6] * scale, yaw + turn])


@pytest.mark.parametrize("origin", [(0, 0, 0), (2e3, -1e3, 30), (5e5, 5e6, 900)], ids=["local", "city", "utm"])
def test_yawed_overlap_equals_shapelys(origin, device):
    rng = np.random.default_rng(0)
    true = turned_boxes(rng, 6, 1)
    true[:3, 6] = 0, math.pi / 2, math.pi / 4
    known = {
        "identical": (true, 1),
        "turned about": (moved(true, turn=math.pi), 1),
        "with its sides swapped": (moved(true, turn=math.pi / 2)[:, [0, 1, 2, 4, 3, 5, 6]], 1),
        "touching at a side": (moved(true, along=1), 0),
        "touching at an edge": (moved(true, along=1, across=-1), 0),
        "stacked": (moved(true, up=1), 0),
        "far above": (moved(true, up=3), 0),
        "slid by half": (moved(true, across=0.5), 1 / 3),
        "nested": (moved(true, scale=0.2, turn=1), 0.008),
        "nested in a corner": (moved(true, 0.25, 0.25, 0.25, scale=0.5), 0.125),
        "around": (moved(true, scale=2), 0.125),
    }
    others = [moved(true, turn=1e-7), moved(true, turn=math.pi / 2), turned_boxes(rng, 6, 1)]
    found = np.vstack([*(boxes for boxes, _ in known.values()), *others])
    true, shift = np.tile(true, (len(found) // 6, 1)), np.array([*origin, 0, 0, 0, 0])

    ours = yawed_ious(found + shift, true + shift, device)
    for index, (name, (_, iou)) in enumerate(known.items()):
        assert ours[6 * index : 6 * index + 6] == pytest.approx([iou] * 6, abs=1e-6), name
    # On edges that nearly coincide, shapely's own rounding is tamed by snapping to a grid.
    for iou, a, b in zip(ours, map(tuple, found), map(tuple, true)):
        height = max(0, min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2))
        shared = height * naive.footprint(a).intersection(naive.footprint(b), grid_size=1e-10).area
        assert iou == pytest.approx(shared / (naive.size(a) + naive.size(b) - shared), abs=1e-6), (a, b)


def test_an_identical_yawed_box_passes_a_threshold_of_one():
    boxes = turned_boxes(np.random.default_rng(1), 50, 500).tolist()
    sides = [image(boxes, scores=[0.5] * 50)], [image(boxes)]
    assert computed(*sides, box_format="xyzlwh_yaw", iou_thresholds=[1.0])["map"] == 1


@pytest.mark.parametrize("box_format", BOXES)
def test_a_wrong_width_is_refused_by_update(box_format):
    width = len(BOXES[box_format][0])
    with pytest.raises(ValueError, match=rf"boxes.*\b{width}\b"):
        filled([image([[1, 1, 3, 3]], scores=[0.5])], [image([BOXES[box_format][0]])], box_format=box_format)


@pytest.mark.parametrize("box_format", BOXES)
def test_a_negative_size_is_an_error_in_a_target_and_a_false_positive_in_a_prediction(box_format):
    """Two negative sides would make a positive volume."""
    sound, negative = BOXES[box_format]
    metric = filled([image([sound], scores=[0.5])] * 2, [image([sound]), image([negative])], box_format=box_format)
    with pytest.raises(ValueError, match=r"(?s)image 1.*negative"):
        metric.compute()

    metric = filled([image([negative, sound], scores=[0.9, 0.5])], [image([sound])], box_format=box_format)
    with pytest.warns(UserWarning, match="negative"):
        assert metric.compute()["map"] == 0.5


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("box_format", BOXES)
def test_a_prediction_that_is_not_finite_is_a_false_positive(box_format, value):
    sound = BOXES[box_format][0]
    broken = [[*sound[:index], value, *sound[index + 1 :]] for index in range(len(sound))]
    preds = [image([*broken, sound], scores=[0.9] * len(broken) + [0.5])]
    metric = filled(preds, [image([sound])], box_format=box_format)
    assert float(quietly(metric.compute)["map"]) == pytest.approx(1 / (len(broken) + 1))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"box_format": "start_end", "iou_type": "segm"}, "start_end|segm"),
        ({"box_format": "xyzxyz", "iou_type": ("bbox", "keypoints")}, "xyzxyz|keypoints"),
        ({"protocol": "scannet", "box_format": "start_end"}, "scannet.*start_end"),
        ({"protocol": "activitynet", "box_format": "xyxy"}, "activitynet.*xyxy"),
        ({"protocol": "openimages", "box_format": "xyzxyz"}, "openimages.*xyzxyz"),
        ({"protocol": "scannet", "iou_type": "segm"}, "scannet|segm"),
        ({"protocol": "activitynet", "iou_type": "keypoints"}, "activitynet|keypoints"),
    ],
)
def test_a_meaningless_combination_is_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        MeanAveragePrecision(**arguments)
