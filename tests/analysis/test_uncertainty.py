"""Bootstrap intervals and paired comparisons. `python -m tests.test_uncertainty` measures their coverage at length."""

import json
import math

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from tests.support.scenes import filled, image, quietly, tied_scene


def report(preds, target, device="cpu", **arguments):
    return quietly(filled(preds, target, device, batch=256, **arguments).report)


def simulate(seed, images, classes=3):
    """The targets, and a worse and a better detector's predictions. Some images are harder than others for both."""
    rng = np.random.default_rng(seed)
    target, worse, better = [], [], []
    for _ in range(images):
        count, hardness = 1 + rng.poisson(3), rng.uniform(0.5, 1.5)
        boxes, labels = np.arange(count)[:, None] * 200.0 + [0, 0, 60, 60], rng.integers(0, classes, count)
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
def test_a_resample_equals_really_repeating_the_images(arguments, device):
    preds, target = tied_scene(5, images=8, classes=6)
    for pred in preds:  # Scores tie between images only: in a resample, the copies of a detection rank side by side.
        pred["scores"] = torch.arange(len(pred["scores"])) / 12
    generator, expected = torch.Generator().manual_seed(4), []
    for _ in range(8):
        drawn = sorted(torch.randint(8, (8,), generator=generator).tolist())
        expected.append(report([preds[i] for i in drawn], [target[i] for i in drawn], **arguments).scalars()["map"])
    assert report(preds, target, device, **arguments)._resampled(8, 4).tolist() == pytest.approx(expected, abs=1e-12)


def test_the_seed_alone_decides():
    result, state = reports(0, 20)[0], torch.get_rng_state()
    interval = result.bootstrap(20)
    assert interval == result.bootstrap(20) != result.bootstrap(20, seed=1)
    assert (
        interval.low < result.bootstrap(20, level=0.5).low < interval.value == result.scalars()["map"] < interval.high
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert "(99.9% interval" in str(result.bootstrap(2, level=0.999))


def test_intervals_cover_the_true_map_as_often_as_they_claim():
    truth = reports(10**6, 3000)[0].scalars()["map"]
    samples = (simulate(seed, 40) for seed in range(40))
    intervals = [report(preds, target, area_ranges={}).bootstrap(30, level=0.7) for target, preds, _ in samples]
    assert 0.55 <= np.mean([covers(interval, truth) for interval in intervals]) <= 0.85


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
        with pytest.raises(ValueError, match="same images and truths"):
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


if __name__ == "__main__":
    for images, classes in ((30, 3), (200, 3), (100, 40)):
        low, high = (result.scalars()["map"] for result in reports(10**6, 30000, classes))
        covered = [
            (covers(worse.bootstrap(), low), covers(better.compare(worse).difference, high - low))
            for worse, better in (reports(seed, images, classes) for seed in range(100))
        ]
        print(f"{images} images, {classes} classes: mAP and difference covered in", np.mean(covered, 0))
