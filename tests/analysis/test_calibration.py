"""Calibration and LRP, against plain loops over pycocotools' matches and against the reference's values."""

import json
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision, Report, evaluate_files
from lightning_map.geometry import Geometry
from lightning_map.inputs.fields import Field
from tests.support.coco_reference import run_pycocotools
from tests.support.paths import ROOT
from tests.support.scenes import filled, image, tied_scene
from tests.support.workloads import Workload, generate

pytestmark = pytest.mark.filterwarnings("ignore")

PARTS = ("olrp", "localization", "false_positive", "false_negative")


def matched(preds, target):
    """By label: `(score, IoU or 0)` of each counted detection, best first; and the number of objects."""
    evaluator, found, objects = run_pycocotools(preds, target), defaultdict(list), Counter()
    for entry in evaluator.evalImgs:
        if entry and entry["aRng"] == evaluator.params.areaRng[0]:
            key = entry["image_id"], entry["category_id"]
            objects[key[1]] += int((np.array(entry["gtIgnore"]) == 0).sum())
            columns = [annotation["id"] for annotation in evaluator._gts[key]]
            for row, (score, gt) in enumerate(zip(entry["dtScores"], entry["dtMatches"][0])):
                if not entry["dtIgnore"][0][row]:
                    found[key[1]].append((score, evaluator.ious[key][row, columns.index(gt)] if gt else 0))
    return {label: sorted(found[label], key=lambda pair: -pair[0]) for label in +objects}, objects


def binned_error(pairs, count):
    gaps, edges = Counter(), np.linspace(0, 1, count + 1).astype(np.float32)
    for score, wanted in pairs:
        gaps[next(index for index in range(count) if score <= edges[index + 1])] += score - wanted
    return sum(map(abs, gaps.values())) / len(pairs)


def least_lrp(pairs, objects):
    best = (1, math.nan, math.nan, 1, math.nan)
    for kept in range(1, len(pairs) + 1):
        gaps = [1 - iou for _, iou in pairs[:kept] if iou]
        fp, fn = kept - len(gaps), objects - len(gaps)
        error = (2 * sum(gaps) + fp + fn) / (kept + fn)
        if gaps and (error < best[0] - 1e-7 or math.isnan(best[1])):
            best = (error, np.mean(gaps), fp / kept, fn / objects, pairs[kept - 1][0])
    return best


def check_against_loops(preds, target, device="cpu", **arguments):
    report, (found, objects) = filled(preds, target, device, **arguments).report(), matched(preds, target)
    for confidence in (0, 0.4):
        kept = [[pair for pair in pairs if pair[0] >= np.float32(confidence)] for pairs in found.values()]
        calibration, pooled = report.calibration(confidence), [(s, iou > 0) for pairs in kept for s, iou in pairs]
        assert calibration.ece == pytest.approx(binned_error(pooled, 10), abs=1e-12)
        errors = [binned_error(pairs, 25) for pairs in kept if pairs]
        assert calibration.laece == pytest.approx(np.mean([error for error in errors if error]), abs=1e-7)
        assert sum(row["detections"] for row in calibration.bins) == calibration.detections == len(pooled)
    lrp, expected = report.lrp(), np.array([least_lrp(found[label], objects[label]) for label in sorted(found)])
    np.testing.assert_allclose(
        [[row[key] for key in (*PARTS, "confidence")] for row in lrp.classes], expected, atol=1e-7
    )
    assert [getattr(lrp, key) for key in PARTS] == pytest.approx(np.nanmean(expected, 0)[:4], abs=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_ties_and_crowds(seed):
    check_against_loops(*tied_scene(seed, images=10), average="micro" if seed % 2 else "macro")


def test_rare_classes_on_a_device(device):
    check_against_loops(*generate(Workload(12, 20, 5, 12)), device, iou_thresholds=[0.3, 0.75, 0.5])


def test_the_reference_values(data):
    expected = json.loads((data / "calibration-lrp" / "expected.json").read_text())
    report = evaluate_files(data / expected["gt"], data / expected["dt"])
    for confidence in (0, 0.3):
        calibration, values = report.calibration(confidence), expected["calibration"][f"score_at_least_{confidence}"]
        assert calibration.ece == pytest.approx(values["d_ece"], abs=1e-12)
        assert calibration.laece == pytest.approx(values["laece_tau_0.5"], abs=1e-8)
    lrp, names = report.lrp(), ("olrp", "olrp_loc", "olrp_fp", "olrp_fn", "lrp_opt_thr")
    assert [getattr(lrp, key) for key in PARTS] == pytest.approx([expected["lrp"][key] for key in names[:4]], abs=1e-8)
    ours = {str(row["label"]): [row[key] for key in (*PARTS, "confidence")] for row in lrp.to_dict()["classes"]}
    for label, values in expected["lrp_per_class"].items():
        assert ours.get(label, [None] * 5) == pytest.approx([values[key] for key in names], abs=1e-7)


def test_bins_tables_and_the_plot():
    boxes = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]
    report = filled([image(boxes, scores=[0.9, 0.85, 0.3])], [image([[0, 0, 10, 8]])], class_names=["<a>"]).report()
    calibration = report.calibration(0.3)
    assert [row["detections"] for row in calibration.bins] == [0, 0, 1, 0, 0, 0, 0, 0, 2, 0]
    assert "0.8 to 0.9           2       0.875      0.500\nECE 0.350, LaECE 0.417" in str(calibration)
    assert json.loads(json.dumps(calibration.to_dict(), allow_nan=False))["bins"][0]["precision"] is None
    assert calibration.plot().axes[0].lines[1].get_ydata().tolist() == [0, 0.5]
    assert report.calibration().confidence == report.best_confidence
    assert str(report.lrp()).splitlines()[-1].split() == ["<a>", "0.400", "0.200", "0.000", "0.000", "0.900"]


def test_nothing_to_measure():
    empty, missed = MeanAveragePrecision().report(), filled([image([], scores=[])], [image([[0, 0, 9, 9]])]).report()
    for report in (empty, missed):
        calibration = report.calibration()
        assert "ECE -, LaECE -" in str(calibration)
        assert not calibration.plot().axes[0].patches
    assert math.isnan(empty.lrp().olrp)
    assert [missed.lrp().to_dict()[key] for key in PARTS] == [1, None, None, 1]


def test_scores_must_be_probabilities():
    report = filled([image([[0, 0, 9, 9]], scores=[3.0])], [image([[0, 0, 9, 9]])]).report()
    with pytest.raises(ValueError, match="scores from 0 to 1"):
        report.calibration(0.5)
    with pytest.raises(ValueError, match="scores from 0 to 1"):
        report.calibration()
    with pytest.raises(ValueError, match="`confidence` must be from 0 to 1"):
        report.calibration(30)


class Points(Geometry):
    name, fields, is_distance = "points", (Field("x"),), True

    def overlap(self, pairs):
        return (self.detections["x"][pairs.detection] - self.ground_truth["x"][pairs.gt]).abs()


def test_reports_without_ious():
    points = [{"x": torch.zeros(1), "labels": torch.tensor([0]), "scores": torch.tensor([0.5])}]
    reports = {
        "version 0.1": Report.load(ROOT / "tests" / "stored" / "0.1.0" / "boxes.report.pkl"),
        "by distance": filled(points, points, iou_type=Points, iou_thresholds=[2]).report(),
    }
    for reason, report in reports.items():
        calibration = report.calibration(0)
        assert calibration.ece > 0
        assert calibration.to_dict()["laece"] is None
        assert reason in str(calibration)
        with pytest.raises(ValueError, match=reason):
            _ = calibration.laece
        with pytest.raises(ValueError, match=reason):
            report.lrp()
