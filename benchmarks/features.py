"""Every feature through every interface, at two sizes, on workloads that nothing else uses."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger

from benchmarks import spaces
from benchmarks.driving import samples
from benchmarks.harness import Options, fed, header, moved, ms, race, row, summary, whole_batches
from benchmarks.shapes import keypoint_images, turned, with_ellipse
from lightning_map import MeanAveragePrecision
from lightning_map.functional import mean_average_precision
from lightning_map.protocols.nuscenes import CLASSES
from tests.support.workloads import Images, Workload, generate

STREETS = Workload(3_000, 37, 21, 80, typical_side=40, side_spread=0.7, count_spread=0.6)
MASKED = replace(STREETS, images=80, truths=9, detections=30)
SPACES = {
    "segments": spaces.Space(3_000, 37, 6, 80, (400,), (9,)),
    "aligned": spaces.Space(3_000, 5, 9, 80, (300, 300, 200), (20, 20, 12)),
    "yawed": spaces.Space(3_000, 12, 9, 80, (8, 7, 2), (1.1, 0.7, 0.8), has_yaw=True),
    "driving": replace(spaces.SPACES["nuScenes"], images=3_000, detections=80),
}


def features(options: Options) -> None:
    """A cell has the time on the whole workload, and how many times that on a tenth of it this is."""
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(accelerator="cpu", loggers=CSVLogger(folder))
        for index, (name, images, arguments) in enumerate(_features(options.seed)):
            whole = [moved(side, options.device) for side in images]
            tenth = [side[: len(side) // 10] for side in whole]
            large, small = (race(_calls(*sides, arguments, fabric), options.runs) for sides in (whole, tenth))
            if not index:
                header("Each feature through each interface (ms, and against a tenth)", "Feature", *large)
            row(name, *(f"{ms(large[call])} ({large[call] / small[call]:.1f}x)" for call in large))


def _features(seed: int) -> Iterator[tuple[str, tuple[Images, Images], dict[str, Any]]]:
    def each(change: Callable[[Any], Any], sides: tuple[Images, Images]) -> tuple[Images, Images]:
        return list(map(change, sides[0])), list(map(change, sides[1]))

    preds, target = boxes = generate(STREETS, seed)
    for protocol in ("coco", "voc12", "ultralytics"):
        yield f"`{protocol}`", boxes, {"protocol": protocol}
    federated = preds, [image | {"neg_category_ids": torch.arange(at % 4, 36, 4)} for at, image in enumerate(target)]
    yield "`lvis`", federated, {"protocol": "lvis"}
    yield "`lvis-fixed`", federated, {"protocol": "lvis-fixed"}
    hierarchy = {label: 30 + label % 7 for label in range(30)}
    yield "`openimages`", federated, {"protocol": "openimages", "class_hierarchy": hierarchy}
    yield "rotated boxes", each(turned, boxes), {"box_format": "cxcywhr"}
    yield (
        "keypoints",
        keypoint_images(replace(STREETS, classes=1, truths=4, detections=20), seed),
        {"iou_type": "keypoints"},
    )
    masks = each(with_ellipse, generate(MASKED, seed))
    yield "masks", masks, {"iou_type": "segm"}
    yield "boundaries", masks, {"iou_type": "boundary"}
    yield "`activitynet`", spaces.generate(SPACES["segments"], seed), {"protocol": "activitynet"}
    yield "`xyzxyz`", spaces.generate(SPACES["aligned"], seed), {"box_format": "xyzxyz"}
    yield "`scannet`", spaces.generate(SPACES["yawed"], seed), {"protocol": "scannet"}
    yield "`nuscenes`", samples(SPACES["driving"], seed), {"protocol": "nuscenes", "class_names": CLASSES}


def _calls(preds: Images, target: Images, arguments: dict[str, Any], fabric: Fabric) -> dict[str, Callable[[], Any]]:
    metric = fed(preds, target, **arguments)

    def forward() -> None:
        fresh = MeanAveragePrecision(**arguments).to(metric.device)
        for start in range(0, len(preds), 16):
            fresh(preds[start : start + 16], target[start : start + 16])

    return {
        "Dicts": partial(summary, preds, target, **arguments),
        "Batches": partial(summary, whole_batches(preds), whole_batches(target), **arguments),
        "Functional": partial(mean_average_precision, preds, target, **arguments),
        "`forward`": forward,
        "`log_to`": partial(metric.log_to, fabric, reset=False),
        "`diagnose`": metric.diagnose,
        "`bootstrap`": lambda: metric.report().bootstrap(),
    }
