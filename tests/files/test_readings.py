"""Where two sides can be joined in several ways, the evidence settles it, or the user is asked to."""

import json

import pytest
from PIL import Image

from lightning_map import evaluate_files
from tests.support import saved_files as saved
from tests.support.saved_files import NAMES, PREDS, STEMS, assert_expected, edit_json, refused, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def centred(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]]


def as_corners(records):
    for record in records:
        x, y, width, height = record["bbox"]
        record["bbox"] = [x, y, x + width, y + height]


@pytest.mark.parametrize(("box_format", "convert"), [("xywh", saved.xywh), ("cxcywh", centred)])
def test_plain_text_in_another_box_format(box_format, convert, tmp_path):
    paths = saved.voc(tmp_path / "truth"), saved.text(tmp_path / "found", PREDS, convert)
    with pytest.warns(UserWarning, match=f"read as {box_format}, not xyxy"):
        assert_expected(*paths)
    assert_expected(*paths, prediction_box_format=box_format)
    refused(*paths, "negative side when read as xyxy", box_format="xyxy")


def test_coco_results_with_corners(tmp_path):
    paths = saved.coco(tmp_path / "truth.json"), edit_json(saved.results(tmp_path / "found.json"), as_corners)
    with pytest.warns(UserWarning, match="found.json are read as xyxy, not xywh"):
        assert_expected(*paths)
    assert_expected(*paths, prediction_box_format="xyxy")
    assert evaluate_files(*paths, prediction_box_format="xywh").scalars()["map"] < 0.1


def test_coco_ground_truth_with_corners(tmp_path):
    truth = edit_json(saved.coco(tmp_path / "truth.json"), lambda content: as_corners(content["annotations"]))
    with pytest.warns(UserWarning, match="truth.json are read as xyxy, not xywh"):
        assert_expected(truth, saved.results(tmp_path / "found.json"))


def test_too_few_boxes_to_be_sure(tmp_path):
    for index in range(4):
        write(tmp_path / "truth" / f"{index}.txt", f"cat 30 {30 + index} 230 230")
        write(tmp_path / "found" / f"{index}.txt", f"cat 0.9 30 {30 + index} 200 198")
    refused(tmp_path / "truth", tmp_path / "found", "may be xywh.*--prediction-box-format")


class TestIdsThatAreAlsoFileNames:
    @pytest.fixture
    def files(self, tmp_path):
        """The image `n.jpg` has the id `11 - n`, and one object, in a place of its own."""
        images = [{"id": 11 - n, "file_name": f"{n}.jpg"} for n in range(12)]
        records = [{"image_id": 11 - n, "category_id": 1, "bbox": [20 * n, 0, 9, 9], "score": 1} for n in range(12)]
        truth = write(tmp_path / "truth.json", json.dumps({"images": images, "annotations": records}))
        return truth, write(tmp_path / "found.json", json.dumps(records))

    def test_as_ids(self, files):
        assert evaluate_files(*files).scalars()["map"] == 1

    def test_as_names(self, files):
        edit_json(files[1], lambda records: [own.update(image_id=11 - own["image_id"]) for own in records])
        with pytest.warns(UserWarning, match="read as file names"):
            assert evaluate_files(*files).scalars()["map"] == 1
        assert [evaluate_files(*files, join_by=key).scalars()["map"] for key in ("name", "id")] == [1, 0]

    def test_without_evidence(self, files):
        edit_json(files[1], lambda records: [record.update(bbox=[0, 50, 9, 9]) for record in records])
        refused(*files, "--join-by id or --join-by name")


def test_one_class_in_two_spellings(tmp_path):
    found = write(tmp_path / "found" / "a.txt", "vélo 1 0 0 9 9\nVÉLO 1 20 20 29 29").parent
    truth = write(tmp_path / "truth" / "a.txt", "vélo 0 0 9 9\nve\u0301lo 20 20 29 29")
    assert evaluate_files(truth, found).scalars()["map"] == 1
    with pytest.warns(UserWarning, match="both 'Vélo' and 'vélo'"):
        evaluate_files(write(truth, "vélo 0 0 9 9\nVélo 20 20 29 29"), found)


@pytest.mark.parametrize("name", ["pets", "cat"])
def test_an_unused_category_0(name, tmp_path):
    record = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 50, 50]}
    categories = [{"id": 0, "name": name}, {"id": 1, "name": "cat"}]
    content = {"images": [{"id": 1}], "categories": categories, "annotations": [record]}
    truth = write(tmp_path / "truth.json", json.dumps(content))
    found = write(tmp_path / "found.json", json.dumps([record | {"score": 1}]))
    assert evaluate_files(truth, found).scalars()["map"] == 1
    edit_json(found, lambda records: records[0].update(category_id=0))
    with pytest.warns(UserWarning, match="without its unused category 0"):
        assert evaluate_files(truth, found).scalars()["map"] == 1


def test_a_stray_class_list_that_swaps_two_classes(tmp_path):
    predictions = saved.yolo(tmp_path / "runs" / "labels", PREDS)
    write(tmp_path / "runs" / "classes.txt", "\n".join([NAMES[1], NAMES[0], *NAMES[2:]]))
    with pytest.warns(UserWarning, match="not in the class list that lies near them"):
        assert_expected(saved.yolo_data_set(tmp_path / "set"), predictions)
    refused(saved.voc(tmp_path / "voc"), predictions, "another order.*--prediction-names")


@pytest.mark.parametrize(("is_swapped", "used"), [(True, "actual"), (False, "stated")])
def test_a_stated_size_that_the_image_contradicts(is_swapped, used, tmp_path):
    truth = saved.coco(tmp_path / "truth.json")
    if is_swapped:
        edit_json(truth, lambda content: content["images"][0].update(width=saved.HEIGHT, height=saved.WIDTH))
    (tmp_path / "val").mkdir()
    for stem in STEMS:
        Image.new("L", (saved.WIDTH, saved.HEIGHT) if is_swapped else (64, 32)).save(tmp_path / "val" / f"{stem}.jpg")
    with pytest.warns(UserWarning, match=f"is not that of the file.*The {used} sizes are used"):
        assert_expected(truth, saved.yolo(tmp_path / "found", PREDS))
