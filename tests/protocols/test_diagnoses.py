"""Diagnoses and warnings under the rules of Open Images, fixed AP and nuScenes."""

import math
from dataclasses import replace

import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.protocols import PROTOCOLS
from lightning_map.protocols.nuscenes import CLASSES
from tests.support.scenes import computed, filled, quietly, tied_scene

BOX, INSIDE = [0, 0, 100, 50], [0, 0, 10, 10]


def found(boxes, labels):
    return [{"boxes": boxes, "labels": labels, "scores": [0.9 - 0.1 * index for index in range(len(labels))]}]


def diagnosis(preds, target, **arguments):
    metric = MeanAveragePrecision(**arguments)
    metric.update(preds, target)
    return quietly(metric.diagnose)


def errors(result):
    return {kind: count for kind, count in result.error_counts.items() if count}


def test_a_detection_in_front_of_a_group_of_another_class_is_no_confusion():
    target = [{"boxes": [BOX], "labels": [1], "is_group_of": [1], "pos_category_ids": [2]}]
    result = diagnosis(found([INSIDE], [2]), target, protocol="openimages")
    assert errors(result) == {"background": 1, "missed": 1}
    assert not result.most_confused() and not result.suspect_labels(kind="wrong_class")


def test_what_a_group_absorbs_and_what_is_not_verified_are_no_errors():
    target = [{"boxes": [BOX], "labels": [1], "is_group_of": [1]}]
    result = diagnosis(found([INSIDE] * 3, [1, 1, 2]), target, protocol="openimages")
    assert not errors(result) and result.confusion_matrix.sum() == 1


def test_a_class_is_not_confused_with_its_ancestor():
    arguments = {"protocol": "openimages", "class_names": ["animal", "dog"], "class_hierarchy": {"Dog": "animal"}}
    result = diagnosis(found([BOX] * 3, [0, 1, 1]), [{"boxes": [BOX], "labels": [1]}], **arguments)
    assert errors(result) == {"duplicate": 1} and not result.most_confused()


def test_a_slip_in_a_hierarchy_is_refused():
    with pytest.raises(ValueError, match=r"anmal.*not among the `class_names`"):
        MeanAveragePrecision(protocol="openimages", class_names=["animal", "dog"], class_hierarchy={"dog": "anmal"})


@pytest.mark.parametrize(("flag", "expected"), [(1, 1), (0, 0), (-1, 0)])
def test_an_unknown_group_flag_is_no_group(flag, expected):
    metric = MeanAveragePrecision(protocol="openimages")
    metric.update(found([INSIDE], [1]), [{"boxes": [BOX], "labels": [1], "is_group_of": [flag]}])
    assert quietly(metric.compute)["map"] == expected


@pytest.mark.parametrize("seed", range(4))
def test_errors_under_a_class_limit_are_those_of_the_detections_within_it(seed):
    preds, target = tied_scene(seed)
    scores, labels = (torch.cat([pred[key] for pred in preds]) for key in ("scores", "labels"))
    order, within = scores.argsort(descending=True, stable=True), torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        within[order[labels[order] == label][:6]] = True
    masks = within.split([len(pred["labels"]) for pred in preds])
    cut = [{key: values[kept] for key, values in pred.items()} for pred, kept in zip(preds, masks)]
    rules = replace(PROTOCOLS["coco"], limit_per="class", max_detections=(6,))
    limited, expected = (quietly(filled(side, target, protocol=rules).diagnose) for side in (preds, cut))
    assert not within.all() and limited.error_counts == expected.error_counts
    assert limited.baseline == pytest.approx(expected.baseline) and limited.worst_images() == expected.worst_images()


@pytest.mark.parametrize(("x", "more"), [(1600, {}), (10, {"ego_position": [1600, 1640, 0]})])
def test_boxes_in_another_frame_than_the_vehicle_are_mentioned(x, more):
    metric = MeanAveragePrecision(protocol="nuscenes", class_names=CLASSES)
    box = [[x, 0, 1, 5, 2, 1.5, 0]]
    metric.update(found(box, [0]), [{"boxes": box, "labels": [0], **more}])
    with pytest.warns(UserWarning, match="'ego_position' in the same frame"):
        metric.compute()


def test_an_ego_position_must_be_finite():
    metric = MeanAveragePrecision(protocol="nuscenes", class_names=CLASSES)
    metric.update(found([], []), [{"boxes": [[70, 0, 1, 5, 2, 1, 0]], "labels": [0], "ego_position": [math.nan] * 3}])
    with pytest.raises(ValueError, match="not a finite 'ego_position'"):
        metric.compute()


def test_seconds_in_float16_are_mentioned():
    segment, metric = torch.tensor([[3000.9, 3002.9]]), MeanAveragePrecision(protocol="activitynet")
    metric.update(found(segment.half(), [0]), [{"boxes": segment, "labels": [0]}])
    with pytest.warns(UserWarning, match="float16"):
        metric.compute()


def test_a_range_of_lengths_may_have_the_name_and_bounds_of_one_of_cocos():
    segment = {"boxes": torch.tensor([[0, 40]]), "labels": torch.tensor([0]), "scores": torch.tensor([1.0])}
    assert computed([segment], [segment], protocol="activitynet", area_ranges={"small": (0, 1024)})["map_small"] == 1


def test_a_protocol_that_is_set_later_brings_its_box_format():
    metric = MeanAveragePrecision()
    metric.protocol = "activitynet"
    assert metric.box_format == "start_end"
