"""nuScenes, beside its devkit."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Options, check_agreement, fed, has_peer, header, moved, ms, race, row
from benchmarks.spaces import SPACES, Space, generate
from tests.support.naive_nuscenes import CLASSES, DISTANCES, ERRORS, UNDEFINED, kept
from tests.support.workloads import Images

DEVKIT_ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")
ATTRIBUTES = ("vehicle.moving", "vehicle.parked", "vehicle.stopped", "")


def nuscenes(options: Options) -> None:
    if not has_peer("nuscenes"):
        return
    preds, target = samples(SPACES["nuScenes"], options.seed)
    tenth = len(preds) // 10
    on_device = moved(preds, options.device), moved(target, options.device)
    ours = race({"ours": partial(_figures, *on_device)}, options.runs)["ours"]

    # The devkit is spared its filters and the building of its boxes, and runs once, as that takes a minute.
    found, true = (_devkit_boxes(side[:tenth], target) for side in (preds, target))
    figures = {"ours": _figures(*(side[:tenth] for side in on_device))}
    theirs = race({"devkit": lambda: figures.update(devkit=_devkit_figures(found, true))}, 1, warm_up=False)["devkit"]
    check_agreement(figures)
    theirs *= len(preds) / tenth
    title = f"nuScenes: {len(preds):,} samples of {len(preds[0]['labels'])} detections (ms)"
    header(title, "Ours", "nuscenes-devkit, scaled from a tenth", "Speed-up")
    row(ms(ours), ms(theirs), f"{theirs / ours:.0f}x")


def samples(space: Space, seed: int) -> tuple[Images, Images]:
    """In world coordinates, with something for each filter to delete."""
    preds, target = generate(space, seed)
    generator = torch.Generator().manual_seed(seed)
    for index, (pred, truth) in enumerate(zip(preds, target, strict=True)):
        corner = torch.rand(3, generator=generator) * torch.tensor([2000, 2000, 0])
        for item in (pred, truth):
            item["boxes"][:, :3] += corner
            item["velocities"] = 0.3 * torch.randn(len(item["labels"]), 2, generator=generator)
            item["attributes"] = torch.randint(-1, 3, item["labels"].shape, generator=generator)
        truth["num_points"] = torch.randint(10, truth["labels"].shape, generator=generator)
        truth["ego_position"] = corner + torch.tensor([45, 45, 0])
        truth["bicycle_racks"] = torch.cat([corner + torch.tensor([40, 40, 1]), torch.tensor([12, 2, 2, 0.5])])[None]
        truth["bicycle_racks"] = truth["bicycle_racks"][: int(index % 4 == 0)]
    return preds, target


def _figures(preds: Images, target: Images) -> list[float]:
    result = fed(preds, target, protocol="nuscenes", class_names=CLASSES).compute()
    return [float(result[key]) for key in ("map", *(f"m{name}" for name in ERRORS))]


def _devkit_boxes(images: Images, target: Images) -> Any:
    from nuscenes.eval.common.data_classes import EvalBoxes
    from nuscenes.eval.detection.data_classes import DetectionBox

    def converted(own: Any) -> Any:
        x, y, z, length, width, height, yaw = own.box
        pose = (x, y, z), (width, length, height), (math.cos(yaw / 2), 0, 0, math.sin(yaw / 2))
        names = {"detection_name": CLASSES[own.label], "attribute_name": ATTRIBUTES[own.attribute]}
        return DetectionBox(str(own.sample), *pose, own.velocity, detection_score=float(own.score), **names)

    boxes = EvalBoxes()
    for sample, item in enumerate(images):
        boxes.add_boxes(str(sample), list(map(converted, kept(sample, item, target[sample]))))
    return boxes


def _devkit_figures(found: Any, true: Any) -> list[float]:
    from nuscenes.eval.common.utils import center_distance
    from nuscenes.eval.detection.algo import accumulate, calc_ap, calc_tp

    aps, errors = [], []
    for name in CLASSES:
        curves = {distance: accumulate(true, found, name, center_distance, distance) for distance in DISTANCES}
        aps += [calc_ap(curve, 0.1, 0.1) for curve in curves.values()]
        is_undefined = np.isin(ERRORS, UNDEFINED.get(name, []))
        errors.append(np.where(is_undefined, np.nan, [calc_tp(curves[2], 0.1, error) for error in DEVKIT_ERRORS]))
    return [np.mean(aps), *np.nanmean(errors, 0)]
