"""LVIS's fixed AP, whose maximum number of detections is for each class over the whole data set."""

import numpy as np
import pytest

from lightning_map import MeanAveragePrecision
from tests.support.naive_shapes import fixed_ap
from tests.support.scenes import computed, image, row_of_boxes
from tests.support.shape_checks import assert_ap, report_of
from tests.support.shape_scenes import TASKS, THRESHOLDS, fixed_ap_scene

BOX = [[0, 0, 10, 10]]
NOTHING_CHECKED = {"neg_category_ids": (), "not_exhaustive_category_ids": ()}


@pytest.mark.parametrize("cap", [1, 4, 9, 10_000])
def test_ap_equals_a_plain_loop(cap):
    for seed in range(8):
        sides = fixed_ap_scene(seed)
        report = report_of(*sides, protocol="lvis-fixed", iou_thresholds=THRESHOLDS, max_detection_thresholds=[cap])
        assert_ap(report, fixed_ap(*sides, THRESHOLDS, cap), note=f"seed {seed}")
        medium = np.array(list(fixed_ap(*sides, THRESHOLDS, cap, (32**2, 96**2)).values()))
        assert report.scalars()["map_medium"] == pytest.approx(np.nanmean(medium)), seed


def test_equal_scores_at_the_cap_go_by_image_id():
    task = TASKS["lvis-fixed"]
    for seed in range(4):
        preds, target = task.scene(seed)
        descending = [item | {"image_id": 99 - index} for index, item in enumerate(target)]
        assert_ap(report_of(preds, descending, **task.arguments), task.plain_loop(preds[::-1], target[::-1]))


def test_a_detection_on_an_unchecked_image_uses_up_a_place():
    preds = [image(BOX, scores=[0.9]), image(BOX, scores=[0.5])]
    target = [image([], **NOTHING_CHECKED), image(BOX, **NOTHING_CHECKED)]
    maps = [computed(preds, target, protocol="lvis-fixed", max_detection_thresholds=[cap])["map"] for cap in (1, 2)]
    assert maps == [0, 1]


def test_each_of_several_caps_gives_its_own_recall():
    sides, arguments = fixed_ap_scene(0), {"protocol": "lvis-fixed", "iou_thresholds": THRESHOLDS}
    together = computed(*sides, max_detection_thresholds=[2, 9], **arguments)
    for cap in (2, 9):
        assert together[f"mar_{cap}"] == computed(*sides, max_detection_thresholds=[cap], **arguments)[f"mar_{cap}"]
    assert together["mar_2"] < together["mar_9"]


def test_an_image_has_no_cap_of_its_own():
    boxes = row_of_boxes(400)
    assert MeanAveragePrecision(protocol="lvis-fixed").max_detection_thresholds == [10_000]
    result = computed([image(boxes, scores=[0.5] * 400)], [image(boxes, **NOTHING_CHECKED)], protocol="lvis-fixed")
    assert result["mar_10000"] == 1
