"""`draw_mistakes` colours each shape rightly, on any kind of image, and leaves the photo visible."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_map import draw_mistakes
from lightning_map.results.drawing import FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE
from tests.support.scenes import image, quietly

PHOTO = torch.randint(256, (3, 60, 80), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
BLANK = torch.zeros(3, 100, 200, dtype=torch.uint8)
NOTHING = image([], scores=[])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_mistakes_are_coloured(dtype, device):
    hit, missed, false, doubtful, crowd = ([100 * i, 0, 100 * i + 50, 50] for i in range(5))
    pred = image([false, hit, doubtful, crowd, [math.nan] * 4], scores=[0.5, 0.9, 0.1, 0.9, 0.9])
    target = image([missed, hit, doubtful, crowd], iscrowd=[0, 0, 0, 1])
    blank = torch.zeros(3, 60, 500, dtype=dtype, device=device)
    drawn = quietly(draw_mistakes, blank, *({k: v.to(device) for k, v in side.items()} for side in (pred, target)))
    assert (drawn.dtype, drawn.device, bool(blank.any())) == (dtype, device, False)
    edges = (drawn[:, 40, ::100].T * (255 if dtype.is_floating_point else 1)).float().round().tolist()
    assert list(map(tuple, edges)) == [TRUE_POSITIVE, FALSE_NEGATIVE, FALSE_POSITIVE, FALSE_NEGATIVE, (0, 0, 0)]


@pytest.mark.parametrize(
    ("box_format", "box"),
    [
        ("xywh", [10, 10, 60, 40]),
        ("cxcywh", [40, 30, 60, 40]),
        ("cxcywhr", [40, 30, 40, 60, 90]),
        ("xyxyxyxy", [10, 10, 70, 10, 70, 50, 10, 50]),
    ],
)
def test_mistakes_in_any_box_format(box_format, box):
    blank = torch.zeros(3, 90, 90, dtype=torch.uint8)
    drawn = draw_mistakes(blank, image([box], scores=[0.9]), image([box]), box_format=box_format, class_names=["猫"])
    assert drawn[1, 49:52, 15:65].amax(0).tolist() == [TRUE_POSITIVE[1]] * 50
    assert not drawn[:, 30:45, 15:65].any()


@pytest.mark.parametrize("far", [-1e12, 1e30])
def test_a_box_far_outside_the_image_is_drawn_where_it_crosses(far):
    pred = image([[far, 30, 50, 60]], scores=[0.9]) if far < 0 else image([[20, 30, far, 60]], scores=[0.9])
    drawn = quietly(draw_mistakes, torch.zeros(3, 80, 80, dtype=torch.uint8), pred, image([]), protocol="voc12")
    assert tuple(drawn[:, 60, 40].tolist()) == FALSE_POSITIVE


def test_nothing_to_draw():
    picture = torch.ones(3, 9, 9)
    assert torch.equal(draw_mistakes(picture, image([], scores=[]), image([])), picture)


@pytest.mark.parametrize("scaled", [PHOTO / 255, PHOTO.float(), PHOTO / 127.5 - 1, (PHOTO / 255 - MEAN) / STD])
def test_scaling_is_undone(scaled):
    torch.testing.assert_close(draw_mistakes(scaled, NOTHING, image([])), PHOTO / 255)


def test_pil_images_and_arrays_come_back_as_such():
    target, array = image([[10, 20, 50, 50]]), PHOTO.permute(1, 2, 0).numpy()
    expected = draw_mistakes(PHOTO, NOTHING, target).permute(1, 2, 0).numpy()
    assert np.array_equal(draw_mistakes(array, NOTHING, target), expected)
    given = Image.fromarray(array)
    assert draw_mistakes(given, NOTHING, target).tobytes() == expected.tobytes()
    assert given.tobytes() == array.tobytes()


def test_what_is_no_image_is_refused():
    with pytest.raises(ValueError, match="up to 4 channels"):
        draw_mistakes(torch.zeros(2, 3, 9, 9), NOTHING, image([]))
    with pytest.raises(TypeError, match="got NoneType"):
        draw_mistakes(None, NOTHING, image([]))


def test_normalised_boxes_land_where_pixel_boxes_do():
    in_pixels = draw_mistakes(BLANK, NOTHING, image([[50, 25, 150, 75]]))
    assert in_pixels.any()
    assert torch.equal(draw_mistakes(BLANK, NOTHING, image([[0.25, 0.25, 0.75, 0.75]])), in_pixels)


def test_captions_leave_a_crowded_image_visible():
    boxes = [[x, y, x + 8, y + 8] for x in range(0, 600, 30) for y in range(0, 400, 30)]
    grey = torch.full((3, 400, 600), 128, dtype=torch.uint8)
    drawn = draw_mistakes(grey, NOTHING, image(boxes), class_names=["traffic light"])
    assert 0.7 < (drawn == grey).all(0).float().mean() < 0.9


def test_a_mask_is_tinted_where_it_is_even_at_another_size():
    mask = torch.zeros(1, 50, 100, dtype=torch.bool)
    mask[0, 10:45, 10:25] = mask[0, 35:45, 10:90] = True
    drawn = draw_mistakes(BLANK, NOTHING | {"masks": mask[:0]}, {"masks": mask, "labels": [0]}, iou_type="segm")
    assert tuple(drawn[:, 50, 20].tolist()) == FALSE_NEGATIVE
    assert 0 < drawn[0, 80, 150] < 128
    assert not drawn[:, :65, 60:].any()


def test_only_keypoints_that_are_there_are_drawn():
    target = image([[10, 10, 190, 90]], keypoints=[[[50.0, 50, 2], [120, 50, 0]]])
    pred = {"keypoints": torch.tensor([[[0.0, 0, 0], [170, 80, 1]]]), "labels": [0], "scores": [0.9]}
    pred["boxes"] = [[160.0, 60, 180, 85]]
    drawn = draw_mistakes(BLANK, pred, target, iou_type="keypoints", keypoint_sigmas=[0.05, 0.05])
    assert not drawn[:, :5, :5].any()
    assert [tuple(drawn[:, y, x].tolist()) for x, y in ((50, 50), (120, 50), (170, 80))] == [
        FALSE_NEGATIVE,
        (0, 0, 0),
        FALSE_POSITIVE,
    ]
