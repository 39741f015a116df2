"""Geometries and protocols from outside the package."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from lightning_map import Field, Geometry, MeanAveragePrecision, Protocol, Report
from lightning_map.geometry import Boxes
from lightning_map.protocols import PROTOCOLS, Exclusion
from tests.support.ranks import as_ranks
from tests.support.scenes import assert_identical, computed, filled, image, quietly, tied_scene, whole_batch


class Moments(Geometry):
    """Points on a line."""

    name = "moments"
    fields = (Field("time"),)
    is_distance = True

    def overlap(self, pairs):
        return (self.detections["time"][pairs.detection] - self.ground_truth["time"][pairs.gt]).abs()


MOMENTS = {"iou_type": Moments, "iou_thresholds": [0.5, 2, 4], "interpolation": "all-point"}


def moments(seed, images=9):
    rng = np.random.default_rng(seed)

    def side(count):
        return {
            "time": torch.tensor(rng.integers(-20, 20, count) / 2),
            "labels": torch.tensor(rng.integers(0, 2, count)),
        }

    return [side(12) | {"scores": torch.tensor(rng.random(12))} for _ in range(images)], [
        side(5) for _ in range(images)
    ]


def plain_average_precision(preds, target, label, threshold):
    free = [[float(t) for t, own in zip(item["time"], item["labels"]) if own == label] for item in target]
    total, outcomes = sum(map(len, free)), []
    found = [
        (-float(s), at, float(t))
        for at, p in enumerate(preds)
        for s, t, own in zip(p["scores"], p["time"], p["labels"])
        if own == label
    ]
    for _, at, time in sorted(found):
        nearest = min(reversed(range(len(free[at]))), key=lambda index: abs(free[at][index] - time), default=None)
        outcomes.append(nearest is not None and abs(free[at][nearest] - time) <= threshold)
        if outcomes[-1]:
            del free[at][nearest]
    precision = np.cumsum(outcomes) / np.arange(1, len(outcomes) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1][outcomes].sum() / total


@pytest.mark.parametrize("seed", range(3))
def test_matching_by_distance_equals_a_plain_loop(seed, device):
    preds, target = moments(seed)
    expected = [[plain_average_precision(preds, target, label, t) for t in (0.5, 2, 4)] for label in (0, 1)]
    report = filled(preds, target, device, **MOMENTS).report()
    np.testing.assert_allclose(report.average_precision.cpu(), expected, atol=1e-12)
    assert all(math.isnan(report.scalars()[key]) for key in ("map_50", "map_small", "mar_large"))
    assert "AP@0.5-4" in str(report)


def test_everything_else_works_with_a_new_geometry(tmp_path):
    preds, target = moments(0)
    metric = filled(preds, target, **MOMENTS)
    expected = metric.compute()
    assert_identical(MeanAveragePrecision(**MOMENTS)(whole_batch(preds), whole_batch(target)), expected)
    assert_identical(pickle.loads(pickle.dumps(metric)).compute(), expected)
    shares = [list(DistributedSampler(preds, 4, rank, shuffle=False)) for rank in range(4)]
    ranks = [filled([preds[i] for i in share], [target[i] for i in share], **MOMENTS) for share in shares]
    assert_identical(as_ranks(lambda own: own.compute(), ranks), expected)

    metric.report().save(tmp_path / "saved")
    assert str(Report.load(tmp_path / "saved")) == str(metric.report())
    assert metric.report().plot_pr_curves().axes[0].get_title().endswith("distance 0.5")
    ious = computed(preds, target, extended_summary=True, **MOMENTS)["ious"]
    assert float(ious[0, 0].min()) >= 0 < float(ious[0, 0].max())


def test_error_types_by_distance():
    found = {"time": [0, 0.5, 12, 20, 50], "labels": [0] * 5, "scores": [0.9, 0.8, 0.7, 0.6, 0.5]}
    metric = filled([found], [{"time": [0, 10, 20, 90], "labels": [0, 0, 1, 0]}], iou_type=Moments, iou_thresholds=[1])
    counts = {"class": 1, "localization": 1, "both": 0, "duplicate": 1, "background": 1, "missed": 1}
    assert metric.diagnose().error_counts == counts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"iou_type": Moments}, "give the distances as `iou_thresholds`"),
        ({"protocol": Protocol("far", (2.0,), by_distance=True)}, "matches by distance, but 'bbox' by overlap"),
        ({"iou_type": dict}, "`iou_type` must be one of"),
    ],
)
def test_what_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        MeanAveragePrecision(**arguments)


class AlwaysOne:
    def overlap(self, pairs):
        return torch.ones_like(pairs.gt, dtype=torch.float32)


class Overriding(Boxes):
    overlap = AlwaysOne.overlap


class Mixed(AlwaysOne, Boxes):
    pass


class Renamed(Boxes):
    name = "renamed"


@pytest.mark.parametrize("geometry", [Overriding, Mixed])
def test_a_new_overlap_inherits_no_filter(geometry):
    assert computed([image([[0, 0, 9, 9]], scores=[1])], [image([[500, 500, 600, 600]])], iou_type=geometry)["map"] == 1
    assert Renamed.cores is Boxes.cores


class NearOnly(Exclusion):
    fields = (Field("range", default=0),)

    def dropped_ground_truth(self, instances, geometry):
        return instances.gt_fields["range"] > 40

    def dropped_detections(self, instances, geometry):
        return instances.detection_fields["range"] > 40


def test_a_protocol_with_an_exclusion_of_its_own(device, tmp_path):
    protocol = replace(PROTOCOLS["coco"], name="near", exclusions=[NearOnly()])
    scene = [[item | {"range": item["boxes"][:, 2]} for item in side] for side in tied_scene(1, images=12)]
    near = [[{key: value[item["range"] <= 40] for key, value in item.items()} for item in side] for side in scene]
    report = filled(*scene, device, protocol=protocol).report()
    assert 0 < report.scalars()["map"] == quietly(filled(*near).report).scalars()["map"]
    report.save(tmp_path / "saved")
    assert Report.load(tmp_path / "saved").protocol == "near"


@pytest.mark.parametrize("rule", [{"tie": "best"}, {"max_detections": (10, 1)}, {"iou_thresholds": ()}], ids=str)
def test_a_wrong_rule_is_named(rule):
    with pytest.raises(ValueError, match="protocol"):
        Protocol("mine", **rule)
