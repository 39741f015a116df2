"""Open Images' boxes, image labels, hierarchy, class descriptions and submissions."""

import csv
import gzip
import json
import math

import pytest

from lightning_map import diagnose_files, evaluate_files
from lightning_map.cli import main
from tests.support import saved_files as saved
from tests.support.saved_files import as_json, refused, rows, write

CAT, DOG, ANIMAL, PAW = "/m/01yrx", "/m/0bt9lr", "/m/0jbk", "/m/0paw"
HIERARCHY = {
    "LabelName": "/m/0bl9f",
    "Subcategory": [
        {"LabelName": ANIMAL, "Subcategory": [{"LabelName": CAT, "Part": [{"LabelName": PAW}]}, {"LabelName": DOG}]}
    ],
}
BOXES = (
    "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsTruncated,IsGroupOf,IsDepiction,IsInside",
    f"00a1,xclick,{CAT},1,0.1,0.3,0.5,0.9,0,0,0,0,0",
    f"00e2,activemil,{DOG},1,0,1,0,0.5,-1,-1,1,-1,-1",
)
LABELS = (
    "ImageID,Source,LabelName,Confidence",
    f"00a1,verification,{CAT},1",
    f"00e2,verification,{DOG},1",
    f"00c3,verification,{ANIMAL},0",
    "00c3,verification,/m/0sky,1",
)
#: Image, class, score, and xmin ymin xmax ymax.
FOUND = [
    ("00d4", CAT, 0.99, 0.1, 0.5, 0.3, 0.9),  # nothing is known of this image
    ("00e2", CAT, 0.95, 0.1, 0.5, 0.3, 0.9),  # nobody looked for cats here
    ("00c3", CAT, 0.9, 0.1, 0.5, 0.3, 0.9),  # false, if it is known that cats are animals
    ("00a1", CAT, 0.8, 0.1, 0.5, 0.3, 0.9),
    ("00a1", ANIMAL, 0.8, 0.1, 0.5, 0.3, 0.9),
    ("00e2", DOG, 0.7, 0.1, 0.1, 0.2, 0.2),  # these two lie in the group, and are one hit
    ("00e2", DOG, 0.6, 0.5, 0.1, 0.6, 0.2),
]
WITH_HIERARCHY = {CAT: 0.5, DOG: 1, ANIMAL: 0.5}


@pytest.fixture
def files(tmp_path):
    found = (",".join(map(str, row)) for row in FOUND)
    return {
        "truth": rows(tmp_path / "boxes.csv", *BOXES),
        "predictions": rows(tmp_path / "found.csv", "ImageID,LabelName,Score,XMin,YMin,XMax,YMax", *found),
        "image_labels": rows(tmp_path / "labels.csv", *LABELS),
        "class_hierarchy": as_json(tmp_path / "hierarchy.json", HIERARCHY),
    }


def ap_by_name(report):
    values = zip(report.class_names, report.average_precision[:, 0].tolist())
    return {name: ap for name, ap in values if not math.isnan(ap)}


def submission(path, found):
    cells = {"00f5": []}
    for image, *box in found:
        cells.setdefault(image, []).extend(box)
    return rows(path, "ImageId,PredictionString", *(f"{key},{' '.join(map(str, own))} " for key, own in cells.items()))


def test_labels_and_hierarchy_decide_what_counts(files):
    report = evaluate_files(**files)
    assert report.protocol == "openimages"
    assert ap_by_name(report) == WITH_HIERARCHY
    assert ap_by_name(evaluate_files(**files | {"class_hierarchy": None})) == {CAT: 1, DOG: 1}


@pytest.mark.parametrize("hierarchy", [HIERARCHY, {CAT: ANIMAL, DOG: [ANIMAL]}])
def test_the_hierarchy_as_a_mapping_or_its_file(files, hierarchy, tmp_path):
    for given in (hierarchy, as_json(tmp_path / "own.json", hierarchy)):
        assert ap_by_name(evaluate_files(**files | {"class_hierarchy": given})) == WITH_HIERARCHY


def test_an_ancestor_that_is_never_predicted_scores_zero(files):
    submission(files["predictions"], [row for row in FOUND if row[1] != ANIMAL])
    assert ap_by_name(evaluate_files(**files)) == WITH_HIERARCHY | {ANIMAL: 0}


@pytest.mark.filterwarnings("ignore")
def test_only_a_table_with_groups_or_the_options_choose_the_protocol(files):
    truth, predictions = files["truth"], files["predictions"]
    assert evaluate_files(truth, predictions).protocol == "openimages"
    assert evaluate_files(truth, predictions, protocol="coco").protocol == "coco"
    write(truth, truth.read_text().replace("IsGroupOf", "Other"))
    assert evaluate_files(truth, predictions).protocol == "coco"
    assert evaluate_files(truth, predictions, image_labels=files["image_labels"]).protocol == "openimages"


def test_boxes_without_image_labels_give_one_warning(files):
    with pytest.warns(UserWarning, match="--image-labels") as caught:
        evaluate_files(files["truth"], files["predictions"])
    assert len(caught) == 1


def test_a_submission(files):
    # The first row is longer than Python's CSV reader allows a cell to be.
    submission(files["predictions"], [FOUND[0]] * 5000 + FOUND)
    report = evaluate_files(**files)
    assert ap_by_name(report) == WITH_HIERARCHY
    assert "00f5" in report.image_ids


@pytest.mark.filterwarnings("ignore")
def test_a_submission_without_boxes(files):
    rows(files["predictions"], "ImageId,PredictionString", "00a1,")
    assert evaluate_files(**files).scalars()["map"] == 0


@pytest.mark.parametrize("cell", [f"{CAT} 0.9 0.1 0.5 0.3", f"{CAT} high 0.1 0.5 0.3 0.9"])
def test_a_bad_submission_names_its_image(files, cell):
    rows(files["predictions"], "ImageId,PredictionString", f"00e2,{DOG} 1 0 0 1 1", f"00a1,{cell}")
    refused(**files, message="image '00a1': its PredictionString must repeat")


@pytest.mark.parametrize("header", [[], ["LabelName,DisplayName"]])
def test_class_descriptions(files, header, tmp_path):
    names = rows(tmp_path / "names.csv", *header, f"{CAT},Pet", f"{DOG},Pet", f'{ANIMAL},"Animal, any"', "/m/0x,Pet")
    expected = {f"Pet ({CAT})": 0.5, f"Pet ({DOG})": 1, "Animal, any": 0.5}
    assert ap_by_name(evaluate_files(**files, names=names)) == expected


def test_classes_without_a_description_are_mentioned(files, tmp_path):
    with pytest.warns(UserWarning, match=r"2 class\(es\), such as '/m/0bt9lr', keep their ids"):
        report = evaluate_files(**files, names=rows(tmp_path / "names.csv", f"{CAT},Cat", f"Dog,{DOG}"))
    assert ap_by_name(report).keys() == {"Cat", DOG, ANIMAL}


def test_descriptions_join_a_model_that_has_words_for_classes(files, tmp_path):
    words = {CAT: "Cat", DOG: "Dog", ANIMAL: "Animal"}
    names = rows(tmp_path / "names.csv", *map(",".join, words.items()))
    submission(files["predictions"], [(image, words[name], *rest) for image, name, *rest in FOUND])
    assert ap_by_name(evaluate_files(**files, names=names)) == {words[key]: ap for key, ap in WITH_HIERARCHY.items()}


def test_files_as_a_spreadsheet_saves_them(files, tmp_path):
    submission(files["predictions"], FOUND)
    for key in ("truth", "predictions", "image_labels"):
        header, *lines = files[key].read_text().replace(",", "\t").splitlines()
        files[key].write_text("\r\n".join(["Export", "", header.upper(), *lines[::-1], "", "\t"]), encoding="utf-8-sig")
    packed = tmp_path / "hierarchy.json.gz"
    packed.write_bytes(gzip.compress(json.dumps(HIERARCHY).encode("utf-16")))
    assert ap_by_name(evaluate_files(**files | {"class_hierarchy": packed})) == WITH_HIERARCHY


def test_an_image_list_applies_to_the_labels_too(files, tmp_path):
    report = evaluate_files(**files, image_list=rows(tmp_path / "list.txt", "00a1", "00c3"))
    assert ap_by_name(report) == {CAT: 0.5, ANIMAL: 1}


def test_coco_files_with_a_hierarchy_and_numbered_labels(tmp_path):
    truth, predictions = saved.coco(tmp_path / "truth.json"), saved.results(tmp_path / "found.json")
    labels = rows(tmp_path / "labels.csv", "image_id,category_id,confidence", "5,1,0", "999,1,0")
    report = evaluate_files(truth, predictions, class_hierarchy={"cat": "animal"}, image_labels=labels)
    assert len(report.image_ids) == len(saved.STEMS)
    counts = dict(zip(report.class_names, report.instances.tolist()))
    assert counts["animal"] == counts["cat"] == 7


def test_expanded_boxes_are_noticed(files):
    rows(files["truth"], *BOXES, BOXES[1].replace(CAT, ANIMAL), BOXES[2].replace(DOG, ANIMAL))
    with pytest.warns(UserWarning, match="already repeats its boxes"):
        evaluate_files(**files)


@pytest.mark.parametrize(
    ("key", "lines", "message"),
    [
        ("image_labels", [*LABELS, f"00a1,machine,{DOG},0.7"], "line 6: the confidence must be 1 or 0"),
        ("image_labels", [*LABELS, f",machine,{DOG},1"], "line 6: names no image"),
        ("image_labels", [*LABELS, "00a1,machine,,1"], "line 6: has no class"),
        ("image_labels", ["ImageID,LabelName", f"00a1,{CAT}"], "no column for the Confidence"),
        ("image_labels", [LABELS[0], f"other,x,{CAT},1"], "no image in common"),
        ("image_labels", [LABELS[0], "00a1,x,Cat,1"], "no class in common"),
        ("image_labels", BOXES, "has boxes"),
        ("truth", LABELS, "give those as --image-labels"),
        ("truth", ["ImageId,PredictionString", "00a1,"], "the ground truth comes first"),
        ("class_hierarchy", ['{"Cat": "Animal"}'], "hierarchy.json: has no class in common"),
        ("class_hierarchy", ['{"LabelName": "a", "Subcategory": [{}]}'], "hierarchy.json: .*LabelName"),
        ("class_hierarchy", ["{", "nothing"], "hierarchy.json, line 2"),
    ],
)
def test_bad_files(files, key, lines, message):
    rows(files[key], *lines)
    refused(**files, message=message)


def test_the_diagnosis(files):
    assert {row["image_id"] for row in diagnose_files(**files).errors()} == {"00c3", "00e2"}


@pytest.mark.parametrize("variant", ["challenge", "challenge_without_hierarchy"])
@pytest.mark.parametrize("as_submission", [False, True])
def test_the_reference_figures(data, variant, as_submission, tmp_path, capsys):
    folder = data / "openimages-sim"
    expected, predictions = json.loads((folder / "expected.json").read_text())[variant], folder / "predictions.csv"
    if as_submission:
        keys = ("ImageID", "LabelName", "Score", "XMin", "YMin", "XMax", "YMax")
        found = [[row[key] for key in keys] for row in csv.DictReader(predictions.read_text().splitlines())]
        predictions = submission(tmp_path / "submission.csv", found)
    arguments = [folder / "boxes.csv", predictions, "--image-labels", folder / "labels.csv", "--json"]
    arguments += ["--class-hierarchy", folder / "hierarchy.json"] * (variant == "challenge")
    assert main(list(map(str, arguments))) == 0
    output, errors = capsys.readouterr()
    result = json.loads(output)
    assert not errors
    assert result["summary"]["map"] == pytest.approx(expected["map"], abs=1e-6)
    ap = {row["name"]: row["ap"] for row in result["classes"] if row["ap"] is not None}
    assert ap == pytest.approx({name: value for name, value in expected["ap"].items() if value is not None}, abs=1e-6)
