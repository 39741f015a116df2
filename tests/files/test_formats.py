"""Tables, labelling tools, JSON as programs write it, encodings, and the images beside them."""

import base64
import gzip
import json
import math
import re
import struct
import zlib

import pytest
from PIL import Image

from lightning_map import evaluate_files
from lightning_map.files import disk
from lightning_map.files.pictures import image_size
from lightning_map.files.tables import read_table
from lightning_map.saved import SavedRun
from tests.support import saved_files as saved
from tests.support.saved_files import PREDS, STEMS, TARGET, assert_expected, edit_json, refused, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SPREADSHEET_HABITS = {
    "semicolons and decimal commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";")),
    "tabs": lambda text: text.replace(",", "\t"),
    "titles": lambda text: "sep=,\nBoxes, second round\n\n" + text,
    "empty cells": lambda text: text.replace("\n", ",\n") + ",,,,,,,\n,,\n",
    "quotes and spaces": lambda text: re.sub(r"[^,\n]+", r' "\g<0>"', text),
    "capitals": lambda text: text.replace("image_path", "Image Path").replace("xmin", "XMin"),
}


@pytest.fixture
def coco(tmp_path):
    return saved.coco(tmp_path / "truth.json"), saved.results(tmp_path / "found.json")


@pytest.mark.parametrize("habit", SPREADSHEET_HABITS)
def test_tables_as_spreadsheets_save_them(habit, tmp_path):
    paths = saved.table(tmp_path / "truth.csv", TARGET), saved.table(tmp_path / "found.csv", PREDS)
    assert_expected(*(write(path, SPREADSHEET_HABITS[habit](path.read_text(encoding="utf-8"))) for path in paths))


def test_a_normalised_table(coco, tmp_path):
    def normalise(box):
        return [box[0] / saved.WIDTH, box[2] / saved.WIDTH, box[1] / saved.HEIGHT, box[3] / saved.HEIGHT]

    header = "ImageID,XMin,XMax,YMin,YMax,LabelName,Score"
    assert_expected(coco[0], saved.table(tmp_path / "found.csv", PREDS, header, normalise))


@pytest.mark.parametrize("is_of_image", [True, False])
def test_width_and_height_beside_corners(is_of_image, tmp_path):
    def with_sides(box):
        return [*box, *((saved.WIDTH, saved.HEIGHT) if is_of_image else saved.xywh(box)[2:])]

    truth = saved.table(tmp_path / "truth.csv", TARGET, "filename,xmin,ymin,xmax,ymax,width,height,class", with_sides)
    found, names = saved.yolo(tmp_path / "found", PREDS[:2]), write(tmp_path / "list.txt", "\n".join(saved.NAMES))
    options = {"names": names, "image_list": write(tmp_path / "two.txt", "\n".join(STEMS[:2]))}
    if is_of_image:
        expected = evaluate_files(saved.voc(tmp_path / "voc"), found, **options).scalars()["map"]
        assert evaluate_files(truth, found, **options).scalars()["map"] == expected
    else:
        refused(truth, found, "size of image '000003' is unknown", **options)


def test_a_row_for_an_image_without_objects(tmp_path):
    truth = saved.table(tmp_path / "truth.csv", TARGET)
    write(truth, truth.read_text(encoding="utf-8") + f"{STEMS[2]}.jpg,,,,,\nbare.jpg,0,0,0,0,cat\n")
    assert_expected(truth, saved.table(tmp_path / "found.csv", PREDS))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("000003,0,0,9,nine,cat,1", "'ymax' must be a number"),
        ("000003,0,0,9,,cat,1", "a coordinate is missing"),
        ("000003,0,0,9,9,cat,", "the confidence is missing"),
        ("000003,0,0,9,9,,1", "has no class"),
        ("000003,0,0,9,9,cat,0,5", "has 8 cells"),
    ],
)
def test_a_malformed_row_is_named(row, message, coco, tmp_path):
    table = f"image,xmin,ymin,xmax,ymax,label,score\n000003,0,0,9,9,cat,1\n\n{row}"
    refused(coco[0], write(tmp_path / "found.csv", table), f"found.csv, line 4: {message}")


def test_any_table_by_column(tmp_path):
    path = tmp_path / "tags.csv"
    path.write_bytes('Tags;;\r\nimage;place;\r\n007; "café; bar";\r\n;;\r\n8\r\n'.encode("cp1252"))
    assert read_table(path) == {"image": ["007", "8"], "place": ["café; bar", ""]}
    assert read_table(write(path, "place\ncafe\u0301")) == {"place": ["café"]}
    with pytest.raises(ValueError, match="column name twice"):
        read_table(write(path, "a,a\n1,2"))


def test_cvat_tracks_and_rotated_boxes(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="0" ytl="40" xbr="100" ybr="60" rotation="90"/>'
    shapes = box.format(3, 0) + box.format(4, 1) + '<points frame="3" points="1,1"/>'
    truth = write(tmp_path / "a.xml", f'<annotations><track label="cat">{shapes}</track></annotations>')
    found = write(tmp_path / "found" / "frame_000003.txt", "cat 0.9 40 0 60 100").parent
    with pytest.warns(UserWarning, match="1 shape.*enclose nothing"):
        assert evaluate_files(truth, found).scalars()["map"] == 1


def test_labelme_polygons_as_masks(tmp_path):
    truth = saved.labelme(tmp_path / "truth")
    found = saved.yolo_task(tmp_path / "found", PREDS, "segment")
    report = evaluate_files(truth, found, iou_type="segm", names=write(tmp_path / "list.txt", "\n".join(saved.NAMES)))
    assert report.scalars()["map"] == pytest.approx(saved.expected()["map"])


def test_the_top_folder_of_a_voc_export(tmp_path):
    saved.voc(tmp_path / "export" / "Annotations")
    write(tmp_path / "export" / "ImageSets" / "Main" / "default.txt", "\n".join(STEMS))
    write(tmp_path / "export" / "labelmap.txt", "background:0,0,0::")
    assert_expected(tmp_path / "export", saved.text(tmp_path / "found", PREDS))


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["annotations"][0].update(segmentation=math.nan, area=math.nan),
        lambda content: content["images"].append(content["images"][0]),
        lambda content: content["annotations"][0].update(image_id="3"),
    ],
    ids=["NaN", "an image twice", "an id as text"],
)
def test_what_pycocotools_reads(change, coco):
    assert_expected(edit_json(coco[0], change), coco[1])


def test_an_annotation_of_an_unlisted_image(coco):
    edit_json(coco[0], lambda content: content["annotations"].append(content["annotations"][0] | {"image_id": 99}))
    with pytest.warns(UserWarning, match="1 annotation.*left out.*record 29"):
        assert_expected(*coco)


def test_two_images_with_one_id(coco):
    edit_json(coco[0], lambda content: content["images"].append({"id": 3, "file_name": "other.jpg"}))
    refused(*coco, "id 3 more than once, with different files")


def test_one_file_name_in_several_folders(coco):
    edit_json(coco[0], lambda content: [own.update(file_name=f"{own['id']}/1.jpg") for own in content["images"]])
    edit_json(coco[1], lambda records: [own.update(file_name=f"D:\\{own['image_id']}\\1.jpg") for own in records])
    assert_expected(*coco)


@pytest.mark.parametrize("name", ["found.jsonl", "lines.json", "found.jsonl.gz"])
def test_json_lines_and_gzip(name, coco, tmp_path):
    data = "\r\n\n".join(map(json.dumps, json.loads(coco[1].read_text()))).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert_expected(coco[0], tmp_path / name)


def test_a_list_that_is_called_json_lines(coco, tmp_path):
    assert_expected(coco[0], coco[1].rename(tmp_path / "found.jsonl"))


def test_bad_gzip(coco, tmp_path):
    path = tmp_path / "found.json.gz"
    path.write_bytes(gzip.compress(b" " * (17 << 20)))
    refused(coco[0], path, "unpacks to more than its limit")
    path.write_bytes(gzip.compress(b"[]")[:-4])
    refused(coco[0], path, "cannot be unpacked")


def test_a_long_read_shows_progress_on_a_terminal(coco, capsys, monkeypatch):
    monkeypatch.setattr(disk, "_LONG_READ", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert_expected(*coco)
    assert "Reading found.json" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "declared", "encoding"), [("猫", "GB2312", "utf-16"), ("vélo", "utf-8", "cp1252")])
def test_encodings(name, declared, encoding, tmp_path):
    box = "<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    xml = (
        f'<?xml version="1.0" encoding="{declared}"?><annotation><object><name>{name}</name>{box}</object></annotation>'
    )
    (tmp_path / "a.xml").write_text(xml, encoding=declared)
    (tmp_path / "a.txt").write_text(f"{name} 0.9 0 0 9 9", encoding=encoding)
    report = evaluate_files(tmp_path / "a.xml", tmp_path / "a.txt")
    assert (list(report.class_names), report.scalars()["map"]) == ([name], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Car 0.00 0 -1.2 119 20 180 99 1.5 1.6 3.9 2.0 1.7 20.0 -1.1", "KITTI"),
        ("a.txt", "115,136,50,82,1,1,0,0", "VisDrone"),
        ("a.json", '[{"id": 1, "annotations": [{"result": []}], "data": {}}]', "Label Studio"),
        ("a.json", '{"frames": []}', "not a COCO file"),
        ("a.csv", "a,b\n1,2", "no header with columns such as xmin"),
        ("a.parquet", "", "no known format"),
    ],
)
def test_a_format_that_is_not_read(name, content, message, coco, tmp_path):
    refused(write(tmp_path / name, content), coco[1], f"{message}.*The formats that are read are COCO")


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "avif"])
def test_exif_rotation(suffix, tmp_path):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow has no {suffix}")
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (32, 16)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert image_size(tmp_path / f"a.{suffix}") == (32, 16)


def test_the_size_of_a_heif_image(tmp_path):
    black = (  # the library that reads this format cannot write it
        "AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAU9tZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAACJpbG9j"
        "AAAAAERAAAEAAQAAAAABcwABAAAAAAAAABUAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAAAA5waXRtAAAAAAABAAAAz2lw"
        "cnAAAACwaXBjbwAAAHNodmNDAQQIAAAAn/gAAAAAHvAA/Pz4+AAADwNgAAEAF0ABDAH//wQIAAADAJ/4AAADAAAeugJAYQABACdCAQEECAAA"
        "AwCf+AAAAwAAHsBAgQWW6kkprmwIAAADAMgAAAMACEBiAAEAB0QBwXKwIkAAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAgAAA"
        "AEAAAAAOcGl4aQAAAAABCAAAABdpcG1hAAAAAAAAAAEAAQSBAgMEAAAAHW1kYXQAAAARKAGuJ8P0Kf//3XHZf2iMmfA="
    )
    (tmp_path / "a.heif").write_bytes(base64.b64decode(black))
    assert image_size(tmp_path / "a.heif") == (64, 128)


def test_a_table_without_rows(coco, tmp_path):
    found = write(tmp_path / "found.csv", "image,xmin,ymin,xmax,ymax,label,score")
    assert evaluate_files(coco[0], found).scalars()["map"] == 0


def test_the_size_of_an_enormous_image(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 14_000, 14_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert image_size(path) == (14_000, 14_000)


def test_fields_and_files_of_the_images(coco, tmp_path):
    edit_json(coco[0], lambda content: content["images"][-1].update(weather="rain", tags=["a"]))
    beside, given = write(tmp_path / "val" / "000003.jpg", ""), write(tmp_path / "photos" / "day" / "000004.png", "")
    loaded = SavedRun(coco[0], [coco[1]]).loaded
    assert loaded.image_paths == {3: beside}
    assert SavedRun(coco[0], [coco[1]], images=tmp_path / "photos").loaded.image_paths == {4: given}
    config = saved.yolo_data_set(tmp_path / "set")
    loaded = SavedRun(config, [saved.yolo(tmp_path / "found", PREDS)]).loaded
    assert loaded.image_paths == {stem: config.parent / "images" / "val" / f"{stem}.JPG" for stem in STEMS}
