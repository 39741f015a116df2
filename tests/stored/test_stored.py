"""What users have stored keeps opening. The files in `0.1.0` were written by that release, and must never change."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

from lightning_map import MeanAveragePrecision, Report
from tests.support.scenes import (
    assert_identical,
    computed,
    federated_scene,
    filled,
    keypoint_scene,
    mask_scene,
    quietly,
    rotated_scene,
    tied_scene,
    whole_batch,
)

RELEASED = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def named_scene(seed):
    preds, target = tied_scene(seed)
    return preds, [item | {"image_id": f"frame {-index}"} for index, item in enumerate(target)]


CASES = {
    "string ids": (named_scene, {"class_names": ["a", "b"], "average": "micro"}),
    "lvis": (federated_scene, {"protocol": "lvis", "class_frequencies": {0: "r"}}),
    "masks": (mask_scene, {"iou_type": ("bbox", "segm"), "area_ranges": {"tiny": (0, 200)}}),
    "keypoints": (keypoint_scene, {"iou_type": "keypoints"}),
    "rotated": (rotated_scene, {"box_format": "cxcywhr", "protocol": "dota"}),
}


def assert_as_released(report, name):
    result, expected = report.to_dict(), EXPECTED[name]["report"]
    result = json.loads(json.dumps(result))
    assert tree_structure(result) == tree_structure(expected)
    assert tree_leaves(result) == pytest.approx(tree_leaves(expected), abs=1e-12)


def state_of(metric):
    metric.persistent(True)
    return metric.state_dict()


@pytest.mark.parametrize("name", EXPECTED)
def test_released_states(name):
    metric = MeanAveragePrecision(**EXPECTED[name]["arguments"])
    metric.load_state_dict(torch.load(RELEASED / f"{name}.state.pt", weights_only=True))
    assert_as_released(quietly(metric.report), name)


def test_the_released_pickled_metric_goes_on_working():
    metric = torch.load(RELEASED / "boxes.metric.pt", weights_only=False)
    assert_as_released(metric.report(), "boxes")
    assert_as_released(metric.clone().report(), "boxes")
    metric.reset()
    metric(*tied_scene(0))
    assert_identical(metric.compute(), computed(*tied_scene(0)))


@pytest.mark.parametrize("name", ["boxes", "masks"])
def test_released_pickled_reports(name, tmp_path):
    report = Report.load(RELEASED / f"{name}.report.pkl")
    assert_as_released(report, name)
    metric = MeanAveragePrecision(**EXPECTED[name]["arguments"])
    metric.load_state_dict(torch.load(RELEASED / f"{name}.state.pt", weights_only=True))
    assert metric.report().compare(report, 2).difference.value == 0
    report.save(tmp_path / "again")
    assert_as_released(Report.load(tmp_path / "again"), name)


@pytest.mark.parametrize("name", CASES)
def test_a_report_comes_back_whole(name, device, tmp_path):
    scene, arguments = CASES[name]
    report = quietly(filled(*scene(0), device, **arguments).report)
    report.save(tmp_path / "saved")
    (tmp_path / "pickled").write_bytes(pickle.dumps(Report.load(tmp_path / "saved")))
    for again in (
        Report.load(tmp_path / "saved"),
        Report.load(tmp_path / "pickled"),
        pickle.loads(pickle.dumps(report)),
    ):
        assert (str(again), again.to_dict()) == (str(report), report.to_dict())
        assert again.image_ids.tolist() == report.image_ids.tolist()
        assert again.compare(report, 2).difference.value == 0


def test_the_report_of_one_iou_type_stays_that(tmp_path):
    part = filled(*mask_scene(0), iou_type=("bbox", "segm")).report()["segm"]
    part.save(tmp_path / "saved")
    assert Report.load(tmp_path / "saved").scalars() == pytest.approx(part.scalars(), nan_ok=True)


def test_pickles_name_no_inner_module():
    metric = filled(*federated_scene(0), protocol="lvis")
    named = {
        word
        for item in (metric, metric.report())
        for word in pickle.dumps(item, 0).split()
        if b"lightning_map." in word
    }
    assert {word.partition(b"lightning_map.")[2] for word in named} == {b"metric", b"settings", b"results.report"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("write", [lambda item, path: path.write_bytes(pickle.dumps(item)), torch.save])
def test_loading_a_report_runs_no_code_and_names_other_files(write, tmp_path):
    for item in (Trap(tmp_path / "sprung"), {"weights": torch.ones(2)}, [1]):
        write(item, tmp_path / "file")
        with pytest.raises(ValueError, match="is not a saved report"):
            Report.load(tmp_path / "file")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_not_loaded_as_a_report(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / "module"))
    with pytest.raises(ValueError, match="holds TorchScript"):
        Report.load(tmp_path / "module")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    metric = filled(*tied_scene(0))
    torch.save(metric.report().__getstate__() | {"format_version": 99}, tmp_path / "report")
    with pytest.raises(ValueError, match="upgrade"):
        Report.load(tmp_path / "report")
    state = state_of(metric)
    state["header"]["format_version"] = 99
    with pytest.raises(ValueError, match="upgrade"):
        metric.load_state_dict(state)


@pytest.mark.parametrize("name", CASES)
def test_a_state_comes_back_whole(name, tmp_path):
    scene, arguments = CASES[name]
    saved = filled(*scene(0), **arguments)
    if name != "masks":
        saved.update(*map(whole_batch, scene(1)))
    torch.save(state_of(saved), tmp_path / "state")
    loaded = MeanAveragePrecision(**arguments)
    loaded.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert quietly(loaded.report).to_dict() == quietly(saved.report).to_dict()


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ({"box_format": "xywh"}, {}, "format 'xywh', but this metric's `box_format` is 'xyxy'"),
        ({"protocol": "lvis"}, {}, "another `iou_type` or `protocol`"),
        ({}, {"protocol": "lvis"}, "another `iou_type` or `protocol`"),
        ({"iou_type": "keypoints"}, {"iou_type": "keypoints", "keypoint_sigmas": [0.1]}, r"of shape \(17, 3\)"),
    ],
)
def test_a_state_that_means_something_else_is_refused_and_changes_nothing(saved, loading, message):
    metric = MeanAveragePrecision(**loading)
    with pytest.raises(ValueError, match=message):
        metric.load_state_dict(state_of(filled(*keypoint_scene(0), **saved)))
    assert not metric.update_called


def test_a_version_1_prediction_without_a_box_is_still_sized_by_its_keypoints():
    state = dict(torch.load(RELEASED / "keypoints.state.pt", weights_only=True))
    results = []
    for boxes in (torch.zeros_like, lambda boxes: boxes[:0]):
        metric = MeanAveragePrecision(iou_type="keypoints")
        metric.load_state_dict(state | {"pred_boxes": list(map(boxes, state["pred_boxes"]))})
        results.append(quietly(metric.compute))
    assert_identical(*results)
