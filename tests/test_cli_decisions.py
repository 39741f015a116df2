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


@pytest.mark.parametrize(
    "table", ["image_id,time\n1,day\n2,night\n", "id,file_name,time\n1,1.jpg,night\n2,2.jpg,day\n"]
)
def test_tags_where_ids_look_like_other_images_names(tmp_path, table):
    box = {"category_id": 1, "bbox": [0, 0, 9, 9]}
    images = [{"id": 1, "file_name": "2.jpg"}, {"id": 2, "file_name": "1.jpg"}]
    truth = {"images": images, "annotations": [box | {"image_id": 1}, box | {"image_id": 2}]}
    texts = {"a.json": json.dumps(truth), "b.json": json.dumps([box | {"image_id": 1, "score": 1}]), "c.csv": table}
    *paths, tags = (saved.write(tmp_path / name, text) for name, text in texts.items())
    assert evaluate_files(*paths, tags=tags, join_by="id").slices("time")["day"].image_ids.tolist() == [1]


def test_a_new_class_does_not_renumber_a_saved_baseline(tmp_path):
    rows = "image,label,xmin,ymin,xmax,ymax,score\na,cat,0,0,9,9,1\nb,dog,0,0,9,9,1\n"
    before, after = saved.write(tmp_path / "a.csv", rows), saved.write(tmp_path / "b.csv", rows + "c,bee,0,0,9,9,1\n")
    comparison = evaluate_files(after, after).compare(evaluate_files(before, before), on_common=True)
    assert comparison.left_out == {"only_in_report": ["c"]}
    assert [(row["name"], row["difference"]) for row in comparison.classes] == [("cat", 0), ("dog", 0)]


def test_normalised_boxes_of_unknown_images_are_shown_as_given(tmp_path):
    saved.write(tmp_path / "labels" / "a.txt", "0 0.25 0.75 0.25 0.125")
    saved.write(tmp_path / "found" / "a.txt", "0 0.75 0.25 0.25 0.125 0.9")
    (missed,) = diagnose_files(tmp_path / "labels", tmp_path / "found").errors("missed")
    assert missed["true_box"] == [0.125, 0.6875, 0.25, 0.125]


def test_photos_are_turned_as_their_labels_are(tmp_path):
    def gallery(photo, orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        photo.save(tmp_path / "a.png", exif=exif)
        options = "--images", tmp_path, "--gallery", tmp_path / "sheets"
        assert main(list(map(str, (tmp_path / "labels", tmp_path / "found", *options)))) == 0
        return Image.open(tmp_path / "sheets" / "worst_images.png").tobytes()

    saved.write(tmp_path / "labels" / "a.txt", "0 0.25 0.75 0.25 0.125")
    saved.write(tmp_path / "found" / "a.txt", "0 0.75 0.25 0.25 0.125 0.9")
    stale = saved.write(tmp_path / "sheets" / "duplicate_errors.png", "")
    upright = Image.linear_gradient("L").resize((100, 200))
    assert gallery(upright.rotate(90, expand=True), 6) == gallery(upright, 1)
    assert not stale.exists()


def test_nothing_is_lost_to_an_unmet_demand_or_a_missing_photo(run, files, tmp_path, capsys):
    assert main([*map(str, files), "--confidence-for", "recall=1", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["confidence_for"] is None
    assert "cannot be written" in run("--save", tmp_path / "absent" / "a.report")
    (tmp_path / "photos").mkdir()
    page = "--images", tmp_path / "photos", "--html", tmp_path / "page.html"
    run(*page)
    assert 'id="gallery"' not in (tmp_path / "page.html").read_text(encoding="utf-8")
    Image.new("RGB", (saved.WIDTH, saved.HEIGHT)).save(photo := tmp_path / "photos" / f"{saved.STEMS[5]}.jpg")
    run(*page)
    assert 'id="gallery"' in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "would be overwritten" in run("--images", photo.parent, "--gallery", photo)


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
