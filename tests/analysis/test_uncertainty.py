"""Intervals and paired comparisons. `python -m benchmarks coverage` measures their coverage at length."""

import json
import math

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from lightning_map.analysis.resampling import Resampled
from lightning_map.engine.subsets import ap_of_subsets
from lightning_map.results.uncertainty import interval_around, student_quantile
from tests.support.scenes import filled, image, quietly, tied_scene


def report(preds, target, device="cpu", **arguments):
    return quietly(filled(preds, target, device, batch=256, **arguments).report)


def simulate(seed, images, classes=3):
    """Long-tailed targets, and a worse and a better detector's predictions. Some images are harder for both."""
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(1, classes + 1)
    target, worse, better = [], [], []
    for _ in range(images):
        count, hardness = 1 + rng.poisson(3), rng.uniform(0.5, 1.5)
        boxes = np.arange(count)[:, None] * 200.0 + [0, 0, 60, 60]
        labels = rng.choice(classes, count, p=popularity / popularity.sum())
        target.append({"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)})
        shared = rng.normal(0, 3, (2 * count, 4)) * np.repeat([1, 8], count)[:, None]
        for preds, spread in ((worse, 2.5), (better, 2)):
            error = hardness * (shared + rng.normal(0, spread, shared.shape))
            scores = 1 / (1 + np.abs(error).mean(1) * rng.lognormal(0, 0.7, 2 * count))
            found = {"boxes": np.tile(boxes, (2, 1)) + error, "scores": scores, "labels": np.tile(labels, 2)}
            preds.append({key: torch.tensor(value) for key, value in found.items()})
    return target, worse, better


def reports(seed, images, classes=3):
    target, *detectors = simulate(seed, images, classes)
    return [report(preds, target, area_ranges={}) for preds in detectors]


def covers(interval, value):
    return interval.low <= value <= interval.high


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"average": "micro"},
        {"max_detection_thresholds": [2]},
        *({"protocol": p} for p in ("voc12", "yolov5", "lvis")),
    ],
    ids=str,
)
def test_subsets_score_as_their_images_alone_do(arguments, device):
    preds, target = tied_scene(5, images=8, classes=6)
    subsets = torch.tensor([[1] * 8, [1, 0] * 4, [0] * 4 + [1] * 4, [1, 1, 1, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0, 1, 1]])
    scored = ap_of_subsets(report(preds, target, device, **arguments)._headline, subsets.bool())
    for subset, by_class in zip(subsets, scored, strict=True):
        chosen = np.flatnonzero(subset)
        expected = report([preds[i] for i in chosen], [target[i] for i in chosen], **arguments).scalars()["map"]
        assert float(by_class.nanmean()) == pytest.approx(expected, abs=1e-12)


def test_the_seed_alone_decides():
    result, state = reports(0, 20)[0], torch.get_rng_state()
    interval = result.bootstrap(20)
    assert interval == result.bootstrap(20) != result.bootstrap(20, seed=1)
    assert (
        interval.low < result.bootstrap(20, level=0.5).low < interval.value == result.scalars()["map"] < interval.high
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert "(99.9% interval" in str(result.bootstrap(2, level=0.999))


def hits_and_misses(is_found, labels):
    """One object an image, found exactly or not at all."""
    box = torch.tensor([[0.0, 0, 50, 50]])
    target = [{"boxes": box, "labels": torch.tensor([label])} for label in labels]
    moved = (box if found else box + 99 for found in is_found)
    preds = [item | {"boxes": boxes, "scores": torch.ones(1)} for item, boxes in zip(target, moved, strict=True)]
    return report(preds, target, area_ranges={})


def test_intervals_cover_the_mean_of_sets_with_thin_classes():
    # The middle of the distribution tells a wrong width in fewer trials than its tails do.
    target, preds, _ = simulate(0, 150 * 16, classes=80)
    sets = (slice(start, start + 16) for start in range(0, len(target), 16))
    intervals = [report(preds[images], target[images], area_ranges={}).bootstrap(20, level=0.8) for images in sets]
    mean = np.mean([interval.value for interval in intervals])
    assert 0.72 <= np.mean([covers(interval, mean) for interval in intervals]) <= 0.88


@pytest.mark.parametrize(("images", "student"), [(40, 2.023), (5, 2.776)])
def test_with_a_class_an_image_the_interval_is_students_for_a_mean(images, student):
    is_found = np.arange(images) % 2 == 0
    interval = hits_and_misses(is_found, range(images)).bootstrap(1000, level=0.95)
    expected = student * is_found.std(ddof=1) / math.sqrt(images)
    assert interval.high == pytest.approx(min(1, is_found.mean() + expected), abs=0.012)
    assert interval.low == pytest.approx(max(0, is_found.mean() - expected), abs=0.012)


def test_an_odd_number_of_images_leaves_the_standard_error_right():
    values = torch.tensor([0.4, 0.5, 0.6], dtype=torch.float64)
    interval = interval_around(
        0.5, Resampled(3, values.repeat(1000)[:, None], (values.sum() - values)[:, None] / 2), 0.95
    )
    assert interval.high - 0.5 == pytest.approx(4.303 * 0.1 / math.sqrt(3), rel=0.01)


@pytest.mark.parametrize(
    ("level", "degrees", "tabulated"), [(0.95, 1, 12.706), (0.95, 4, 2.776), (0.99, 30, 2.750), (0.5, 10_000, 0.6745)]
)
def test_student_quantiles(level, degrees, tabulated):
    assert student_quantile(level, degrees) == pytest.approx(tabulated, abs=1e-3)


def test_the_interval_is_longer_towards_the_rare_outcome():
    is_rare = np.arange(32) < 6
    few_hits, few_misses = (hits_and_misses(is_found, range(32)).bootstrap(50) for is_found in (is_rare, ~is_rare))
    assert few_hits.high - few_hits.value > 1.1 * (few_hits.value - few_hits.low)
    assert few_misses.value - few_misses.low > 1.1 * (few_misses.high - few_misses.value)


def test_thin_classes_are_said_to_score_higher_and_do():
    target, preds, better = simulate(0, 2000, classes=40)
    large = report(preds, target).bootstrap(2)
    small = [report(preds[start::50], target[start::50]).bootstrap(2) for start in range(10)]
    assert all("a larger set would score lower" in str(interval) for interval in small)
    assert np.mean([interval.value for interval in small]) > large.value + 0.01
    assert list(small[0].to_dict()) == ["value", "low", "high", "level"]
    assert "larger set" not in str(large)

    target, preds, better = target[:40], preds[:40], better[:40]
    assert not report(preds, target, average="micro").bootstrap(2).has_thin_classes
    comparison = report(better, target).compare(report(preds, target), 2)
    assert "larger set" not in str(comparison)
    assert list(comparison.to_dict()["difference"]) == ["value", "low", "high", "level"]


@pytest.mark.parametrize("found", [True, False])
def test_a_detector_that_never_varies_would_not_score_lower(found):
    assert "larger set" not in str(hits_and_misses([found] * 6, range(6)).bootstrap(10))


def test_a_paired_comparison():
    worse, better = reports(0, 150)
    comparison = better.compare(worse, 40)
    gain, changes = comparison.difference, (better.average_precision - worse.average_precision).mean(1).tolist()
    assert gain.value == pytest.approx(np.mean(changes))
    assert comparison.is_significant
    assert [row["difference"] for row in comparison.classes] == pytest.approx(sorted(changes, key=abs, reverse=True))
    assert worse.compare(better, 40).difference.high == pytest.approx(-gain.low)
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["difference"]["low"] == gain.low
    assert str(gain) in str(comparison)

    itself = worse.compare(worse, 5)
    assert (itself.difference.low, itself.difference.high, itself.is_significant) == (0, 0, False)


def test_ids_pair_images_that_came_in_another_order():
    target, worse, better = simulate(0, 12)
    target = [item | {"image_id": index} for index, item in enumerate(target)]
    baseline = report(worse, target)
    assert report(better[::-1], target[::-1]).compare(baseline, 5) == report(better, target).compare(baseline, 5)


def test_a_class_that_only_one_side_predicts_is_no_obstacle():
    target, worse, better = simulate(0, 5)
    better[0]["labels"] = better[0]["labels"] - 9
    assert len(report(better, target).compare(report(worse, target), 5).classes) == 3


def test_what_cannot_be_compared():
    target, preds, _ = simulate(0, 6)
    result = report(preds, target)
    for arguments in ({"protocol": "voc12"}, {"iou_thresholds": [0.5]}, {"average": "micro"}):
        with pytest.raises(ValueError, match="same IoU type, protocol and settings"):
            result.compare(report(preds, target, **arguments))
    for images in (slice(1, None), slice(None, None, -1)):
        with pytest.raises(ValueError, match="same images and ground truth"):
            result.compare(report(preds[images], target[images]))
    for arguments in ({"resamples": 1}, {"level": 95}):
        with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`"):
            result.bootstrap(**arguments)


def test_without_truths_there_is_no_interval():
    for result in (quietly(MeanAveragePrecision().report), report([image([[0, 0, 9, 9]], scores=[0.5])], [image([])])):
        assert math.isnan(result.bootstrap(3).low)
        assert not result.compare(result, 3).is_significant


def test_one_image_gives_no_interval():
    worse, better = reports(0, 1)
    comparison = better.compare(worse, 3)
    assert comparison.difference.value
    assert math.isnan(better.bootstrap(3).low)
    assert not comparison.is_significant


def test_a_saved_baseline(tmp_path, device):
    target, worse, better = simulate(0, 12)
    baseline, ours = report(worse, target), report(better, target, device)
    baseline.save(tmp_path / "baseline")
    assert ours.compare(tmp_path / "baseline", 3) == ours.compare(str(tmp_path / "baseline"), 3)
    assert str(ours.compare(tmp_path / "baseline", 3)) == str(report(better, target).compare(baseline, 3))


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_each_class_has_the_interval_that_it_would_have_alone(average):
    target, worse, better = simulate(0, 30, classes=2)
    for side in (target, worse, better):
        side[0]["labels"] = side[0]["labels"] * 0 + 5
        for item in side[1:]:
            item["labels"][0] = 0  # so that class 0 is in every other image
    comparison = report(better, target, average=average).compare(report(worse, target, average=average), 20)
    rows = {row["label"]: row for row in comparison.classes}

    def only_class_0(side):
        return [{key: values[item["labels"] == 0] for key, values in item.items()} for item in side]

    ours, theirs = (report(only_class_0(preds), only_class_0(target)) for preds in (better, worse))
    alone = ours.compare(theirs, 20).difference
    assert (rows[0]["low"], rows[0]["high"]) == pytest.approx((alone.low, alone.high), abs=1e-4)
    assert rows[1]["low"] < rows[1]["difference"] < rows[1]["high"]
    assert math.isnan(rows[5]["low"])
    assert "A class needs 5 images" in str(comparison)


def test_comparing_on_the_images_that_agree():
    target, worse, better = simulate(0, 14)
    target = [item | {"image_id": index} for index, item in enumerate(target)]
    old = list(target)
    old[3] = old[3] | {"labels": old[3]["labels"] + 1}
    old[4] = old[4] | {"boxes": old[4]["boxes"] + 1}
    old[5] = old[5] | {key: old[5][key][1:] for key in ("boxes", "labels")}
    # Our ids are also our positions, and both sides have equally many images.
    ours, baseline = report(better[:-1], target[:-1]), report(worse[1:], old[1:])
    with pytest.raises(ValueError, match=r"crowds differ in 2 image\(s\), \[3, 5\].*on_common=True.*other 9"):
        ours.compare(baseline)
    comparison = ours.compare(baseline, 5, on_common=True)
    reasons = {"only_in_report": [0], "only_in_baseline": [13], "different_labels": [3, 5], "different_shapes": [4]}
    assert (comparison.images, comparison.to_dict()["left_out"]) == (9, reasons)
    assert "On 9 common image(s): only this report has 1 image(s), [0]" in str(comparison)
    rest = [[side[index] for index in (1, 2, *range(6, 13))] for side in (target, worse, better)]
    expected = report(rest[2], rest[0]).compare(report(rest[1], rest[0]), 5)
    assert (comparison.difference, comparison.classes) == (expected.difference, expected.classes)
    with pytest.raises(ValueError, match="agree on no image"):
        ours.subset([1, 2]).compare(baseline.subset([6]), on_common=True)
