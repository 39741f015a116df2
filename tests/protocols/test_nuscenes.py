"""nuScenes: the filters, the matching by distance, AP without an envelope, the five errors and NDS."""

import math

import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.functional import mean_average_precision
from lightning_map.protocols import nuscenes as protocol
from tests.support.naive_nuscenes import CLASSES, nuscenes
from tests.support.scenes import assert_identical, computed, filled, image
from tests.support.shape_checks import assert_nuscenes, assert_values, report_of
from tests.support.shape_scenes import nuscenes_scene

NUSCENES = {"protocol": "nuscenes", "class_names": CLASSES}


def at(x, y=0, z=0):
    return [x, y, z, 4, 2, 1, 0]


def aps(found, true, name="car", scores=None, **more):
    """The class's AP at each distance, for one sample."""
    label = CLASSES.index(name)
    preds = [image(found, [label] * len(found), scores or [0.5] * len(found))]
    report = report_of(preds, [image(true, [label] * len(true), **more)], **NUSCENES)
    return pytest.approx(report.average_precision[report.classes.tolist().index(label)].tolist())


def test_the_classes_are_in_the_devkits_order():
    assert list(protocol.CLASSES) == CLASSES


@pytest.mark.parametrize("seed", range(12))
def test_every_value_equals_a_plain_loop(seed):
    sides = nuscenes_scene(seed, images=(3, 12)[seed % 3 > 0])
    assert_nuscenes(filled(*sides, **NUSCENES), nuscenes(*sides))


def test_the_errors_on_each_device(device):
    sides = nuscenes_scene(20, images=12, classes=10)
    assert_nuscenes(filled(*sides, device, **NUSCENES), nuscenes(*sides))


@pytest.mark.parametrize("key", ["velocities", "attributes", "num_points", "bicycle_racks"])
def test_each_extra_field_is_optional(key):
    sides = [[{k: v for k, v in item.items() if k != key} for item in side] for side in nuscenes_scene(0)]
    assert_nuscenes(filled(*sides, **NUSCENES), nuscenes(*sides))


def test_class_names_say_which_class_is_which():
    sides = nuscenes_scene(1, images=12, classes=10)
    relabelled = [[item | {"labels": 50 - 3 * item["labels"]} for item in side] for side in sides]
    names = {name: 50 - 3 * label for label, name in enumerate(CLASSES)}
    result, overall = mean_average_precision(*relabelled, protocol="nuscenes", class_names=names), nuscenes(*sides)[2]
    assert_values({key: float(result[key]) for key in overall}, overall, 1e-6)


def test_a_hit_is_strictly_within_the_distance_on_the_ground():
    assert aps([at(1, z=30)], [at(0)]) == [0, 0, 1, 1]


def test_the_first_of_equally_near_truths_is_taken():
    """At 1 m, the second detection reaches only the truth on the right."""
    left, right = at(-0.75), at(0.75)
    assert aps([at(0), right], [left, right], scores=[0.9, 0.8]).expected[1] == pytest.approx(1)
    assert aps([at(0), right], [right, left], scores=[0.9, 0.8]).expected[1] < 0.5


@pytest.mark.parametrize(("name", "reach"), [("bus", 50), ("pedestrian", 40), ("barrier", 30)])
def test_a_box_on_the_range_is_deleted(name, reach):
    """The ego is at the origin unless the target says otherwise."""
    inside, on_it = at(reach - 0.25, z=20), at(-0.6 * reach, 0.8 * reach)
    assert aps([inside, at(0, -reach)], [inside, on_it], name) == [1] * 4
    assert aps([inside], [inside], name, ego_position=[-0.25, 0, 0]) == [0] * 4


def test_a_truth_without_points_excuses_no_detection():
    with_it = aps([at(0), at(9)], [at(0), at(9)], scores=[0.9, 0.5], num_points=[0, 3])
    assert with_it.expected == aps([at(0), at(9)], [at(9)], scores=[0.9, 0.5])
    assert max(with_it.expected) < 0.5


@pytest.mark.parametrize(("name", "expected"), [("bicycle", 0), ("motorcycle", 0), ("pedestrian", 1)])
def test_a_rack_deletes_cycles_up_to_its_faces(name, expected):
    corner = [at(2, 1, 0.5)]
    assert aps(corner, corner, name, bicycle_racks=[at(0.0)]) == [expected] * 4
    assert aps(corner, corner, name, bicycle_racks=[at(0, z=-0.25)]) == [1] * 4


def test_absent_classes_stay_in_the_means():
    fields = {"velocities": [[1.0, 0]], "attributes": [2]}
    result = computed([image([at(3)], scores=[0.5], **fields)], [image([at(3)], **fields)], **NUSCENES)
    expected = {"map": 0.1, "mate": 0.9, "mase": 0.9, "maoe": 8 / 9, "mave": 7 / 8, "maae": 7 / 8}
    expected["nds"] = (0.5 + 0.2 + 1 / 9 + 2 / 8) / 10
    assert_values({key: float(result[key]) for key in expected}, expected, 1e-6)


def test_a_prediction_that_is_not_finite_spoils_no_value():
    preds, target = nuscenes_scene(1)
    expected = computed(preds, target, **NUSCENES)
    extra = image([[math.nan] * 7], [int(target[0]["labels"][0])], [0.9], velocities=[[0.0, 0]], attributes=[0])
    preds[0] = {key: torch.cat([values, extra[key].to(values)]) for key, values in preds[0].items()}
    result = computed(preds, target, **NUSCENES)
    assert 0 < result["map"] <= expected["map"]
    assert all(result[key].isfinite() for key in ("nds", "mate", "mase", "maoe", "mave", "maae"))


def test_more_than_500_detections_in_a_sample_are_an_error():
    """They count before the filters, and over all classes."""

    def sides(count):
        return [image([at(99)] * count, [i % 10 for i in range(count)], [0.5] * count)], [image([at(0)])]

    assert computed(*sides(500), **NUSCENES)["map"] == 0
    metric = filled(*sides(501), **NUSCENES)
    with pytest.raises(ValueError, match="500"):
        metric.compute()


def test_a_label_outside_the_ten_classes_is_an_error():
    metric = filled([image([at(0)], [10], [0.5])], [image([at(0)])], **NUSCENES)
    with pytest.raises(ValueError, match=r"image 0.*label 10"):
        metric.compute()


def test_the_box_format_may_be_spelled_out():
    sides = nuscenes_scene(0)
    assert_identical(computed(*sides, box_format="xyzlwh_yaw", **NUSCENES), computed(*sides, **NUSCENES))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"class_names": None}, "class_names"),
        ({"class_names": CLASSES[:-1]}, "barrier"),
        ({"box_format": "xyxy"}, "box_format"),
        ({"box_format": "start_end"}, "box_format"),
        ({"iou_type": "segm"}, "iou_type|segm"),
        ({"average": "micro"}, "micro|average"),
    ],
)
def test_a_meaningless_combination_is_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        MeanAveragePrecision(**NUSCENES | arguments)


@pytest.mark.parametrize(
    "field",
    [
        {"velocities": [[1.0, 2, 3]]},
        {"attributes": [1, 2]},
        {"num_points": [1, 2]},
        {"ego_position": [1.0, 2, 3, 4]},
        {"bicycle_racks": [[1.0, 2, 3, 4]]},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_of_the_wrong_shape_is_named(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        filled([image([at(0)], scores=[0.5])], [image([at(0)], **field)], **NUSCENES)
