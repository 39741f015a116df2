"""Blocks of images and shares of classes, on any number of threads, change nothing."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.inputs import blocks
from lightning_map.ops import CPU, in_threads
from tests.support.paths import ROOT
from tests.support.ranks import with_warnings
from tests.support.scenes import (
    assert_identical,
    federated_scene,
    filled,
    image,
    keypoint_scene,
    mask_scene,
    quietly,
    tied_scene,
    whole_batch,
)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("lightning_map.ops.threads.THREAD_COST", 1)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def scene_with_repeats(seed):
    preds, target = tied_scene(seed, images=12, classes=7)
    target = [item | {"image_id": -index} for index, item in enumerate(target)]
    return preds + preds[:2], target + target[:2]


@pytest.mark.parametrize(
    ("scene", "arguments"),
    [
        (scene_with_repeats, {"max_detection_thresholds": [1, 2], "average": "micro"}),
        (federated_scene, {"protocol": "lvis"}),
        (mask_scene, {"iou_type": ("segm", "bbox")}),
        (keypoint_scene, {"iou_type": "keypoints"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_results_are_identical(scene, arguments):
    metric = filled(*scene(1), class_metrics=True, **arguments)

    def everything():
        report, diagnosis = quietly(metric.report), quietly(metric.diagnose)
        return with_warnings(metric.compute), report.to_dict(), diagnosis.to_dict(), diagnosis.worst_images(None)

    with threads(1):
        (expected, expected_warnings), *expected_rest = everything()
    for count in (2, 3, 16):
        with threads(count):
            assert len(blocks.blocks_of(metric._state, CPU)) > 1
            (result, warned), *rest = everything()
        assert_identical(result, expected)
        assert (warned, rest) == (expected_warnings, expected_rest)


def test_a_whole_batch_is_cut_between_its_images():
    preds, target = tied_scene(2, images=9)
    with threads(1):
        expected = filled(preds, target).compute()
    with threads(4):
        assert_identical(MeanAveragePrecision()(whole_batch(preds), whole_batch(target)), expected)


def test_an_error_names_the_image_in_whatever_block():
    preds, target = tied_scene(0, images=8)
    target[6] = image([[9, 9, 0, 0]])
    metric = filled(preds, [item | {"image_id": f"{index}.jpg"} for index, item in enumerate(target)])
    with threads(4), pytest.raises(ValueError, match=r"In image 6 \(image_id '6.jpg'\)"):
        metric.compute()


def test_no_setting_changes_and_no_thread_is_left():
    running = threading.active_count()
    with threads(3):
        assert in_threads(lambda _: torch.get_num_threads(), range(3), CPU) == [1] * 3
        later = []
        thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert (torch.get_num_threads(), later) == (3, [3])
    assert threading.active_count() == running


FORKS = """
import faulthandler, os, torch
from tests.support.scenes import filled, tied_scene

torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # starts OpenMP's pool
metric = filled(*tied_scene(0))
expected = metric.compute()["map"]
if not os.fork():
    faulthandler.dump_traceback_later(30, exit=True)
    os._exit(int(metric.compute()["map"] != expected))
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_compute():
    """In a process of its own, as one that has registered the simulated device cannot fork."""
    assert subprocess.run([sys.executable, "-c", FORKS], cwd=ROOT).returncode == 0
