"""Saved truths and predictions give the figures of the validation loop, or an error that names the cause."""

import contextlib
import json
import math
import os
import random
import re

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lightning_map import MeanAveragePrecision, evaluate_files
from lightning_map.files import disk
from tests.support import saved_files as saved
from tests.support.saved_files import NAMES, PREDS, STEMS, TARGET, write
from tests.support.scenes import assert_identical, computed, filled, keypoint_scene, mask_scene, quietly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
TRUTHS = {
    "coco": lambda root: saved.coco(root / "truth.json"),
    "yaml": saved.yolo_data_set,
    "voc": lambda root: saved.voc(root / "주석"),
    "text": lambda root: saved.text(root / "truth", TARGET),
    "dota": lambda root: saved.dota(root / "truth"),
}
PREDICTIONS = {
    "coco": lambda root: saved.results(root / "results.json"),
    "yolo": lambda root: saved.yolo(root / "run" / "labels", PREDS).parent,
    "text": lambda root: saved.text(root / "found", PREDS),
    "devkit": lambda root: saved.per_class(root / "found", "comp4_det_test_"),
    "by class name": lambda root: saved.per_class(root / "found", ""),
    "dota": lambda root: saved.per_class(root / "found", "Task1_"),
}
PAIRS = [("coco", "coco"), ("yaml", "yolo"), ("voc", "devkit"), ("text", "text"), ("dota", "dota")]


def assert_expected(truth, predictions, **options):
    assert evaluate_files(truth, predictions, **options).scalars() == pytest.approx(
        saved.expected(), abs=1e-9, nan_ok=True
    )


def refused(truth, predictions, message, **options):
    with pytest.raises(ValueError, match=message):
        evaluate_files(truth, predictions, **options)


@pytest.mark.parametrize(
    ("truth", "predictions"),
    [
        *PAIRS,
        ("coco", "yolo"),
        ("coco", "text"),
        ("coco", "dota"),
        ("yaml", "text"),
        ("voc", "by class name"),
        ("dota", "devkit"),
    ],
)
def test_formats_and_mixtures(truth, predictions, tmp_path, device):
    assert_expected(TRUTHS[truth](tmp_path), PREDICTIONS[predictions](tmp_path), device=device)


@pytest.mark.parametrize(("truth", "predictions"), PAIRS)
@pytest.mark.parametrize("habit", ["bom", "crlf", "cr", "blank lines", "tabs", "upper-case extension", "stray files"])
def test_files_as_people_save_them(truth, predictions, habit, tmp_path):
    paths = [TRUTHS[truth](tmp_path), PREDICTIONS[predictions](tmp_path)]
    for path in [path for path in tmp_path.rglob("*") if path.suffix in (".txt", ".xml", ".json", ".yaml")]:
        content = path.read_bytes()
        changed = {
            "bom": b"\xef\xbb\xbf" + content,
            "crlf": content.replace(b"\n", b"\r\n"),
            "cr": content.replace(b"\n", b"\r"),
            "blank lines": b"\n" + content.replace(b"\n", b"\n  \n"),
            "tabs": content.replace(b" ", b" \t") if path.suffix == ".txt" else content,
        }
        path.write_bytes(changed.get(habit, content))
        if habit == "upper-case extension":
            renamed = path.rename(path.with_suffix(path.suffix.upper()))
            paths = [renamed if own == path else own for own in paths]
        if habit == "stray files" and path.suffix == ".txt":
            write(path.parent / "classes.txt", "\n".join(NAMES))
            write(path.parent / "README.txt", "Exported with care")
            write(path.parent / "._000003.txt", "\0\0")
    assert_expected(*paths)


def test_exponents_and_fractional_class_ids(tmp_path):
    predictions = saved.yolo(tmp_path / "found", PREDS)
    for path in predictions.iterdir():
        rows = [line.split() for line in path.read_text().splitlines()]
        write(path, "\n".join(" ".join([f"{row[0]}.0", *(f"{float(word):.12E}" for word in row[1:])]) for row in rows))
    assert_expected(saved.yolo_data_set(tmp_path), predictions)


def test_plain_text_is_read_by_box_format(tmp_path):
    paths = saved.text(tmp_path / "truth", TARGET, saved.xywh), saved.text(tmp_path / "found", PREDS, saved.xywh)
    assert_expected(*paths, box_format="xywh")
    refused(*paths, r"000003.txt, line \d: .*negative side when read as xyxy")


def test_normalised_corners(tmp_path):
    def normalise(box):
        return [value / 512 for value in box]

    paths = saved.text(tmp_path / "truth", TARGET, normalise), saved.text(tmp_path / "found", PREDS, normalise)
    assert evaluate_files(*paths, box_format="xyxy").scalars()["map"] == pytest.approx(saved.expected()["map"])


def test_difficult_truths(tmp_path):
    write(tmp_path / "found" / "a.txt", "cat 0.9 0 0 9 9")
    write(tmp_path / "text" / "a.txt", "cat 0 0 9 9\ncat 20 20 30 30 Difficult")
    objects = [(0, 9, 0), (20, 30, 1)]
    xml = "<object><name>cat</name><difficult>{2}</difficult>"
    xml += "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax></bndbox></object>"
    write(tmp_path / "xml" / "a.xml", f"<annotation>{''.join(xml.format(*item) for item in objects)}</annotation>")
    for truth in ("text", "xml"):
        assert evaluate_files(tmp_path / truth, tmp_path / "found", protocol="voc12").scalars()["map"] == 1


class TestImages:
    def test_without_sizes_only_the_size_breakdown_is_undefined(self, tmp_path):
        paths = saved.yolo_data_set(tmp_path, with_images=False), saved.yolo(tmp_path / "found", PREDS)
        scalars = evaluate_files(*paths).scalars()
        assert scalars["map"] == pytest.approx(saved.expected()["map"])
        assert all(math.isnan(scalars[f"map_{size}"]) for size in ("small", "medium", "large"))
        refused(*paths, "adds a pixel", protocol="voc07")
        refused(paths[0], saved.text(tmp_path / "pixels", PREDS), "size of image '000003' is unknown")

    def test_sizes_follow_the_exif_orientation(self, tmp_path):
        paths = saved.yolo(tmp_path / "truth", TARGET), saved.yolo(tmp_path / "found", PREDS)
        exif = Image.Exif()
        exif[274] = 6
        (tmp_path / "photos").mkdir()
        for stem in STEMS:
            Image.new("L", (saved.HEIGHT, saved.WIDTH)).save(tmp_path / "photos" / f"{stem}.jpg", exif=exif)
        names = write(tmp_path / "list.txt", "\n".join(NAMES))
        assert_expected(*paths, images=tmp_path / "photos")
        assert_expected(paths[0], saved.text(tmp_path / "pixels", PREDS), images=tmp_path / "photos", names=names)

    def test_ids_that_are_file_stems(self, tmp_path):
        assert_expected(saved.coco(tmp_path / "truth.json"), saved.results(tmp_path / "found.json", image_id=str))

    def test_file_names_in_results_beat_their_ids(self, tmp_path):
        records = json.loads(saved.results(tmp_path / "found.json").read_text())
        renumbered = [r | {"file_name": f"{r['image_id']:06}.jpg", "image_id": 13 - r["image_id"]} for r in records]
        assert_expected(saved.coco(tmp_path / "truth.json"), write(tmp_path / "found.json", json.dumps(renumbered)))

    def test_numeric_ids_among_stems(self, tmp_path):
        truth = saved.text(tmp_path / "truth", TARGET)
        write(truth / f"{STEMS[2]}.txt", "")
        (truth / f"{STEMS[0]}.txt").rename(truth / "0.first.txt")
        predictions = saved.results(
            tmp_path / "found.json", lambda stem: "0.first" if stem == STEMS[0] else int(stem), range(4)
        )
        assert_expected(truth, predictions, names=write(tmp_path / "list.txt", "\n".join(NAMES)))

    def test_one_name_in_two_folders(self, tmp_path):
        config = saved.yolo_data_set(tmp_path)
        write(tmp_path / "images" / "val" / "more" / f"{STEMS[0]}.avif", "")
        refused(config, saved.yolo(tmp_path / "found", PREDS), f"several images called '{STEMS[0]}'")

    def test_an_unknown_image(self, tmp_path):
        predictions = saved.results(tmp_path / "found.json", lambda stem: 99 if stem == STEMS[1] else int(stem))
        refused(
            saved.coco(tmp_path / "truth.json"),
            predictions,
            "found.json, line 8, record 7: the image '99' is not among",
        )

    def test_no_image_in_common(self, tmp_path):
        refused(
            saved.voc(tmp_path / "truth"),
            write(tmp_path / "found" / "other.txt", "cat 1 0 0 9 9").parent,
            "no image in common",
        )

    def test_no_predictions_at_all(self, tmp_path):
        (tmp_path / "empty").mkdir()
        for predictions in (write(tmp_path / "found.json", "[]"), tmp_path / "empty"):
            assert evaluate_files(saved.coco(tmp_path / "truth.json"), predictions).scalars()["map"] == 0

    def test_a_subset(self, tmp_path):
        truth, predictions = saved.voc(tmp_path / "truth"), saved.text(tmp_path / "found", PREDS[:2])
        with pytest.warns(UserWarning, match="5 of the 7 images with ground truth have no predictions"):
            evaluate_files(truth, predictions)
        listed = write(tmp_path / "val.txt", "".join(f"images/{stem}.jpg\n" for stem in STEMS[:2]))
        subset = evaluate_files(truth, predictions, image_list=listed).scalars()["map"]
        assert subset == pytest.approx(float(computed(PREDS[:2], TARGET[:2])["map"]))

    def test_splits(self, tmp_path):
        config, predictions = saved.yolo_data_set(tmp_path), saved.yolo(tmp_path / "found", PREDS)
        refused(config, predictions, "has no 'test' split", split="test")
        write(tmp_path / "test.txt", "".join(f"./images/val/{stem}.JPG\n" for stem in STEMS))
        assert_expected(
            write(config, config.read_text(encoding="utf-8") + "test: test.txt\n"), predictions, split="test"
        )
        saved.yolo(tmp_path / "labels" / "train", TARGET)
        refused(tmp_path / "labels", predictions, "several folders")


class TestClasses:
    @pytest.mark.parametrize("ids", [[0, 1, 2, 3], [1, 2, 3, 4]])
    def test_positions_against_category_ids(self, ids, tmp_path):
        with pytest.warns(UserWarning, match=f"read as positions from {ids[0]}"):
            assert_expected(
                saved.coco(tmp_path / "truth.json"), saved.results(tmp_path / "found.json", category_ids=ids)
            )

    def test_a_class_list_for_results_that_count_from_one(self, tmp_path):
        config, predictions = (
            saved.yolo_data_set(tmp_path),
            saved.results(tmp_path / "found.json", category_ids=[1, 2, 3, 4]),
        )
        assert_expected(config, predictions, prediction_names=config)

    @pytest.mark.parametrize(
        ("categories", "true", "predicted", "expected", "message"),
        [([0, 1, 2], 1, "0 0.5 0.5 1 1 0.9", 1, None), ([1, 2], 2, 1, 0, "but would fit as positions from 0")],
    )
    def test_a_single_object(self, categories, true, predicted, expected, message, tmp_path):
        record = {"image_id": 1, "category_id": true, "bbox": [0, 0, 50, 50]}
        images = [{"id": 1, "file_name": "a.jpg", "height": 50, "width": 50}]
        content = {"images": images, "categories": [{"id": n} for n in categories], "annotations": [record]}
        found = write(tmp_path / "found" / "a.txt", str(predicted))
        if isinstance(predicted, int):
            found = write(tmp_path / "found.json", json.dumps([record | {"category_id": predicted, "score": 1}]))
        with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
            assert (
                evaluate_files(write(tmp_path / "truth.json", json.dumps(content)), found).scalars()["map"] == expected
            )

    def test_a_model_that_says_one_class_is_not_renumbered(self, tmp_path):
        mostly_first = [item | {"labels": (item["labels"] == 3).long()} for item in TARGET]
        always_second = [item | {"labels": torch.ones_like(item["labels"])} for item in PREDS]
        report = evaluate_files(
            saved.yolo(tmp_path / "truth", mostly_first), saved.yolo(tmp_path / "found", always_second)
        )
        assert report.scalars()["map"] == pytest.approx(float(computed(always_second, mostly_first)["map"]))

    def test_lists_in_different_orders(self, tmp_path):
        truth = saved.yolo_data_set(tmp_path / "set")
        predictions = saved.yolo(tmp_path / "runs" / "val" / "labels", PREDS, renumber=lambda label: 3 - label)
        refused(truth, predictions, "another order")
        assert_expected(truth, predictions, prediction_names=write(tmp_path / "model.txt", "\n".join(NAMES[::-1])))
        write(predictions / "classes.txt", "\n".join(NAMES[::-1]).upper())
        assert_expected(truth, predictions)

    def test_numbers_against_names(self, tmp_path):
        truth, predictions = saved.voc(tmp_path / "truth"), saved.yolo(tmp_path / "found", PREDS)
        refused(truth, predictions, "has class numbers, but .* has names")
        refused(truth, predictions, "no class name in common", names=write(tmp_path / "list.txt", "a\nb\nc\nd"))
        refused(
            truth,
            predictions,
            "class 3 is not in the predictions' list",
            names=write(tmp_path / "list.txt", "\n".join(NAMES[:3])),
        )
        assert_expected(truth, predictions, names=write(tmp_path / "list.txt", "\n".join(NAMES)))

    def test_one_class_under_two_names(self, tmp_path):
        predictions = saved.per_class(tmp_path / "found", "comp4_det_val_")
        (predictions / "comp4_det_val_cat.txt").rename(predictions / "comp4_det_val_kitten.txt")
        with pytest.warns(UserWarning, match=r"\['kitten'\], and only the ground truth \['cat'\]"):
            evaluate_files(saved.voc(tmp_path / "truth"), predictions)


@pytest.mark.parametrize(
    ("side", "line", "message"),
    [
        ("found", "1 0.5 0.5 0.1 0.1", "line 3: expected .*--save-conf"),
        ("found", "1 0,5 0.5 0.1 0.1 0.9", "line 3: expected"),
        ("found", "1.5 0.5 0.5 0.1 0.1 0.9", "line 3: the class must be a whole number"),
        ("found", "1 0.5 0.5 0.1 0.1 0.9 0.7", "line 3: expected .*--save-conf"),
        ("truth", "1 0.5 0.5 0.1 0.1 0.9", "line 3: too many values"),
        ("truth", "1 0.5 nan 0.1 0.1", "line 3: the box is not finite"),
        ("truth", "1 0.5 0.5 -0.1 0.1", "line 3: .*negative side"),
        ("truth", "1 50 50 10 10", "line 3: the box is in pixels"),
    ],
)
def test_a_malformed_line_is_named(side, line, message, tmp_path):
    paths = saved.yolo(tmp_path / "truth", TARGET), saved.yolo(tmp_path / "found", PREDS)
    path = tmp_path / side / f"{STEMS[1]}.txt"
    write(path, path.read_text().splitlines()[0] + "\n\n" + line)
    refused(*paths, f"{side}.{STEMS[1]}.txt, {message}")


def test_predictions_saved_without_confidence(tmp_path):
    refused(saved.yolo(tmp_path / "truth", TARGET), saved.yolo(tmp_path / "found", TARGET), "line 1: .*--save-conf")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '[\n{"image_id": 3, "category_id": 1, "bbox": [0, 0, 9, 9]}]',
            "line 2, record 1: .*missing required field `score`",
        ),
        ('[\n\n{"image_id": 3, "category_id": 1, "bbox": [0, 9, 9], "score": 1}]', "line 3, record 1: .*length 4"),
        ('[\n{"image_id": 3,,}]', "line 2: JSON is malformed"),
        ('[{"image_id": 3, "score": NaN}]', "line 1, record 1: has NaN"),
        ('[{"image_id": 3', "line 1: .*truncated"),
        ('[{"extra": ' + "[" * 100_000, "nested more deeply"),
    ],
    ids=range(6),
)
def test_malformed_json_is_named(content, message, tmp_path):
    refused(saved.coco(tmp_path / "truth.json"), write(tmp_path / "found.json", content), message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<annotation>\n<object><name>a</name></object></annotation>", "a.xml, line 2: <bndbox/xmin> must be a number"),
        ("<annotation>\n<object>\n</annotation>", "a.xml, line 3: .*mismatched tag"),
        (
            '<!DOCTYPE a [<!ENTITY x "y"><!ENTITY z "&x;&x;">]><annotation>&z;</annotation>',
            "entity declarations are refused",
        ),
        ("<annotation>" + "<a>" * 100_000, "nested more deeply"),
        ("<svg/>", "not a Pascal VOC file"),
    ],
    ids=range(5),
)
def test_malformed_xml_is_named(content, message, tmp_path):
    refused(write(tmp_path / "truth" / "a.xml", content).parent, write(tmp_path / "found.json", "[]"), message)


def test_other_refusals(tmp_path, monkeypatch):
    truth, predictions = saved.coco(tmp_path / "truth.json"), saved.results(tmp_path / "found.json")
    refused(predictions, truth, "It comes first")
    refused(tmp_path / "absent", predictions, "does not exist")
    refused(truth, predictions, "missing required field `segmentation`", iou_type="segm")
    refused(truth, predictions, "device 'abacus' cannot be used", device="abacus")
    monkeypatch.setitem(disk.MAX_BYTES, ".json", 100)
    refused(truth, predictions, "the limit for such a file is 100")


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"size": [10**9, 10**9], "counts": "0"}, "each side must be"),
        ({"size": [4, 4], "counts": [16]}, r"has size \(4, 4\), but its image has size"),
        ([[0, 0, 1e12, 0, 5, 5]], "outline of up to"),
    ],
)
def test_enormous_masks_are_refused(segmentation, message, tmp_path):
    record = {"image_id": 1, "category_id": 1, "score": 1, "segmentation": segmentation}
    truth = write(tmp_path / "truth.json", json.dumps({"images": [{"id": 1, "height": 9, "width": 9}]}))
    refused(truth, write(tmp_path / "found.json", json.dumps([record])), f"record 1: .*{message}", iou_type="segm")


@pytest.mark.parametrize(("truth", "predictions"), [*PAIRS, ("masks", "masks")])
def test_damaged_files_give_a_figure_or_a_clear_error(truth, predictions, tmp_path):
    if truth == "masks":
        filled(*mask_scene(1, images=2, most=4), iou_type="segm").tm_to_coco(tmp_path / "m")
        paths, options = (tmp_path / "m_target.json", tmp_path / "m_preds.json"), {"iou_type": "segm"}
    else:
        paths, options = (TRUTHS[truth](tmp_path), PREDICTIONS[predictions](tmp_path)), {}
    files = sorted(path for path in tmp_path.rglob("*") if path.suffix in (".txt", ".xml", ".json", ".yaml"))
    junk = [
        b"",
        b"nan",
        b"-1",
        b"1e400",
        b"9" * 30,
        b"\xff",
        b"\0",
        b"\n",
        b'"',
        b"[]",
        b"{}",
        b"null",
        b"<",
        b" ",
        b"0",
        b"x",
    ]
    rng = random.Random(0)
    for _ in range(FUZZ_ROUNDS):
        path = rng.choice(files)
        original = path.read_bytes()
        start, end = rng.choice([match.span() for match in re.finditer(rb"[\w.]+|\W", original)])
        path.write_bytes(original[:start] + rng.choice(junk) + original[end:] * (rng.random() < 0.9))
        try:
            figure = quietly(evaluate_files, *paths, **options).scalars()["map"]
        except ValueError as error:
            assert str(tmp_path) in str(error)
        else:
            assert math.isnan(figure) or 0 <= figure <= 1
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("scene", "iou_type"), [(mask_scene, "bbox"), (mask_scene, "segm"), (keypoint_scene, "keypoints")]
)
def test_coco_files_there_and_back(scene, iou_type, tmp_path):
    preds, target = scene(7)
    metric = filled(preds, target, iou_type=iou_type, class_names=[*NAMES, "unseen"])
    metric.tm_to_coco(tmp_path / "run")
    files = tmp_path / "run_preds.json", tmp_path / "run_target.json"
    result = quietly(metric.compute)

    truth = COCO(files[1])
    assert [category["name"] for category in truth.dataset["categories"]] == [*NAMES, "unseen"]
    reference = COCOeval(truth, truth.loadRes(str(files[0])), iou_type)
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    assert [float(value) for key, value in result.items() if "class" not in key] == pytest.approx(
        reference.stats[[0, 1, 2, 3, 4, 5, 8, 9] if iou_type == "keypoints" else slice(None)], abs=1e-7
    )

    again = quietly(MeanAveragePrecision.coco_to_tm, *files, iou_type)
    assert len(again[1]) == len(target)
    assert_identical(computed(*again, box_format="xywh", iou_type=iou_type), result)
    if iou_type == "segm":
        assert all(
            torch.equal(new["masks"].bool(), old["masks"]) for new, old in zip(again[0], preds) if len(old["masks"])
        )


def test_mask_results_take_their_area_from_the_box_unless_it_is_zero(tmp_path):
    mask = {"size": [200, 200], "counts": [0, 400, 39600]}
    far = {"size": [200, 200], "counts": [39600, 400]}
    shared = {"image_id": 1, "category_id": 1}
    truth = {"images": [{"id": 1}], "annotations": [shared | {"segmentation": mask}]}
    for box, small in (([0, 0, 0, 0], 0.5), ([0, 0, 200, 200], 1)):
        found = [shared | {"segmentation": own, "bbox": box, "score": score} for own, score in ((far, 90), (mask, 80))]
        files = write(tmp_path / "truth.json", json.dumps(truth)), write(tmp_path / "found.json", json.dumps(found))
        assert evaluate_files(*files, iou_type="segm").scalars()["map_small"] == small
