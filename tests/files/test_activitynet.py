"""ActivityNet's JSON."""

import gzip
import json

import pytest

from lightning_map import diagnose_files, evaluate_files
from tests.support import saved_files as saved
from tests.support.saved_files import as_json, edit_json, refused, rows, write


def video(subset, *segments):
    annotations = [{"label": label, "segment": [start, end]} for label, start, end in segments]
    return {"subset": subset, "duration": 60.5, "annotations": annotations}


def found(label, start, end, score):
    return {"label": label, "segment": [start, end], "score": score}


DATABASE = {
    "aB": video("validation", ("Long jump", 0, 10)),
    "Ab": video("validation", ("Diving", 20, 30)),
    "seen": video("training", ("Diving", 0, 10)),
    "hidden": video("testing"),
}
#: IoUs of 0.72 and 1: Long jump passes five of the ten thresholds.
RESULTS = {"aB": [found("Long jump", 0, 7.2, 0.9)], "Ab": [found("Diving", 20, 30, 0.8)]}
SEEN = {"seen": [found("Diving", 0, 10, 0.95)]}


@pytest.fixture
def truth(tmp_path):
    return as_json(tmp_path / "truth.json", {"version": "1.3", "taxonomy": [], "database": DATABASE})


@pytest.fixture
def results(tmp_path):
    return lambda videos=RESULTS: as_json(tmp_path / "found.json", {"results": videos, "external_data": {}})


def mean_ap(*paths, **options):
    return pytest.approx(evaluate_files(*paths, **options).scalars()["map"])


def test_the_file_chooses_its_protocol(truth, results):
    report = evaluate_files(truth, results())
    assert (report.protocol, list(report.image_ids)) == ("activitynet", ["Ab", "aB"])
    assert report.scalars()["map"] == pytest.approx(0.75)
    assert list(report.slices("duration")) == [60.5]
    assert mean_ap(truth, results(), iou_thresholds=[0.3, 0.7]) == 1


def test_the_predictions_choose_the_subset(truth, results):
    assert list(evaluate_files(truth, results(SEEN)).image_ids) == ["seen"]
    assert mean_ap(truth, results({"Ab": RESULTS["Ab"]})) == 0.5  # the subset's other video counts too
    refused(truth, results(RESULTS | SEEN), r"subsets \['training', 'validation'\] to use; give --split")
    refused(truth, results({}), "give --split")
    refused(truth, results({"hidden": []}), "no annotations in the subset 'testing'")
    refused(truth, results({"v_aB": []}), "no image in common")


@pytest.mark.parametrize("split", ["validation", "val", "Validation"])
def test_a_stated_subset(truth, results, split):
    assert mean_ap(truth, results(), split=split) == 0.75
    assert mean_ap(truth, results({}), split=split) == 0


def test_a_wrong_subset(truth, results):
    refused(truth, results(), "has no subset 'dev'; its subsets are", split="dev")
    refused(truth, results(), r"no video of the subset 'training', but of \['validation'\]", split="train")


@pytest.mark.parametrize("name", ["seen", "unknown", "AB"])
def test_other_videos_are_false_positives_unless_left_out(truth, results, name, tmp_path):
    predictions = results(RESULTS | {name: SEEN["seen"]})
    with pytest.warns(UserWarning, match=f"such as '{name}', are not in the ground truth's subset"):
        assert mean_ap(truth, predictions, split="val") == 0.5
    assert mean_ap(truth, predictions, split="val", image_list=rows(tmp_path / "list.txt", "aB", "Ab")) == 0.75


def test_files_as_other_tools_write_them(results, tmp_path):
    database = {
        name: {"annotations": [own | {"segment": list(map(str, own["segment"]))} for own in entry["annotations"]]}
        for name, entry in DATABASE.items()
        if name in RESULTS
    }
    database["aB"]["fps"] = float("nan")
    text = json.dumps({"database": database}, indent="\t").replace("\n", "\r\n")
    (tmp_path / "truth.json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert mean_ap(tmp_path / "truth.json.gz", results()) == 0.75
    assert mean_ap(write(tmp_path / "truth.txt", text), results(), truth_format="activitynet") == 0.75


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"label": "Diving", "segment": [1, 2]}, "missing required field `score`"),
        ({"label": "Diving", "segment": [1, 2, 3], "score": 1}, "length 2"),
        (found("Diving", 1, float("nan"), 1), "has NaN or Infinity"),
    ],
)
def test_a_bad_result_names_its_video(truth, results, record, message):
    refused(truth, results(RESULTS | {"Ab": [record]}), f"found.json, video 'Ab': .*{message}")


def test_a_segment_that_ends_before_it_starts(truth, results):
    edit_json(truth, lambda content: content["database"].update(seen=video("training", ("a", 1, 2), ("a", 5, 4))))
    refused(truth, results(SEEN), "video 'seen', segment 2: must be a start and a later end")
    assert mean_ap(truth, results()) == 0.75


def test_sides_that_do_not_belong_together(truth, results, tmp_path):
    refused(results(), truth, "has no 'database'")
    refused(truth, saved.results(tmp_path / "coco.json"), "has no 'results'")
    refused(truth, saved.table(tmp_path / "found.csv", saved.PREDS), "must be ActivityNet's JSON")
    refused(saved.coco(tmp_path / "coco.json"), results(), "has ActivityNet's segments in time")


def test_the_diagnosis(truth, results):
    (error,) = diagnose_files(truth, results(RESULTS | {"aB": [*RESULTS["aB"], found("Diving", 40, 50, 1)]})).errors()
    assert (error["image_id"], list(error["box"])) == ("aB", [40, 50])


@pytest.mark.parametrize("name", ["thumos", "activitynet"])
def test_the_reference_figures(data, name):
    expected = json.loads((data / "thumos" / "expected.json").read_text())[name]
    options = {"iou_thresholds": expected["thresholds"]} if name == "thumos" else {}
    report = evaluate_files(data / "thumos" / "gt.json", data / "thumos" / "dt.json", **options)
    assert report.scalars()["map"] == pytest.approx(expected["average_map"], abs=1e-6)
    for label, ap in zip(report.class_names, report.average_precision.tolist(), strict=True):
        assert ap == pytest.approx(expected["ap"][label], abs=1e-6)
