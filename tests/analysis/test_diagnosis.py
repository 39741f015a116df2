"""Error types, their costs, the confusion matrix and the worst images."""

import json
import pickle

import numpy as np
import pytest
import torch

import lightning_map
from lightning_map import MeanAveragePrecision
from tests.support import naive_reference as naive
from tests.support.scenes import filled, image, quietly, row_of_boxes, tied_scene


def diagnosed(preds, target, device="cpu", confidence=0.25, iou=0.45, **arguments):
    return quietly(filled(preds, target, device, **arguments).diagnose, confidence, iou)


def one_of_each():
    """A hit, and one error of each type."""
    truths = [[100 * i, 0, 100 * i + 40, 40] for i in range(4)]
    found = [truths[0], truths[0], truths[1], [220, 0, 260, 40], [20, 0, 60, 40], [0, 200, 40, 240]]
    preds = [image(found, [0, 0, 0, 0, 1, 0], [0.9, 0.8, 0.7, 0.6, 0.5, 0.95])]
    return preds, [image(truths, [0, 1, 0, 0], image_id=7)]


def test_one_error_of_each_type(device):
    diagnosis = diagnosed(*one_of_each(), device, class_names=["cat", "dog"], interpolation="all-point")
    assert set(diagnosis.error_counts.values()) == {1}
    assert diagnosis.baseline == pytest.approx(1 / 12)
    costs = {"class": 1 / 2, "localization": 1 / 15, "both": 0, "duplicate": 0, "background": 1 / 12, "missed": 1 / 24}
    assert diagnosis.error_cost == pytest.approx(costs)
    assert diagnosis.confusion_matrix.tolist() == [[1, 1, 3], [0, 0, 1], [2, 0, 0]]
    assert diagnosis.most_confused() == [{"predicted": "cat", "true": "dog", "count": 1}]
    assert diagnosis.worst_images() == [{"image_id": 7, "tp": 1, "fp": 5, "fn": 3}]
    assert "class             1  0.500  well placed, with the wrong label" in str(diagnosis)


def test_errors_equal_a_plain_loop(device):
    for seed in range(60):
        preds, target = tied_scene(seed, images=1 + seed % 5, classes=1 + seed % 7)
        diagnosis = diagnosed(preds, target, device)
        counts, fixed = naive.errors(preds, target)
        costs = {kind: np.maximum(fixed[kind] - fixed[None], 0) for kind in counts}
        assert diagnosis.error_counts == counts, seed
        assert diagnosis.baseline == pytest.approx(fixed[None], abs=1e-12, nan_ok=True), seed
        assert diagnosis.error_cost == pytest.approx(costs, abs=1e-12, nan_ok=True), seed


@pytest.mark.parametrize(("confidence", "iou"), [(0.25, 0.45), (0, 0.5), (0.5, 0)])
def test_confusion_matrix_equals_a_plain_loop(confidence, iou, device):
    for seed in range(15):
        preds, target = tied_scene(seed, crowds=0)
        matrix = diagnosed(preds, target, device, confidence, iou).confusion_matrix
        assert matrix.tolist() == naive.confusion_matrix(preds, target, 3, confidence, iou).tolist(), seed


@pytest.mark.parametrize("protocol", ["coco", "voc07", "voc12", "yolov5", "ultralytics", "lvis", "dota"])
def test_it_agrees_with_the_report(protocol, device):
    for seed in range(6):
        preds, target = tied_scene(seed)
        for index, item in enumerate(target):
            item |= {"difficult": torch.arange(len(item["labels"])) == 1, "image_id": 50 - index}
            item |= {"neg_category_ids": [index % 3], "not_exhaustive_category_ids": [index % 2]}
        metric = filled(preds, target, device, protocol=protocol, max_detection_thresholds=[3] if seed % 2 else None)
        report, diagnosis = quietly(metric.report), quietly(metric.diagnose, 0.4)
        point = report.operating_point(0.4)
        assert diagnosis.baseline == pytest.approx(report.scalars()["map_50"], abs=1e-12)
        assert diagnosis.image_counts.sum(0).tolist() == [
            int(counts.sum()) for counts in (point.tp, point.fp, point.fn)
        ]
        assert diagnosis.confusion_matrix[:, :-1].sum() == report.instances.sum()


def test_worst_images_are_ranked_by_their_mistakes(device):
    preds, target = tied_scene(3, images=14)
    expected = []
    for index, (pred, item) in enumerate(zip(preds, target)):
        item["image_id"] = 100 + index
        counts = [naive.counts(*own, 0.5) for own in naive.rankings([pred], [item]).values()]
        expected.append(dict(zip(("image_id", "tp", "fp", "fn"), (100 + index, *map(sum, zip(*counts))))))
    expected.sort(key=lambda row: -row["fp"] - row["fn"])
    diagnosis = diagnosed(preds[::-1], target[::-1], device, confidence=0.5)
    assert diagnosis.worst_images(None) == expected
    assert diagnosis.worst_images() == expected[:10]


def test_a_detection_inside_a_crowd_is_no_confusion():
    preds = [image([[10, 10, 20, 20], [0, 0, 100, 100]], scores=[0.9, 0.8])]
    diagnosis = diagnosed(preds, [image([[0, 0, 100, 100]], iscrowd=[1])])
    assert not diagnosis.confusion_matrix.any()
    assert not diagnosis.image_counts.any()


@pytest.mark.parametrize(("detections", "truths"), [(None, None), (0, 0), (2, 0), (0, 2)])
def test_empty_sides(detections, truths, device):
    metric = MeanAveragePrecision().to(device)
    if detections is not None:
        metric = filled(
            [image(row_of_boxes(detections), scores=[0.9] * detections)], [image(row_of_boxes(truths))], device
        )
    diagnosis = quietly(metric.diagnose)
    exported = json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))
    assert exported["baseline"] == (0 if truths else None)
    assert (exported["error_counts"]["background"], exported["error_counts"]["missed"]) == (
        detections or 0,
        truths or 0,
    )
    assert diagnosis.confusion_matrix.sum() == (detections or 0) + (truths or 0)
    assert "duplicate" in str(diagnosis)


def test_many_classes_stay_short():
    labels, boxes = list(range(1203)), row_of_boxes(1203)
    diagnosis = diagnosed([image(boxes, labels[1:] + labels[:1], [0.9] * 1203)], [image(boxes, labels)])
    assert diagnosis.error_counts["class"] == len(diagnosis.to_dict()["confusion_matrix"]["cells"]) == 1203
    assert diagnosis.error_cost["class"] == pytest.approx(1)
    assert len(str(diagnosis).splitlines()) < 30


def test_each_iou_type_has_its_own():
    masks = torch.eye(2, dtype=torch.bool).view(2, 1, 2)
    preds, target = [image([[0, 0, 2, 1]], scores=[0.9], masks=masks[:1])], [image([[0, 0, 2, 1]], masks=masks[1:])]
    metric = filled(preds, target, iou_type=("bbox", "segm"))
    assert (metric.diagnose().baseline, metric.diagnose(iou_type="segm").baseline) == (1, 0)


def test_it_pickles_and_escapes_names():
    diagnosis = diagnosed(*one_of_each(), class_names=["<b>", "two\nlines"])
    assert pickle.loads(pickle.dumps(diagnosis)).to_dict() == diagnosis.to_dict()
    assert ">&lt;b&gt;</td>" in diagnosis._repr_html_()
    assert r"two\nlines" in str(diagnosis)


def test_ultralytics_confusion_matrix(data):
    folder = data / "coco128-yolo"
    expected = json.loads((folder / "expected.json").read_text())["confusion_matrix"]
    files = folder / "labels" / "train2017", folder / "predictions"
    diagnosis = quietly(lightning_map.diagnose_files, *files, protocol="ultralytics")
    assert diagnosis.to_dict()["confusion_matrix"]["cells"] == expected["triples"]


def test_tides_counts_and_costs(data):
    folder = data / "coco128-yolov5s"
    expected = json.loads((folder / "expected_tide.json").read_text())
    preds, target = MeanAveragePrecision.coco_to_tm(folder / "dt.json", folder / "gt.json")
    for pred in preds:
        top = pred["scores"].argsort(descending=True, stable=True)[:100]
        pred |= {key: pred[key][top] for key in ("boxes", "scores", "labels")}
    names = ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")
    figures = expected["classes_with_truths_only"]

    # TIDE samples recall at exactly k / 100, which COCO's grid misses by a bit at ten points.
    for recalls, tolerance in (([k / 100 for k in range(101)], 1e-6), (None, 5e-4)):
        diagnosis = diagnosed(preds, target, box_format="xywh", rec_thresholds=recalls)
        assert list(diagnosis.error_counts.values()) == [expected["counts"][name] for name in names]
        assert diagnosis.baseline == pytest.approx(figures["ap50"] / 100, abs=tolerance)
        costs = [figures["dap"][name] / 100 for name in names]
        assert list(diagnosis.error_cost.values()) == pytest.approx(costs, abs=tolerance)


@pytest.mark.parametrize(("name", "value"), [("confidence", float("nan")), ("iou", float("nan")), ("iou", 45)])
def test_thresholds_that_mean_nothing_are_refused(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        filled([image([], scores=[])], [image([])]).diagnose(**{name: value})
