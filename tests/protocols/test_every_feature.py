"""What works for 2D boxes under COCO works for segments, 3D boxes, nuScenes, Open Images and fixed AP."""

import io
import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger

from lightning_map import MeanAveragePrecision, Report
from lightning_map.engine import candidates
from lightning_map.inputs.blocks import blocks_of
from lightning_map.ops import CPU
from tests.support import detectors
from tests.support.ranks import own_device, ranks  # noqa: F401
from tests.support.scenes import assert_identical, computed, filled, quietly, to_device, whole_batch
from tests.support.shape_checks import assert_ap, assert_task, report_of
from tests.support.shape_scenes import TASKS, fixed_ap_scene

# ruff: noqa: F811
IMAGES = 12


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param]


@pytest.fixture
def sides(task):
    preds, target = task.scene(1, images=IMAGES)
    return preds, [item | {"image_id": 10 + i, "tags": {"third": i % 3}} for i, item in enumerate(target)]


@pytest.fixture
def metric(task, sides):
    return filled(*sides, **task.arguments)


def some(sides, images):
    return [[side[index] for index in images] for side in sides]


def everything(metric):
    report, diagnosis = quietly(metric.report), quietly(metric.diagnose)
    result = {key: value.tolist() for key, value in quietly(metric.compute).items()}
    return result, report.to_dict(), diagnosis.to_dict()


def test_on_each_device(task, sides, metric, device):
    assert_task(task, [2], device)
    there = filled(*sides, device, **task.arguments)
    for key, value in quietly(there.compute).items():
        assert value.device == device
        torch.testing.assert_close(value.cpu(), quietly(metric.compute)[key], msg=key)
    assert quietly(there.diagnose).error_counts == quietly(metric.diagnose).error_counts


def test_log_to_with_slices_on_each_device(task, sides, metric, device, tmp_path):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path))
    there = filled(*sides, device, **task.arguments)
    report, expected = quietly(there.log_to, fabric, per_class=True, slices=True), quietly(metric.report)
    assert report.scalars() == pytest.approx(expected.scalars(), nan_ok=True)
    for value, sliced in expected.slices("third").items():
        assert report.slices("third")[value].scalars() == pytest.approx(sliced.scalars(), nan_ok=True)


def test_whole_padded_batches(task, sides, device):
    def whole(images):
        """The ego and the racks belong to the sample, not to its rows."""
        own = {key: [item[key] for item in images] for key in ("ego_position", "bicycle_racks") if key in images[0]}
        own |= {"ego_position": torch.stack(own["ego_position"])} if own else {}
        return whole_batch([{key: item[key] for key in item if key not in own} for item in images]) | own

    batched = MeanAveragePrecision(**task.arguments).to(device)
    for images in (range(5), range(5, IMAGES)):
        batched.update(*(whole(to_device(side, device)) for side in some(sides, images)))
    assert everything(batched) == everything(filled(*sides, device, **task.arguments))


def test_crowded_images_through_the_filter_in_blocks_and_on_threads(task, monkeypatch, request):
    if task.scene is fixed_ap_scene:
        sides = task.scene(3, images=100)
    else:
        sides = task.scene(3, images=3, classes=1, found=(230, 240), true=(50, 55), reach=12)
    expected, metric = task.plain_loop(*sides), filled(*sides, **task.arguments)
    assert_ap(quietly(metric.report), expected)
    whole = quietly(metric.diagnose).to_dict()

    monkeypatch.setattr("lightning_map.ops.kernels.CPU_CHUNK", 1024)
    monkeypatch.setattr("lightning_map.ops.threads.THREAD_COST", 1)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(3)
    filter_runs = mock.Mock(wraps=candidates._on_grid)
    monkeypatch.setattr(candidates, "_on_grid", filter_runs)
    for crowded in (0, 1000):  # with and without sorting by x
        monkeypatch.setattr(candidates, "CROWDED", crowded)
        metric = filled(*sides, **task.arguments)
        assert len(blocks_of(metric._state, CPU)) > 1
        assert_ap(quietly(metric.report), expected)
    assert quietly(metric.diagnose).to_dict() == whole
    assert filter_runs.called


def on_this_rank(shards, arguments):
    return everything(filled(*shards[dist.get_rank()], own_device(), **arguments))


@pytest.mark.parametrize("has_ids", [True, False])
def test_uneven_ranks_give_the_result_of_one_process(task, sides, has_ids, ranks):
    """One rank is empty. Fixed AP's cap bites only over all ranks. Without ids, equal scores need the images' order."""
    if has_ids:
        shares = [[11, 0, 3, 4, 7, 8, 9], [], [1, 2, 5, 6, 10]]
    else:
        sides, shares = task.scene(1, images=IMAGES), [range(0, IMAGES, 2), [], range(1, IMAGES - 2, 2)]
    expected = everything(filled(*some(sides, sorted(set().union(*shares))), ranks.device, **task.arguments))
    assert ranks.run(3, on_this_rank, [some(sides, share) for share in shares], task.arguments) == [expected] * 3


def test_a_repeated_image_counts_once(task, sides, metric):
    assert everything(filled(*some(sides, [*range(IMAGES), 0, 1]), **task.arguments)) == everything(metric)


def test_the_table_the_plots_and_the_page(task, sides, metric, tmp_path):
    """The page draws all the other plots."""
    pytest.importorskip("matplotlib")
    report = quietly(metric.to_html, tmp_path / "page.html")
    mean = np.nanmean(list(task.plain_loop(*sides).values()))
    assert report.scalars()["map"] == pytest.approx(mean)
    (row,) = (line.split() for line in str(report).splitlines() if line.startswith("all "))
    assert f"{mean:.3f}" in row
    assert f"{mean:.3f}" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert report.plot_ap_per_class().axes[0].has_data()


def test_the_diagnosis_starts_from_the_ap_at_the_main_threshold(task, sides, metric):
    report, diagnosis = quietly(metric.report), quietly(metric.diagnose)
    main = list(report.iou_thresholds).index(2 if report.protocol == "nuscenes" else 0.5)
    assert diagnosis.baseline == pytest.approx(np.nanmean([own[main] for own in task.plain_loop(*sides).values()]))
    point = report.operating_point(diagnosis.confidence)
    assert diagnosis.image_counts.sum(0).tolist() == [int(own.sum()) for own in (point.tp, point.fp, point.fn)]
    assert all(math.isfinite(cost) for cost in diagnosis.error_cost.values())
    assert {row["image_id"] for row in diagnosis.errors()} & set(report.image_ids.tolist())
    assert "missed" in str(diagnosis)


def test_a_slice_is_a_metric_on_only_its_images(task, sides, metric):
    report = quietly(metric.report)
    for third, part in report.slices("third").items():
        own = some(sides, range(third, IMAGES, 3))
        assert_ap(part, task.plain_loop(*own))
        assert part.to_dict() == report_of(*own, **task.arguments).to_dict()
        assert part.to_dict() == report.subset(item["image_id"] for item in own[1]).to_dict()


def test_intervals_and_comparisons(task, sides, metric):
    report = quietly(metric.report)
    interval = report.bootstrap(20)
    assert interval.low < interval.value == report.scalars()["map"] < interval.high
    same = report.compare(report, 20).difference
    assert (same.low, same.value, same.high) == (0, 0, 0)
    other = report_of([pred | {"scores": 1 - pred["scores"]} for pred in sides[0]], sides[1], **task.arguments)
    assert report.compare(other, 20).difference.value == pytest.approx(interval.value - other.scalars()["map"])


def test_a_saved_report_is_whole(metric, tmp_path):
    report = quietly(metric.report)
    report.save(tmp_path / "report.pt")
    for copy in (Report.load(tmp_path / "report.pt"), pickle.loads(pickle.dumps(report))):
        assert copy.to_dict() == report.to_dict()
        assert copy.subset([11, 12, 17]).to_dict() == report.subset([11, 12, 17]).to_dict()
        assert copy.compare(report, 20).difference.value == 0


def test_a_checkpoint_and_a_pickle_resume(task, sides, metric):
    half, file = filled(*some(sides, range(6)), **task.arguments), io.BytesIO()
    restored = MeanAveragePrecision(**task.arguments)
    for each in (half, restored):
        each.persistent(True)
    torch.save(half.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for resumed in (restored, pickle.loads(pickle.dumps(half))):
        resumed.update(*some(sides, range(6, IMAGES)))
        assert_identical(quietly(resumed.compute), quietly(metric.compute))


def test_forward_scores_its_batch_and_keeps_it(task, sides, metric):
    stepped = MeanAveragePrecision(**task.arguments)
    for images in (range(5), range(5, IMAGES)):
        batch = some(sides, images)
        assert_identical(quietly(stepped, *batch), computed(*batch, **task.arguments))
    assert_identical(quietly(stepped.compute), quietly(metric.compute))


def test_an_empty_side_or_no_image_at_all(task, sides, metric):
    def emptied(images):
        rows = [key for key, value in images[0].items() if isinstance(value, torch.Tensor) and key != "ego_position"]
        return [item | {key: item[key][:0] for key in rows} for item in images]

    assert report_of(emptied(sides[0]), sides[1], **task.arguments).scalars()["map"] == 0
    without_truth, without_images = (
        computed(sides[0], emptied(sides[1]), **task.arguments),
        computed([], [], **task.arguments),
    )
    assert list(without_truth) == list(without_images) == list(quietly(metric.compute))
    assert (without_truth["map"], without_images["map"]) == (0 if metric.protocol == "nuscenes" else -1, -1)


def test_log_to_in_a_trainer(task, sides, metric):
    model = detectors.detector(
        "pytorch_lightning", {"per_class": True, "diagnose": True, "slices": True}, **task.arguments
    )
    trainer = detectors.trainer("pytorch_lightning")
    (logged,) = quietly(trainer.validate, model, detectors.loader(list(zip(*sides))), verbose=False)
    expected = quietly(metric.report)
    assert model.reports[0].to_dict() == expected.to_dict()
    extra = {"scannet": ["map_25"], "nuscenes": ["nds", "mate", "mase", "maoe", "mave", "maae"]}
    for key in ("map", *extra.get(expected.protocol, [])):
        assert logged[f"val_{key}"] == pytest.approx(expected.scalars()[key])
