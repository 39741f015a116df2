"""Tags, slices and subsets, against separate metrics on the same images."""

import io
import json
import pickle
from pathlib import PurePosixPath
from unittest import mock

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision, Report
from tests.support.ranks import as_ranks
from tests.support.scenes import (
    federated_scene,
    filled,
    image,
    mask_scene,
    quietly,
    tied_scene,
    to_device,
    whole_batch,
)
from tests.support.simulated_device import recording
from tests.support.workloads import Workload, generate

pytestmark = pytest.mark.filterwarnings("ignore")

TIMES = ["night", "day", None, "day", "night", "day"]
BY_TIME = {"day": [1, 3, 5], "night": [0, 4], None: [2]}


def tagged(target, ids=range(6)):
    tags = [{"camera": index % 2} | ({"time": time} if time else {}) for index, time in enumerate(TIMES)]
    return [item | {"tags": own, "image_id": image_id} for item, own, image_id in zip(target, tags, ids)]


def scene():
    preds, target = tied_scene(1)
    return preds, tagged(target)


def members(report, tag):
    return {value: part.image_ids.tolist() for value, part in report.slices(tag).items()}


def everything(report):
    return report.to_dict(), report.image_ids.tolist(), report.calibration(0).to_dict(), report.lrp().to_dict()


def separately(preds, target, images, device="cpu", **arguments):
    return filled([preds[i] for i in images], [target[i] for i in images], device, **arguments).report()


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (tied_scene, {"average": "micro", "extended_summary": True}),
        (tied_scene, {"protocol": "yolov5"}),
        (federated_scene, {"protocol": "lvis"}),
        (mask_scene, {"iou_type": ("bbox", "segm")}),
    ],
)
def test_each_slice_equals_a_metric_on_its_images(make, arguments):
    preds, target = make(1)
    target = tagged(target)
    report = filled(preds, target, **arguments).report()
    with mock.patch("lightning_map.engine.assignment.match", side_effect=AssertionError):
        slices = dict(report.slices("time"))
    assert list(slices) == list(BY_TIME)
    for value, images in BY_TIME.items():
        assert everything(slices[value]) == everything(separately(preds, target, images, **arguments))
    for part in report.parts():
        assert part.subset([4, 0]).to_dict() == slices["night"][part.iou_type].to_dict()
        assert f"Slices by time, {part.iou_type}" in str(report.slices("time"))


def test_slices_on_a_device(device):
    preds, target = scene()
    slices = filled(preds, target, device).report().slices("camera")
    assert slices[1].classes.device == device
    assert slices[1].scalars() == pytest.approx(separately(preds, target, [1, 3, 5]).scalars(), nan_ok=True)
    assert str(slices) == str(filled(preds, target).report().slices("camera"))


def test_subsets_by_ids():
    preds, target = tied_scene(1)
    target = tagged(target, "fedcba")
    report = filled(preds, target).report()
    assert everything(report.subset(["f", "a", "f"])) == everything(separately(preds, target, [0, 5]))
    assert members(report.subset(report.image_ids[:3]), "time") == {"day": ["a", "c"], "night": ["b"]}
    assert report.subset("d").tag_names == ["camera"]
    assert report.subset([]).to_dict()["images"] == 0
    with pytest.raises(ValueError, match=r"no image with the id\(s\) \['z', 3\]"):
        report.subset(["a", "z", 3])
    with pytest.raises(ValueError, match="not a mask"):
        report.subset(report.image_ids == "a")
    assert filled(*tied_scene(1)).report().subset(torch.tensor([4, 2])).image_ids.tolist() == [2, 4]


def test_slices_by_a_mapping():
    report = filled(*scene()).report()
    values = {0: "b", np.int64(1): 2.5, 2: float("nan"), 3: "b", 4: np.int32(1), 99: "unused"}
    assert list(members(report, values).items()) == [(1, [4]), (2.5, [1]), ("b", [0, 3]), (None, [2, 5])]
    for tag, message in [
        ({"0": "a"}, r"no image of the report: it has \['0'\], not \[0, 1"),
        ({0: ["a", "b"]}, "one string, number or bool"),
        ("weather", r"the tags are \['camera', 'time'\]"),
        (3, "a tag's name or a mapping"),
    ]:
        with pytest.raises(ValueError, match=message):
            report.slices(tag)


def test_every_layout_of_tags(device):
    preds, target = tied_scene(1)
    cameras = torch.arange(6).to(device) % 2
    dicts = [{"time": time, "camera": camera} for time, camera in zip(TIMES, cameras)]
    found, true = (to_device(whole_batch(side), device) for side in (preds, target))
    for given in (
        [item | {"tags": tags} for item, tags in zip(to_device(target, device), dicts)],
        true | {"tags": dicts},
        true | {"tags": {"time": TIMES, "camera": cameras}},
        true | {"tags": {"time": np.array(TIMES), "camera": np.arange(6) % 2}},
    ):
        metric = MeanAveragePrecision().to(device)
        metric.update(found, given)
        report = metric.report()
        assert members(report, "time") == BY_TIME
        assert members(report, "camera") == {0: [0, 2, 4], 1: [1, 3, 5]}


def test_tags_on_a_device_cost_no_wait(sim):
    preds, target = (to_device(whole_batch(side), sim) for side in tied_scene(1))
    cameras, metric = torch.arange(6).to(sim), MeanAveragePrecision().to(sim)
    with recording() as record:
        metric.update(preds, target | {"tags": {"camera": cameras}})
        metric.update(preds, target | {"tags": [{"camera": camera} for camera in cameras]})
    assert record.waits.total() == 0


def test_tags_are_copied_and_batches_may_differ():
    nothing, flag, metric = image([], scores=[]), torch.tensor(True), MeanAveragePrecision()
    reused = {"x": flag}
    for index, tags in enumerate([reused, None, {"x": PurePosixPath("a/b")}, {"y": 1}, {"x": torch.tensor([7])}]):
        metric.update([nothing], [{"image_id": index, "tags": tags}])
    flag.fill_(False)
    reused.clear()
    assert repr(members(metric.report(), "x")) == "{True: [0], 7: [4], 'a/b': [2], None: [1, 3]}"


def test_tags_survive_the_joining_of_batches_and_blocks():
    preds, target = generate(Workload(200, 3, 2, 100))
    metric = filled(preds, [item | {"tags": {"x": i % 3} if i > 9 else {}} for i, item in enumerate(target)], batch=1)
    assert len(metric.metric_state["tags"]) < 200
    with mock.patch("lightning_map.inputs.blocks.chunk_size", return_value=2000):
        assert members(metric.report(), "x")[1] == list(range(10, 200, 3))


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ([{}, "night"], "must be a mapping"),
        ([{}, {"time": ["a", "b"]}], "'time', which must be one string, number or bool"),
        ([{}, {3: "a"}], "strings for keys"),
        ([{}], "has length 1"),
        ({"time": "ab"}, "a value for each of 2 images"),
        ({"time": [1]}, "a value for each of 2 images"),
        ({"time": torch.zeros(2, 2)}, "one string, number or bool"),
    ],
)
def test_bad_tags(tags, message):
    preds, target = map(whole_batch, tied_scene(1, images=2))
    with pytest.raises(ValueError, match=message):
        MeanAveragePrecision().update(preds, target | {"tags": tags})


def test_tags_are_stored(tmp_path):
    preds, target = scene()
    metric, loaded, file = filled(preds, target), MeanAveragePrecision(), io.BytesIO()
    metric.persistent(True)
    torch.save(metric.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    merged = filled(preds[:2], target[:2])
    merged.merge_state(filled(preds[2:], target[2:]))
    metric.report().save(tmp_path / "report")
    reports = [other.report() for other in (loaded, merged, pickle.loads(pickle.dumps(metric)))]
    for report in (*reports, Report.load(tmp_path / "report"), pickle.loads(pickle.dumps(reports[0]))):
        assert members(report, "time") == BY_TIME
        assert everything(report) == everything(reports[0])


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("world", [2, 4])
def test_ranks_and_repeated_images(world, has_ids, device):
    preds, target = generate(Workload(6, 3, 4, 10))
    target = [{key: item[key] for key in item if has_ids or key != "image_id"} for item in tagged(target)]
    dealt = [index % 6 for index in range(-(-6 // world) * world)]
    shards = [[[side[i] for i in dealt[rank::world]] for side in (preds, target)] for rank in range(world)]
    metrics = [filled(*shard, device) for shard in shards]
    # The other ranks ask only for `compute`, and must still send all that a report needs.
    report = as_ranks(lambda metric: metric.report() if metric is metrics[0] else metric.compute(), metrics)
    alone = filled(preds, target, device).report()
    assert members(report, "time") == BY_TIME
    assert report.slices("time").to_dict() == alone.slices("time").to_dict()
    assert everything(report) == everything(alone)


def test_the_table_says_where_classes_differ():
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9]]
    preds = [image(boxes[:1], [0], [0.9])] * 3
    target = [image(boxes, [0, 1], tags={"a": "<b>", "b": 0}), image(boxes[:1], tags={"a": "x\n", "b": 0}), image([])]
    report = quietly(filled(preds, target).report)
    slices = report.slices("a")
    lines = [line.split() for line in str(slices).splitlines()]
    assert lines[3] == ["<b>", "1", "2", "2", "0.500", "0.500", "0.500", "1.000"]
    assert [line[0] for line in lines[2:6]] == ["all", "<b>", "x\\n", "(none)"]
    assert "average different classes; Shared AP is over the 1 that all have" in str(slices)
    assert "&lt;b&gt;" in slices._repr_html_()
    assert "different classes" not in str(report.slices("b"))
    data = json.loads(json.dumps(slices.to_dict(), allow_nan=False))
    assert data["shared_classes"] == [0]
    assert [(row["value"], row["shared_map"]) for row in data["slices"]] == [("<b>", 1), ("x\n", 1), (None, None)]


def test_a_long_table_keeps_the_largest_slices():
    with mock.patch("lightning_map.results.slices._MOST_ROWS", 1):
        text = str(filled(*scene()).report().slices("time"))
    assert "day" in text
    assert "night" not in text
    assert "2 smaller" in text


def test_a_float32_tag_is_found_under_its_decimal():
    batch = {
        "boxes": torch.tensor([[[0, 0, 9, 9]]] * 2),
        "labels": torch.zeros(2, 1).long(),
        "scores": torch.ones(2, 1),
    }
    metric = MeanAveragePrecision()
    metric.update(batch, batch | {"tags": {"noise": torch.tensor([0.1, 0.2])}})
    assert list(metric.report().slices("noise")) == [0.1, 0.2]
