"""What a GPU needs, shown on whatever device there is."""

import contextlib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_map import MeanAveragePrecision
from lightning_map.ops import devices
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
    to_device,
)
from tests.support.shape_scenes import TASKS
from tests.support.simulated_device import recording


def scene_with_ids(seed):
    preds, target = tied_scene(seed, most=40)
    return preds, [item | {"image_id": torch.tensor([-index])} for index, item in enumerate(target)]


CASES = {
    "coco": (scene_with_ids, {"max_detection_thresholds": [1, 5], "class_metrics": True, "average": "micro"}),
    "voc07": (tied_scene, {"protocol": "voc07", "box_format": "xywh"}),
    "yolov5": (tied_scene, {"protocol": "yolov5"}),
    "lvis": (federated_scene, {"protocol": "lvis", "max_detection_thresholds": [5]}),
    "masks": (mask_scene, {"iou_type": ("segm", "bbox")}),
    "boundary": (mask_scene, {"iou_type": "boundary"}),
    "keypoints": (keypoint_scene, {"iou_type": "keypoints"}),
    "rotated": (rotated_scene, {"box_format": "cxcywhr"}),
    "probiou": (rotated_scene, {"box_format": "cxcywhr", "protocol": "ultralytics"}),
    **{name: (task.scene, task.arguments) for name, task in TASKS.items()},
}


@pytest.fixture(params=CASES)
def case(request):
    scene, arguments = CASES[request.param]
    return *scene(1), arguments


def everything(metric):
    report = quietly(metric.report)
    curves = report.pr_curves().precision, report.confidence_curves().f1
    figures = quietly(metric.diagnose).to_dict(), report.to_dict(), str(report.bootstrap(3))
    return [curve.nan_to_num(-1).tolist() for curve in curves], figures


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_modes_change_nothing(case, device):
    preds, target, arguments = case
    plain = filled(preds, target, device, **arguments)
    expected, expected_more = quietly(plain.compute), everything(plain)
    modes = {
        "autocast": lambda: torch.autocast(device.type, torch.bfloat16),
        "inference": torch.inference_mode,
        "deterministic": deterministic,
        "bfloat16 default": lambda: default_dtype(torch.bfloat16),
    }
    for name, mode in modes.items():
        with mode():
            metric = filled(preds, target, device, **arguments)
            result, more = quietly(metric.compute), everything(metric)
        assert more == expected_more, name
        assert_identical(result, expected)
        assert_identical(result, quietly(metric.compute))


def test_half_boxes_under_the_other_half_type_s_autocast(device):
    preds, target = tied_scene(0)
    with torch.autocast(device.type, torch.bfloat16):
        result = computed([item | {"boxes": item["boxes"].half()} for item in preds], target, device)
    assert_identical(result, computed(preds, target))


def test_update_reads_no_value(case):
    preds, target, arguments = case
    arguments = arguments | ({"iou_type": "bbox"} if "masks" in preds[0] else {})
    metric = filled(preds, target, "meta", **arguments)
    assert {part.device.type for part in metric.metric_state["pred_boxes"]} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_update_never_waits_for_cuda(case):
    preds, target, arguments = case
    metric = MeanAveragePrecision(**arguments | ({"iou_type": "bbox"} if "masks" in preds[0] else {})).cuda()
    preds, target = to_device(preds, "cuda"), to_device(target, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(preds, target)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metric.metric_state["pred_scores"][0].is_cuda


def test_results_are_ordinary_tensors(device):
    """Inference tensors can be neither changed in place nor used in a loss."""
    preds, target = ([item | {"labels": item["labels"] << 40} for item in side] for side in scene_with_ids(0))
    metric = filled(preds, target, device, class_metrics=True, extended_summary=True)
    report, diagnosis = metric.report(), metric.diagnose()
    results = [metric.compute(), report.pr_curves(), report.raw_pr_curve(0), vars(report.operating_point())]
    results += [getattr(source, name) for source in (report, diagnosis) for name in dir(source) if name[0] != "_"]
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    assert len(tensors) > 30
    assert not any(tensor.is_inference() for tensor in tensors)


class NoMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert not any(leaf.is_meta for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)), func
        return result


def test_no_tensor_is_made_on_the_default_device(case, accelerator):
    preds, target, arguments = case
    if "masks" in preds[0] and torch.__version__ < "2.9":
        pytest.skip("older torch cannot run `as_subclass` in this test's dispatch mode")
    device = torch.empty(0, device=accelerator).device
    metric = MeanAveragePrecision(extended_summary=True, **arguments).to(device)
    preds, target = to_device(preds, device), to_device(target, device)
    with torch.device("meta"), NoMeta():
        metric.update(preds, target)
        result = quietly(metric.compute)
        everything(metric)
    assert {value.device for value in result.values() if isinstance(value, torch.Tensor)} == {device}


# `op_db` leaves out the ops that only make or copy tensors, and has some under other names.
NOT_IN_THE_TABLE = {"_to_copy", "copy", "detach", "lift_fresh", "scalar_tensor"}
TABLE_NAMES = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "_embedding_bag_forward_only": "nn.functional.embedding_bag",
    "_unique2": "unique",
    "index": "__getitem__",
    "segment_reduce": "_segment_reduce",
    "threshold": "nn.functional.threshold",
}


def cuda_dtypes():
    from torch.testing._internal.common_methods_invocations import op_db

    supported = defaultdict(set)
    for info in op_db:
        for name in (info.name, info.aten_name, *(alias.name for alias in info.aliases)):
            supported[name] |= set(info.dtypesIfCUDA)
    return supported


def test_every_op_has_a_cuda_kernel_for_its_dtype(sim):
    pytest.importorskip("expecttest")
    # In a process of its own, since importing the table freezes torch's backend flags.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        supported = pool.submit(cuda_dtypes).result()
    with recording() as record:
        for scene, arguments in CASES.values():
            metric = filled(*scene(1), sim, extended_summary=True, **arguments)
            quietly(metric.compute)
            everything(metric)
    used = {
        (launch.op.rstrip("_") if launch.op[:2] != "__" else launch.op, launch.dtypes[0])
        for launch in record.launches
        if launch.dtypes
    }
    assert len(used) > 150
    supported["cumsum"].add(torch.bool)  # which is promoted to int64 first
    lacking = {(op, dtype) for op, dtype in used if dtype not in supported[TABLE_NAMES.get(op, op)]}
    assert not {(op, dtype) for op, dtype in lacking if op not in NOT_IN_THE_TABLE}


def test_a_device_without_float64_computes_on_the_cpu(sim, monkeypatch):
    preds, target = tied_scene(0)
    preds[1] = preds[1] | {"scores": preds[1]["scores"].half()}  # joining this with float32 takes float64
    monkeypatch.setattr(devices, "has_float64", lambda device: device != sim)
    with recording() as record:
        metric = filled(preds, target, sim, batch=1, extended_summary=True)
        result = quietly(metric.compute)
        everything(metric)
    assert not any(torch.float64 in launch.dtypes for launch in record.launches)
    assert (result["map"].device, result["precision"].device.type) == (sim, "cpu")
    assert result["map"].item() == computed(preds, target)["map"]
