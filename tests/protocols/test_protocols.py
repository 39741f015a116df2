"""Each protocol against a plain loop, against textbook cases, and against its reference evaluator's figures."""

import json
import math

import numpy as np
import pytest
import torch

import lightning_map
from tests.support import naive_reference as naive
from tests.support.scenes import computed, filled, image, quietly, ranking, tied_scene

INTERPOLATIONS = ["101-point", "11-point", "all-point", "trapezoid", "yolov5", "ultralytics"]


def scene(seed, protocol):
    """Dense with ties, with difficult truths, and with what LVIS knows of each image."""
    preds, target = tied_scene(seed, classes=1 + seed % 4, step=(1, 16)[seed % 2], crowds=0.15 * (protocol != "lvis"))
    rng = np.random.default_rng(seed)
    for item in target:
        item["difficult"] = torch.tensor(rng.random(len(item["labels"])) < 0.2)
        item["neg_category_ids"] = np.flatnonzero(rng.random(5) < 0.5).tolist()
        item["not_exhaustive_category_ids"] = np.flatnonzero(rng.random(5) < 0.3).tolist()
    return preds, target


def report(preds, target, device="cpu", **arguments):
    return quietly(filled(preds, target, device, **arguments).report)


def naive_ap(preds, target, protocol, thresholds, interpolation, **rules):
    """`[K, T]`"""
    by_threshold = [naive.rankings(preds, target, protocol, threshold, **rules).values() for threshold in thresholds]
    return np.array([[naive.average_precision(*own, interpolation) for own in rows] for rows in by_threshold]).T


@pytest.mark.parametrize("protocol", naive.OWN_INTERPOLATION)
def test_ap_equals_a_plain_loop(protocol, device):
    thresholds = [0.1, 0.25, 1 / 3, 0.5, 0.6, 0.75]
    for seed in range(30):
        preds, target = scene(seed, protocol)
        result = report(preds, target, device, protocol=protocol, iou_thresholds=thresholds)
        expected = naive_ap(preds, target, protocol, thresholds, naive.OWN_INTERPOLATION[protocol])
        np.testing.assert_allclose(result.average_precision.cpu(), expected, atol=1e-12, err_msg=f"seed {seed}")


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_any_interpolation_goes_with_any_protocol(interpolation, device):
    for seed, protocol in enumerate([*naive.OWN_INTERPOLATION] * 3, 100):
        preds, target = scene(seed, protocol)
        arguments = {"protocol": protocol, "interpolation": interpolation, "iou_thresholds": [0.2, 0.5, 0.9]}
        expected = naive_ap(preds, target, protocol, [0.2, 0.5, 0.9], interpolation)
        result = report(preds, target, device, **arguments).average_precision.cpu()
        np.testing.assert_allclose(result, expected, atol=1e-12, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", range(1, 24, 2))
def test_lvis_caps_each_image_and_breaks_down_by_size_and_frequency(seed, device):
    preds, target = scene(seed, "lvis")
    arguments = {"iou_thresholds": [0.5], "max_detection_thresholds": [5], "class_frequencies": dict(enumerate("rcfc"))}
    result = report(preds, target, device, protocol="lvis", **arguments)

    def ap(*sizes):
        return torch.tensor(naive_ap(preds, target, "lvis", [0.5], "101-point", sizes=sizes, cap=5)[:, 0])

    overall, labels = ap(0, 1e10), result.classes.cpu()
    expected = {
        "map": overall,
        "map_small": ap(0, 32**2),
        "map_medium": ap(32**2, 96**2),
        "map_large": ap(96**2, 1e10),
        "map_rare": overall[labels == 0],
        "map_common": overall[labels % 2 == 1],
        "map_frequent": overall[labels == 2],
    }
    for key, values in expected.items():
        assert result.scalars()[key] == pytest.approx(float(values.nanmean()), abs=1e-12, nan_ok=True), key


@pytest.mark.parametrize("protocol", ["yolov5", "ultralytics"])
def test_yolo_reads_precision_and_recall_off_smoothed_curves(protocol, device):
    for seed in range(20):
        preds, target = scene(seed, protocol)
        result = report(preds, target, device, protocol=protocol)
        curves = [naive.yolo_curves(*own) for own in naive.rankings(preds, target, protocol).values() if own[1]]
        precision, recall = np.array(curves).swapaxes(0, 1)
        ours, present = result.confidence_curves(), result.instances > 0
        np.testing.assert_allclose(ours.precision[present].cpu(), precision, atol=1e-9, err_msg=f"seed {seed}")
        np.testing.assert_allclose(ours.recall[present].cpu(), recall, atol=1e-9, err_msg=f"seed {seed}")

        f1 = (2 * precision * recall / (precision + recall + 1e-16)).mean(0)
        smoothed = np.convolve(np.pad(f1, 50, "edge"), np.ones(101) / 101, "valid")
        assert math.isnan(result.best_confidence) == (not f1.any())
        chosen = round(np.nan_to_num(result.best_confidence) * 999)
        assert smoothed[chosen] == pytest.approx(smoothed.max(), abs=1e-12)
        assert result.scalars()["precision"] == pytest.approx(precision[:, chosen].mean())


@pytest.mark.parametrize(
    ("truths", "detections", "hits", "interpolation", "expected"),
    [
        (25, 20, (1, 2, 4, 10, 12, 13, 17), "all-point", 0.1819),
        (4, 7, (1, 3, 5), "trapezoid", 0.5333),
        (4, 7, (1, 3, 5), "all-point", 0.5667),
        (4, 7, (1, 3, 5), "11-point", 0.5636),
        (1, 1, (1,), "yolov5", 0.995),
        (2, 1, (1,), "yolov5", 0.75),
        (2, 1, (1,), "ultralytics", 0.495),
        (10, 1, (1,), "yolov5", 0.55),
        (10, 1, (1,), "ultralytics", 0.095),
        # MATLAB's 0:0.1:1 has 0.30000000000000004, but exactly 0.6 and 0.7.
        (10, 3, range(11), "11-point", 3 / 11),
        (10, 6, range(11), "11-point", 7 / 11),
        (10, 7, range(11), "11-point", 8 / 11),
    ],
)
def test_textbook_cases(truths, detections, hits, interpolation, expected):
    images = ranking(truths, [rank in hits for rank in range(1, detections + 1)])
    assert float(computed(*images, interpolation=interpolation)["map_50"]) == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("protocol", "recall"), [("coco", 1), ("ultralytics", 1), ("yolov5", 0.5), ("voc12", 0.5)])
def test_second_choice(protocol, recall):
    target = [image([[0, 0, 100, 100], [20, 0, 120, 100]])]
    preds = [image([[0, 0, 100, 100], [5, 0, 105, 100]], scores=[0.9, 0.8])]
    assert float(report(preds, target, protocol=protocol).operating_point(0).recall) == recall


@pytest.mark.parametrize("protocol", naive.OWN_INTERPOLATION)
def test_nothing_found_is_zero_and_nothing_to_find_is_undefined(protocol):
    box = [[0, 0, 10, 10]]
    assert report([image([], scores=[])], [image(box)], protocol=protocol).scalars()["map"] == 0
    assert math.isnan(report([image(box, scores=[0.5])], [image([])], protocol=protocol).scalars()["map"])


@pytest.mark.parametrize(("protocol", "expected"), [("voc12", 0.24568668046928915), ("voc07", 0.2683982683982684)])
def test_padillas_worked_example(data, protocol, expected):
    folder = data / "voc-padilla-sample"
    result = lightning_map.evaluate_files(
        folder / "groundtruths", folder / "detections", protocol=protocol, iou_thresholds=[0.3], box_format="xywh"
    )
    assert result.scalars()["map"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
def test_the_voc_devkits_figures(data, protocol):
    folder = data / "voc-review-100"
    expected = json.loads((folder / "expected_voc.json").read_text())["result"]["iou_0.5"]
    expected = expected["all_point"] if protocol == "voc12" else expected["eleven_point"]["matlab_colon"]
    files = folder / "gts" / "pascalvoc_format", folder / "dets" / "abs_xyx2y2"
    result = lightning_map.evaluate_files(*files, protocol=protocol, box_format="xyxy", names=folder / "voc.names")
    assert result.scalars()["map"] == pytest.approx(expected["map"], abs=1e-12)
    per_class = dict(zip(result.class_names, result.average_precision[:, 0].tolist()))
    assert per_class == pytest.approx(expected["per_class"], abs=1e-12)


@pytest.mark.parametrize("protocol", ["yolov5", "ultralytics"])
def test_yolos_figures(data, protocol):
    folder = data / "coco128-yolo"
    reference = json.loads((folder / "expected.json").read_text())[protocol]
    files = folder / "labels" / "train2017", folder / "predictions"
    result, expected = quietly(lightning_map.evaluate_files, *files, protocol=protocol), reference["stable"]

    keys = {"map": "map50_95", "map_50": "map50", "map_75": "map75", "confidence": "best_confidence"}
    for ours, theirs in (keys | {key: key for key in ("precision", "recall", "f1")}).items():
        assert result.scalars()[ours] == pytest.approx(expected[theirs], abs=1e-6), ours
    rows = [row for row in result.to_dict()["classes"] if row["instances"]]
    assert [row["label"] for row in rows] == expected["classes"]
    keys = {"ap": "ap50_95", "ap_50": "ap50"} | {key: key for key in ("precision", "recall", "tp", "fp")}
    for ours, theirs in keys.items():
        assert [row[ours] for row in rows] == pytest.approx(expected[f"per_class_{theirs}"], abs=1e-5), ours
    hits = [int(result.operating_point(0, iou).tp.sum()) for iou in result.iou_thresholds]
    assert hits == reference["true_positives_per_threshold"]


def test_lvis_figures(data):
    folder = data / "lvis-val-100"
    expected = json.loads((folder / "expected.json").read_text())["results"]
    result = quietly(lightning_map.evaluate_files, folder / "gt.json", folder / "dt.json", protocol="lvis").scalars()
    sizes = ["small", "medium", "large"]
    keys = {"map": "AP", "map_50": "AP50", "map_75": "AP75", "mar_300": "AR@300"}
    keys |= {f"map_{name}": f"AP{name[0]}" for name in [*sizes, "rare", "common", "frequent"]}
    keys |= {f"mar_{name}": f"AR{name[0]}@300" for name in sizes}
    assert {theirs: result[ours] for ours, theirs in keys.items()} == pytest.approx(expected, abs=1e-12)
