"""Masks, their boundaries, keypoints and rotated boxes, grown from the box workloads."""

from dataclasses import replace
from functools import partial
from typing import Any

import faster_coco_eval
import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torchmetrics.detection import MeanAveragePrecision as TorchmetricsMAP
from torchvision.ops import box_convert
from vernier.adapters import coco_inputs
from vernier.instance import evaluate_boundary_grid

from benchmarks import peers
from benchmarks.harness import Options, against, fed, header, moved, ms, race, row, summary
from tests.support.workloads import WORKLOADS, Images, Workload, generate

MASK_SIZE = (427, 640)
MASK_IMAGES = 48
MASKS_TITLE = f"{MASK_IMAGES} images of 100 masks of {MASK_SIZE[0]} x {MASK_SIZE[1]}"


def masks(options: Options) -> None:
    preds, target = _ellipses(options)
    contestants = {"ours": partial(summary, preds, target, 4, iou_type="segm")}
    for transposed in (False, True):
        for name, library in peers.LIBRARIES.items():
            contestants[name + ", transposed" * transposed] = partial(_peer_masks, library, preds, target, transposed)
    times = race(contestants, options.runs, agree=True)
    times |= race({"torchmetrics": partial(_torchmetrics_masks, preds, target)}, 1)
    state = fed(preds, target, iou_type="segm").metric_state
    size = sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))
    header(f"Dense masks: {MASKS_TITLE}", "Evaluator", "ms", "Against ours")
    for name, seconds in times.items():
        row(name, ms(seconds), f"{seconds / times['ours']:.1f}")
    print(f"\nState for 5,000 such images: {size * 5000 / MASK_IMAGES / 1e6:.0f} MB")


def _ellipses(options: Options) -> list[Images]:
    sides = generate(replace(WORKLOADS["coco"], images=MASK_IMAGES), options.seed)
    return [moved(list(map(with_ellipse, side)), options.device) for side in sides]


def with_ellipse(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x, y, width, height = box_convert(image["boxes"], "xyxy", "cxcywh").T[..., None, None]
    rows, columns = torch.arange(MASK_SIZE[0])[:, None], torch.arange(MASK_SIZE[1])
    return image | {"masks": ((columns - x) / width) ** 2 <= 0.25 - ((rows - y) / height) ** 2}


def _peer_masks(library: Any, preds: Images, target: Images, transposed: bool) -> list[float]:
    truth, results = _coco_records(library, preds, target, transposed)
    return list(peers.evaluated(library, truth, results, "segm").stats)


def _coco_records(library: Any, preds: Images, target: Images, transposed: bool) -> tuple[Any, Any]:
    def fields(images: Images) -> dict[str, list[Any]]:
        runs = [run for image in images for run in _encoded(library, image["masks"], transposed)]
        return {"segmentation": runs, "area": np.asarray(library.mask.area(runs), dtype=float).tolist()}

    truth = peers.silent(library.COCO, peers.dataset(target, MASK_SIZE[:: -1 if transposed else 1], **fields(target)))
    return truth, peers.records(preds, **fields(preds))


def _encoded(library: Any, masks: Any, transposed: bool = False) -> list[Any]:
    """The encoders read down the columns. Evaluating the transposed images spares them that, and changes no IoU."""
    if isinstance(masks, list) or not len(masks):
        return list(masks)
    stack = masks.cpu().numpy().view(np.uint8)
    return library.mask.encode(stack.T if transposed else stack.transpose(1, 2, 0))


def _torchmetrics_masks(preds: Images, target: Images) -> None:
    metric = TorchmetricsMAP(iou_type="segm")
    metric.update(preds, target)
    metric.compute()


def boundaries(options: Options) -> None:
    dense = _ellipses(options)
    runs = [[image | {"masks": _encoded(peers.hotcoco, image["masks"])} for image in side] for side in dense]
    libraries = {"vernier": _vernier_boundaries, "faster-coco-eval": _faster_boundaries}
    header(f"Boundary AP: {MASKS_TITLE} (ms)", "Masks", "Ours", *libraries, "Speed-up")
    for name, sides, transposed in (
        ("Dense", dense, False),
        ("Dense, with the peers given transposed images", dense, True),
        ("Run lengths", runs, False),
    ):
        contestants = {"ours": partial(summary, *sides, 4, iou_type="boundary")}
        contestants |= {peer: partial(run, *sides, transposed) for peer, run in libraries.items()}
        row(name, *against(race(contestants, options.runs, agree=True), libraries))


def _vernier_boundaries(preds: Images, target: Images, transposed: bool) -> list[float]:
    def with_arrays(image: dict[str, Any]) -> dict[str, Any]:
        masks = image["masks"]
        arrays = masks if isinstance(masks, list) else list((masks.mT if transposed else masks).cpu().numpy())
        return image | {"masks": [], "rles": arrays}

    truth, results = coco_inputs(*(list(map(with_arrays, side)) for side in (preds, target)), box_format="xyxy")
    # Its `Evaluator` would size the detections by their boxes.
    rules = {"parity_mode": "strict", "max_dets_per_image": 100, "use_cats": True, "dt_area": "mask"}
    grid = evaluate_boundary_grid(truth, results, dilation_ratio=0.02, num_threads=torch.get_num_threads(), **rules)
    return list(grid.accumulate([1, 10, 100]).summarize().stats)


def _faster_boundaries(preds: Images, target: Images, transposed: bool) -> list[float]:
    truth, results = _coco_records(faster_coco_eval, preds, target, transposed)
    evaluator = faster_coco_eval.COCOeval_faster(
        truth, truth.loadRes(results), "boundary", boundary_cpu_count=torch.get_num_threads()
    )
    evaluator.run()
    return list(evaluator.stats[:12])


def keypoint_images(workload: Workload, seed: int) -> tuple[Images, Images]:
    generator = torch.Generator().manual_seed(seed)
    pose = torch.rand(17, 2, generator=generator)

    def with_keypoints(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        near, far = image["boxes"][:, None].chunk(2, 2)
        points = near + (far - near) * (pose + 0.01 * torch.randn(len(near), 17, 2, generator=generator))
        keypoints = torch.cat([points, torch.randint(3, (len(near), 17, 1), generator=generator)], 2)
        return image | {"keypoints": keypoints, "area": (far - near).double().prod(2)[:, 0]}

    preds, target = (list(map(with_keypoints, side)) for side in generate(workload, seed))
    return preds, target


def keypoints(options: Options) -> None:
    preds, target = (moved(side, options.device) for side in keypoint_images(Workload(5_000, 1, 2.5, 20), options.seed))

    def ours() -> list[float]:
        return summary(preds, target, iou_type="keypoints")

    def theirs(library: Any) -> list[float]:
        true, found = (peers.column(side, "keypoints") for side in (target, preds))
        labelled = {"keypoints": true.reshape(-1, 51).tolist(), "num_keypoints": (true[..., 2] > 0).sum(1).tolist()}
        truth = peers.silent(library.COCO, peers.dataset(target, **peers.box_fields(target), **labelled))
        results = peers.records(preds, bbox=peers.xywh(preds).tolist(), keypoints=found.reshape(-1, 51).tolist())
        return np.array(peers.evaluated(library, truth, results, "keypoints").stats)[[0, 1, 2, 3, 4, 5, 8, 9]].tolist()

    contestants = {"ours": ours} | {name: partial(theirs, library) for name, library in peers.LIBRARIES.items()}
    header("Keypoints: 5,000 images of 20 detections (ms)", "Ours", *peers.LIBRARIES, "Speed-up")
    row(*against(race(contestants, options.runs, agree=True), peers.LIBRARIES))


def turned(image: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    boxes = box_convert(image["boxes"], "xyxy", "cxcywh")
    # The angle drifts across the image, so that neighbours, and a detection and its truth, nearly share it.
    return image | {"boxes": torch.cat([boxes, boxes[:, :2].sum(1, keepdim=True) / 3], 1)}


def rotated(options: Options) -> None:
    def fields(images: Images) -> dict[str, list[Any]]:
        boxes = peers.column(images, "boxes").astype(np.float64)
        boxes[:, 4] = -np.radians(boxes[:, 4])
        return {"obb": boxes.tolist(), "area": (boxes[:, 2] * boxes[:, 3]).tolist()}

    def theirs(preds: Images, target: Images) -> list[float]:
        truth = peers.hotcoco.COCO(peers.dataset(target, **fields(target)))
        return list(peers.evaluated(peers.hotcoco, truth, peers.records(preds, **fields(preds)), "obb").stats)

    header("Rotated boxes (ms)", "Workload", "Ours", "hotcoco", "Speed-up")
    for name, workload in {
        "coco": WORKLOADS["coco"],
        "dense, 200 images": replace(WORKLOADS["dense"], images=200),
    }.items():
        preds, target = (moved(list(map(turned, side)), options.device) for side in generate(workload, options.seed))
        contestants = {
            "ours": partial(summary, preds, target, box_format="cxcywhr"),
            "hotcoco": partial(theirs, preds, target),
        }
        row(name, *against(race(contestants, options.runs, agree=True), ["hotcoco"]))
