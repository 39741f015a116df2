"""What a `Report` says, against brute force, and how it prints and exports."""

import csv
import io
import json
import math
import pickle
import unicodedata
import weakref

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from tests.support import naive_reference as naive
from tests.support.scenes import filled, image, quietly, ranking, row_of_boxes, tied_scene

ODD_NAMES = ["고양이", "自行车", "$x$", "_a", "<b>", "=1+1", "two\nlines", 'a,"b"', "e\u0301", "long " * 20]


def report(preds, target, device="cpu", **arguments):
    return quietly(filled(preds, target, device, **arguments).report)


def one_box_for_each(names, **arguments):
    """Every class but the first is found."""
    boxes, labels = row_of_boxes(len(names)), list(range(len(names)))
    preds = [image(boxes[1:], labels[1:], [0.5] * len(labels[1:]))]
    return report(preds, [image(boxes, labels)], class_names=names, **arguments)


@pytest.mark.parametrize("protocol", ["coco", "voc12", "ultralytics"])
def test_counts_and_rates_at_any_confidence_and_threshold(protocol, device):
    for seed in range(8):
        preds, target = tied_scene(seed, classes=2 + 2 * seed)
        result = report(preds, target, device, protocol=protocol, iou_thresholds=[0.3, 0.5])
        for iou, confidence in [(0.3, 0), (0.3, 0.6), (0.5, 0.2), (0.5, 0.7), (0.5, 1), (0.5, 2)]:
            rankings = naive.rankings(preds, target, protocol, iou).values()
            counts = np.array([naive.counts(*own, float(np.float32(confidence))) for own in rankings])
            point = result.operating_point(confidence, iou)
            assert torch.stack([point.tp, point.fp, point.fn], 1).tolist() == counts.tolist()

            tp, fp, fn = counts[counts[:, 0] + counts[:, 2] > 0].T
            macro = [
                (tp / np.maximum(tp + fp, 1)).mean(),
                (tp / (tp + fn)).mean(),
                (2 * tp / (2 * tp + fp + fn)).mean(),
            ]
            assert [float(point.macro_precision), float(point.macro_recall), float(point.macro_f1)] == pytest.approx(
                macro
            )
            assert float(point.macro_f1_squared) == pytest.approx(macro[2] ** 2)
            tp, fp, fn = counts.sum(0)
            assert float(point.micro_f1) == pytest.approx(2 * tp / (2 * tp + fp + fn))


@pytest.mark.parametrize("tied", [True, False])
def test_best_confidence_is_the_highest_with_the_best_f1(tied, device):
    def best(rankings):
        scores = sorted({score for own, _ in rankings for score, _ in own}, reverse=True)
        means = [np.mean([naive.f1(*own, score) for own in rankings]) for score in scores]
        return next((score for score, mean in zip(scores, means) if mean > max(max(means) - 1e-9, 0)), math.nan)

    for seed in range(30):
        preds, target = tied_scene(seed, classes=1 + seed % 6)
        generator = torch.Generator().manual_seed(seed)
        for pred in [] if tied else preds:
            pred["scores"] = torch.randn(pred["scores"].shape, generator=generator)
        result, rankings = report(preds, target, device), naive.rankings(preds, target).values()
        np.testing.assert_equal(result.best_confidence, best([own for own in rankings if own[1]]), f"seed {seed}")
        expected = [best([own]) if own[1] else math.nan for own in rankings]
        np.testing.assert_equal(result.best_confidence_per_class.tolist(), expected, f"seed {seed}")


@pytest.mark.parametrize("seed", range(5))
def test_curves(seed, device):
    preds, target = tied_scene(seed)
    result = report(preds, target, device)
    interpolated, swept = result.pr_curves(0.75), result.confidence_curves(iou=0.75)
    assert swept.confidence.tolist() == pytest.approx(np.linspace(0, 1, 1000).tolist())
    for index, (label, (own, truths)) in enumerate(naive.rankings(preds, target, threshold=0.75).items()):
        points, raw = naive.curve(own, truths), result.raw_pr_curve(label, 0.75)
        assert list(zip(raw.recall.tolist(), raw.precision.tolist())) == points
        assert raw.confidence.tolist() == [score for score, _ in own]
        assert interpolated.precision[index].tolist() == [naive.envelope(points, recall) for recall in naive.RECALLS]
        f1 = [naive.f1(own, truths, confidence) for confidence in swept.confidence[::37].tolist()]
        assert swept.f1[index, ::37].tolist() == pytest.approx(f1)


def test_scalars_are_those_of_compute_and_four_more():
    metric = filled(*tied_scene(0))
    scalars, result = metric.report().scalars(), metric.compute()
    assert [key for key in scalars if key not in result] == ["precision", "recall", "f1", "confidence"]
    for key in scalars.keys() & result.keys():
        assert np.nan_to_num(scalars[key], nan=-1) == pytest.approx(float(result[key]))
    assert list(metric.report().scalars("val_")) == [f"val_{key}" for key in scalars]


def test_the_printed_table():
    assert str(report(*ranking(4, [1, 0, 1, 0, 1, 0, 0]), class_names=["cat"])).splitlines() == [
        "Protocol coco, bbox, 101-point interpolation",
        "Class  Images  Instances      P      R     F1   AP50  AP50-95",
        "all         1          4  0.600  0.750  0.667  0.571    0.571",
        "cat         1          4  0.600  0.750  0.667  0.571    0.571",
        "P, R and F1 at IoU 0.5 and the best confidence, 0.860",
        "AP50-95 by size: small 0.571, medium -, large -",
        "AR50-95 by size: small 0.750, medium -, large -",
    ]


@pytest.mark.parametrize(("thresholds", "columns"), [([0.5], ["AP50"]), ([0.3], ["AP30"]), ([0.7, 0.25], ["AP25-70"])])
def test_columns_follow_the_thresholds(thresholds, columns):
    assert str(one_box_for_each(["a", "b"], iou_thresholds=thresholds)).splitlines()[1].split()[6:] == columns


def test_images_count_those_with_a_truth_of_the_class(device):
    preds, target = tied_scene(1)
    own = [item["labels"][item["iscrowd"] == 0].tolist() for item in target]
    result = report(preds, target, device)
    assert result.images.tolist() == [sum(label in labels for labels in own) for label in range(3)]
    assert result.instances.tolist() == [sum(labels.count(label) for labels in own) for label in range(3)]


def test_odd_names_stay_aligned_and_inert(tmp_path):
    result = one_box_for_each(ODD_NAMES)
    lines = str(result).splitlines()[1 : 3 + len(ODD_NAMES)]
    composed = [unicodedata.normalize("NFC", line) for line in lines]
    assert len({sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in composed}) == 1
    assert lines[8].startswith(r"two\nlines")
    assert ">&lt;b&gt;</td>" in result._repr_html_()
    assert [row["name"] for row in result.to_dict()["classes"]] == ODD_NAMES

    text = result.to_csv(tmp_path / "classes.csv")
    assert (tmp_path / "classes.csv").read_bytes() == text.encode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["name"] for row in rows] == [name.replace("=", "'=") for name in ODD_NAMES]
    assert [(row["ap"], row["best_confidence"]) for row in rows[:2]] == [("0.0", ""), ("1.0", "0.5")]


def test_many_classes_print_the_best_and_the_worst():
    result = one_box_for_each([f"class{label}" for label in range(1203)])
    assert len(str(result).splitlines()) < 110
    assert "1,103 more" in str(result)
    assert "class0 " in str(result)
    assert result.table(None).count("\nclass") == len(result.to_dict()["classes"]) == 1203


@pytest.mark.parametrize("protocol", ["coco", "voc07", "yolov5", "lvis"])
@pytest.mark.parametrize(("detections", "truths"), [(None, None), (0, 0), (2, 0), (0, 2)])
def test_empty_sides(protocol, detections, truths, device):
    metric = MeanAveragePrecision(protocol=protocol).to(device)
    if detections is not None:
        preds = [image(row_of_boxes(detections), scores=[0.9] * detections)]
        metric = filled(preds, [image(row_of_boxes(truths))], device, protocol=protocol)
    result, classes = quietly(metric.report), int(bool(detections or truths))
    summary = json.loads(json.dumps(result.to_dict(), allow_nan=False))["summary"]
    assert {summary[key] for key in ("map", "precision", "recall", "f1")} == {0 if truths else None}
    assert summary["confidence"] is None
    assert str(result).splitlines()[2].split()[-1] == ("0.000" if truths else "-")
    assert len(result.to_csv().splitlines()) == 1 + classes
    assert len(result.pr_curves().precision) == len(result.confidence_curves().f1) == classes


@pytest.mark.parametrize("protocol", ["coco", "yolov5"])
def test_scores_that_are_not_finite_leave_the_curves_finite(protocol):
    preds = [image(row_of_boxes(3), scores=[math.nan, 0.6, math.inf])]
    result = report(preds, [image(row_of_boxes(3))], protocol=protocol)
    assert result.confidence_curves().f1.isfinite().all()
    assert result.scalars()["f1"] == pytest.approx(0.8)
    assert 0 <= result.best_confidence <= 0.61


@pytest.mark.parametrize("protocol", ["coco", "yolov5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_score_of_minus_infinity_matches_and_does_not_stretch_the_curves(protocol, dtype, device):
    pred = image(row_of_boxes(3)) | {"scores": torch.tensor([0.9, 0.6, -math.inf], dtype=dtype)}
    result = report([pred], [image(row_of_boxes(3))], device, protocol=protocol)
    assert result.scalars()["mar" if protocol == "yolov5" else "mar_100"] == 1
    assert result.confidence_curves().confidence[[0, -1]].tolist() == [0, 1]
    assert result.scalars()["f1"] >= 0.8 - 1e-9
    assert result.raw_pr_curve(0).confidence[-1] == result.pr_curves().confidence[0, -1] == -math.inf


def test_several_iou_types():
    masks = torch.eye(2, dtype=torch.bool).view(2, 1, 2)
    preds, target = [image([[0, 0, 2, 1]], scores=[0.9], masks=masks[:1])], [image([[0, 0, 2, 1]], masks=masks[1:])]
    result = report(preds, target, iou_type=("bbox", "segm"))
    assert (result.scalars()["bbox_map"], result.scalars()["segm_map"], result["segm"].scalars()["map"]) == (1, 0, 0)
    assert [(row["iou_type"], row["ap"]) for row in result.to_dict()["classes"]] == [("bbox", 1), ("segm", 0)]
    assert str(result) == f"{result['bbox']}\n\n{result['segm']}"
    with pytest.raises(KeyError, match="keypoints"):
        result["keypoints"]


def test_micro_disregards_labels_only_in_the_overall_ap_and_ar():
    boxes = row_of_boxes(2)
    result = report([image(boxes, [1, 0], [0.9, 0.8])], [image(boxes, [0, 1])], average="micro")
    assert (result.scalars()["map"], result.scalars()["f1"]) == (1, 0)
    assert not result.average_precision.any()
    assert "labels" in str(result)


def test_it_outlives_the_metric_and_pickles():
    metric = filled(*tied_scene(0))
    expected, result = metric.report().to_dict(), metric.report()
    metric.reset()
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict() == expected
    assert pickle.loads(pickle.dumps(result)).to_dict() == json.loads(json.dumps(expected, allow_nan=False))
    assert expected["format_version"] == 1


def test_its_memory_is_freed_without_the_garbage_collector():
    result = report(*tied_scene(0))
    result.to_dict()
    reference = weakref.ref(result)
    del result
    assert reference() is None


def test_wrong_arguments_are_named():
    result = report(*tied_scene(0))
    with pytest.raises(ValueError, match="`iou` must be one of"):
        result.operating_point(iou=0.52)
    with pytest.raises(ValueError, match="label 9"):
        result.raw_pr_curve(9)
    with pytest.raises(ValueError, match="ascending"):
        result.confidence_curves(torch.tensor([0.5, 0.2]))
    with pytest.raises(ValueError, match="`max_rows`"):
        result.table(-1)
