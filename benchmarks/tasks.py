"""Axis-aligned 3D boxes and Open Images beside their peers; yawed boxes, segments and fixed AP, which have none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_area, box_iou

from benchmarks import peers, spaces
from benchmarks.harness import Options, against, fed, has_peer, header, moved, ms, race, row, summary, whole_batches
from tests.support.workloads import WORKLOADS, Images, Workload, generate

OPEN_IMAGES = Workload(41_620, 500, 7.3, 100)
#: Three levels. Each class has one parent at most, which is all that hotcoco takes.
PARENTS = {label: 440 + label % 50 if label < 440 else 490 + label % 10 for label in range(490)}


def volumes(options: Options) -> None:
    if not has_peer("monai"):
        return
    from monai.apps.detection.metrics.coco import COCOMetric
    from monai.apps.detection.metrics.matching import matching_batch
    from monai.data.box_utils import box_iou as monai_iou

    space = spaces.SPACES["CT scans"]
    preds, target = (moved(side, options.device) for side in spaces.generate(space, options.seed))
    metric = COCOMetric(list(map(str, range(space.classes))), iou_list=[0.1], per_class=False, verbose=False)
    # MONAI's recall is float32. Where it falls on a recall point, this makes it land on the side that float64 does.
    metric.recall_thresholds += np.where(np.arange(101) / 100 >= metric.recall_thresholds, -1e-7, 1e-7)

    def ours() -> list[float]:
        arguments = {"iou_thresholds": np.linspace(0.1, 0.5, 9).tolist(), "max_detection_thresholds": [1, 5, 100]}
        result = fed(preds, target, box_format="xyzxyz", **arguments).compute()
        return [float(result[key]) for key in ("map", "mar_1", "mar_5", "mar_100")]

    def theirs(iou: Callable[..., Any]) -> list[float]:
        columns = [(preds, "boxes"), (preds, "labels"), (preds, "scores"), (target, "boxes"), (target, "labels")]
        arrays = ([image[key].cpu().numpy() for image in side] for side, key in columns)
        result, _ = metric(matching_batch(iou, metric.iou_thresholds, *arrays))
        keys = [("mAP", 100), ("mAR", 1), ("mAR", 5), ("mAR", 100)]
        return [result[f"{name}_IoU_0.10_0.50_0.05_MaxDet_{cap}"] for name, cap in keys]

    routes = {"MONAI": partial(theirs, monai_iou), "MONAI, with IoU in NumPy": partial(theirs, _numpy_iou)}
    title = f"Axis-aligned 3D boxes: {space.images:,} scans of {space.detections} detections (ms)"
    header(title, "Ours", *routes, "Speed-up")
    row(*against(race({"ours": ours} | routes, options.runs, agree=True), routes))


def _numpy_iou(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Faster on few boxes than MONAI's own, which goes through torch."""
    sides = np.minimum(found[:, None, 3:], true[:, 3:]) - np.maximum(found[:, None, :3], true[:, :3])
    shared, sizes = sides.clip(0).prod(2), [(boxes[:, 3:] - boxes[:, :3]).prod(1) for boxes in (found, true)]
    return shared / (sizes[0][:, None] + sizes[1] - shared)


def open_images(options: Options) -> None:
    preds, target = (moved(side, options.device) for side in _open_images(options.seed))
    contestants = {
        "ours": lambda: [float(fed(preds, target, protocol="openimages", class_hierarchy=PARENTS).compute()["map"])],
        "hotcoco": partial(_hotcoco_open_images, preds, target),
    }
    title = f"Open Images: {OPEN_IMAGES.images:,} images of up to {OPEN_IMAGES.detections} detections (ms)"
    header(title, "Ours", "hotcoco", "Speed-up")
    row(*against(race(contestants, options.runs, agree=True), ["hotcoco"]))


def _open_images(seed: int) -> tuple[Images, Images]:
    preds, target = generate(OPEN_IMAGES, seed)
    generator = torch.Generator().manual_seed(seed)
    parents = torch.tensor([PARENTS.get(label, label) for label in range(OPEN_IMAGES.classes)])
    for pred, truth in zip(preds, target, strict=True):
        is_group = torch.rand(len(truth.pop("iscrowd")), generator=generator) < 0.06
        for _ in range(2):  # the model has to name the ancestors itself
            is_raised = torch.rand(len(pred["labels"]), generator=generator) < 0.15
            pred["labels"] = parents[pred["labels"]].where(is_raised, pred["labels"])
        present, guessed = truth["labels"].unique(), pred["labels"][:6].unique()
        absent = guessed[(guessed < 440) & ~torch.isin(guessed, present)]
        truth |= {"is_group_of": is_group, "pos_category_ids": present, "neg_category_ids": absent}

        # Unlike the challenge, hotcoco lets a detection try a second truth, so none here has one to try.
        iou, areas = box_iou(pred["boxes"], truth["boxes"]), box_area(pred["boxes"])[:, None]
        inside = iou * (areas + box_area(truth["boxes"])) / (1 + iou) / areas
        has_choice = ((iou[:, ~is_group] > 0.499).sum(1) > 1) | ((inside[:, is_group] > 0.499).sum(1) > 1)
        pred |= {key: values[~has_choice] for key, values in pred.items()}
    return preds, target


def _hotcoco_open_images(preds: Images, target: Images) -> list[float]:
    """hotcoco knows no image labels, so NumPy first drops the detections of unverified classes."""
    hotcoco, classes = peers.hotcoco, OPEN_IMAGES.classes
    columns = peers.image_ids(target), peers.column(target, "labels"), peers.xywh(target)
    is_verified, labels = np.zeros((len(target), classes), bool), columns[1]
    parents = np.array([PARENTS.get(label, label) for label in range(classes)])
    for level in (labels, parents[labels], parents[parents[labels]]):
        is_verified[columns[0], level] = True
    negatives = [{"labels": image["neg_category_ids"]} for image in target]
    is_verified[peers.image_ids(negatives), peers.column(negatives, "labels")] = True
    results = peers.results_array(preds)
    results = results[is_verified[results[:, 0].astype(int), results[:, 6].astype(int)]]

    categories = [{"id": label, "name": str(label)} for label in range(classes)]
    truth = hotcoco.COCO.from_arrays(peers.dataset(target)["images"], categories, *columns)
    groups = np.flatnonzero(peers.column(target, "is_group_of")) + 1
    truth.update_anns([{"id": number, "is_group_of": True} for number in groups.tolist()], create=True)
    hierarchy = hotcoco.Hierarchy.from_parent_map(PARENTS)
    evaluator = hotcoco.COCOeval(truth, truth.load_res(results), "bbox", oid_style=True, hierarchy=hierarchy)
    peers.silent(evaluator.run)
    return list(evaluator.stats)


def without_peers(options: Options) -> None:
    columns = "Workload", "`protocol`", "Images", "Detections", "Dicts", "Batches"
    header("Yawed boxes, segments and fixed AP (ms)", *columns)

    def measure(name: str, protocol: str, images: tuple[Images, Images]) -> None:
        preds, target = (moved(side, options.device) for side in images)
        layouts = {"dicts": (preds, target), "batches": (whole_batches(preds), whole_batches(target))}
        times = race({key: partial(summary, *sides, protocol=protocol) for key, sides in layouts.items()}, options.runs)
        row(name, f"`{protocol}`", f"{len(preds):,}", f"{sum(peers.counts(preds)):,}", *map(ms, times.values()))

    for protocol, names in {"scannet": ("ScanNet", "SUN RGB-D"), "activitynet": ("ActivityNet", "THUMOS14")}.items():
        for name in names:
            measure(name, protocol, spaces.generate(spaces.SPACES[name], options.seed))
    preds, target = generate(WORKLOADS["lvis"], options.seed)
    federated = [image | {"neg_category_ids": torch.arange(index % 8, 80, 8)} for index, image in enumerate(target)]
    for protocol in ("lvis", "lvis-fixed"):
        measure("lvis", protocol, (preds, federated))
