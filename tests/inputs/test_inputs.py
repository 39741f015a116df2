"""The inputs that people have, good and bad."""

import json
import math
import warnings
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.ops import box_convert

from lightning_map import MeanAveragePrecision
from lightning_map.engine import pairs
from lightning_map.functional import mean_average_precision
from tests.support.scenes import (
    assert_identical,
    computed,
    filled,
    image,
    quietly,
    ranking,
    row_of_boxes,
    tied_scene,
    to_device,
)

BOX, ELSEWHERE = [10, 10, 60, 50], [300, 300, 350, 340]
NOTHING = image([], scores=[])


def changed(images, **converters):
    return [{key: converters.get(key, lambda x: x)(value) for key, value in item.items()} for item in images]


def warnings_of(metric):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = metric.compute()
    return result, [str(warning.message) for warning in caught]


def test_reference_edge_cases(data, device):
    for case in json.loads((data / "edge_cases.json").read_text()):
        dtype = getattr(torch, case["dtype"]) if "dtype" in case else None

        def tensor(key, value, dtype=dtype):
            wanted = dtype if key in ("boxes", "scores") else torch.int64 if key == "labels" and not value else None
            return torch.tensor(value, dtype=wanted)

        preds, target = (
            [{k: tensor(k, v) for k, v in item.items()} for item in case[side]] for side in ("preds", "target")
        )
        if case["name"] == "normalised_boxes_all_small":  # as pycocotools has it, but sizes mean nothing here
            case["expect"]["map_small"] = -1
        if "expect_error" in case:
            with pytest.raises(ValueError, match=r"must|length"):
                filled(preds, target, device, **case["kwargs"])
            continue
        result = computed(preds, target, device, **case["kwargs"])
        for key, expected in case["expect"].items():
            assert result[key].tolist() == pytest.approx(expected, abs=1e-6), (case["name"], key)


@pytest.mark.parametrize(
    ("preds", "target", "arguments", "expected"),
    [
        ([image([BOX], scores=[1])], [image([BOX])], {"max_detection_thresholds": [300]}, {"map": 1, "mar_300": 1}),
        ([image([BOX], scores=[1]), NOTHING], [image([BOX])] * 2, {}, {"map": 51 / 101, "mar_100": 0.5}),
        ([image([BOX], scores=[0.5]), image([BOX], scores=[0.9])], [image([BOX]), image([])], {}, {"map": 0.5}),
        ([NOTHING], [image([BOX])], {"class_metrics": True}, {"map": 0, "map_per_class": [0]}),
        ([image([BOX], scores=[1])], [image([])], {}, {"map": -1, "mar_100": -1}),
        ([], [], {"class_metrics": True}, {"map": -1, "map_per_class": [], "classes": []}),
        (
            [image([BOX, ELSEWHERE], [1, 7], [0.5, 0.9])],
            [image([BOX, BOX], [1, 4])],
            {"class_metrics": True},
            {"map": 0.5, "map_per_class": [1, 0, -1], "classes": [1, 4, 7]},
        ),
        (
            [image([BOX], [5], [1])],
            [image([BOX], [2])],
            {"average": "micro", "class_metrics": True},
            {"map": 1, "map_per_class": [0, -1], "classes": [2, 5]},
        ),
        ([image([[0, 0, 60, 40]], scores=[1])], [image([[0, 0, 100, 40]])], {}, {"map": 0.3}),
        ([image([BOX], scores=[1])], [image([BOX])], {"iou_thresholds": [0.3]}, {"map": 1, "map_50": -1, "map_75": -1}),
        (*ranking(10, [True] * 7), {}, {"map": 70 / 101}),
        (
            [image([[0, 0, 32, 32]], scores=[1])],
            [image([[0, 0, 32, 32]])],
            {},
            {"map_small": 1, "map_medium": 1, "map_large": -1},
        ),
        ([image([BOX], scores=[1])], [image([BOX], area=[500.0])], {}, {"map_small": 1, "map_medium": -1}),
        (
            [image([BOX], scores=[1])],
            [image([BOX])],
            {"area_ranges": {"tiny": (0, 9), "rest": (9, 1e5)}},
            {"map_tiny": -1, "mar_rest": 1},
        ),
        ([image([ELSEWHERE, BOX], scores=[0.0, -0.0])], [image([BOX])], {}, {"map": 0.5}),
        ([image([BOX, ELSEWHERE], scores=[-0.0, 0.0])], [image([BOX])], {}, {"map": 1}),
        ([image([ELSEWHERE, BOX], scores=[-5, math.inf])], [image([BOX])], {}, {"map": 1}),
        ([image([[5, 5, 5, 5]], scores=[1])], [image([[5, 5, 5, 5]])], {}, {"map": 0}),
    ],
)
def test_figures_from_the_definition(preds, target, arguments, expected, device):
    result, messages = warnings_of(filled(preds, target, device, **arguments))
    assert not messages
    for key, value in expected.items():
        assert result[key].tolist() == pytest.approx(value), key


@pytest.mark.parametrize(
    "dtype",
    ["uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float16", "bfloat16", "float64"],
)
def test_every_box_dtype(dtype, device):
    if not hasattr(torch, dtype):
        pytest.skip("this torch has no wide unsigned integers")
    preds, target = tied_scene(1, step=13)
    cast = {"boxes": lambda boxes: boxes.to(getattr(torch, dtype))}
    assert_identical(computed(changed(preds, **cast), changed(target, **cast), device), computed(preds, target))


def test_mixed_dtypes_round_nothing():
    wide, narrow = torch.tensor([[2049, 0, 2051, 10]]), torch.tensor([[0, 0, 640, 500]]).half()
    images = [
        {"boxes": boxes, "labels": torch.tensor([0]).byte(), "scores": torch.ones(1).half()} for boxes in (wide, narrow)
    ]
    for batch in (1, 2):
        assert filled(images, changed(images, boxes=torch.Tensor.double), batch=batch).compute()["map"] == 1


def test_an_empty_float_tensor_does_not_round_integer_scores():
    scored = image([ELSEWHERE, BOX]) | {"scores": torch.tensor([2**24, 2**24 + 1])}
    preds = [scored, NOTHING | {"scores": torch.tensor([])}]
    assert computed(preds, [image([BOX]), image([])])["map"] == 1


@pytest.mark.parametrize("labels", [[-7, -1, 3], [5, 1000, 10**6], [-(2**63), 2**40, 2**63 - 1]])
def test_any_class_ids(labels, device):
    preds, target = tied_scene(2)
    relabel = {"labels": lambda old: torch.tensor(labels)[old]}
    result = computed(changed(preds, **relabel), changed(target, **relabel), device, class_metrics=True)
    assert result["classes"].tolist() == labels
    assert torch.equal(result["map_per_class"].cpu(), computed(preds, target, class_metrics=True)["map_per_class"])


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_box_formats(box_format, device):
    preds, target = tied_scene(3)
    convert = {"boxes": lambda boxes: box_convert(boxes, "xyxy", box_format)}
    result = computed(changed(preds, **convert), changed(target, **convert), device, box_format=box_format)
    assert_identical(result, computed(preds, target))


def test_targets_as_data_sets_give_them():
    preds, target = tied_scene(4, images=12)
    wrapped = [
        UserDict(
            image_id=[index, np.int64(index), torch.tensor([index]), torch.tensor(index)][index % 4],
            boxes=tv_tensors.BoundingBoxes(item["boxes"].long(), format="XYXY", canvas_size=(200, 200)),
            labels=item["labels"].numpy(),
            iscrowd=item["iscrowd"].tolist(),
            area=item["area"].tolist(),
        )
        if len(item["labels"])
        else {"image_id": index}
        for index, item in enumerate(target)
    ]
    assert any(len(item) == 1 for item in wrapped)
    result, messages = warnings_of(filled(tuple(preds), tuple(wrapped)))
    assert not messages
    assert_identical(result, computed(preds, target))


def test_optional_fields_on_some_images_only():
    preds, target = tied_scene(5, images=12, crowds=0.4)
    for item in target[:5]:
        item["iscrowd"].zero_()
        item["area"].zero_()
    partial = [{key: item[key] for key in ("boxes", "labels")} for item in target[:5]] + target[5:]
    assert_identical(computed(preds, partial), computed(preds, target))


@pytest.mark.parametrize(
    ("form", "is_used"),
    [
        *((form, True) for form in (int, np.int32, np.array, torch.tensor)),
        *((lambda x, form=form: form([x]), True) for form in (list, tuple, np.array, torch.tensor)),
        *(
            (form, True)
            for form in (str, np.str_, lambda x: np.array([str(x)]), lambda x: Path(str(x)), lambda x: x << 70)
        ),
        *((form, False) for form in (float, lambda x: [x, x])),
    ],
)
def test_ids_order_tied_scores(form, is_used):
    preds = [image([ELSEWHERE], scores=[0.5]), image([BOX], scores=[0.5])]
    target = [image([]) | {"image_id": form(9)}, image([BOX]) | {"image_id": form(3)}]
    assert computed(preds, target)["map"] == (1 if is_used else 0.5)


def test_the_state_is_a_detached_copy():
    preds, target = [image([BOX], scores=[0.5])], [image([BOX])]
    preds[0]["scores"].requires_grad_()
    metric = filled(preds, target)
    preds[0]["boxes"].zero_()
    target[0]["labels"].fill_(3)
    assert metric.compute()["map"] == 1
    assert not metric.metric_state["pred_scores"][0].requires_grad


def test_the_functional_form(device):
    preds, target = tied_scene(6)
    result = quietly(
        mean_average_precision,
        to_device(preds, device),
        to_device(target, device),
        class_metrics=True,
        protocol="voc12",
    )
    assert_identical(result, computed(preds, target, class_metrics=True, protocol="voc12"))
    assert result["map"].device == device


@pytest.mark.parametrize(
    "arguments",
    [
        {"box_format": "ltrb"},
        {"iou_type": "mask"},
        {"iou_type": ()},
        {"iou_thresholds": [50.0]},
        {"iou_thresholds": 0.5},
        {"iou_thresholds": [math.nan]},
        {"rec_thresholds": [-1]},
        {"rec_thresholds": [0.5], "interpolation": "all-point"},
        {"max_detection_thresholds": [0]},
        {"max_detection_thresholds": [1.5]},
        {"class_metrics": 1},
        {"extended_summary": "yes"},
        {"average": "weighted"},
        {"backend": "rust"},
        {"protocol": "voc"},
        {"interpolation": "cubic"},
        {"area_ranges": {"small": (5, 1)}},
        {"area_ranges": {"50": (0, 1)}},
        {"area_ranges": [(0, 1)]},
        {"class_names": "cat"},
        {"class_names": {"cat": "dog"}},
        {"class_frequencies": {1: "rare"}},
        {"keypoint_sigmas": [0]},
        {"unknown": 1},
    ],
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        MeanAveragePrecision(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": None}, r"preds\[1\]\['scores'\] must be a tensor"),
        ({"labels": torch.tensor([1.5])}, r"preds\[1\]\['labels'\] must be integers"),
        ({"labels": torch.tensor([[1]])}, r"'labels'\] must have shape \(N,\)"),
        ({"labels": ["cat"]}, "must be a tensor of numbers"),
        ({"boxes": torch.ones(1, 5)}, r"'boxes'\] must have shape \(N, 4\), got \(1, 5\)"),
        ({"boxes": torch.ones(4)}, r"must have shape \(N, 4\)"),
        ({"boxes": torch.ones(1, 4, dtype=torch.complex64)}, "must be real"),
        ({"scores": torch.ones(2)}, r"Image 1 .*'scores'\] has length 2, but 'labels' has length 1"),
        ({"scores": torch.tensor(0.5)}, r"must have shape \(N,\)"),
        (
            {"boxes": tv_tensors.BoundingBoxes([BOX], format="XYWH", canvas_size=(9, 9))},
            "'xywh', but `box_format` is 'xyxy'",
        ),
    ],
)
def test_a_bad_field_is_named_and_changes_nothing(change, message):
    good = image([BOX], scores=[0.5])
    metric = filled([good], [good])
    with pytest.raises(ValueError, match=message):
        metric.update([image([ELSEWHERE], scores=[1]), good | change], [good, good])
    assert metric.update_count == 1
    assert metric.compute()["map"] == 1


@pytest.mark.parametrize(
    ("preds", "target", "message"),
    [
        (NOTHING, [NOTHING], "Put a single image in a list"),
        (None, [NOTHING], "`preds` must be a sequence"),
        ([NOTHING], [], "same length, got 1 and 0"),
        ([torch.ones(1, 6)], [NOTHING], r"preds\[0\] must be a mapping"),
        ([image([BOX])], [NOTHING], r"preds\[0\]\['scores'\] is missing"),
        ([NOTHING], [{"image_id": 1, "bboxes": [BOX]}], r"target\[0\]\['labels'\] is missing"),
        ([NOTHING], [{"boxes": [BOX], "class_labels": [1]}], "from_detr"),
        ([NOTHING], [image([BOX], iscrowd=[0, 1])], r"'iscrowd'\] has length 2"),
        ([NOTHING] * 2, [image([BOX], area=[1, 2]), image([BOX], area=[])], r"target\[0\]\['area'\] has length 2"),
    ],
)
def test_a_bad_batch(preds, target, message):
    with pytest.raises(ValueError, match=message):
        MeanAveragePrecision().update(preds, target)


@pytest.mark.parametrize("box", [[50, 10, 20, 30], [0, 0, math.nan, 5], [0, 0, math.inf, 5]])
def test_a_bad_truth_is_refused_by_compute_and_kept(box, device):
    metric = filled([NOTHING] * 2, [image([BOX], image_id=7), image([box], image_id=42)], device)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"image 1 \(image_id 42\).*box_format='xyxy'"):
            metric.compute()


@pytest.mark.parametrize(
    ("preds", "target", "expected", "message"),
    [
        (image([[math.nan] * 4, [0, 0, math.inf, 9], BOX], scores=[0.9, 0.8, 0.7]), image([BOX]), 1 / 3, "2 detection"),
        (image([ELSEWHERE, BOX], scores=[math.nan, -9]), image([BOX]), 1, "1 detection(s) have a NaN score"),
        (image([BOX], scores=[math.nan]), image([BOX]), 0, "NaN score"),
        (image([[350, 300, 300, 340], BOX], scores=[0.9, 0.8]), image([BOX]), 1, "1 predicted box(es) are inverted"),
        (
            image(row_of_boxes(120), scores=[0.5] * 120),
            image(row_of_boxes(120)),
            84 / 101,
            "20 detection(s) were beyond",
        ),
        (image([[0.1, 0.1, 0.6, 0.5]], scores=[1]), image([BOX]), 0, "predicted boxes look normalised"),
        (image([BOX], scores=[1]), image([[0.1, 0.1, 0.6, 0.5]]), 0, "target boxes look normalised"),
        (image([BOX], scores=[1]) | {"boxes": torch.tensor([BOX]).bfloat16()}, image([BOX]), 1, "bfloat16"),
    ],
)
def test_suspect_input_gets_one_warning(preds, target, expected, message, device):
    result, messages = warnings_of(filled([preds], [target], device))
    assert float(result["map"]) == pytest.approx(expected)
    assert len(messages) == 1
    assert message in messages[0]


def test_the_cap_warns_only_when_it_cuts_and_is_asked_to():
    boxes = row_of_boxes(120)
    assert not warnings_of(filled([image(boxes, [0, 1] * 60, [0.5] * 120)], [image(boxes, [0, 1] * 60)]))[1]
    metric = filled([image(boxes, scores=[0.5] * 120)], [image([], [])])
    assert len(warnings_of(metric)[1]) == 1
    metric.warn_on_many_detections = False
    assert not warnings_of(metric)[1]


def test_normalised_boxes_under_a_protocol_that_adds_a_pixel():
    boxes = image([[0.1, 0.1, 0.2, 0.2]], scores=[1])
    with pytest.raises(ValueError, match=r"normalised.*adds one pixel"):
        filled([boxes], [boxes], protocol="voc12").compute()


@pytest.mark.parametrize("limit", ["MAX_PAIRS", "MAX_EDGES"])
def test_size_limits(limit, monkeypatch):
    monkeypatch.setattr(pairs, limit, 50)
    boxes = image([BOX] * 10, scores=[1] * 10)
    with pytest.raises(ValueError, match="than the limit of 50"):
        filled([boxes], [boxes]).compute()


@pytest.mark.parametrize("cap", [255, 256, 300])
def test_ranks_past_one_byte(cap, device):
    boxes = row_of_boxes(600)
    result = computed([image(boxes, scores=[0.5] * 600)], [image(boxes)], device, max_detection_thresholds=[254, cap])
    assert (float(result["mar_254"]), float(result[f"mar_{cap}"])) == pytest.approx((254 / 600, cap / 600))


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.tolist, lambda x: np.asfortranarray(x.numpy())])
@pytest.mark.parametrize("seed", range(3))
def test_arrays_and_lists_give_what_tensors_give(convert, seed):
    sides = tied_scene(seed)
    converted = [[{key: convert(value) for key, value in item.items()} for item in side] for side in sides]
    assert_identical(computed(*converted), computed(*sides))
