"""The `lightning-map` command."""

import csv
import io
import json
import subprocess
import sys

import pytest

from lightning_map.cli import main
from tests.support import saved_files as saved


@pytest.fixture
def run(capsys):
    def run_command(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def files(tmp_path):
    return saved.coco(tmp_path / "truth.json"), saved.results(tmp_path / "found.json")


def test_the_table(run, files):
    status, table, errors = run(*files)
    assert (status, errors) == (0, "")
    assert f"{saved.expected()['map']:.3f}" in table
    assert "traffic light" in table


def test_json_and_csv(run, files, tmp_path):
    arguments = {"protocol": "voc12", "iou_thresholds": [0.6, 0.7], "max_detection_thresholds": [3]}
    options = "--protocol", "voc12", "--iou-thresholds", 0.6, 0.7, "--max-detections", 3
    summary = json.loads(run(*files, *options, "--json", "--csv", tmp_path / "rows.csv")[1])["summary"]
    assert summary["mar_3"] == pytest.approx(saved.expected(**arguments)["mar_3"])
    for text in (run(*files, "--csv")[1], (tmp_path / "rows.csv").read_text(encoding="utf-8-sig")):
        assert [row["name"] for row in csv.DictReader(io.StringIO(text))] == saved.NAMES


def test_files_may_go_into_the_new_folder_of_the_plots(run, files, tmp_path):
    out = tmp_path / "out"
    assert run(*files, "--plots", out / "plots", "--json", out / "a.json", "--csv", out / "plots" / "a.csv")[0] == 0
    assert json.loads((out / "a.json").read_text())["summary"]["map"] == pytest.approx(saved.expected()["map"])
    assert {"a.csv", "pr_curves.png"} <= {path.name for path in (out / "plots").iterdir()}


def test_plots_diagnosis_interval_and_comparison(run, files, tmp_path):
    worse = saved.text(tmp_path / "worse", saved.PREDS, lambda box: [value + 9 for value in box])
    options = (
        "--diagnose",
        "--bootstrap",
        "--compare",
        worse,
        "--plots",
        tmp_path / "plots",
        "--json",
        tmp_path / "all.json",
    )
    status, text, _ = run(*files, *options)
    data = json.loads((tmp_path / "all.json").read_text())
    assert status == 0
    assert "Worst images" in text
    assert data["diagnosis"]["baseline"] == pytest.approx(data["summary"]["map_50"])
    assert data["interval"]["low"] < data["summary"]["map"] < data["interval"]["high"]
    assert data["comparison"]["difference"]["low"] > 0
    assert {"pr_curves.png", "confusion_matrix.png"} < {path.name for path in (tmp_path / "plots").iterdir()}


def test_worst_images_carry_their_file_names(run, tmp_path):
    output = run(saved.voc(tmp_path / "truth"), saved.text(tmp_path / "found", saved.PREDS), "--diagnose", "--json")[1]
    worst = json.loads(output)["diagnosis"]["worst_images"]
    assert {row["image_id"] for row in worst} == set(saved.STEMS)


def test_a_closed_pipe_does_not_hide_a_low_map(files):
    script = "import sys; from lightning_map.cli import main; sys.exit(main())"
    command = [sys.executable, "-u", "-c", script, *files, "--fail-under", "0.99"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "under 0.99" in process.stderr.read()
    assert process.returncode == 1


def test_exit_status(run, files):
    assert run(*files, "--fail-under", 0.1)[0] == 0
    status, _, errors = run(*files, "--fail-under", 0.99)
    assert status == 1
    assert "under 0.99" in errors
    for arguments in (files[::-1], (*files, "--protocol", "voc"), (*files, "--json", files[0])):
        status, output, errors = run(*arguments)
        assert (status, output) == (2, "")
        assert errors.startswith("lightning-map: error:")
    with pytest.raises(SystemExit, match="2"):
        run(*files, "--fail-under", 50)


@pytest.mark.parametrize(
    ("helps", "unwanted"), [(True, "torch"), (False, "torchmetrics pytorch_lightning torchvision matplotlib")]
)
def test_slow_imports_stay_out(helps, unwanted, files):
    script = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules)); from lightning_map.cli import main; main()"
    )
    arguments = ["--help"] if helps else files
    output = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    ).stdout
    assert set(output.splitlines()[-1].split()).isdisjoint(unwanted.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("coco128-yolov5s/gt.json coco128-yolov5s/dt.json", 0.477654),
        ("coco128-yolov5s/gt.json coco128-yolov5s/yolov5s_predictions.json", 0.477654),
        ("coco128-yolov5s/gt.json coco128-yolo/predictions", 0.477654),
        ("coco128-yolo/labels coco128-yolo/predictions", 0.471700),
        ("coco128-yolo/labels/train2017 coco128-yolo/predictions --protocol yolov5", 0.470913),
        ("coco128-yolo/data.yaml coco128-yolo/predictions --split train --protocol ultralytics", 0.468914),
        ("coco-val2014-fake/gt.json coco-val2014-fake/dt_bbox.json", 0.504581),
        ("coco-val2014-fake/gt.json coco-val2014-fake/dt_segm.json --iou-type segm", 0.319545),
        ("coco-val2017-keypoints-1img/gt.json coco-val2017-keypoints-1img/dt.json --iou-type keypoints", 0.504884),
        ("coco-val2017-50/instances_val2017.json coco-val2017-50/dt_efficientdet_10img.json", 0.132321),
        ("lvis-val-100/gt.json lvis-val-100/dt.json", 0.457904),
        ("dota-4img/row_DOTA_labels dota-4img/result_classname --protocol dota", 0.714577),
        ("dota-4img/row_DOTA_labels dota-4img/result_classname --protocol dota --interpolation all-point", 0.741352),
        (
            "voc-padilla-sample/groundtruths voc-padilla-sample/detections --protocol voc12 "
            "--iou-thresholds .3 --box-format xywh",
            0.245687,
        ),
        ("voc-review-100/gts/pascalvoc_format voc-review-100/dets/abs_xyx2y2 --protocol voc12", 0.613875),
        (
            "voc-review-100/gts/pascalvoc_format voc-review-100/dets/abs_xywh --protocol voc07 --box-format xywh",
            0.607511,
        ),
        ("voc-review-100/gts/pascalvoc_format voc-review-100/dets/rel_xywh", 0.346958),
        ("voc-review-100/gts/coco_format_v1/instances_default.json voc-review-100/dt_coco_v1_ids.json", 0.346958),
        (
            "voc-review-100/gts/coco_format_v2/instances_v2.json voc-review-100/dets/coco_format/coco_dets.json",
            0.346958,
        ),
    ],
)
def test_reference_figures(command, expected, run, data, monkeypatch):
    monkeypatch.chdir(data)
    assert json.loads(run(*command.split(), "--json")[1])["summary"]["map"] == pytest.approx(expected, abs=1e-6)


def test_a_subset_of_the_reference_images(run, data, tmp_path):
    folder = data / "coco-val2017-50"
    reference = json.loads((folder / "expected.json").read_text())["bbox_10img"]
    listed = saved.write(tmp_path / "ids.txt", "\n".join(map(str, reference["img_ids"])))
    output = run(folder / reference["gt"], folder / reference["dt"], "--image-list", listed, "--json")[1]
    assert list(json.loads(output)["summary"].values())[:12] == pytest.approx(reference["stats"], abs=1e-12)
