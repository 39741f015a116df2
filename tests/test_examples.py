"""Each example, started as a user would start it, at a small size."""

import importlib
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lightning_map import MeanAveragePrecision

EXAMPLES = Path(__file__).parent.parent / "examples"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
COCO_KEYS = "map map_50 map_75 map_small map_medium map_large mar_1 mar_10 mar_100 mar_small mar_medium mar_large"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Import an example, with its command line, in an empty working directory."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        return importlib.import_module(name)

    return load


@pytest.fixture
def reports(monkeypatch):
    """What `log_to` has returned so far."""
    returned, log_to = [], MeanAveragePrecision.log_to

    def recording(*arguments, **options):
        returned.append(log_to(*arguments, **options))
        return returned[-1]

    monkeypatch.setattr(MeanAveragePrecision, "log_to", recording)
    return returned


def run_python(folder, *arguments):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def totals(output):
    """The images and instances in the table's row for all classes, which must be printed once."""
    (row,) = (line.split() for line in output.splitlines() if line.startswith("all "))
    return int(row[1]), int(row[2])


def events(folder):
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (run,) = folder.glob("demo/version_*")
    return module.EventAccumulator(str(run), size_guidance={"images": 0}).Reload()


def test_demo_learns_and_logs_without_a_warning(example, tmp_path, capsys, recwarn):
    pytest.importorskip("tensorboard")
    example("demo", "--epochs", 2, "--train-images", 400, "--val-images", 21, "--log-dir", "logs").main()

    table, _, command = capsys.readouterr().out.partition("\nSee the curves")
    assert totals(table)[0] == 21
    assert command.endswith("tensorboard --logdir logs\n")
    assert [str(warning.message) for warning in recwarn if issubclass(warning.category, UserWarning)] == []
    board = events(tmp_path / "logs")
    assert board.Scalars("val_map_50")[-1].value > 0.1
    for tag in ("val_map", "val_map_small", "val_map_medium", "val_map_large", "val_map_per_class/triangle"):
        assert [event.value >= 0 for event in board.Scalars(tag)] == [True, True]
    assert [event.step for event in board.Images("val_plots/pr_curves")] == [board.Scalars("val_map")[-1].step]
    assert len(board.Images("val_mistakes/worst_images")) == 2


def test_demo_on_two_devices_counts_the_padded_image_once(example, tmp_path):
    pytest.importorskip("tensorboard")
    accelerator = "gpu" if torch.cuda.device_count() >= 2 else "cpu"
    sizes = ("--epochs", 1, "--train-images", 32, "--val-images", 9)
    result = run_python(tmp_path, EXAMPLES / "demo.py", "--devices", 2, "--accelerator", accelerator, *sizes)

    shapes = example("shapes").Shapes("val", 9)
    assert totals(result.stdout) == (9, sum(len(shapes[index][1]["labels"]) for index in range(9)))
    assert "warn" not in result.stderr.lower()
    assert len(events(tmp_path / "lightning_logs").Scalars("val_map")) == 1


def test_torchrun_on_two_ranks_prints_the_table_of_one_process(example, tmp_path):
    launcher = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", free_port())
    result = run_python(tmp_path, *launcher, "--nproc-per-node", 2, EXAMPLES / "plain_torchrun.py", "--images", 9)

    script = example("plain_torchrun")
    target = [script.ShapesWithIds("val", 9)[index][1] for index in range(9)]
    metric = MeanAveragePrecision(class_names=script.CLASS_NAMES)
    metric.update([script.detect(truth) for truth in target], target)
    assert str(metric.report()) in result.stdout
    assert totals(result.stdout)[0] == 9
    assert "warn" not in result.stderr.lower()


def test_3d_boxes_give_one_table_on_one_and_on_two_devices(example, reports, tmp_path, capsys):
    arguments = ("--rooms", 9, "--accelerator", "cpu")
    example("validate_3d", *arguments).main()
    assert totals(capsys.readouterr().out) == (9, 27)
    assert reports[0].scalars()["map_25"] >= reports[0].scalars()["map_50"] > 0.5

    result = run_python(tmp_path, EXAMPLES / "validate_3d.py", "--devices", 2, *arguments)
    assert result.stdout.count(str(reports[0])) == 1
    assert "warn" not in result.stderr.lower()


def test_torchvision_wrapper_with_a_crowd_and_an_empty_image(example, reports, tmp_path, capsys):
    images = [{"id": image_id, "file_name": f"{image_id}.png", "width": 64, "height": 48} for image_id in (2, 5, 8, 9)]
    for image in images:
        Image.new("RGB", (64, 48), "grey").save(tmp_path / image["file_name"])
    objects = [
        {"id": 1, "image_id": 2, "category_id": 1, "bbox": [4, 4, 40, 40], "area": 900, "iscrowd": 0},
        {"id": 2, "image_id": 8, "category_id": 3, "bbox": [1.5, 2, 10, 20], "area": 150.5, "iscrowd": 0},
        {"id": 3, "image_id": 8, "category_id": 1, "bbox": [20, 0, 44, 48], "area": 2000, "iscrowd": 1},
    ]
    categories = [{"id": 1, "name": "person"}, {"id": 3, "name": "car"}]
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )

    example("validate_torchvision", ".", "coco.json", "--random-weights", "--limit", 3, "--batch-size", 2).main()

    output = capsys.readouterr().out
    assert totals(output) == (3, 2)
    assert "person" in output
    assert reports[0].image_ids.tolist() == [2, 5, 8]
    # The person is small by the file's area, though medium by its box.
    assert math.isnan(reports[0].scalars()["map_medium"])


def test_detr_equals_pycocotools(example, reports, data, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    folder = data / "coco-val2017-50"
    coco = json.loads((folder / "instances_val2017.json").read_text())
    with_crowd, without_objects = 463730, 226111
    coco["images"] = [image for image in coco["images"] if image["id"] in (with_crowd, without_objects)]
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    script = example("validate_detr", folder / "images", "coco.json")
    outputs, from_detr = [], script.from_detr

    def recording(raw, *arguments, **options):
        outputs.append(raw)
        return from_detr(raw, *arguments, **options)

    monkeypatch.setattr(script, "from_detr", recording)
    script.main()
    assert totals(capsys.readouterr().out)[0] == 2

    results = []
    for image, raw in zip(coco["images"], outputs, strict=True):
        size = [(image["height"], image["width"])]
        (found,) = transformers.DetrImageProcessor().post_process_object_detection(raw, 0, size)
        for (x1, y1, x2, y2), score, label in zip(*(found[key].tolist() for key in ("boxes", "scores", "labels"))):
            box = [x1, y1, x2 - x1, y2 - y1]
            results.append({"image_id": image["id"], "category_id": label, "bbox": box, "score": score})
    truth = COCO("coco.json")
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    scalars = reports[0].scalars()
    ours = [-1 if math.isnan(scalars[key]) else scalars[key] for key in COCO_KEYS.split()]
    assert ours == pytest.approx(evaluator.stats.tolist(), abs=1e-12)
    assert scalars["map"] > 0.2
