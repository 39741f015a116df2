"""The gallery: where it finds the photos, what it shows, and that any number of ranks gives the same."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_map import Field, Geometry, MeanAveragePrecision, diagnose_files
from lightning_map.results.drawing import FALSE_NEGATIVE, FALSE_POSITIVE
from lightning_map.results.photos import photo_reader
from tests.support.ranks import as_ranks
from tests.support.scenes import filled, image, keypoint_scene, mask_scene, quietly, rotated_scene, tied_scene

BLUE = (0, 0, 200)
PHOTO = Image.new("RGB", (160, 120), BLUE)
SCENES = {
    "boxes": (tied_scene, {}),
    "masks": (mask_scene, {"iou_type": "segm"}),
    "keypoints": (keypoint_scene, {"iou_type": "keypoints"}),
    "rotated": (rotated_scene, {"box_format": "cxcywhr"}),
}


def loosely_found():
    return filled([image([[40, 20, 80, 60]], scores=[0.9])], [image([[20, 20, 60, 60]], image_id=139)]).diagnose()


def test_a_crop_shows_the_detection_beside_its_ground_truth():
    asked = []
    sheets = loosely_found().gallery(lambda image_id: asked.append(image_id) or PHOTO).sheets
    assert (list(sheets), asked) == (["Localization errors", "Suspect labels", "Worst images"], [139])
    row = np.asarray(sheets["Localization errors"])[180]
    yellow, red = (np.flatnonzero((row == colour).all(1)) for colour in (FALSE_NEGATIVE, FALSE_POSITIVE))
    assert yellow.min() < red.min() < yellow.max() < red.max()
    assert tuple(row[128]) == BLUE


def test_it_is_saved_and_shown(tmp_path):
    gallery = loosely_found().gallery({139: PHOTO}, worst=0)
    gallery.save(tmp_path / "all.png")
    with Image.open(tmp_path / "all.png") as saved:
        assert saved.height == sum(sheet.height for sheet in gallery.sheets.values())
    gallery.save(tmp_path / "each")
    assert {path.name for path in (tmp_path / "each").iterdir()} == {"localization_errors.png", "suspect_labels.png"}
    assert gallery._repr_html_().count("<img") == 2


@pytest.mark.parametrize("name", SCENES)
def test_any_number_of_ranks_gives_the_same(name, device):
    scene, arguments = SCENES[name]
    preds, target = scene(1)
    target = [item | {"image_id": 50 - index} for index, item in enumerate(target)]

    def shown(diagnosis):
        sheets = diagnosis.gallery(lambda _: PHOTO, count=2, worst=1).sheets
        return (
            diagnosis.errors(count=None),
            diagnosis.suspect_labels(None),
            [sheet.tobytes() for sheet in sheets.values()],
        )

    shards = [
        filled(preds[part], target[part], device, **arguments) for part in (slice(0), slice(0, 6, 2), slice(1, 6, 2))
    ]
    alone = shown(quietly(filled(preds, target, device, **arguments).diagnose))
    assert all(alone)
    assert shown(quietly(as_ranks, MeanAveragePrecision.diagnose, shards)) == alone


@pytest.mark.parametrize(
    ("file", "image_id"),
    [
        ("000000000139.jpg", 139),
        ("000000000139.JPEG", "139"),
        ("COCO_val2014_000000000139.png", 139),
        ("night/Frame.1.BMP", "frame.1"),
        ("night/a.png", "/elsewhere/night/a.jpg"),
        ("night/1.png", "night/1.png"),
    ],
)
def test_a_folder_is_searched_by_id(tmp_path, file, image_id):
    (tmp_path / "night").mkdir()
    PHOTO.save(tmp_path / file)
    Image.new("RGB", (1, 1)).save(tmp_path / "1.png")
    (tmp_path / "139.txt").touch()
    assert photo_reader(tmp_path)(image_id).size == PHOTO.size


def test_a_data_set_is_searched_by_index_or_by_id():
    photos = [torch.zeros(3, 9, width) for width in (10, 11, 12)]
    with_ids = [(photo, {"image_id": torch.tensor([own])}) for photo, own in zip(photos, (2, 70, 0))]
    listed = type("Listed", (list,), {"ids": (2, 70, 0)})(photos)
    assert photo_reader([{"image": photo} for photo in photos])(2).width == 12
    for samples in (with_ids, listed):
        read = photo_reader(samples)
        assert [read(image_id).width for image_id in (70, 2, 0)] == [11, 10, 12]


def test_photos_that_cannot_be_found_are_named(tmp_path):
    diagnosis = loosely_found()
    for images, error, message in [
        (tmp_path / "none", FileNotFoundError, "not a folder"),
        (tmp_path, FileNotFoundError, "image id 139"),
        ([PHOTO], ValueError, "no sample with the image id 139"),
        (SimpleNamespace(dataset=[]), TypeError, "the loader's `dataset`"),
    ]:
        with pytest.raises(error, match=message):
            diagnosis.gallery(images)
    for name in ("left_139.png", "right_139.png"):
        PHOTO.save(tmp_path / name)
    with pytest.raises(ValueError, match="could mean"):
        diagnosis.gallery(tmp_path)


def test_diverged_boxes_are_listed_and_drawn():
    pred = image([[torch.nan] * 4, [1e30, 0, 2e30, 9], [-torch.inf, 0, 5, 5]], scores=[0.9] * 3)
    diagnosis = quietly(filled([pred], [image([[0, 0, 9, 9]])], protocol="voc12").diagnose)
    assert len(diagnosis.errors("background")) == 3
    assert "Background errors" in diagnosis.gallery([PHOTO]).sheets


def test_a_users_own_shape_is_listed_but_not_drawn():
    class Points(Geometry):
        name, fields = "points", (Field("points", (2,)),)

        def overlap(self, pairs):
            return (self.detections["points"][pairs.detection] == self.ground_truth["points"][pairs.gt]).all(1).float()

    pred, target = {"points": [[1.0, 2]], "labels": [0], "scores": [0.9]}, {"points": [[5.0, 6]], "labels": [0]}
    diagnosis = filled([pred], [target], iou_type=Points).diagnose()
    assert [(row["box"], row["true_box"]) for row in diagnosis.errors()] == [(None, [5, 6]), ([1, 2], None)]
    with pytest.raises(ValueError, match="cannot be drawn"):
        diagnosis.gallery([PHOTO])


def test_real_photos_from_saved_files(data):
    folder = data / "coco-val2017-50"
    diagnosis = quietly(diagnose_files, folder / "instances_val2017.json", folder / "dt_efficientdet_10img.json")
    assert len(diagnosis.gallery(folder / "images", count=1, worst=1).sheets) == 8
