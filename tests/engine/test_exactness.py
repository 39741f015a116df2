"""Boxes against pycocotools."""

import json

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.engine import candidates, matching
from lightning_map.engine.lanes import Lanes
from lightning_map.ops import kernels
from tests.support.coco_reference import assert_same_arrays, run_pycocotools
from tests.support.scenes import assert_identical, computed, filled, image, quietly, tied_scene
from tests.support.workloads import Workload, generate


def assert_same_per_detection(metric, evaluator):
    """Each detection is a hit, a false positive or ignored in each lane, as in `evalImgs`."""
    records = quietly(metric._evaluation).tables.by_class["bbox"]
    lanes = Lanes(metric._settings.scoring.protocols["bbox"], records.device)
    label, image_of, score = (getattr(records.detections, name).cpu() for name in ("label", "image", "score"))
    lane_outcomes = [
        [torch.stack(records.outcomes(lanes, threshold, area)) for threshold in range(lanes.thresholds)]
        for area in range(lanes.areas)
    ]
    outcomes = [torch.stack(in_area, 1).cpu().numpy() for in_area in lane_outcomes]
    for entry in filter(None, evaluator.evalImgs):
        group = ((label == entry["category_id"]) & (image_of == entry["image_id"])).nonzero()[:, 0]
        by_score = group[score[group].argsort(descending=True, stable=True)][: len(entry["dtIds"])].tolist()
        hit, counted = outcomes[evaluator.params.areaRng.index(entry["aRng"])][..., by_score]
        skipped = entry["dtIgnore"].astype(bool)
        np.testing.assert_array_equal(counted, ~skipped)
        np.testing.assert_array_equal(hit, (entry["dtMatches"] > 0) & ~skipped)


def check(preds, target, device, params=None, **arguments):
    metric = filled(preds, target, device, extended_summary=True, **arguments)
    evaluator = run_pycocotools(preds, target, box_format=arguments.get("box_format", "xyxy"), **params or {})
    result = quietly(metric.compute)
    assert_same_arrays(result, evaluator)
    assert_same_per_detection(metric, evaluator)
    plain = computed(preds, target, device, **arguments)
    assert_identical(plain, {key: result[key] for key in plain})
    return result, evaluator


@pytest.mark.parametrize("seed", range(60))
def test_ties_crowds_and_area_edges(seed, device):
    check(*tied_scene(seed, classes=1 + seed % 3, most=6 + seed % 25), device)


@pytest.mark.parametrize("seed", range(20))
def test_any_thresholds_caps_and_ranges(seed, device):
    rng = np.random.default_rng(seed)
    thresholds = rng.permutation(np.linspace(0, 1, 81))[: rng.choice([1, 3, 20, 81])]
    caps = sorted(rng.choice(np.arange(1, 12), rng.integers(1, 5), replace=False).tolist())
    ranges = {f"size{i}": sorted((rng.integers(0, 8, 2) * 16.0) ** 2) for i in range([0, 2, 6, 7, 10][seed % 5])}
    recalls = np.sort(rng.integers(0, 13, 7) / 12)
    params = {"iouThrs": thresholds, "maxDets": caps, "recThrs": recalls, "areaRng": [[0, 1e10], *ranges.values()]}
    arguments = {"iou_thresholds": thresholds, "max_detection_thresholds": caps, "rec_thresholds": recalls}
    check(*tied_scene(seed, classes=2, most=20), device, params, area_ranges=ranges, **arguments)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("most_left", [1e-9, 1])
def test_rounds_agree_with_the_walk(seed, most_left, device, monkeypatch):
    monkeypatch.setattr(matching, "FEW_OFFERS", 0)
    monkeypatch.setattr(matching, "MOST_LEFT", most_left)
    check(*tied_scene(seed, classes=1, most=30), device)


@pytest.mark.parametrize("seed", range(5))
def test_chunks_change_nothing(seed, device, monkeypatch):
    monkeypatch.setattr(candidates, "CROWDED", seed % 2 * 100)
    monkeypatch.setattr(kernels, "CPU_CHUNK", 16)
    monkeypatch.setattr(kernels, "GPU_CHUNK", 16)
    check(*tied_scene(seed, most=30), device)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh"])
@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0), (1 / 3, -50), (0.7, 1e7), (1e-4, 0)])
def test_float64_boxes_round_as_in_pycocotools(box_format, scale, shift, device):
    preds, target = tied_scene(3, images=20, classes=1)
    for item in [*preds, *target]:
        item["boxes"] = item["boxes"].double() * scale + shift
        if box_format == "xywh":
            item["boxes"][:, 2:] -= item["boxes"][:, :2]
    for item in preds:
        item["scores"] = item["scores"].double() - 0.4 + 1e-12 * torch.arange(len(item["scores"]))
    # Ranges of their own, as COCO's are undefined for boxes that are this small.
    check(preds, target, device, {"areaRng": [[0, 1e10], [0, 50]]}, box_format=box_format, area_ranges={"s": (0, 50)})


def test_a_chain_of_overlapping_objects(device):
    truths = [[10 * i, 0, 10 * i + 100, 50] for i in range(150)]
    found = [[10 * i + 6, 0, 10 * i + 106, 50] for i in range(150)]
    preds = [image([truths[-1], *found[::-1]], scores=np.linspace(1, 0.1, 151).tolist())]
    check(preds, [image(truths)], device, {"maxDets": [200]}, max_detection_thresholds=[200])


def test_many_identical_boxes(device):
    boxes = [[0, 0, 40, 40]] * 60
    check([image(boxes, scores=[0.5] * 60)], [image(boxes[:45])], device)


def test_a_detector_like_set(device):
    preds, target = generate(Workload(80, 4, 7, 100), seed=5)
    result = computed(preds, target, device, extended_summary=True)
    assert_same_arrays(result, run_pycocotools(preds, target))


@pytest.mark.parametrize("seed", range(5))
def test_ious(seed, device):
    result, evaluator = check(*tied_scene(seed), device, {"maxDets": [3]}, max_detection_thresholds=[3])
    assert list(result["ious"]) == list(evaluator.ious)
    for key, expected in evaluator.ious.items():
        matrix = result["ious"][key]
        np.testing.assert_allclose(matrix.cpu() if len(matrix) else matrix, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("folder", "results", "published"),
    [("coco128-yolov5s", "dt.json", 0.477654), ("coco-val2014-fake", "dt_bbox.json", 0.504581)],
)
def test_real_data(folder, results, published, data, device):
    preds, target = MeanAveragePrecision.coco_to_tm(data / folder / results, data / folder / "gt.json")
    result = computed(preds, target, device, box_format="xywh", extended_summary=True)
    assert_same_arrays(result, run_pycocotools(preds, target, box_format="xywh"))
    stats = json.loads((data / folder / "expected.json").read_text())["bbox"]["stats"]
    assert [float(value) for value in list(result.values())[:12]] == pytest.approx(stats, abs=1e-7)
    assert float(result["map"]) == pytest.approx(published, abs=1e-6)
