"""Whole batches, rows that only pad, and other libraries' results."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.functional import mean_average_precision
from tests.support.scenes import (
    assert_identical,
    computed,
    federated_scene,
    filled,
    image,
    keypoint_scene,
    mask_scene,
    quietly,
    rotated_as,
    rotated_scene,
    tied_scene,
    to_device,
    whole_batch,
)

BOX = [10, 10, 60, 50]


def even_mask_scene(seed):
    return [
        [item | {"masks": torch.nn.functional.pad(item["masks"], (0, 50, 0, 50))[:, :30, :43]} for item in side]
        for side in mask_scene(seed)
    ]


def scene_with_ids(seed):
    preds, target = tied_scene(seed)
    return preds, [item | {"image_id": f"{-index}"} for index, item in enumerate(target)]


CASES = {
    "boxes": (scene_with_ids, {"max_detection_thresholds": [1, 3]}),
    "lvis": (federated_scene, {"protocol": "lvis", "max_detection_thresholds": [5]}),
    "masks": (even_mask_scene, {"iou_type": "segm"}),
    "masks and boxes": (even_mask_scene, {"iou_type": ("bbox", "segm")}),
    "keypoints": (keypoint_scene, {"iou_type": "keypoints"}),
    "rotated": (rotated_scene, {"box_format": "cxcywhr"}),
}


@pytest.fixture(params=CASES)
def case(request):
    scene, arguments = CASES[request.param]
    return *scene(3), arguments | {"class_metrics": True}


def test_either_side_may_be_a_whole_batch(case, device):
    preds, target, arguments = case
    metric = MeanAveragePrecision(**arguments).to(device)
    for images, layouts in zip(
        (slice(2), slice(2, 4), slice(4, 6)), [(whole_batch, list), (list, whole_batch), (whole_batch,) * 2]
    ):
        metric.update(*(to_device(layout(side[images]), device) for layout, side in zip(layouts, (preds, target))))
    assert_identical(quietly(metric.compute), computed(preds, target, **arguments))


def test_forward_and_the_functional_form(case):
    preds, target, arguments = case
    expected, batches = computed(preds, target, **arguments), (whole_batch(preds), whole_batch(target))
    assert_identical(quietly(MeanAveragePrecision(**arguments), *batches), expected)
    assert_identical(quietly(mean_average_precision, *batches, **arguments), expected)


def test_what_is_not_valid_is_never_looked_at():
    preds, target = tied_scene(0)
    found, true = whole_batch(preds), whole_batch(target)
    found["scores"][~found["valid"]] = true["boxes"][~true["valid"]] = math.nan
    assert_identical(mean_average_precision(found, true), computed(preds, target))


def test_the_state_is_a_copy_and_arrays_will_do():
    preds, target = tied_scene(0)
    found, true = whole_batch(preds), {key: value.numpy() for key, value in whole_batch(target).items()}
    metric = MeanAveragePrecision()
    metric.update(found, true | {"image_id": torch.arange(6)[:, None]})
    for value in (*found.values(), *true.values()):
        value[:] = 0
    assert_identical(metric.compute(), computed(preds, target))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"boxes": torch.ones(2, 3, 5)},
            r"target\['boxes'\].*shape \(B, N, 4\), where 'labels' has \(B, N\) = \(2, 3\)",
        ),
        ({"valid": torch.ones(2, 4)}, r"target\['valid'\].*got \(2, 4\)"),
        ({"labels": torch.ones(2, 3)}, "must be integers"),
        ({"image_id": [1, 2, 3]}, "has length 3, but the batch has 2 images"),
        ({"image_id": 5}, "must have an entry for each image"),
        ({"labels": torch.ones(3, 3).long()}, "same length, got 2 and 3"),
    ],
)
def test_a_bad_whole_batch_is_named(change, message):
    batch = {"boxes": torch.ones(2, 3, 4), "scores": torch.ones(2, 3), "labels": torch.ones(2, 3).long()}
    metric = MeanAveragePrecision()
    with pytest.raises(ValueError, match=message):
        metric.update(batch, batch | change)
    assert not metric.update_called


@pytest.mark.parametrize("filler", [0, -1])
def test_blank_rows_are_padding_on_either_side_and_make_no_class(case, filler, device):
    preds, target, arguments = case
    preds, target = ([item | {"labels": item["labels"] + 1} for item in side] for side in (preds, target))

    def padded(side):
        batch = whole_batch(side, filler, valid=False)
        if "masks" in batch:
            batch["masks"] = whole_batch(side, 0)["masks"]
        return [{key: value[index] for key, value in batch.items()} for index in range(len(side))]

    assert_identical(computed(padded(preds), padded(target), device, **arguments), computed(preds, target, **arguments))


@pytest.mark.parametrize("box", [[0, 0, 0, 1], [0, 0, 1, 0], [-1, -1, 0, 0], [5, 5, 5, 5]])
def test_other_empty_boxes_are_objects(box):
    assert computed([image([BOX], scores=[1])], [image([BOX, box])])["mar_100"] == 0.5


@pytest.mark.parametrize("iou_type", ["segm", "keypoints"])
def test_an_object_with_a_mask_or_keypoints_needs_no_box(iou_type):
    shapes = {"masks": torch.ones(1, 4, 4), "keypoints": torch.ones(1, 17, 3), "area": [9.0]}
    assert computed([image([[0] * 4], scores=[1]) | shapes], [image([[0] * 4]) | shapes], iou_type=iou_type)["map"] == 1


@pytest.mark.parametrize("arguments", [{}, {"box_format": "cxcywhr"}, {"average": "micro"}], ids=str)
def test_normalised_boxes_have_no_sizes(arguments, device):
    scene = rotated_scene(0) if "box_format" in arguments else tied_scene(0)
    scale = torch.tensor([256.0] * 4 + [1.0] * ("box_format" in arguments))
    preds, target = ([item | {"boxes": item["boxes"] / scale} for item in side] for side in scene)
    result = computed(preds, target, device, **arguments)
    assert result["map"] == computed(*scene, **arguments)["map"] > 0
    assert {result[f"{kind}_{size}"].item() for kind in ("map", "mar") for size in ("small", "medium", "large")} == {-1}
    plain = [{key: item[key] for key in ("boxes", "labels")} for item in target]
    assert computed(preds, plain, area_ranges={"tiny": (0, 0.05)}, **arguments)["map_tiny"] >= 0


def as_supervision(item):
    arrays = {key: value.numpy() if len(value) else None for key, value in item.items()}
    fields = {"class_id": arrays["labels"], "confidence": arrays.get("scores"), "mask": arrays["masks"], "data": {}}
    return SimpleNamespace(xyxy=item["boxes"].numpy(), **fields)


def as_ultralytics(item):
    boxes = SimpleNamespace(xyxy=item["boxes"], conf=item.get("scores"), cls=item["labels"].float())
    masks = SimpleNamespace(data=item["masks"].float()) if len(item["masks"]) else None
    return SimpleNamespace(boxes=boxes, masks=masks, keypoints=None, obb=None, orig_shape=(50, 50))


@pytest.mark.parametrize("convert", [as_supervision, as_ultralytics])
@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_other_libraries_results(convert, box_format):
    preds, target = (
        [{key: item[key] for key in item if key not in ("area", "iscrowd")} for item in side]
        for side in mask_scene(2, images=12)
    )
    assert not np.all([len(item["labels"]) for item in preds + target])
    both = {"iou_type": ("bbox", "segm")}
    metric = MeanAveragePrecision(box_format, **both)
    metric.update(list(map(convert, preds)), list(map(convert, target)))
    assert_identical(metric.compute(), filled(preds, target, **both).compute())


@pytest.mark.parametrize("box_format", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_other_libraries_rotated_boxes(box_format):
    boxes = torch.tensor([[50, 60, 40, 10, angle] for angle in (0, 30, 90, 135, -20, -170)], dtype=torch.float64)
    corners, labels, scores = rotated_as("xyxyxyxy", boxes).view(-1, 4, 2), torch.arange(6), torch.ones(6)
    upright = torch.cat(corners.aminmax(dim=1), 1)
    obb = SimpleNamespace(xyxy=upright, xyxyxyxy=corners.float(), conf=scores, cls=labels.float())
    fields = {"class_id": labels.numpy(), "confidence": scores.numpy(), "data": {"xyxyxyxy": corners.numpy()}}
    target = [{"boxes": rotated_as(box_format, boxes), "labels": labels}]
    for found in (
        SimpleNamespace(boxes=None, obb=obb, masks=None, keypoints=None, orig_shape=(99, 99)),
        SimpleNamespace(xyxy=upright.numpy(), mask=None, **fields),
    ):
        assert mean_average_precision([found], target, box_format=box_format, iou_thresholds=[0.9999])["map"] == 1
