"""Scenes full of ties for segments, 3D boxes, nuScenes, Open Images and fixed AP, each with its plain loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tests.support import naive_nuscenes
from tests.support.naive_open_images import open_images_ap
from tests.support.naive_shapes import fixed_ap, shapes_ap
from tests.support.scenes import tied_scene

THRESHOLDS = [0.1, 0.25, 1 / 3, 0.5, 0.75]
#: Class 3 has two parents, which share theirs; class 5 stands alone.
PARENTS = {1: [0], 2: [0], 3: [1, 2], 4: [1]}
_EGO = np.array([1024.0, -2048, 0])


def grid_boxes(rng, count, reach, axes):
    """Corners on a grid, so that overlaps equal each other and the thresholds. A few have no size."""
    near = rng.integers(1, 4, (count, axes))
    near[:, 0] += rng.integers(0, reach, count)
    return np.hstack([near, near + rng.choice([0, 1, 2, 3, 4, 6], (count, axes), p=[0.04, 0.1, 0.3, 0.2, 0.3, 0.06])])


def unturned_boxes(rng, count, reach):
    near, far = np.hsplit(grid_boxes(rng, count, reach, 3), 2)
    return np.hstack([(near + far) / 2, far - near, np.zeros((count, 1))])


def turned_boxes(rng, count, reach):
    """Off the grid, as rounding would settle its ties. Only copies tie."""
    centres = rng.uniform(0, [reach + 1, 2, 1], (count, 3))
    return np.hstack([centres, rng.uniform(1.5, 5, (count, 3)), rng.uniform(-7, 7, (count, 1))])


SHAPES = {
    "segments": ("start_end", partial(grid_boxes, axes=1)),
    "volumes": ("xyzxyz", partial(grid_boxes, axes=3)),
    "unturned": ("xyzlwh_yaw", unturned_boxes),
    "turned": ("xyzlwh_yaw", turned_boxes),
}


def shape_scene(draw, seed, images=6, classes=3, found=(0, 13), true=(0, 8), reach=1, crowds=0.0):
    """Both sides of an image draw on the same few boxes. `found` and `true` are ranges of their counts."""
    rng = np.random.default_rng(seed)

    def side(boxes, counts):
        count = rng.integers(*counts)
        own = torch.tensor(boxes[rng.integers(0, len(boxes), count)], dtype=(torch.float32, torch.float64)[seed % 2])
        return {"boxes": own, "labels": torch.tensor(rng.integers(0, classes, count))}, count

    preds, target = [], []
    for _ in range(images):
        boxes = draw(rng, found[1], reach)
        pred, count = side(boxes, found)
        preds.append(pred | {"scores": torch.tensor(rng.integers(0, 6, count) / 5).float()})
        truth, count = side(boxes, true)
        target.append(truth | ({"iscrowd": torch.tensor(rng.random(count) < crowds)} if crowds else {}))
    return preds, target


def open_images_scene(seed, classes=6, **arguments):
    preds, target = shape_scene(partial(grid_boxes, axes=2), seed, classes=classes, **arguments)
    rng = np.random.default_rng([seed, 1])
    for pred, item in zip(preds, target):
        pred["boxes"], item["boxes"] = pred["boxes"] / 64, item["boxes"] / 64
        item["is_group_of"] = torch.tensor(rng.random(len(item["labels"])) < 0.3)
        for key in ("pos_category_ids", "neg_category_ids"):
            item[key] = np.flatnonzero(rng.random(6) < 0.15).tolist()
    return preds, target


def nuscenes_scene(seed, classes=3, **arguments):
    """Centres on a grid of 0.5 m, which straddles the classes' ranges and the faces of the racks.

    Which of the ten classes appear goes by the seed.
    """
    rng = np.random.default_rng([seed, 1])
    labels = (torch.arange(classes) + 3 * seed + 7) % 10

    def draw(rng, count, reach):
        centres = rng.integers([-4 * reach, -1, 0], [4 * reach + 1, 2, 3], (count, 3)) / 2
        return np.hstack([centres, np.ones((count, 4))])

    preds, target = shape_scene(draw, seed, classes=classes, **arguments)
    for pred, truth in zip(preds, target):
        middle = _EGO + np.array([rng.choice([0, 0, 0, 30, -40, 50]), 0, 0])
        for item in (pred, truth):
            count, boxes = len(item["labels"]), item["boxes"]
            boxes[:, :3] += torch.tensor(middle)
            boxes[:, 3:6] = torch.tensor(rng.integers(1, 4, (count, 3)))
            boxes[:, 6] = torch.tensor(rng.integers(-9, 10, count) * math.pi / 4)
            item["labels"] = labels[item["labels"]]
            item["velocities"] = torch.tensor(rng.integers(-1, 2, (count, 2))).to(boxes)
            item["attributes"] = torch.tensor(rng.integers(-1, 2, count))
        truth["velocities"][torch.tensor(rng.random(count) < 0.3)] = math.nan
        racks = [[*middle, 2, 1, 1, 0], [*(middle + np.array([1.5, 0, 1])), 3, 0.4, 1, 0.7]]
        truth["bicycle_racks"] = torch.tensor(racks)[torch.tensor(rng.random(2) < 0.5)]
        truth["num_points"] = torch.tensor(rng.integers(0, 6, count))
        truth["ego_position"] = torch.tensor(_EGO + np.array([0, 0, 9]))
    return preds, target


def fixed_ap_scene(seed, images=6):
    preds, target = tied_scene(seed, images, crowds=0)
    rng = np.random.default_rng([seed, 1])
    for item in target:
        item["neg_category_ids"] = np.flatnonzero(rng.random(3) < 0.4).tolist()
        item["not_exhaustive_category_ids"] = np.flatnonzero(rng.random(3) < 0.2).tolist()
    return preds, target


class Task(NamedTuple):
    """A scene by seed, the metric's arguments, and the plain loop's `{label: [AP at each threshold]}`."""

    scene: Callable
    arguments: dict
    plain_loop: Callable


def shape_task(shape, protocol, thresholds=THRESHOLDS):
    box_format, draw = SHAPES[shape]
    return Task(
        partial(shape_scene, draw, crowds=0.15 * (protocol in ("coco", "voc12"))),
        {"box_format": box_format, "protocol": protocol, "iou_thresholds": thresholds},
        partial(shapes_ap, protocol=protocol, thresholds=thresholds, cap=100 if protocol == "coco" else None),
    )


TASKS = {
    "activitynet": shape_task("segments", "activitynet"),
    "volumes": shape_task("volumes", "coco"),
    "scannet": shape_task("turned", "scannet", [0.25, 0.5]),
    "nuscenes": Task(
        nuscenes_scene,
        {"protocol": "nuscenes", "class_names": naive_nuscenes.CLASSES},
        lambda preds, target: naive_nuscenes.nuscenes(preds, target)[0],
    ),
    "openimages": Task(
        open_images_scene,
        {"protocol": "openimages", "class_hierarchy": PARENTS},
        partial(open_images_ap, parents=PARENTS),
    ),
    "lvis-fixed": Task(
        fixed_ap_scene,
        {"protocol": "lvis-fixed", "iou_thresholds": THRESHOLDS, "max_detection_thresholds": [9]},
        partial(fixed_ap, thresholds=THRESHOLDS, cap=9),
    ),
}
