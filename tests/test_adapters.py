import json
import math
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from lightning_map.adapters import from_detr, from_nuscenes, from_yolo
from lightning_map.functional import mean_average_precision
from lightning_map.protocols.nuscenes import CLASSES

ORIGINAL_SIZES = [(480, 640), (300, 200)]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def detr_outputs(device="cpu", queries=30, classes=7):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(len(ORIGINAL_SIZES), queries, classes, generator=generator)
    boxes = torch.rand(len(ORIGINAL_SIZES), queries, 4, generator=generator)
    return SimpleNamespace(logits=logits.to(device), pred_boxes=boxes.to(device))


def detr_labels(device="cpu"):
    return [
        {
            "class_labels": torch.tensor([2], device=device),
            "boxes": torch.tensor([[0.5, 0.25, 0.5, 0.25]], device=device),
            "orig_size": torch.tensor(size, device=device),
        }
        for size in ORIGINAL_SIZES
    ]


def assert_equal(actual, expected):
    assert actual.tolist() == expected


def test_detr_softmax_head_equals_the_post_processing_of_transformers(transformers, device):
    outputs = detr_outputs(device)
    expected = transformers.DetrImageProcessor().post_process_object_detection(outputs, 0, ORIGINAL_SIZES)
    torch.testing.assert_close(from_detr(outputs, detr_labels(device))[0], expected)


@pytest.mark.parametrize("top_k", [5, 100, 1000])
def test_detr_sigmoid_head_equals_the_post_processing_of_transformers(transformers, device, top_k):
    outputs = detr_outputs(device)
    processor = transformers.DeformableDetrImageProcessor()
    expected = processor.post_process_object_detection(outputs, 0, ORIGINAL_SIZES, top_k=top_k)
    torch.testing.assert_close(from_detr(outputs, detr_labels(device), sigmoid=True, top_k=top_k)[0], expected)


@pytest.mark.parametrize("do_resize", [True, False])
def test_detr_processor_labels_return_to_original_pixels(transformers, do_resize):
    objects = [
        {"bbox": [10, 20, 30, 40], "category_id": 3, "area": 700.0, "iscrowd": 0},
        {"bbox": [60, 5, 50, 25], "category_id": 90, "area": 1100.0, "iscrowd": 0},
    ]
    processor = transformers.DetrImageProcessor(do_resize=do_resize, size={"shortest_edge": 200, "longest_edge": 400})
    images = [Image.new("RGB", (120, 80))] * 2
    annotations = [{"image_id": 7, "annotations": objects}, {"image_id": 9, "annotations": []}]
    labels = processor(images=images, annotations=annotations, return_tensors="pt")["labels"]
    assert isinstance(labels[0], transformers.BatchFeature)

    preds, target = from_detr(detr_outputs(), labels)

    torch.testing.assert_close(target[0]["boxes"], torch.tensor([[10.0, 20, 40, 60], [60, 5, 110, 30]]))
    torch.testing.assert_close(target[0]["area"], torch.tensor([700.0, 1100]))
    assert_equal(target[0]["labels"], [3, 90])
    assert [int(image["image_id"]) for image in target] == [7, 9]
    assert target[1]["boxes"].shape == (0, 4)
    preds[0] = target[0] | {"scores": torch.tensor([2.0, 2.0])}
    result = mean_average_precision(preds, target)
    assert [float(result[key]) for key in ("map_small", "map_medium", "map_large")] == [1, 1, -1]


def test_detr_area_without_a_resized_size_and_crowds_are_kept():
    extra = {"area": torch.tensor([123.0]), "iscrowd": torch.tensor([1])}
    _, target = from_detr(detr_outputs(), [image | extra for image in detr_labels()])
    assert_equal(target[0]["area"], [123])
    assert_equal(target[0]["iscrowd"], [1])
    assert_equal(target[0]["boxes"], [[160, 60, 480, 180]])


def test_detr_outputs_may_be_a_mapping_and_are_detached():
    outputs = detr_outputs()
    preds, _ = from_detr({key: value.clone().requires_grad_() for key, value in vars(outputs).items()}, detr_labels())
    torch.testing.assert_close(preds, from_detr(outputs, detr_labels())[0], rtol=0, atol=0)
    assert not any(value.requires_grad for image in preds for value in image.values())


@pytest.mark.parametrize("sigmoid", [False, True])
def test_detr_bfloat16_outputs_are_rounded_no_further_and_warn(device, sigmoid):
    rounded = {key: value.bfloat16() for key, value in vars(detr_outputs(device)).items()}
    with torch.autocast(device.type, torch.bfloat16), pytest.warns(UserWarning, match="bfloat16"):
        preds, _ = from_detr(rounded, detr_labels(device), sigmoid=sigmoid)
    expected, _ = from_detr({key: value.float() for key, value in rounded.items()}, detr_labels(), sigmoid=sigmoid)
    torch.testing.assert_close(preds, expected, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["class_labels", "boxes", "orig_size"])
def test_detr_names_a_missing_target_key(key):
    labels = detr_labels()
    del labels[1][key]
    with pytest.raises(ValueError, match=rf"targets\[1\]\['{key}'\] is missing"):
        from_detr(detr_outputs(), labels)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"logits": torch.zeros(2, 5, 3)}, "must have the tensors `logits` and `pred_boxes`"),
        ([{"boxes": torch.zeros(1, 4)}], "not post-processed"),
        ({"logits": torch.zeros(5, 3), "pred_boxes": torch.zeros(5, 4)}, r"\(5, 3\) and \(5, 4\)"),
        ({"logits": torch.zeros(2, 5, 3), "pred_boxes": torch.zeros(2, 6, 4)}, r"\(2, 5, 3\) and \(2, 6, 4\)"),
        ({"logits": torch.zeros(3, 5, 3), "pred_boxes": torch.zeros(3, 5, 4)}, "3 images, but there are 2 targets"),
    ],
)
def test_detr_refuses_wrong_outputs(outputs, message):
    with pytest.raises(ValueError, match=message):
        from_detr(outputs, detr_labels())


def test_detr_refuses_to_keep_no_detections():
    with pytest.raises(ValueError, match="`top_k`"):
        from_detr(detr_outputs(), detr_labels(), sigmoid=True, top_k=0)


def yolo_batch(device="cpu"):
    """Three images 320 high and 640 wide, perfectly detected. The second is empty, and the labels are out of order."""
    detections = [
        torch.tensor([[160, 40, 480, 120, 0.75, 4]]),
        torch.zeros(0, 6),
        torch.tensor([[0, 0, 320, 160, 0.5, 1], [400, 200, 560, 280, 0.25, 79]]),
    ]
    targets = torch.tensor(
        [[2, 1, 0.25, 0.25, 0.5, 0.5], [0, 4, 0.5, 0.25, 0.5, 0.25], [2, 79, 0.75, 0.75, 0.25, 0.25]]
    )
    return [rows.to(device) for rows in detections], targets.to(device)


def as_ultralytics(targets):
    return {"batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": targets[:, 2:], "im_file": []}


either_layout = pytest.mark.parametrize("layout", [torch.clone, as_ultralytics], ids=["yolov5", "ultralytics"])


@either_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_yolo_targets_are_split_by_image_and_scaled_to_a_wide_input(device, layout, dtype):
    detections, targets = yolo_batch(device)
    preds, target = from_yolo([rows.to(dtype) for rows in detections], layout(targets.to(dtype)), (320, 640))
    for side in (preds, target):
        assert [image["labels"].tolist() for image in side] == [[4], [], [1, 79]]
        assert [image["boxes"].tolist() for image in side] == [rows[:, :4].tolist() for rows in detections]
    assert_equal(preds[2]["scores"], [0.5, 0.25])
    assert mean_average_precision(preds, target)["map"] == 1


def test_yolo_half_targets_are_widened_before_scaling():
    targets = torch.tensor([[0, 0, 0.777, 0.613, 0.011, 0.013]]).half()
    half, single = (from_yolo([torch.zeros(0, 6)], rows, 1280)[1] for rows in (targets, targets.float()))
    torch.testing.assert_close(half, single, rtol=0, atol=0)


@pytest.mark.parametrize("size", [640, (640, 640), [640, 640], torch.Size([640, 640]), torch.tensor([640, 640])])
def test_yolo_image_size_forms(size):
    assert_equal(from_yolo(*yolo_batch(), size)[1][0]["boxes"], [[160, 80, 480, 240]])


@either_layout
def test_yolo_batch_without_labels(layout):
    detections, targets = yolo_batch()
    preds, target = from_yolo(detections, layout(targets[:0]), 640)
    assert [image["boxes"].shape for image in target] == [(0, 4)] * 3
    assert mean_average_precision(preds, target)["map"] == -1


def test_yolo_batch_without_images():
    assert from_yolo([], torch.zeros(0, 6), 640) == ([], [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.zeros(3, 5)}, r"`targets` must be a tensor of shape \(N, 6\)"),
        ({"targets": [[0, 1, 0.5, 0.5, 0.1, 0.1]]}, "`targets` must be a tensor"),
        ({"targets": {"cls": torch.zeros(1, 1), "bboxes": torch.zeros(1, 4)}}, r"targets\['batch_idx'\] is missing"),
        ({"targets": as_ultralytics(torch.zeros(3, 6)) | {"cls": torch.zeros(2, 1)}}, "one row for each object"),
        ({"targets": torch.tensor([[3, 0, 0.5, 0.5, 0.1, 0.1]])}, "outside the 3 images"),
        ({"targets": torch.tensor([[-1, 0, 0.5, 0.5, 0.1, 0.1]])}, "outside the 3 images"),
        ({"detections": torch.zeros(3, 100, 85)}, r"`detections\[0\]` must be a tensor of shape \(N, 6\)"),
        ({"detections": [torch.zeros(0, 6), None, torch.zeros(0, 6)]}, r"`detections\[1\]`"),
        ({"image_size": (3, 320, 640)}, "`image_size`"),
        ({"image_size": 0}, "`image_size`"),
    ],
)
def test_yolo_refuses_wrong_input(change, message):
    detections, targets = yolo_batch()
    with pytest.raises(ValueError, match=message):
        from_yolo(**{"detections": detections, "targets": targets, "image_size": 640} | change)


def test_detr_labels_of_a_padded_batch(transformers):
    box = {"bbox": [20, 30, 100, 60], "category_id": 1, "area": 5000, "iscrowd": 0}
    images = [Image.new("RGB", size[::-1]) for size in ORIGINAL_SIZES]
    annotations = [{"image_id": index, "annotations": [box]} for index in range(len(images))]
    batch = transformers.DetrImageProcessor()(images=images, annotations=annotations, return_tensors="pt")
    with pytest.warns(UserWarning, match="pixel_mask"):
        from_detr(detr_outputs(), batch["labels"])
    for truth in from_detr(detr_outputs(), batch["labels"], pixel_mask=batch["pixel_mask"])[1]:
        assert truth["boxes"][0].tolist() == pytest.approx([20, 30, 120, 90], abs=1e-3)
        assert float(truth["area"]) == pytest.approx(5000)


def record(**changes):
    """A car that heads along +y. Its quaternion does not have length 1."""
    box = {"translation": [1, 2, 3], "size": [2, 5, 1.5], "rotation": [2, 0, 0, 2]}
    described = {"velocity": [3, 4], "detection_name": "car", "attribute_name": "vehicle.parked"}
    return box | described | {"detection_score": 0.1} | changes


def test_nuscenes_results_in_each_form():
    records = [record(), record(detection_name="barrier", attribute_name="", velocity=None)]
    for results in ({"meta": {}, "results": {"a": records, "b": []}}, {"a": records, "b": []}, [records, []]):
        first, empty = from_nuscenes(results)
        assert first["boxes"].tolist() == [[1, 2, 3, 5, 2, 1.5, math.pi / 2]] * 2
        assert first["scores"].tolist() == [0.1, 0.1]
        assert first["labels"].tolist() == [CLASSES.index("car"), CLASSES.index("barrier")]
        assert first["attributes"].tolist() == [6, -1]
        assert first["velocities"].nan_to_num(-9).tolist() == [[3, 4], [-9, -9]]
        assert (empty["boxes"].shape, empty["velocities"].shape) == ((0, 7), (0, 2))


def test_nuscenes_yaw_is_the_heading_of_a_tilted_box():
    # A turn of 0.4 about z, after a roll of 1 about the box's own length.
    (a, b), (c, d) = ((math.cos(angle / 2), math.sin(angle / 2)) for angle in (0.4, 1))
    (image,) = from_nuscenes([[record(rotation=[a * c, a * d, b * d, b * c])]])
    assert float(image["boxes"][0, 6]) == pytest.approx(0.4)


@pytest.mark.parametrize("class_names", [["bus", "car"], {1: "car"}, {"car": 1}])
def test_nuscenes_labels_follow_the_class_names(class_names):
    assert from_nuscenes([[record()]], class_names=class_names)[0]["labels"].tolist() == [1]


def test_nuscenes_targets_are_lined_up_with_the_results():
    annotations = {"a": [record(num_pts=0, velocity=[None, None]), record(num_pts=-1), record()], "b": []}
    ego, racks = {"a": [1, 1, 0], "b": [2, 2, 0], "c": [3, 3, 0]}, {"a": [record()]}
    _, (b, a) = from_nuscenes({"b": [], "a": []}, annotations, ego_translation=ego, bicycle_racks=racks)
    assert (a["image_id"], a["ego_position"].tolist(), b["ego_position"].tolist()) == ("a", [1, 1, 0], [2, 2, 0])
    assert a["num_points"].tolist() == [0, 1, 1]
    assert a["velocities"].isnan().all(1).tolist() == [True, False, False]
    assert (a["bicycle_racks"].tolist(), b["bicycle_racks"].shape) == (a["boxes"][:1].tolist(), (0, 7))
    assert from_nuscenes([[record(sample_token="a")]], [[]])[1][0]["image_id"] == "a"


def test_nuscenes_world_coordinates_need_the_ego_position():
    batch = from_nuscenes([[]], [[record(translation=[600, 1600, 0])]])
    with pytest.warns(UserWarning, match="Give each target an 'ego_position'"):
        mean_average_precision(*batch, protocol="nuscenes", class_names=CLASSES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"results": "results.json"}, "`results` must be a mapping from sample tokens, or a list"),
        ({"results": [record()]}, r"results\[0\] must be the list of one sample's records"),
        ({"results": [[record(), 7]]}, r"results\[0\]\[1\] must be a mapping"),
        ({"results": {"a": [record(), {"size": [1, 1, 1]}]}}, r"results\['a'\]\[1\]: 'translation' is missing"),
        ({"results": [[record(size=[1, 1]), record(size=[1] * 4)]]}, r"\[0\]\[0\]: 'size' must be 3 numbers"),
        ({"results": [[record(rotation=0.5)]]}, "'rotation' must be 4 numbers"),
        ({"results": [[record(detection_score="high")]]}, "'detection_score' must be a number"),
        ({"results": [[record(detection_name="vehicle.car")]]}, "'detection_name' must be one of .*'vehicle.car'"),
        ({"results": [[record(attribute_name="parked")]]}, "'attribute_name' must be one of"),
        ({"results": {"a": []}, "annotations": {"b": []}}, "`annotations` lacks 1 sample"),
        ({"results": {"a": []}, "annotations": {"a": [], "b": []}}, "`results` lacks the sample 'b'"),
        ({"results": [[]], "annotations": [[], []]}, "`annotations` has 2 samples, but `results` has 1"),
        ({"results": [[]], "annotations": {"a": []}}, "give both by token, or both as lists"),
        ({"results": {"a": []}, "annotations": [[record(sample_token="b")]]}, "is of the sample 'b'"),
        ({"results": [[]], "annotations": [[]], "ego_translation": [[1, 2]]}, r"ego_translation\[0\] must be 3"),
        ({"results": [[]], "ego_translation": [[1, 2, 3]]}, "give the `annotations` too"),
    ],
)
def test_nuscenes_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        from_nuscenes(**arguments)


@pytest.mark.parametrize("name", ["nuscenes-sim", "nuscenes-mini"])
def test_nuscenes_reference_figures(data, name):
    results, truth, expected = (
        json.loads((data / name / f"{own}.json").read_text()) for own in ("results", "gt", "expected")
    )
    figures = mean_average_precision(*from_nuscenes(results, **truth), protocol="nuscenes", class_names=CLASSES)
    errors = dict(zip(("mate", "mase", "maoe", "mave", "maae"), expected["tp_errors"].values()))
    for key, value in {"map": expected["mean_ap"], "nds": expected["nd_score"], **errors}.items():
        assert float(figures[key]) == pytest.approx(value, abs=1e-6)
