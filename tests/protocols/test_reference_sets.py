"""3D boxes, segments, Open Images and fixed AP against their reference evaluators' figures.

The plain loops are held to the same figures, since the tests without this data rest on them.
"""

from dataclasses import replace

import numpy as np
import pytest

from lightning_map.protocols import PROTOCOLS
from tests.support import reference_sets as sets
from tests.support.naive_nuscenes import CLASSES, ERRORS, nuscenes
from tests.support.naive_open_images import open_images_ap
from tests.support.naive_reference import THRESHOLDS
from tests.support.naive_shapes import fixed_ap, shapes_ap
from tests.support.scenes import computed, filled, quietly
from tests.support.shape_checks import assert_ap, assert_nuscenes, assert_values

TOLERANCE = 1e-6
DEVKIT_ERRORS = dict(zip(ERRORS, ["trans_err", "scale_err", "orient_err", "vel_err", "attr_err"]))


def checked_report(sides, plain_loop, expected, **arguments):
    """The report, once it and the plain loop have given the `expected` `{label: [AP at each threshold]}`."""
    assert_values(plain_loop, expected, TOLERANCE)
    report = quietly(filled(*sides, batch=32, **arguments).report)
    assert_ap(report, expected, TOLERANCE)
    return report


@pytest.mark.parametrize("name", ["nuscenes-mini", "nuscenes-sim"])
def test_the_nuscenes_devkits_figures(data, name):
    sides, devkit = sets.nuscenes_samples(data / name), sets.read_json(data / name / "expected.json")
    aps = {label: list(devkit["label_aps"][own].values()) for label, own in enumerate(CLASSES)}
    errors = {
        label: {ours: devkit["label_tp_errors"][own][theirs] for ours, theirs in DEVKIT_ERRORS.items()}
        for label, own in enumerate(CLASSES)
    }
    overall = {f"m{ours}": devkit["tp_errors"][theirs] for ours, theirs in DEVKIT_ERRORS.items()}
    expected = aps, errors, overall | {"map": devkit["mean_ap"], "nds": devkit["nd_score"]}
    for plain_loop, theirs in zip(nuscenes(*sides), expected):
        assert_values(plain_loop, theirs, TOLERANCE)

    metric = filled(*sides, protocol="nuscenes", class_names=CLASSES)
    assert_nuscenes(metric, expected, TOLERANCE)
    if name == "nuscenes-mini":
        published = sets.read_json(data / name / "published.json")["mean_ap"]
        assert float(quietly(metric.compute)["map"]) == pytest.approx(published, abs=TOLERANCE)


def test_mmdetection3ds_indoor_figures(data):
    folder = data / "indoor3d-sim"
    sides, theirs = sets.scenes_3d(folder, 7), sets.read_json(folder / "expected.json")
    expected = {label: [theirs[f"{label}_AP_{iou}"] for iou in ("0.25", "0.50")] for label in range(6)}
    report = checked_report(sides, shapes_ap(*sides, "scannet", [0.25, 0.5]), expected, protocol="scannet")
    ours = [report.scalars()[key] for key in ("map_25", "map_50")]
    ours += [float(report.operating_point(0, iou).macro_recall) for iou in (0.25, 0.5)]
    assert ours == pytest.approx([theirs[key] for key in ("mAP_0.25", "mAP_0.50", "mAR_0.25", "mAR_0.50")], abs=1e-6)


def test_monais_figures(data):
    folder = data / "monai3d-sim"
    sides, theirs = sets.scenes_3d(folder, 6), sets.read_json(folder / "expected.json")
    thresholds = [0.1, 0.5, 0.75]
    expected = {label: [theirs[f"{label}_AP_IoU_{iou:.2f}_MaxDet_100"] for iou in thresholds] for label in range(3)}
    plain_loop = shapes_ap(*sides, "coco", thresholds, cap=100)
    checked_report(sides, plain_loop, expected, box_format="xyzxyz", iou_thresholds=thresholds)

    def result(*more):
        arguments = {"iou_thresholds": [*np.linspace(0.1, 0.5, 9), *more], "max_detection_thresholds": [1, 5, 100]}
        return computed(*sides, box_format="xyzxyz", class_metrics=True, **arguments)

    def figure(name, cap=100):
        return theirs[f"{name}_IoU_0.10_0.50_0.05_MaxDet_{cap}"]

    ap, ar = result(), result(0.75)  # whatever its key says, MONAI's mAR is over every threshold that it evaluates
    ours = [ap["map"], *ap["map_per_class"], *(ar[f"mar_{cap}"] for cap in (1, 5, 100))]
    expected = [*map(figure, ("mAP", "0_mAP", "1_mAP", "2_mAP")), *(figure("mAR", cap) for cap in (1, 5, 100))]
    assert list(map(float, ours)) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("benchmark_name", ["thumos", "activitynet"])
def test_activitynets_figures(data, benchmark_name):
    *sides, names = sets.thumos(data / "thumos")
    theirs = sets.read_json(data / "thumos" / "expected.json")[benchmark_name]
    expected = {label: theirs["ap"][name] for label, name in enumerate(names)}
    plain_loop = shapes_ap(*sides, "activitynet", theirs["thresholds"])
    thresholds = theirs["thresholds"] if benchmark_name == "thumos" else None
    report = checked_report(sides, plain_loop, expected, protocol="activitynet", iou_thresholds=thresholds)
    assert report.scalars()["map"] == pytest.approx(theirs["average_map"], abs=TOLERANCE)


@pytest.mark.parametrize("variant", ["challenge", "challenge_without_hierarchy", "group_weight_0"])
def test_the_open_images_challenges_figures(data, variant):
    folder = data / "openimages-sim"
    theirs, groups_count = sets.read_json(folder / "expected.json")[variant], variant != "group_weight_0"
    names, expected = list(theirs["ap"]), {label: [ap] for label, ap in enumerate(theirs["ap"].values())}
    tree = None if variant == "challenge_without_hierarchy" else sets.read_json(folder / "hierarchy.json")
    sides = sets.open_images(folder, names)
    plain_loop = open_images_ap(*sides, sets.parents_in(tree, names) if tree else {}, groups_count=groups_count)
    protocol = "openimages" if groups_count else replace(PROTOCOLS["openimages"], crowds="ignored_group")
    report = checked_report(sides, plain_loop, expected, protocol=protocol, class_names=names, class_hierarchy=tree)
    assert report.scalars()["map"] == pytest.approx(theirs["map"], abs=TOLERANCE)


@pytest.mark.parametrize("cap", [10_000, 20])
def test_fixed_aps_figures(data, cap):
    *sides, frequencies = sets.lvis(data / "lvis-val-100" / "gt.json", data / "lvis-fixed" / "dt.json")
    theirs = sets.read_json(data / "lvis-fixed" / "expected.json")[f"fixed_{cap}"]
    plain_loop = fixed_ap(*sides, [THRESHOLDS[5]], cap)
    assert np.nanmean(list(plain_loop.values())) == pytest.approx(theirs["AP75"], abs=TOLERANCE)

    caps = [cap] if cap == 20 else None
    metric = filled(*sides, protocol="lvis-fixed", max_detection_thresholds=caps, class_frequencies=frequencies)
    keys = {"map": "AP", "map_50": "AP50", "map_75": "AP75", f"mar_{cap}": "AR@-1"}
    for name in ("small", "medium", "large"):
        keys |= {f"map_{name}": f"AP{name[0]}", f"mar_{name}": f"AR{name[0]}@-1"}
    keys |= {f"map_{name}": f"AP{name[0]}" for name in ("rare", "common", "frequent")}
    result = quietly(metric.compute)
    assert_values({name: float(result[ours]) for ours, name in keys.items()}, theirs, TOLERANCE)
