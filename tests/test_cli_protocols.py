"""The command on segments in time, Open Images, boundaries and LVIS's fixed AP."""

import json

import pytest

from lightning_map import MeanAveragePrecision, evaluate_files
from lightning_map.cli import main
from tests.support import saved_files as saved
from tests.support.scenes import filled, mask_scene

COCO_KEYS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large", "mar_1", "mar_10", "mar_100"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def summary_of(outcome):
    assert outcome[0] == 0, outcome[2]
    return json.loads(outcome[1])["summary"]


def _videos(images):
    return {
        stem: [{"label": saved.NAMES[label], "segment": box[::2], "score": score} for label, box, score in objects]
        for stem, objects in saved.objects_of(images)
    }


def activitynet(folder):
    database = {name: {"subset": "test", "annotations": own} for name, own in _videos(saved.TARGET).items()}
    truth = saved.as_json(folder / "truth.json", {"database": database})
    return [truth, saved.as_json(folder / "found.json", {"results": _videos(saved.PREDS)})]


def open_images(folder):
    header = "ImageID,XMin,YMin,XMax,YMax,IsGroupOf,LabelName,Score"
    truth, found = (
        saved.table(folder / name, images, header, lambda box: [*(value / saved.WIDTH for value in box), 0])
        for name, images in (("truth.csv", saved.TARGET), ("found.csv", saved.PREDS))
    )
    labels = saved.rows(
        folder / "labels.csv", "ImageID,LabelName,Confidence", *(f"{stem},pet,0" for stem in saved.STEMS[1:3])
    )
    hierarchy = saved.as_json(folder / "hierarchy.json", {"cat": "pet"})
    return [truth, found, "--image-labels", labels, "--class-hierarchy", hierarchy]


def coco(folder):
    return [saved.coco(folder / "truth.json"), saved.results(folder / "found.json")]


@pytest.mark.parametrize("files", [activitynet, open_images])
def test_every_output(run, files, tmp_path):
    arguments = files(tmp_path)
    tags = saved.rows(tmp_path / "tags.csv", "id,half", *(f"{stem},{int(stem) % 2}" for stem in saved.STEMS))
    options = (
        "--diagnose --bootstrap --errors --suspect-labels --calibration --lrp --slices half --confidence-for recall=0.5"
        " --html page.html --csv rows.csv --plots plots --save report.zip --json"
    )
    status, output, errors = run(*arguments, "--tags", tags, "--compare", arguments[1], *options.split())
    assert status == 0, errors
    result = json.loads(output)
    assert 0.5 < result["summary"]["map"] < 1
    assert {"diagnosis", "interval", "errors", "slices", "comparison", "calibration", "lrp"} <= result.keys()
    assert "traffic light" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "traffic light" in (tmp_path / "rows.csv").read_text(encoding="utf-8")
    assert (tmp_path / "plots" / "pr_curves.png").exists()
    status, table, _ = run(*arguments, "--compare", "report.zip", "--diagnose", "--errors")
    assert status == 0
    assert f"{result['summary']['map']:.3f}" in table


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (activitynet, "--gallery out.png", "cannot be drawn"),
        (activitynet, "--iou-type segm", "--iou-type segm makes no sense"),
        (activitynet, "--box-format xywh", "--box-format makes no sense"),
        (activitynet, "--images .", "--images makes no sense"),
        (activitynet, "--class-hierarchy a.json", "--class-hierarchy makes no sense"),
        (activitynet, "--protocol scannet", "is for 3D boxes"),
        (coco, "--protocol nuscenes", "is for 3D boxes"),
        (coco, "--protocol activitynet", "is for segments in time"),
        (coco, "--protocol coco --class-hierarchy a.json", "--class-hierarchy needs --protocol openimages"),
        (coco, "--protocol voc12 --image-labels a.csv", "--image-labels needs --protocol openimages"),
        (coco, "--image-labels a.csv", "a.csv: cannot be read"),
        (open_images, "--iou-type segm", "can give no masks"),
        (open_images, "--csv labels.csv", "labels.csv is an input"),
    ],
)
def test_options_that_make_no_sense(run, files, options, message, tmp_path):
    status, output, errors = run(*files(tmp_path), *options.split())
    assert (status, output) == (2, "")
    assert message in errors


def test_activitynet_results_may_number_their_classes(tmp_path):
    truth, named = activitynet(tmp_path)
    videos = json.loads(named.read_text())["results"]
    for record in (record for records in videos.values() for record in records):
        record["label"] = saved.NAMES.index(record["label"])
    numbered = saved.as_json(tmp_path / "numbered.json", {"results": videos})
    (tmp_path / "names.txt").write_text("\n".join(saved.NAMES))
    by_number = evaluate_files(truth, numbered, prediction_names=tmp_path / "names.txt")
    assert by_number.to_dict() == evaluate_files(truth, named).to_dict()


def test_nuscenes_files_are_sent_to_the_adapter(run, tmp_path):
    path = saved.as_json(tmp_path / "a.json", {"results": {"a": [{"sample_token": "a", "detection_name": "car"}]}})
    status, _, errors = run(path, path)
    assert status == 2
    assert "adapters.from_nuscenes" in errors


def test_a_split_that_is_not_used_is_mentioned(run, tmp_path):
    status, _, errors = run(*coco(tmp_path), "--split", "test")
    assert status == 0
    assert "The split is not used" in errors


@pytest.mark.parametrize("limit", ["-1", "nan"])
def test_an_impossible_number_of_false_positives_is_bad_input(run, limit, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run(*coco(tmp_path), "--confidence-for", f"false-positives-per-image={limit}")


def test_boundaries_through_coco_files(run):
    metric = filled(*mask_scene(1, images=3, most=4), iou_type="boundary")
    metric.tm_to_coco("m")
    expected = pytest.approx(float(metric.compute()["map"]))
    assert summary_of(run("m_target.json", "m_preds.json", "--iou-type", "boundary", "--json"))["map"] == expected
    again = filled(*MeanAveragePrecision.coco_to_tm("m_preds.json", "m_target.json", "boundary"), iou_type="boundary")
    assert float(again.compute()["map"]) == expected


@pytest.mark.parametrize("box_format", ["start_end", "xyzxyz", "xyzlwh_yaw", "cxcywhr"])
def test_coco_files_hold_only_upright_boxes(box_format, tmp_path):
    with pytest.raises(ValueError, match=f"COCO files cannot hold .*{box_format}"):
        MeanAveragePrecision(box_format=box_format).tm_to_coco(tmp_path / "m")


def test_fixed_ap_caps_each_class_over_all_images(run, tmp_path):
    summary = summary_of(run(*coco(tmp_path), "--protocol", "lvis-fixed", "--max-detections", 1, "--json"))
    # Each class has seven objects, and one detection is left for them.
    assert 0 < summary["mar_1"] <= 1 / 7


def test_the_reference_boundary_ap(run, data):
    expected = json.loads((data / "boundary" / "expected.json").read_text())
    summary = summary_of(run(data / expected["gt"], data / expected["dt"], "--iou-type", "boundary", "--json"))
    assert [summary[key] for key in COCO_KEYS] == pytest.approx(expected["stats"][:9], abs=1e-6)


@pytest.mark.parametrize(("name", "options"), [("fixed_10000", []), ("fixed_20", ["--max-detections", 20])])
def test_the_reference_fixed_ap(run, data, name, options):
    expected = json.loads((data / "lvis-fixed" / "expected.json").read_text())
    paths = data / expected["gt"], data / "lvis-fixed" / "dt.json"
    summary = summary_of(run(*paths, "--protocol", "lvis-fixed", *options, "--json"))
    keys = [*COCO_KEYS[:6], "map_rare", "map_common", "map_frequent"]
    assert [summary[key] for key in keys] == pytest.approx(list(expected[name].values())[:9], abs=1e-6)
