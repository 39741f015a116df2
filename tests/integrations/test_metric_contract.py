"""What users of any `torchmetrics.Metric` rely on, in one process."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torchmetrics.detection
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchmetrics import MetricCollection, MetricTracker

from lightning_map import MeanAveragePrecision
from tests.support.ranks import with_warnings
from tests.support.scenes import (
    assert_identical,
    computed,
    filled,
    image,
    keypoint_scene,
    mask_scene,
    quietly,
    ranking,
    tied_scene,
    to_device,
)

PREDS, TARGET = tied_scene(0, images=8)
FIRST, SECOND = (PREDS[:4], TARGET[:4]), (PREDS[4:], TARGET[4:])


def assert_whole(result, **arguments):
    assert_identical(result, computed(PREDS, TARGET, **arguments))


def kept_tensors(metric):
    columns = [parts for parts in metric.metric_state.values() if isinstance(parts, list)]
    return [leaf for leaf in tree_leaves(columns) if isinstance(leaf, torch.Tensor)]


def layout(result):
    return {key: (value.shape, value.dtype) for key, value in result.items() if key != "ious"}


def test_takes_torchmetrics_arguments_in_order():
    theirs = list(inspect.signature(torchmetrics.detection.MeanAveragePrecision).parameters)[:-1]
    assert list(inspect.signature(MeanAveragePrecision).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"class_metrics": True},
        {"class_metrics": True, "average": "micro"},
        {"extended_summary": True},
        {"iou_thresholds": [0.3, 0.6], "max_detection_thresholds": [2, 5, 100]},
        {"iou_type": "segm"},
        {"iou_type": ("bbox", "segm"), "class_metrics": True},
    ],
    ids=str,
)
def test_keys_shapes_and_dtypes_are_torchmetrics(arguments):
    if arguments.keys() & {"extended_summary", "max_detection_thresholds"}:
        pytest.importorskip("torchmetrics", minversion="1.4")  # whose keys these are
    preds, target = (
        [item | {"masks": torch.ones(len(item["labels"]), 4, 4, dtype=torch.bool)} for item in side]
        for side in (PREDS, TARGET)
    )
    theirs = torchmetrics.detection.MeanAveragePrecision(**arguments)
    theirs.update(preds, target)
    result, expected = computed(preds, target, **arguments), quietly(theirs.compute)
    assert layout(result) == layout(expected)
    assert result.get("ious", {}).keys() == expected.get("ious", {}).keys()


def test_one_class_keeps_its_axis():
    result = computed(*ranking(2, [True]), class_metrics=True)
    assert result["map_per_class"].shape == result["classes"].shape == (1,)


def test_compute_before_any_update(device):
    result = MeanAveragePrecision().to(device).compute()
    assert layout(result).items() >= layout(quietly(torchmetrics.detection.MeanAveragePrecision().compute)).items()
    assert {value.device for value in result.values()} == {device}
    assert not result.pop("classes").numel()
    assert {value.item() for value in result.values()} == {-1}


def test_forward_gives_the_batch_and_keeps_it(device):
    metric = MeanAveragePrecision().to(device)
    for batch in (FIRST, SECOND):
        assert_identical(metric(*(to_device(side, device) for side in batch)), computed(*batch))
    assert metric.update_count == 2
    assert_whole(metric.compute())


def test_forward_costs_the_same_on_the_thousandth_batch():
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls[-1].append((func, [leaf.shape for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]))
            return func(*args, **kwargs or {})

    metric, calls = MeanAveragePrecision(), []
    MeanAveragePrecision()(*FIRST)  # fills the caches of constants
    for earlier in (0, 998):
        for _ in range(earlier):
            metric.update(*SECOND)
        calls.append([])
        with Count():
            metric(*FIRST)
    assert metric.update_count == 1000
    assert calls[0] == calls[1] != []


@pytest.mark.parametrize("bad", [{"labels": torch.tensor([1])}, image([[9, 9, 0, 0]])], ids=["update", "compute"])
def test_a_forward_that_fails_changes_nothing(bad):
    metric = filled(PREDS, TARGET)
    with pytest.raises(ValueError, match="mage 0"):
        metric(PREDS[:1], [bad])
    assert metric.update_count == 2
    assert_whole(metric.compute())


def test_reset_leaves_lists_that_were_handed_out():
    metric = filled(*FIRST)
    state = metric.metric_state
    metric.reset()
    assert not metric.update_called
    metric.merge_state(state)
    metric.update(*SECOND)
    assert_whole(metric.compute())
    assert len(state["counts"]) == 1


def test_the_state_is_a_detached_copy():
    preds = [
        item | {"scores": item["scores"].clone().requires_grad_(), "boxes": item["boxes"].clone()} for item in PREDS
    ]
    metric = filled(preds, TARGET, batch=1)
    for item in preds:
        item["boxes"].zero_()
    assert not any(leaf.requires_grad for leaf in kept_tensors(metric))
    assert_whole(metric.compute())


@pytest.mark.parametrize(
    "duplicate",
    [MeanAveragePrecision.clone, copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))],
    ids=["clone", "deepcopy", "pickle"],
)
def test_copies_are_independent(duplicate, device):
    arguments = {"protocol": "voc12", "class_metrics": True}
    original = filled(*FIRST, device, **arguments)
    other = duplicate(original)
    other.update(*(to_device(side, device) for side in SECOND))
    assert_whole(other.compute(), **arguments)
    assert_identical(original.compute(), computed(*FIRST, **arguments))


@pytest.mark.parametrize("as_state", [False, True])
def test_merge_state_appends_and_clears_the_cache(as_state):
    metric, other = filled(*FIRST, compute_with_cache=True), filled(*SECOND)
    metric.compute()
    metric.merge_state(other.metric_state if as_state else other)
    other.reset()
    assert_whole(metric.compute())


@pytest.mark.parametrize("arguments", [{"iou_type": "segm"}, {"box_format": "xywh"}, {"protocol": "lvis"}], ids=str)
def test_merge_state_refuses_other_kinds_of_state(arguments):
    with pytest.raises(ValueError, match="merge_state"):
        filled(*FIRST).merge_state(filled(*mask_scene(0), **arguments))


def test_the_cache_never_outlives_its_state():
    metric = filled(*FIRST, compute_with_cache=True)
    assert metric.compute() is metric.compute()
    metric.update(*SECOND)
    assert_whole(metric.compute())
    assert_whole(metric.to(torch.bfloat16).compute())
    metric.class_metrics = True
    assert_whole(metric.compute(), class_metrics=True)
    metric.reset()
    assert metric.compute()["map"] == -1


def test_the_state_is_not_saved_by_default():
    parent = torch.nn.ModuleDict({"map": filled(PREDS, TARGET)})
    assert not parent.state_dict()
    parent.load_state_dict({})
    assert_whole(parent["map"].compute())


def test_persistent_state_loads_with_weights_only(device):
    saved, file = filled(*FIRST, device), io.BytesIO()
    saved.persistent(True)
    torch.save(torch.nn.ModuleDict({"map": saved}).state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True, map_location="cpu")
    loaded = filled(PREDS, TARGET, device, compute_with_cache=True)
    loaded.compute()
    torch.nn.ModuleDict({"map": loaded}).load_state_dict(state)
    assert loaded.update_count == 1
    assert_identical(loaded.compute(), saved.compute())
    loaded.update(*(to_device(side, device) for side in SECOND))
    assert_whole(loaded.compute())
    with pytest.raises(ValueError, match="another `iou_type`"):
        torch.nn.ModuleDict({"map": MeanAveragePrecision(iou_type="segm")}).load_state_dict(state)


@pytest.mark.parametrize(
    "cast",
    [
        lambda parent: parent.to(torch.bfloat16),
        lambda parent: parent.half(),
        lambda parent: parent.double(),
        lambda parent: parent[0].set_dtype(torch.float16),
    ],
    ids=["to", "half", "double", "set_dtype"],
)
def test_a_cast_leaves_the_state_alone(cast):
    metric = filled(*FIRST)
    before = [leaf.dtype for leaf in kept_tensors(metric)]
    cast(torch.nn.Sequential(metric))
    assert [leaf.dtype for leaf in kept_tensors(metric)] == before
    metric.update(*SECOND)
    assert_whole(metric.compute())


def test_the_state_follows_a_move_unless_it_is_kept_on_the_cpu():
    assert filled(*FIRST).to("meta").metric_state["pred_scores"][0].is_meta
    assert filled(*FIRST, compute_on_cpu=True).to("meta").metric_state["pred_scores"][0].is_cpu


def test_compute_on_cpu(device):
    metric = filled(PREDS, TARGET, device, compute_on_cpu=True)
    assert all(leaf.is_cpu for leaf in kept_tensors(metric))
    assert metric.compute()["map"].device == device
    assert_whole(metric.compute())


def test_attributes_can_be_set_later():
    metric = filled(PREDS, TARGET)
    assert (metric.iou_type, metric.max_detection_thresholds) == (("bbox",), [1, 10, 100])
    metric.class_metrics, metric.max_detection_thresholds = True, [1, 2]
    assert len(with_warnings(metric.compute)[1]) == 1
    metric.warn_on_many_detections = False
    result, warned = with_warnings(metric.compute)
    assert not warned
    assert_whole(result, class_metrics=True, max_detection_thresholds=[1, 2])
    with pytest.raises(ValueError, match="`average`"):
        metric.average = "weighted"
    assert metric.average == "macro"


@pytest.mark.parametrize(
    ("name", "value"), [("protocol", "voc12"), ("interpolation", "11-point"), ("area_ranges", {"tiny": (0, 300)})]
)
def test_a_keyword_argument_set_later_takes_effect(name, value):
    metric = filled(PREDS, TARGET)
    setattr(metric, name, value)
    assert getattr(metric, name) == value
    assert_whole(metric.compute(), **{name: value})


@pytest.mark.parametrize(
    ("iou_type", "name", "value"),
    [("bbox", "protocol", "lvis"), ("bbox", "box_format", "xywhr"), ("keypoints", "keypoint_sigmas", [0.1])],
)
def test_an_argument_that_shapes_the_state_can_be_set_only_while_it_is_empty(iou_type, name, value):
    metric = filled(*keypoint_scene(0), iou_type=iou_type)
    with pytest.raises(ValueError, match="before any `update`"):
        setattr(metric, name, value)
    assert getattr(metric, name) != value
    metric.reset()
    setattr(metric, name, value)
    assert getattr(metric, name) == value


def test_sync_in_one_process_does_nothing():
    metric = filled(*FIRST)
    with metric.sync_context():
        metric.update(*SECOND)
    assert_whole(metric.compute())


@pytest.mark.parametrize("method", ["update", "forward"])
def test_differently_configured_members_of_a_collection_stay_right(method):
    # At the origin, the two formats' boxes are alike.
    start = [image([[0, 0, 9, 9]], scores=[0.5])], [image([[0, 0, 9, 9]])]
    members = {"a": {}, "b": {"box_format": "xywh"}, "c": {"protocol": "voc07"}, "d": {"protocol": "lvis"}}
    collection = MetricCollection({name: MeanAveragePrecision(**arguments) for name, arguments in members.items()})
    for _ in range(2):
        collection.reset()
        for batch in (start, FIRST, SECOND):
            quietly(getattr(collection, method), *batch)
        result = quietly(collection.compute)
        for name, arguments in members.items():
            assert result[f"{name}_map"] == computed(start[0] + PREDS, start[1] + TARGET, **arguments)["map"]


def test_a_collection_of_mask_metrics_and_of_other_kinds():
    masks = {"masks": torch.ones(1, 4, 4, dtype=torch.bool)}
    collection = MetricCollection(
        {
            "a": MeanAveragePrecision(iou_type="segm"),
            "b": MeanAveragePrecision(iou_type="segm", protocol="voc12"),
            "c": torchmetrics.detection.IntersectionOverUnion(),
        }
    ).clone(prefix="val_")
    for _ in range(2):
        collection.update([image([[0, 0, 4, 4]], scores=[0.5], **masks)], [image([[0, 0, 4, 4]], **masks)])
    result = collection.compute()
    assert result["val_a_map"] == result["val_b_map"] == result["val_c_iou"] == 1


def test_a_tracker():
    # `best_metric` reads a dict of results only from a collection.
    tracker = MetricTracker(MetricCollection([MeanAveragePrecision()]), maximize=True)
    for batch in (FIRST, (PREDS, TARGET), SECOND):
        tracker.increment()
        tracker.update(*batch)
    values = [computed(*batch)["map"].item() for batch in (FIRST, (PREDS, TARGET), SECOND)]
    assert tracker.compute_all()["map"].tolist() == values
    best, step = quietly(tracker.best_metric, return_step=True)
    assert (best["map"], step["map"]) == (max(values), values.index(max(values)))


def test_plot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    metric = filled(PREDS, TARGET, class_metrics=True, extended_summary=True)
    result = metric.compute()
    for given, points in ((None, 1), (result, 1), ([result, result], 2)):
        figure, axes = metric.plot(given)
        lines = {line.get_label(): line for line in axes.lines}
        assert list(lines["map"].get_ydata()) == [result["map"].item()] * points
        assert not {"classes", "precision", "map_per_class"} & lines.keys()
        pyplot.close(figure)
