"""Boundary AP against its reference's figures, and against a plain erosion."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.cocoeval import COCOeval
from torch.utils._pytree import tree_leaves

from lightning_map import MeanAveragePrecision, Report, evaluate_files
from lightning_map.geometry.bands import WORD, Frames, eroded, unpacked
from lightning_map.geometry.boundaries import band_width
from lightning_map.geometry.strips import from_dense, measure, to_dense
from lightning_map.inputs.columns import join_column
from lightning_map.ops import kernels, offsets
from tests.support.coco_reference import assert_same_arrays, encode, run_pycocotools
from tests.support.detectors import detector, loader, trainer
from tests.support.ranks import own_device, ranks  # noqa: F401
from tests.support.scenes import assert_identical, computed, filled, mask_scene, quietly, to_device, whole_batch
from tests.support.simulated_device import recording

BOUNDARY = {"iou_type": "boundary"}


def plain_band(mask, radius=None):
    radius = radius or max(1, round(0.02 * math.sqrt(mask.shape[0] ** 2 + mask.shape[1] ** 2)))
    core = np.pad(mask.numpy(), radius)
    for axis in (0, 1):
        core = np.lib.stride_tricks.sliding_window_view(core, 2 * radius + 1, axis).all(-1)
    return mask & ~torch.from_numpy(core)


def plain_overlap(found, true, is_crowd):
    def iou(first, second):
        return int((first & second).sum()) / max(1, int((first if is_crowd else first | second).sum()))

    return iou(found, true) if is_crowd else min(iou(found, true), iou(plain_band(found), plain_band(true)))


def plain_evaluation(preds, target, monkeypatch, **params):
    """pycocotools' matching, of the overlaps from a plain loop."""
    found, true = ([mask for item in side for mask in item["masks"]] for side in (preds, target))

    def overlaps(self, image, label):
        detections, truths = sorted(self._dts[image, label], key=lambda row: -row["score"]), self._gts[image, label]
        rows = [
            [plain_overlap(found[d["id"] - 1], true[t["id"] - 1], t["iscrowd"]) for t in truths] for d in detections
        ]
        return np.array(rows) if detections and truths else []

    monkeypatch.setattr(COCOeval, "computeIoU", overlaps)
    return run_pycocotools(preds, target, "segm", **params)


def scene(seed, **arguments):
    """A scene of masks whose images are each enlarged by another factor, so that their bands differ in width."""
    sides = mask_scene(seed, **arguments)
    for side in sides:
        for index, item in enumerate(side):
            item["masks"] = item["masks"].repeat_interleave(1 + index % 3, 1).repeat_interleave(1 + index % 4, 2)
    return sides


def blobs(size, generator):
    """An empty mask, a full one, and unions of rectangles with pinholes, many of them at the image's edge."""
    masks = torch.zeros(6, *size, dtype=torch.bool)
    for mask in masks[2:].unbind() * 3:
        ends = (torch.rand(2, 2, generator=generator).sort().values * 1.6 - 0.3).clamp(0, 1) * torch.tensor([size]).T
        (top, bottom), (left, right) = ends.round().long().tolist()
        mask[top:bottom, left:right] = True
    masks[1] = True
    masks[4:] &= torch.rand(2, *size, generator=generator) > 3 / math.prod(size)
    return masks


def test_bands_equal_a_plain_erosion(device):
    cases = [((1, 1), 1), ((1, 9), 1), ((9, 1), 1), ((3, 3), 1), ((150, 301), 56), ((13, 27), 2), ((40, 56), 3)]
    cases += [((5, 200), 9), ((260, 290), 113), ((61, 112), 4), ((131, 171), 28), ((67, 113), 16), ((140, 168), 57)]
    generator = torch.Generator().manual_seed(0)
    stacks = [blobs(size, generator) for size, _ in cases]
    masks = join_column([from_dense([stack.to(device)])[0] for stack in stacks])
    heights, radii = torch.tensor([(size[0], radius) for size, radius in cases]).repeat_interleave(6, 0).T.to(device)
    _, extents = measure(masks, heights)
    frames = Frames.around(extents, extents, heights, radii)
    words = unpacked(masks.values, offsets(masks.counts)[:-1], masks.counts, frames, int(frames.words.sum()))
    bands = (words ^ eroded(words[None], frames)[0]).cpu().split(frames.words.tolist())

    places = torch.stack([frames.first_strip * 8, frames.top, frames.height, radii], 1).tolist()
    for mask, band, (left, top, height, radius) in zip([m for s in stacks for m in s], bands, places, strict=True):
        pixels = (band.view(-1, height).T[..., None] >> torch.arange(WORD) & 1).flatten(1)
        assert torch.equal(pixels.nonzero() + torch.tensor([top, left]), plain_band(mask, radius).nonzero())


def test_the_width_of_a_band_rounds_halves_to_even():
    sizes = torch.tensor([[1, 1], [45, 60], [75, 100], [105, 140], [375, 500], [480, 640], [65_536, 65_536]])
    assert band_width(sizes).tolist() == [1, 2, 2, 4, 12, 16, 1854]


@pytest.mark.parametrize("seed", range(4))
def test_equal_to_a_plain_loop(seed, device, monkeypatch):
    if seed == 0:
        monkeypatch.setattr(kernels, "CPU_CHUNK", 256)
    preds, target = scene(seed, classes=2)
    thresholds = [0.0, 0.1, 0.5] if seed < 2 else np.linspace(0.5, 0.95, 10)
    ranges = {"small": (0, 400), "large": (400, 1600)}
    result = computed(
        preds, target, device, **BOUNDARY, extended_summary=True, area_ranges=ranges, iou_thresholds=thresholds
    )
    reference = plain_evaluation(
        preds, target, monkeypatch, areaRng=[[0, 1e10], *ranges.values()], iouThrs=np.array(thresholds)
    )
    assert_same_arrays(result, reference)
    for key, overlaps in reference.ious.items():
        np.testing.assert_allclose(torch.as_tensor(result["ious"][key]).cpu(), overlaps, atol=1e-7)


def test_real_data(data):
    expected = json.loads((data / "boundary" / "expected.json").read_text())
    scalars = evaluate_files(data / expected["gt"], data / expected["dt"], **BOUNDARY).scalars()
    assert list(scalars.values())[:12] == pytest.approx(expected["stats"], abs=1e-7)


def test_beside_other_types_and_from_run_lengths(device):
    preds, target = scene(2)
    runs = [[item | {"masks": list(map(encode, item["masks"]))} for item in side] for side in (preds, target)]
    together = computed(*runs, device, iou_type=("bbox", "segm", "boundary"))
    assert 0 < together["boundary_mar_100"] < together["segm_mar_100"]
    for iou_type in ("bbox", "segm", "boundary"):
        alone = computed(preds, target, iou_type=iou_type)
        assert_identical({key: together[key if key == "classes" else f"{iou_type}_{key}"] for key in alone}, alone)


def test_the_state_is_that_of_plain_masks():
    types = "segm", "boundary", ("segm", "boundary")
    states = [tree_leaves(filled(*scene(0), iou_type=iou_type).metric_state) for iou_type in types]
    assert len({sum(leaf.nbytes for leaf in state if isinstance(leaf, torch.Tensor)) for state in states}) == 1


def test_thin_masks_in_a_huge_image_are_all_band():
    side = 60_000
    found, true = (
        {"masks": [{"size": [side, side], "counts": [gap, side * 4 - gap, side * (side - 4)]}], "labels": [0]}
        for gap in (side, 0)
    )
    assert float(computed([found | {"scores": [1.0]}], [true], **BOUNDARY)["map"]) == pytest.approx(0.6)


def test_whole_batches(device):
    preds, target = (side[:1] * 2 for side in scene(2))
    batches = (to_device(whole_batch(side), device) for side in (preds, target))
    result = quietly(MeanAveragePrecision(**BOUNDARY).to(device), *batches)
    assert_identical(result, computed(preds, target, **BOUNDARY))


def test_reports_diagnoses_and_checkpoints(device, tmp_path):
    preds, target = scene(2)
    target = [item | {"image_id": index, "tags": {"odd": index % 2}} for index, item in enumerate(target)]
    metric, restored = filled(preds, target, device, **BOUNDARY), MeanAveragePrecision(**BOUNDARY).to(device)
    report, diagnosis = quietly(metric.report), quietly(metric.diagnose)
    odd = computed(preds[1::2], target[1::2], **BOUNDARY)
    assert report.slices("odd")[1].scalars()["map"] == pytest.approx(float(odd["map"]))
    report.save(tmp_path / "saved")
    assert str(Report.load(tmp_path / "saved")) == str(report)

    as_masks = quietly(filled(preds, target, iou_type="segm").diagnose)
    assert diagnosis.error_counts != as_masks.error_counts
    photos = [Image.new("RGB", item["masks"].shape[:0:-1]) for item in target]
    assert "Localization errors" in diagnosis.gallery(photos.__getitem__, count=1, worst=1).sheets

    metric.persistent(True)
    restored.load_state_dict(metric.state_dict())
    assert_identical(quietly(restored.compute), quietly(metric.compute))


def test_log_to():
    preds, target = scene(2)
    model = detector("lightning.pytorch", {"diagnose": True}, **BOUNDARY)
    (logged,) = quietly(trainer("lightning.pytorch").validate, model, loader(list(zip(preds, target))), verbose=False)
    assert logged["val_map"] == pytest.approx(float(computed(preds, target, **BOUNDARY)["map"]))


def outcome(rank=None, world=2, device=None):
    rank = torch.distributed.get_rank() if rank is None else rank
    metric = filled(*(side[rank::world] for side in scene(2)), device or own_device(), **BOUNDARY)
    return quietly(metric.compute), quietly(metric.diagnose).error_counts


def test_ranks_equal_one_process(ranks):  # noqa: F811
    expected, expected_errors = outcome(0, 1, ranks.device)
    for result, errors in ranks.run(2, outcome):
        assert_identical(result, expected)
        assert errors == expected_errors


def test_bands_cost_few_launches_and_waits_however_many_images(sim):
    def cost(iou_type, copies):
        metric = filled(*(side * copies for side in scene(2)), batch=100, iou_type=iou_type).to(sim)
        with recording() as record:
            quietly(metric.compute)
        return np.array([len(record.launches), record.waits.total()])

    cost("segm", 1)  # fills the caches of constants
    few, many = (cost("boundary", copies) - cost("segm", copies) for copies in (1, 10))
    assert (np.maximum(few, many) <= [230, 7]).all()


@pytest.mark.parametrize("size", [(1, 9), (9, 1), (8, 8), (13, 27)])
@pytest.mark.parametrize("density", [0, 0.5, 1])
def test_masks_stored_by_column_lose_nothing(size, density, device):
    masks = torch.rand(4, *size, generator=torch.Generator().manual_seed(0)) < density
    for stack in (masks, masks.byte() * 255, torch.where(masks, 0.7, math.nan)):
        by_column = stack.to(device).mT.contiguous().mT
        ((values, counts),) = from_dense([by_column[:1], by_column[1:]])
        assert torch.equal(torch.stack([to_dense(part, *size) for part in values.cpu().split(counts.tolist())]), masks)
