"""The threshold that meets a demand, against trying every score."""

import json
import math

import pytest
import torch

from lightning_map import MeanAveragePrecision
from tests.support.scenes import filled, ranking, tied_scene
from tests.support.workloads import Workload, generate

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = ["cat", "dog", "cow"]
DEMANDS = {"precision": (0.1, 0.25, 1), "recall": (0.1, 0.5, 1), "false_positives_per_image": (0, 0.5, 3)}


@pytest.mark.parametrize("label", [None, 0, "dog"])
@pytest.mark.parametrize("scene", [tied_scene(2, images=8), generate(Workload(8, 3, 4, 10))], ids=["tied", "plain"])
def test_demands_against_every_score(scene, label):
    report = filled(*scene, class_names=NAMES).report()
    scores = torch.cat([item["scores"] for item in scene[0]]).unique().double()
    counts, rows = report.confidence_curves(scores), {None: slice(None), 0: slice(1), "dog": slice(1, 2)}[label]
    tp, fp, fn = (values[rows].sum(0).tolist() for values in (counts.tp, counts.fp, counts.fn))
    points = [
        {"confidence": score, "precision": t / (t + f), "recall": t / (t + n), "false_positives_per_image": f / 8}
        for score, t, f, n in zip(scores.tolist(), tp, fp, fn)
        if t
    ]
    for name, demands in DEMANDS.items():
        for demand in demands:
            meeting = [p for p in points if (p[name] <= demand if name.startswith("false") else p[name] >= demand)]
            if not meeting:
                with pytest.raises(ValueError, match="No confidence threshold gives"):
                    report.confidence_for(**{name: demand}, label=label)
                continue
            best = max(meeting, key=lambda point: (point["recall"] * (name != "recall"), point["confidence"]))
            assert report.confidence_for(**{name: demand}, label=label) == best["confidence"]
    curve = report.froc_curve(label).to_dict()
    assert curve["recall"] == sorted({point["recall"] for point in points})
    assert all({key: curve[key][at] for key in points[0]} in points for at in range(len(curve["recall"])))


def test_a_demand_out_of_reach_says_how_near_one_comes(device):
    report = filled(*ranking(4, [False, True, True, False]), device).report()
    assert report.confidence_for(precision=0.5) == pytest.approx(0.88)
    for demand, message in [
        ({"precision": 0.9}, "all classes at IoU 0.5: the highest is 0.666667, at confidence 0.88"),
        ({"recall": 0.9}, "the highest is 0.5, at confidence 0.88"),
        ({"false_positives_per_image": 0.5}, "anything is found is 1, at confidence 0.89"),
        ({}, "exactly one"),
        ({"recall": 0.5, "precision": 0.5}, "exactly one"),
        ({"precision": 90}, "from 0 to 1"),
        ({"false_positives_per_image": math.nan}, "at least 0"),
        ({"recall": 0.5, "label": "yak"}, "No object has the name 'yak'"),
    ]:
        with pytest.raises(ValueError, match=message):
            report.confidence_for(**demand)


def test_the_curve_prints_and_plots(device):
    curve = filled(*ranking(4, [False, True, False, True]), device, class_names=["$a$"]).report().froc_curve("$a$")
    assert [line.split()[1] for line in str(curve).splitlines()[2:]] == ["0.000"] * 3 + ["0.250"] + ["0.500"] * 3
    assert json.loads(json.dumps(curve.to_dict()))["false_positives_per_image"] == [1, 2]
    axes = curve.plot().axes[0]
    assert axes.lines[0].get_xydata()[1:3].tolist() == [[1, 0.25], [2, 0.5]]
    assert axes.get_title() == "Recall of $a$ at IoU 0.5"


def test_without_true_positives():
    for report in (MeanAveragePrecision().report(), filled(*ranking(1, [False])).report()):
        assert not report.froc_curve().plot().axes[0].lines[0].get_ydata().any()
        assert "0.000" in str(report.froc_curve())
        with pytest.raises(ValueError, match="no detection is a true positive"):
            report.confidence_for(recall=0.1)


def test_a_threshold_for_each_class(device):
    report = filled(*tied_scene(2), device, class_names=NAMES).report()
    for thresholds in (report.best_confidence_per_class, torch.tensor([0.2, 0.8, 0.4]), [0.2, 0.8, 0.4]):
        point = report.operating_point(thresholds)
        for index, threshold in enumerate(point.confidence.tolist()):
            alone = report.operating_point(threshold)
            for name in ("tp", "fp", "fn", "precision", "recall"):
                assert float(getattr(point, name)[index]) == float(getattr(alone, name)[index])
    assert report.operating_point(report.best_confidence_per_class).macro_f1 >= report.operating_point().macro_f1
    nothing = report.operating_point(torch.full((3,), math.nan))
    assert (nothing.tp + nothing.fp).tolist() == [0, 0, 0]
    assert report.operating_point(torch.tensor(0.5)).tp.tolist() == report.operating_point(0.5).tp.tolist()
    with pytest.raises(ValueError, match="each of the report's 3 classes"):
        report.operating_point(torch.zeros(2))


def test_a_class_by_name():
    report = filled(*tied_scene(2), class_names=NAMES).report()
    assert report.raw_pr_curve("dog").precision.tolist() == report.raw_pr_curve(1).precision.tolist()
