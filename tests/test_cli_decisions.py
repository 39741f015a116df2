"""The command's options that go beyond the mAP give what the same calls give in Python."""

import json

import pytest
from PIL import Image

from lightning_map import Report, diagnose_files, evaluate_files
from lightning_map.cli import main
from tests.support import saved_files as saved
from tests.support.scenes import filled


@pytest.fixture
def files(tmp_path):
    truth = saved.coco(tmp_path / "truth.json")
    data = json.loads(truth.read_text(encoding="utf-8"))
    for entry in data["images"]:
        entry["weather"] = ["rain", "sun"][entry["id"] % 2]
    return saved.write(truth, json.dumps(data)), saved.results(tmp_path / "found.json")


@pytest.fixture
def run(capsys, files):
    def run_command(*options):
        status = main(list(map(str, (*files, *options))))
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) if "--json" in options else output

    return run_command


def map_of(images):
    return filled(saved.PREDS[images], saved.TARGET[images]).report().scalars()["map"]


def test_slices_by_a_field_of_the_images(run):
    rain, sun = run("--slices", "weather", "--json")["slices"]["weather"]["slices"]
    assert (rain["value"], rain["summary"]["map"]) == ("rain", pytest.approx(map_of(slice(1, None, 2))))
    assert (sun["value"], sun["summary"]["map"]) == ("sun", pytest.approx(map_of(slice(0, None, 2))))
    assert "Slices by weather" in run("--slices", "weather")
    assert "'weather'" in run("--slices", "wether")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,camera\n", "{stem}.jpg,{camera}\n"),
        ("\ufeffcamera;File_Name\r\n\r\n", "{camera};val/{stem}.JPG\r\n"),
        ("photo\tcamera\n", "{stem}\t{camera}\n"),
    ],
)
def test_slices_by_a_table(files, tmp_path, header, row):
    rows = [row.format(stem=stem, camera=9 if index < 3 else 10) for index, stem in enumerate(saved.STEMS)]
    (tmp_path / "tags.csv").write_bytes((header + "".join(reversed(rows))).encode())
    slices = evaluate_files(*files, tags=tmp_path / "tags.csv").slices("camera")
    assert list(slices) == [9, 10]
    assert slices[9].scalars()["map"] == pytest.approx(map_of(slice(3)))


def test_bad_tables_of_tags(run, files, tmp_path):
    def problem(text):
        return run("--tags", saved.write(tmp_path / "tags.csv", text))

    assert "names none of the images" in problem("image,camera\nother.jpg,1\n")
    assert "two rows with different tags" in problem("image,camera\n000003.jpg,1\n000003.jpg,2\n")
    assert "needs a column of tags" in problem("image\n000003.jpg\n")
    with pytest.warns(UserWarning, match="7 image.* have no row"):
        report = evaluate_files(*files, tags=saved.write(tmp_path / "tags.csv", "image,camera\n000003.jpg,a\n"))
    assert list(report.slices("camera")) == ["a", None]


def test_thresholds_calibration_and_mistakes(run, files):
    options = "--confidence-for", "recall=0.5", "--label", "cat", "--calibration", "--lrp", "--errors", 3
    answers, report = run(*options, "--suspect-labels", "--json"), evaluate_files(*files)
    assert answers["confidence_for"] == report.confidence_for(recall=0.5, label="cat")
    assert answers["calibration"] == report.calibration().to_dict()
    assert answers["lrp"] == report.lrp().to_dict()
    assert answers["errors"] == diagnose_files(*files).errors(count=3)
    assert answers["suspect_labels"] == diagnose_files(*files).suspect_labels()
    text = run(*options, "--suspect-labels")
    assert all(words in text for words in (repr(answers["confidence_for"]), "ECE", "oLRP", "costliest", "contradicts"))
    assert "No confidence threshold gives recall=1" in run("--confidence-for", "recall=1")
    assert run("--confidence-for", "false-positives-per-image=1", "--json")["confidence_for"] > 0


def test_comparing_with_a_saved_report(run, tmp_path):
    run("--save", tmp_path / "all.pt")
    assert Report.load(tmp_path / "all.pt").slices("weather").keys() == {"rain", "sun"}
    assert run("--compare", tmp_path / "all.pt", "--json")["comparison"]["difference"]["value"] == 0
    fewer = "--image-list", saved.write(tmp_path / "list.txt", "\n".join(saved.STEMS[:6]))
    assert "--on-common" in run(*fewer, "--compare", tmp_path / "all.pt")
    assert run(*fewer, "--compare", tmp_path / "all.pt", "--on-common", "--json")["comparison"]["images"] == 6
    assert "would be overwritten" in run("--compare", tmp_path / "all.pt", "--save", tmp_path / "all.pt")
    assert "would be overwritten" in run("--html", tmp_path / "out", "--save", tmp_path / "out")


def test_the_page_and_the_gallery(run, tmp_path):
    assert "--images" in run("--gallery", tmp_path / "errors.png")
    (tmp_path / "photos").mkdir()
    for stem in saved.STEMS:
        Image.new("RGB", (saved.WIDTH, saved.HEIGHT), "grey").save(tmp_path / "photos" / f"{stem}.jpg")
    run("--images", tmp_path / "photos", "--html", tmp_path / "page.html", "--gallery", tmp_path / "errors.png")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(words in page for words in ('id="gallery"', "Slices by weather", "traffic light"))
    assert Image.open(tmp_path / "errors.png").height > 300
