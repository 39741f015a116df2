"""Single errors with their costs, and suspect labels."""

from collections import Counter

import pytest
import torch

from lightning_map import MeanAveragePrecision
from tests.support.corruption import found_among_the_top
from tests.support.scenes import filled, image, mask_scene, quietly, tied_scene


def square(x, y=0):
    return [x, y, x + 40, y + 40]


def test_each_error_has_its_detection_and_its_aim(device):
    target = image([square(0), square(100), square(200), square(300)], [0, 1, 0, 0], image_id="a")
    boxes = [square(0), square(0), square(100), square(220), square(20), square(0, 60)]
    pred = image(boxes, [0, 0, 0, 0, 1, 0], [0.9, 0.8, 0.7, 0.6, 0.5, 0.95])
    before = image([square(500)], [0], [0.99]), image([square(500)], image_id="0")
    diagnosis = filled([before[0], pred], [before[1], target], device, class_names=["cat", "dog"]).diagnose()
    keys = ("box", "name", "true_box", "true_name", "iou")
    assert {row["type"]: [row[key] for key in keys] for row in diagnosis.errors()} == {
        "duplicate": [square(0), "cat", square(0), "cat", 1],
        "class": [square(100), "cat", square(100), "dog", 1],
        "localization": [square(220), "cat", square(200), "cat", pytest.approx(1 / 3)],
        "both": [square(20), "dog", square(0), "cat", pytest.approx(1 / 3)],
        "background": [square(0, 60), "cat", None, None, None],
        "missed": [None, None, square(300), "cat", None],
    }
    assert {row["image_id"] for row in diagnosis.errors()} == {"a"}
    assert diagnosis.errors(count=1) == diagnosis.errors("class")


@pytest.mark.parametrize("seed", range(3))
def test_the_list_has_every_counted_error_by_descending_cost(seed):
    diagnosis = quietly(filled(*tied_scene(seed)).diagnose)
    rows = diagnosis.errors(count=None)
    assert Counter(row["type"] for row in rows) == Counter(diagnosis.error_counts)
    costs = [row["cost"] for row in rows]
    assert costs == sorted(costs, reverse=True)
    assert costs[0] > costs[-1] >= 0


def plain_map(outcomes, objects):
    """From `(score, label, is a hit)` for each detection, and the number of objects of each label."""
    total = 0
    for label, count in objects.items():
        hits = [hit for _, own, hit in sorted(outcomes, reverse=True) if own == label]
        total += sum(sum(hits[: i + 1]) / (i + 1) for i, hit in enumerate(hits) if hit) / count
    return total / len(objects)


def test_a_cost_is_the_gain_from_fixing_that_error_alone():
    labels, scores = [i % 3 for i in range(30)], torch.rand(30, generator=torch.Generator().manual_seed(0)).tolist()
    # In turn: two hits, a wrong class, a loose box, and a box on nothing, which leaves its object missed.
    boxes = [square(100 * i + 20 * (i % 5 == 3), 100 * (i % 5 == 4)) for i in range(30)]
    said = [(label + (i % 5 == 2)) % 3 for i, label in enumerate(labels)]
    metric = filled([image(boxes, said, scores)], [image([square(100 * i) for i in range(30)], labels)])
    outcomes, objects = [(scores[i], said[i], i % 5 < 2) for i in range(30)], Counter(labels)
    rows = metric.diagnose().errors(count=None)
    assert len(rows) == 24
    for row in rows:
        fixed = [outcome for outcome in outcomes if outcome[0] != row["score"]]
        fixed += [(row["score"], row["true_label"], True)] * (row["type"] in ("class", "localization"))
        left = objects - Counter([row["true_label"]] * (row["type"] == "missed"))
        assert row["cost"] == pytest.approx(plain_map(fixed, left) - plain_map(outcomes, objects), abs=1e-7)


def test_scoring_one_fix_at_a_time_changes_no_cost(device, monkeypatch):
    metric = filled(*tied_scene(0, images=20, classes=7), device)
    at_once = quietly(metric.diagnose)
    monkeypatch.setattr("lightning_map.analysis.errors.chunk_size", lambda _: 10)
    in_parts = quietly(metric.diagnose)
    assert in_parts.error_cost == pytest.approx(at_once.error_cost, abs=1e-12)
    assert in_parts.baseline == pytest.approx(at_once.baseline, abs=1e-12)


def test_a_masks_box_is_its_exact_extent(device):
    preds, target = mask_scene(0, crowds=0)
    rows = quietly(filled(preds, target, device, iou_type="segm").diagnose).errors(count=None)
    shown = [row for row in rows if row["box"] and any(row["box"])]
    assert shown
    for row in shown:
        pixels = [mask.nonzero().flip(1) for mask in preds[row["image_id"]]["masks"] if mask.any()]
        assert row["box"] in [[*xy.amin(0).tolist(), *(xy.amax(0) + 1).tolist()] for xy in pixels]


def test_each_kind_of_bad_label_is_named_once(device):
    pred = image(
        [square(0), square(100), square(200), square(300), square(1), square(0)], [0, 0, 0, 0, 0, 1], [0.9] * 5 + [0.3]
    )
    target = image([square(0), square(100), square(220)], [0, 2, 0])
    diagnosis = filled([pred], [target], device).diagnose()
    *rows, doubtful = diagnosis.suspect_labels()
    assert {row["type"]: (row["box"], row["true_box"]) for row in rows} == {
        "wrong_class": (square(100), square(100)),
        "misplaced": (square(200), square(220)),
        "missing": (square(300), None),
    }
    assert len(rows) == 3
    assert doubtful["suspicion"] < 0.05 < 0.8 < rows[-1]["suspicion"]
    assert [row["box"] for row in diagnosis.suspect_labels(kind="missing")] == [square(300)]


@pytest.mark.parametrize("images", [0, 1])
def test_nothing_to_list(images):
    diagnosis = quietly(filled([image([], scores=[])] * images, [image([])] * images).diagnose)
    assert diagnosis.errors() == diagnosis.suspect_labels() == []


def test_bad_selections_are_refused():
    diagnosis = quietly(filled(*tied_scene(0)).diagnose)
    with pytest.raises(ValueError, match="'localization'"):
        diagnosis.errors("localisation")
    with pytest.raises(ValueError, match="`count` must be"):
        diagnosis.suspect_labels(-1)


@pytest.fixture(scope="module")
def coco128(data):
    folder = data / "coco128-yolov5s"
    return MeanAveragePrecision.coco_to_tm(folder / "dt.json", folder / "gt.json")


@pytest.mark.parametrize(("kind", "least"), [("wrong_class", 15), ("misplaced", 8), ("missing", 7)])
def test_spoilt_labels_come_to_the_top(coco128, kind, least):
    found = [found_among_the_top(*coco128, kind, seed)[0] for seed in range(5)]
    assert sum(found) / len(found) >= least
