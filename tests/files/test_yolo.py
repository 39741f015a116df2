"""Every YOLO task, and data sets as Ultralytics finds and loads them."""

import json
import shutil

import pytest

from lightning_map import evaluate_files
from tests.support import saved_files as saved
from tests.support.saved_files import PREDS, STEMS, TARGET, assert_expected, edit_json, refused, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PERFECT = [item | {"scores": item["labels"] / 8 + 0.5} for item in TARGET]


def data_set(root, task, more=""):
    config = saved.yolo_data_set(root)
    saved.yolo_task(root / "labels" / "val", TARGET, task)
    return write(config, config.read_text(encoding="utf-8") + more)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("task", ["detect", "segment", "obb", "pose", "flat pose"])
def test_each_task_as_boxes(task, tracked, tmp_path):
    config = saved.yolo_data_set(tmp_path)
    saved.yolo_task(tmp_path / "labels" / "val", TARGET, task, tracked)
    assert_expected(config, saved.yolo_task(tmp_path / "found", PREDS, task, tracked))


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_predictions_of_another_task(task, tmp_path):
    assert_expected(saved.yolo_data_set(tmp_path), saved.yolo_task(tmp_path / "found", PREDS, task))


def test_polygons_among_boxes(tmp_path):
    config = saved.yolo_data_set(tmp_path)
    saved.yolo_task(tmp_path / "labels" / "val", TARGET[:2], "segment")
    assert_expected(config, saved.yolo(tmp_path / "found", PREDS))
    refused(config, saved.yolo_task(tmp_path / "found", PREDS, "segment"), "line 1: has no polygon", iou_type="segm")


def test_polygons_as_masks(tmp_path):
    paths = data_set(tmp_path, "segment"), saved.yolo_task(tmp_path / "found", PREDS, "segment")
    assert evaluate_files(*paths, iou_type="segm").scalars()["map"] == pytest.approx(saved.expected()["map"])
    shutil.rmtree(tmp_path / "images")
    refused(*paths, "size of image '000003' is unknown", iou_type="segm")


def test_poses_as_keypoints(tmp_path):
    config = data_set(tmp_path, "pose", "kpt_shape: [4, 3]")
    refused(config, saved.yolo_task(tmp_path / "found", PERFECT, "pose"), "4 keypoints", iou_type="keypoints")

    def mean_ap(images, **options):
        found = saved.yolo_task(tmp_path / "found", images, "pose")
        return evaluate_files(config, found, iou_type="keypoints", **options).scalars()["map"]

    assert mean_ap(PERFECT, keypoint_sigmas=[0.03] * 4) == 1
    assert mean_ap(PERFECT, protocol="ultralytics") == pytest.approx(0.995)
    assert 0.1 < mean_ap(PREDS, keypoint_sigmas=[0.03] * 4) < 0.9


def test_oriented_boxes_are_compared_as_they_lie(tmp_path):
    truth = write(tmp_path / "truth" / "a.txt", "0 0.1 0.2 0.2 0.1 0.9 0.8 0.8 0.9").parent
    across = write(tmp_path / "found" / "a.txt", "0 0.9 0.2 0.8 0.1 0.1 0.8 0.2 0.9 0.7").parent
    assert evaluate_files(truth, across).scalars()["map"] == 0
    assert evaluate_files(truth, across, yolo_task="detect").scalars()["map"] == 1


def test_oriented_results_json(tmp_path):
    def as_polygons(records):
        for record in records:
            x, y, width, height = record.pop("bbox")
            record["poly"] = [x, y, x + width, y, x + width, y + height, x, y + height]

    predictions = edit_json(saved.results(tmp_path / "found.json", str, range(4)), as_polygons)
    assert_expected(data_set(tmp_path, "obb"), predictions)


def test_a_few_lines_that_may_be_poses(tmp_path):
    paths = saved.yolo_task(tmp_path / "truth", TARGET[:1], "flat pose"), saved.yolo(tmp_path / "found", PERFECT[:1])
    refused(*paths, "--yolo-task pose")
    assert evaluate_files(*paths, yolo_task="pose").scalars()["map"] == 1


@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_track_ids_are_not_confidences(task, tmp_path):
    refused(data_set(tmp_path, task), saved.yolo_task(tmp_path / "found", TARGET, task, True), "track id.*--save-conf")


@pytest.mark.parametrize("protocol", ["yolov5", "ultralytics"])
def test_repeated_and_corrupt_labels(protocol, tmp_path):
    paths = saved.yolo_data_set(tmp_path), saved.yolo(tmp_path / "found", PREDS)
    listed = write(tmp_path / "rest.txt", "\n".join(STEMS[1:]))
    whole, rest = (evaluate_files(*paths, protocol=protocol, image_list=own).scalars()["map"] for own in (None, listed))
    labels = tmp_path / "labels" / "val" / f"{STEMS[0]}.txt"
    write(labels, labels.read_text() * 2)
    with pytest.warns(UserWarning, match="4 repeated label line.*line 5"):
        assert evaluate_files(*paths, protocol=protocol).scalars()["map"] == whole
    assert evaluate_files(*paths).scalars()["map"] < saved.expected()["map"]
    write(labels, "0 1.3 0.5 0.1 0.1")
    with pytest.warns(UserWarning, match="1 image.*corrupt label"):
        assert evaluate_files(*paths, protocol=protocol).scalars()["map"] == rest != whole


@pytest.mark.parametrize(
    ("config", "listed"),
    [
        ("path: set\nval: images/val\nnc: 4\nnames:", ""),
        ("validation: ../set/images/val", ""),
        ("path: set\nval: val.txt", "set/images/val/{}.JPG"),
        ("path: set\nval: val.txt", "data/images/val/{}.JPG"),
        ("path: set\nval: val.txt", ".\\images\\val\\{}.JPG"),
    ],
)
def test_paths_in_a_config(config, listed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved.yolo_data_set(tmp_path / "set")
    write(tmp_path / "set" / "val.txt", "\n".join(map(listed.format, STEMS)))
    assert_expected(write(tmp_path / "configs" / "data.yaml", config), saved.yolo(tmp_path / "found", PREDS))


def test_a_class_count_in_place_of_names(tmp_path):
    config = write(saved.yolo_data_set(tmp_path), "val: images/val\nnc: 4")
    with pytest.warns(UserWarning, match="positions from 1"):
        assert_expected(config, saved.results(tmp_path / "found.json", category_ids=[1, 2, 3, 4]))
    names = write(tmp_path / "model.txt", "\n".join(saved.NAMES))
    report = evaluate_files(config, saved.yolo(tmp_path / "found", PREDS), prediction_names=names)
    assert list(report.class_names) == saved.NAMES


def test_the_split_that_fits_is_suggested(tmp_path):
    config = data_set(tmp_path, "detect", "test: images/test")
    write(tmp_path / "labels" / "test" / "other.txt", "0 0.5 0.5 0.2 0.2")
    refused(config, write(tmp_path / "found" / "other.txt", "0 0.5 0.5 0.2 0.2 0.9").parent, "give --split test")


def test_a_stem_beyond_int64(tmp_path):
    truth = write(tmp_path / "truth" / f"{10**25}.txt", "0 0 0 9 9").parent
    record = {"image_id": 10**25, "category_id": 0, "bbox": [0, 0, 9, 9], "score": 1}
    assert evaluate_files(truth, write(tmp_path / "found.json", json.dumps([record]))).scalars()["map"] == 1


def test_one_frame_name_in_two_folders(tmp_path):
    for clip, box in (("a", "0.2 0.2 0.1 0.1"), ("b", "0.7 0.7 0.1 0.1")):
        write(tmp_path / "labels" / clip / "1.txt", f"0 {box}")
        write(tmp_path / "found" / clip / "1.txt", f"0 {box} 0.9")
    assert evaluate_files(write(tmp_path / "data.yaml", "val: images"), tmp_path / "found").scalars()["map"] == 1
