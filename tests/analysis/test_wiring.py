"""A wiring mistake is named once, and data without one gets no hint."""

import pickle
import re
import warnings
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from lightning_map import MeanAveragePrecision
from lightning_map.analysis import wiring
from lightning_map.analysis.wiring_readings import COCO_IDS, FORMATS
from lightning_map.functional import mean_average_precision
from tests.support.scenes import assert_identical, computed, filled
from tests.support.workloads import Workload, generate, untrained_detr

IDS = torch.from_numpy(COCO_IDS)


@cache
def scene(seed=0, images=80, classes=80):
    return generate(Workload(images, classes, 7, 20), seed)


def changed(images, key, change):
    return [item | {key: change(item[key])} for item in images]


def in_format(images, box_format, given="xyxy"):
    return changed(images, "boxes", lambda boxes: box_convert(boxes.reshape(-1, 4), given, box_format))


def scaled(images, x, y):
    return changed(images, "boxes", lambda boxes: boxes * torch.tensor([x, y, x, y]))


def shifted(images, shift):
    return changed(images, "labels", lambda labels: labels + shift)


def warnings_of(call, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **kwargs)
    return [str(warning.message) for warning in caught]


@pytest.fixture(autouse=True)
def no_search_fails(request):
    """A search that fails is silent, and would pass for one that rightly found nothing."""
    errors, search = [], wiring._search

    def watched(*args):
        try:
            return search(*args)
        except Exception as error:
            errors.append(error)
            raise

    with mock.patch.object(wiring, "_search", watched):
        yield
    assert not errors or "even_if_it_fails" in request.node.name


def hints_of(call, *args, **kwargs):
    return [message for message in warnings_of(call, *args, **kwargs) if "wrongly wired" in message]


def hints(preds, target, **arguments):
    return hints_of(mean_average_precision, preds, target, **arguments)


def assert_named(found, change, right):
    """The one hint has `change`, a pattern, and nothing else, and promises about the `right` mAP."""
    (hint,) = found
    named, promised = re.search(r"with (.*), mAP would be about (\d\.\d+)", hint).groups()
    assert re.fullmatch(change, named), hint
    assert -(0.12 if "or more" in hint else 0.04) < float(promised) - float(right["map"]) < 0.04, hint


def in_own_sizes(images):
    return [scaled([item], 0.6 + index % 7 / 5, 0.7 + index % 5 / 4)[0] for index, item in enumerate(images)]


def as_ids(images):
    return changed(images, "labels", lambda labels: IDS[labels])


def swapped(images):
    return changed(images, "boxes", lambda boxes: boxes[:, [1, 0, 3, 2]])


#: What is done to sound `xyxy` predictions and targets with labels from 0 to 79, and the change that undoes it.
MISTAKES = {
    "one up": (lambda p, t: (shifted(p, 1), t), "predicted labels lowered by 1"),
    "three down": (lambda p, t: (p, shifted(t, 3)), "predicted labels raised by 3"),
    "positions": (lambda p, t: (p, as_ids(t)), r"predicted labels mapped from positions .*\(0 to 79\) to .*"),
    "from one": (lambda p, t: (shifted(p, 1), as_ids(t)), r"predicted labels mapped from .*\(1 to 80\) to .*"),
    "ids": (lambda p, t: (as_ids(p), t), r"predicted labels mapped from COCO's category ids .*\(0 to 79\)"),
    "scale": (lambda p, t: (scaled(p, 1.25, 1.25), t), r"predicted boxes multiplied by 0\.(8|79\d|80\d)"),
    "slight scale": (lambda p, t: (scaled(p, 1.05, 1.05), t), r"predicted boxes multiplied by 0\.95\d?"),
    "two scales": (lambda p, t: (scaled(p, 1, 4 / 3), t), r"predicted boxes multiplied by \S+ in x and 0\.7\d+ in y"),
    "own scales": (lambda p, t: (in_own_sizes(p), t), "predicted boxes rescaled, image by image, .*"),
    "yxyx": (lambda p, t: (swapped(p), t), "x and y swapped in the predicted boxes"),
    "raw detr": (
        lambda p, t: (in_format(scaled(p, 1 / 640, 1 / 480), "cxcywh"), t),
        r"predicted boxes converted from cxcywh to xyxy and predicted boxes multiplied by 6\d\d in x and 4\d\d in y",
    ),
    "format and labels": (
        lambda p, t: (shifted(in_format(p, "xywh"), 1), t),
        "predicted boxes converted from xywh to xyxy and predicted labels lowered by 1",
    ),
}
# The metric refuses targets that are wrongly declared as xyxy.
WRONG_FORMATS = [
    (found, true, declared)
    for found in FORMATS
    for true in FORMATS
    for declared in FORMATS
    if {found, true} != {declared} and (declared != "xyxy" or true == "xyxy")
]


@pytest.fixture(scope="module", params=["generated", "real"])
def sound(request):
    if request.param == "generated":
        preds, target = scene(images=120)
    else:
        folder = request.getfixturevalue("data") / "coco128-yolov5s"
        sides = MeanAveragePrecision.coco_to_tm(folder / "dt.json", folder / "gt.json")
        preds, target = (
            changed(in_format(side, "xyxy", "xywh"), "labels", lambda ids: torch.searchsorted(IDS, ids.long()))
            for side in sides
        )
    return preds, target, computed(preds, target)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_mistake_is_named(sound, mistake):
    (preds, target, right), (spoil, change) = sound, MISTAKES[mistake]
    assert_named(hints(*spoil(preds, target)), change, right)


@pytest.mark.parametrize(("found", "true", "declared"), WRONG_FORMATS)
def test_the_format_is_named(sound, found, true, declared):
    preds, target, right = sound
    sides = {"predicted": found, "target": true}
    change = " and ".join(
        f"{s} boxes converted from {name} to {declared}" for s, name in sides.items() if name != declared
    )
    change = f"`box_format='{true}'` in place of '{declared}'" if found == true else change
    assert_named(hints(in_format(preds, found), in_format(target, true), box_format=declared), change, right)


def with_shapes(item, iou_type):
    centred = box_convert(item["boxes"], "xyxy", "cxcywh")
    if iou_type == "bbox":
        return item | {"boxes": torch.cat([centred, torch.full((len(centred), 1), 0.3)], 1)}
    if iou_type == "keypoints":
        return item | {"keypoints": torch.cat([centred[:, :2], torch.ones(len(centred), 1)], 1)[:, None]}
    x1, y1, x2, y2 = item["boxes"].T[..., None, None] / 8
    x, y = torch.arange(80), torch.arange(60)[:, None]
    return item | {"masks": (x >= x1) & (x <= x2) & (y >= y1) & (y <= y2)}


@pytest.mark.parametrize(
    "arguments",
    [{"iou_type": "segm"}, {"iou_type": "keypoints", "keypoint_sigmas": [0.1]}, {"box_format": "cxcywhr"}],
    ids=["masks", "keypoints", "rotated"],
)
def test_labels_of_other_shapes(arguments):
    kind = arguments.get("iou_type", "bbox")
    preds, target = ([with_shapes(item, kind) for item in side] for side in scene(images=300, classes=4))
    found = hints_of(filled(shifted(preds, 1), target, batch=50, **arguments).compute)
    assert_named(found, "predicted labels lowered by 1", computed(preds, target, **arguments))
    assert "on a sample of 256 images" in found[0]


def test_one_class_under_two_numbers():
    preds, target = scene(classes=1)
    assert_named(hints(preds, shifted(target, 1)), "predicted labels raised by 1", computed(preds, target))


@pytest.mark.parametrize("arguments", [{"average": "micro"}, {"protocol": "lvis"}, {"extended_summary": True}], ids=str)
def test_other_settings(arguments):
    preds, target = scene()
    found = hints_of(filled(swapped(preds), target, **arguments).report)
    assert_named(found, "x and y swapped .*", computed(preds, target, **arguments))


def test_on_any_device(device):
    preds, target = scene()
    metric = filled(preds, target, device, batch=40, box_format="xywh")
    assert_named(hints_of(metric.compute), "`box_format='xyxy'` .*", computed(preds, target))


def test_normalised_boxes_get_one_warning():
    preds, target = scene()
    (message,) = warnings_of(mean_average_precision, scaled(preds, 1 / 640, 1 / 480), target)
    assert "normalised" in message


def weakened(preds, seed, jitter, wrong_labels):
    generator = torch.Generator().manual_seed(seed)

    def moved(boxes):
        noise = jitter * torch.randn(boxes.shape, generator=generator)
        return torch.cat([boxes[:, :2] + noise[:, :2] * boxes[:, 2:], boxes[:, 2:] * noise[:, 2:].exp()], 1)

    def confused(labels):
        is_wrong = torch.rand(labels.shape, generator=generator) < wrong_labels
        return labels.where(~is_wrong, torch.randint(0, 3, labels.shape, generator=generator))

    preds = in_format(changed(in_format(preds, "cxcywh"), "boxes", moved), "xyxy", "cxcywh")
    return changed(preds, "labels", confused)


def centred_objects(seed, sizes):
    """One large object in the middle of each image, and a model that has learnt only that, a little too small."""
    rng = np.random.default_rng(seed)
    size = rng.uniform(*sizes, (200, 1, 1))
    boxes = torch.tensor(size * rng.normal([0.2, 0.2, 0.8, 0.8], 0.04, (200, 1, 4)))
    target = [{"boxes": box, "labels": torch.zeros(1).long()} for box in boxes]
    guess = {"boxes": torch.tensor([[80.0, 80, 320, 320]]), "scores": torch.ones(1)}
    return [item | guess for item in target], target


def honest_cases(seed):
    preds, target = scene(seed, images=40, classes=3)
    yield "sound", preds, target
    yield "mediocre", weakened(preds, seed, 0.1, 0.3), target
    yield "weak", weakened(preds, seed, 0.3, 0.7), target
    yield "random labels", weakened(preds, seed, 0, 1), target
    yield "one label for all", changed(preds, "labels", torch.ones_like), target
    yield "random", scene(seed + 1, images=40, classes=3)[0], target
    yield "untrained", *untrained_detr(12, seed)
    yield "still camera", preds[:1] * 40, target[:1] * 40
    yield "centred", *centred_objects(seed, (500, 500))
    yield "centred, of many sizes", centred_objects(seed, (200, 2000))[0], centred_objects(seed, (200, 2000))[1]


@pytest.mark.parametrize("seed", range(6))
def test_no_false_hint(seed):
    box_format = FORMATS[seed % 3]
    for name, preds, target in honest_cases(seed):
        assert not hints(in_format(preds, box_format), in_format(target, box_format), box_format=box_format), name


@pytest.mark.parametrize("box_format", FORMATS)
def test_no_false_hint_for_weaker_versions_of_a_model(sound, box_format):
    preds, target, _ = sound
    for jitter, wrong_labels in ((0, 0), (0.1, 0.2), (0.3, 0.5)):
        weak = in_format(weakened(preds, 0, jitter, wrong_labels), box_format)
        assert not hints(weak, in_format(target, box_format), box_format=box_format)


def test_a_few_boxes_prove_nothing():
    for seed in range(20):
        preds, target = generate(Workload(2, 3, 2, 5, count_spread=0.3), seed)
        assert not hints(shifted(preds, 1), target)
        assert not hints(preds, target, box_format="xywh")


def test_a_metric_hints_once_and_never_in_forward():
    preds, target = scene()
    metric = MeanAveragePrecision()
    assert not hints_of(metric, shifted(preds, 1), target)
    assert len(hints_of(metric.report)) == 1
    metric.reset()
    metric.update(shifted(preds, 1), target)
    with mock.patch.object(wiring, "sample_of") as sample_of:
        assert not hints_of(metric.compute) + hints_of(pickle.loads(pickle.dumps(metric)).compute)
    sample_of.assert_not_called()


def test_log_to_hints():
    preds, target = scene()
    with mock.patch("lightning_map.metric.epoch_log"):
        assert len(hints_of(filled(shifted(preds, 1), target).log_to, None)) == 1


@pytest.mark.parametrize("box_format", FORMATS)
def test_sound_data_gets_one_glance_at_most_and_no_search(sound, box_format):
    metric = filled(*(in_format(side, box_format) for side in sound[:2]), batch=16, box_format=box_format)
    with mock.patch.object(wiring, "sample_of") as sample_of:
        assert not hints_of(metric.compute)
        with mock.patch.object(wiring, "glance_at") as glance_at:
            assert not hints_of(metric.compute)
    assert not sample_of.called
    assert not glance_at.called


def test_a_sound_epoch_does_not_hide_a_later_mistake():
    preds, target = scene()
    metric = filled(preds, target)
    assert not hints_of(metric.compute)
    metric.reset()
    metric.update(scaled(preds, 1.05, 1.05), target)
    assert len(hints_of(metric.compute)) == 1


def test_a_search_changes_nothing_even_if_it_fails():
    preds, target = scene()
    metric = filled(scaled(shifted(preds, 1), 2, 2), target, batch=len(preds))
    with mock.patch.object(wiring, "better_boxes", side_effect=RuntimeError) as failing:
        expected = metric.compute()
    assert failing.called
    assert len(hints_of(metric.compute)) == 1
    assert_identical(metric.compute(), expected)
