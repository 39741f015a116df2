"""Masks and keypoints against pycocotools, and rotated boxes against shapely."""

import json
import math

import numpy as np
import pytest
import torch
from shapely.geometry import Polygon
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_convert

from lightning_map import MeanAveragePrecision
from lightning_map.files.segmentations import compress
from lightning_map.geometry.rotated import polygons_of
from lightning_map.geometry.run_lengths import read_run_lengths
from lightning_map.geometry.strips import from_dense, to_dense
from lightning_map.ops import kernels
from tests.support.coco_reference import assert_same_arrays, encode, run_pycocotools
from tests.support.scenes import assert_identical, computed, filled, keypoint_scene, mask_scene, rotated_as, tied_scene


def with_masks(images, convert):
    return [item | {"masks": convert(item["masks"])} for item in images]


def state_bytes(metric):
    return sum(leaf.nbytes for leaf in tree_leaves(metric.metric_state) if isinstance(leaf, torch.Tensor))


class TestMasks:
    @pytest.mark.parametrize("seed", range(20))
    def test_equal_to_pycocotools(self, seed, device, monkeypatch):
        if seed % 4 == 0:
            monkeypatch.setattr(kernels, "CPU_CHUNK", 256)
        preds, target = mask_scene(seed)
        ranges = {"small": (0, 100), "large": (100, 400)}
        thresholds = [0.0, 0.3, 0.5] if seed % 3 == 0 else np.linspace(0.5, 0.95, 10)
        result = computed(
            preds, target, device, iou_type="segm", extended_summary=True, area_ranges=ranges, iou_thresholds=thresholds
        )
        reference = run_pycocotools(
            preds, target, "segm", areaRng=[[0, 1e10], *ranges.values()], iouThrs=np.array(thresholds)
        )
        assert_same_arrays(result, reference)

    @pytest.mark.parametrize(
        "convert",
        [
            lambda masks: masks.byte(),
            lambda masks: masks.byte() * 255,
            lambda masks: (masks.byte() * 255).view(torch.bool),
            lambda masks: masks.long(),
            lambda masks: (masks * 0.3 + 0.35)[:, None],
            lambda masks: masks.half(),
            lambda masks: masks.transpose(1, 2).contiguous().transpose(1, 2),
            lambda masks: masks.repeat(1, 2, 2)[:, : masks.shape[1], masks.shape[2] :],
            lambda masks: masks.numpy(),
            lambda masks: [encode(mask) for mask in masks],
            lambda masks: [compress(mask) for mask in masks],
        ],
    )
    def test_every_form_gives_the_same(self, convert, device):
        preds, target = mask_scene(1)
        expected = computed(preds, target, iou_type="segm")
        before = [item["masks"].clone() for item in preds]
        assert_identical(computed(with_masks(preds, convert), target, device, iou_type="segm"), expected)
        assert_identical(computed(preds, with_masks(target, convert), device, iou_type="segm"), expected)
        assert all(torch.equal(item["masks"], masks) for item, masks in zip(preds, before))

    @pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (8, 8), (7, 16), (13, 27)])
    @pytest.mark.parametrize("density", [0, 0.1, 0.9, 1])
    def test_encodings_lose_nothing(self, size, density):
        masks = torch.rand(4, *size, generator=torch.Generator().manual_seed(0)) < density
        runs = [encode(mask) for mask in masks]
        assert [compress(mask)["counts"] for mask in masks] == [run["counts"].decode() for run in runs]
        for strips in (*from_dense([masks]), *from_dense([masks[:1], masks[1:]]), read_run_lengths(runs, [size] * 4)):
            decoded = [to_dense(changes, *size) for changes in strips.values.split(strips.counts.tolist())]
            assert torch.equal(torch.stack(decoded), masks)

    def test_huge_run_length_masks_stay_small(self):
        side = 60_000
        truth = {"size": [side, side], "counts": [0, side * 4, side * (side - 4)]}
        found = {"size": [side, side], "counts": [side, side * 3, side * (side - 4)]}
        labels = torch.tensor([0])
        metric = filled(
            [{"masks": [found], "labels": labels, "scores": torch.ones(1)}],
            [{"masks": [truth], "labels": labels}],
            iou_type="segm",
        )
        assert float(metric.compute()["map"]) == pytest.approx(0.6)
        assert state_bytes(metric) < 1000

    def test_both_types_have_prefixed_keys(self, device):
        preds, target = mask_scene(3)
        both = computed(preds, target, device, iou_type=("bbox", "segm"), class_metrics=True)
        for iou_type in ("bbox", "segm"):
            alone = computed(preds, target, iou_type=iou_type, class_metrics=True)
            assert_identical({key: both[key if key == "classes" else f"{iou_type}_{key}"] for key in alone}, alone)

    def test_false_positives_count_in_an_image_without_truths(self):
        mask, labels = torch.ones(1, 5, 5, dtype=torch.bool), torch.tensor([0])
        preds = [{"masks": mask, "labels": labels, "scores": torch.tensor([score])} for score in (0.5, 0.9)]
        assert computed(preds, [{"masks": mask, "labels": labels}, {"image_id": 2}], iou_type="segm")["map"] == 0.5

    def test_noise_costs_a_small_multiple_of_its_bits(self):
        noise = {"masks": torch.rand(10, 100, 160) > 0.5, "labels": torch.zeros(10).long(), "scores": torch.rand(10)}
        assert state_bytes(filled([noise], [{"image_id": 0}], iou_type="segm")) < 4.2 * noise["masks"].numel() / 8

    @pytest.mark.parametrize(
        ("masks", "message"),
        [
            (torch.ones(1, 5, 6), r"Image 0 .* \(5, 6\), but the target's masks have size \(5, 5\)"),
            (torch.ones(2, 5, 5), "has length 2"),
            (torch.ones(1, 3, 5, 5), r"must be \(N, H, W\)"),
            ([{"size": [5, 5], "counts": [3, 4]}], "item 0 has run lengths that do not fill"),
            ([{"size": [5, 5], "counts": [30, -5]}], "do not fill"),
            ([{"size": [5, 5], "counts": "o"}], "not COCO's compressed"),
            ([{"size": [5, 5], "counts": "é"}], "not COCO's compressed"),
            ([{"size": [5, 5], "counts": [2.5]}], "neither a string nor a list"),
            ([{"size": [10**9, 10**9], "counts": "0"}], "each side must be from 1 to 65,536"),
            ([[0, 0, 4, 0, 4, 4]], "is not a run-length mask"),
        ],
    )
    def test_bad_masks(self, masks, message):
        labels = torch.tensor([0])
        with pytest.raises(ValueError, match=message):
            filled(
                [{"masks": masks, "labels": labels, "scores": [1.0]}],
                [{"masks": torch.ones(1, 5, 5), "labels": labels}],
                iou_type="segm",
            )

    def test_one_model_s_real_masks_against_another_s(self, data, device):
        models = [
            json.loads((data / "yolact-masks" / name).read_text())["images"]
            for name in ("yolact_base.json", "yolact_im700.json")
        ]
        names = sorted({found["category"] for model in models for item in model for found in item["dets"]})
        preds, target = (
            [
                {
                    "masks": [found["mask"] for found in item["dets"]],
                    "labels": torch.tensor([names.index(found["category"]) for found in item["dets"]]).long(),
                    "scores": torch.tensor([found["score"] for found in item["dets"]]),
                }
                for item in sorted(model, key=lambda item: item["image_id"])
            ]
            for model in models
        )
        result = computed(preds, target, device, iou_type="segm", extended_summary=True)
        assert_same_arrays(result, run_pycocotools(preds, target, "segm"))


class TestKeypoints:
    @pytest.mark.parametrize("seed", range(15))
    def test_equal_to_pycocotools(self, seed, device):
        preds, target = keypoint_scene(seed)
        if seed % 3 == 0:
            preds = [{key: value for key, value in item.items() if key != "boxes"} for item in preds]
        result = computed(preds, target, device, iou_type="keypoints", extended_summary=True)
        assert_same_arrays(result, run_pycocotools(preds, target, "keypoints"))
        assert {"mar_20", "map_medium"} <= set(result)
        assert "map_small" not in result

    def test_another_skeleton(self, device):
        preds, target = keypoint_scene(2, count=3)
        sigmas = np.array([0.02, 0.1, 0.3])
        result = computed(preds, target, device, iou_type="keypoints", extended_summary=True, keypoint_sigmas=sigmas)
        assert_same_arrays(result, run_pycocotools(preds, target, "keypoints", kpt_oks_sigmas=sigmas))
        with pytest.raises(ValueError, match=r"\(N, 17, 3\).*keypoint_sigmas"):
            filled(preds, target, iou_type="keypoints")

    @pytest.mark.parametrize(("box", "expected"), [([5.0, 5, 5, 5], 1), (None, 0.5)])
    def test_a_prediction_with_an_empty_box_has_size_0_and_one_without_a_box_its_keypoints(self, box, expected):
        points, labels = torch.tensor([[[0.0, 0, 2], [60, 60, 2]]]), torch.tensor([0])
        person = {"boxes": torch.tensor([[0.0, 0, 60, 60]]), "keypoints": points, "labels": labels}
        stray = {"keypoints": points + 500, "labels": labels, "scores": [0.9]} | ({"boxes": [box]} if box else {})
        preds, target = [person | {"scores": [0.5]}, stray], [person, {"image_id": 1}]
        assert computed(preds, target, iou_type="keypoints", keypoint_sigmas=[0.1] * 2)["map_medium"] == expected

    @pytest.mark.parametrize(("area", "scale"), [({}, 0.53 * 5000), ({"area": [900.0]}, 900)])
    def test_without_an_area_the_scale_is_a_share_of_the_box(self, area, scale):
        shared = {"boxes": torch.tensor([[0.0, 0, 100, 50]]), "labels": torch.tensor([0])}
        found = shared | {"keypoints": torch.tensor([[[13.0, 14, 1]]]), "scores": torch.ones(1)}
        truth = shared | {"keypoints": torch.tensor([[[10.0, 10, 2]]])} | area
        result = computed([found], [truth], iou_type="keypoints", keypoint_sigmas=[0.05], extended_summary=True)
        assert float(result["ious"][0, 0]) == pytest.approx(math.exp(-25 / (0.1**2 * scale * 2)), abs=1e-6)

    def test_ultralytics_takes_its_area_from_the_box(self):
        shared = {"boxes": torch.tensor([[0.0, 0, 100, 50]]), "labels": torch.tensor([0])}
        found = shared | {"keypoints": torch.tensor([[[13.0, 14, 1]]]), "scores": torch.ones(1)}
        truth = shared | {"keypoints": torch.tensor([[[10.0, 10, 2]]]), "area": [1.0]}
        result = computed(
            [found],
            [truth],
            iou_type="keypoints",
            protocol="ultralytics",
            keypoint_sigmas=[0.05],
            extended_summary=True,
        )
        assert float(result["ious"][0, 0]) == pytest.approx(math.exp(-25 / (0.1**2 * 0.53 * 5000 * 2)), abs=1e-6)

    def test_keypoints_that_are_not_finite(self):
        preds, target = keypoint_scene(4)
        for item in preds:
            item["keypoints"][:, 0, 0] = math.nan
        with pytest.warns(UserWarning, match="not finite"):
            assert filled(preds, target, iou_type="keypoints", warn_on_many_detections=False).compute()["map"] == 0
        with pytest.raises(ValueError, match="labelled keypoint that is not finite"):
            filled(preds, preds, iou_type="keypoints").compute()


def rotated_overlaps(found, true, box_format, device="cpu", **arguments):
    labels = [torch.zeros(len(boxes), dtype=torch.long) for boxes in (found, true)]
    preds = [{"boxes": found, "labels": labels[0], "scores": torch.ones(len(found))}]
    result = computed(
        preds, [{"boxes": true, "labels": labels[1]}], device, box_format=box_format, extended_summary=True, **arguments
    )
    return result["ious"][0, 0].cpu()


def shapely_overlaps(found, true):
    found, true = ([Polygon(corners.view(4, 2).tolist()) for corners in side] for side in (found, true))
    return torch.tensor(
        [[a.intersection(b).area / (a.area + b.area - a.intersection(b).area) for b in true] for a in found]
    )


class TestRotatedBoxes:
    SPECIAL = torch.tensor(
        [
            [50, 50, 40, 20, 0],
            [50, 50, 20, 40, 90],  # the same, turned a right angle
            [50, 50, 40, 20, 90],
            [50, 50, 40, 20, 180],
            [90, 50, 40, 20, 0],  # touching
            [50, 50, 10, 5, 30],  # nested
            [50, 50, 80, 1e-3, 45],
            [50, 50, 80, 1e-3, 45.0001],
            [50, 50, 40, 20, 1e-9],
        ],
        dtype=torch.float64,
    )

    @pytest.mark.parametrize("box_format", ["cxcywhr", "xywhr", "xyxyxyxy"])
    @pytest.mark.parametrize("shift", [0, 1e5])
    def test_equal_to_shapely(self, box_format, shift, device):
        random = torch.rand(30, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor([90, 90, 70, 70, 720])
        boxes = torch.cat([self.SPECIAL, random]) + torch.tensor([shift, shift, 0, 0, 0])
        corners, given = (rotated_as(wanted, boxes) for wanted in ("xyxyxyxy", box_format))
        overlaps = rotated_overlaps(given, given, box_format, device)
        torch.testing.assert_close(overlaps, shapely_overlaps(corners, corners), atol=1e-6, rtol=0)

    @pytest.mark.parametrize("box_format", ["cxcywhr", "xywhr"])
    def test_the_corners_are_torchvisions(self, box_format):
        pytest.importorskip("torchvision", minversion="0.24")  # which has rotated boxes
        random = torch.rand(200, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 720 - 100
        boxes = torch.cat([self.SPECIAL, random])
        corners = polygons_of(boxes, box_format).permute(2, 1, 0).flatten(1)
        assert torch.equal(corners, box_convert(boxes, box_format, "xyxyxyxy"))

    def test_quadrilaterals_of_any_shape_and_direction(self, device):
        points = torch.randint(0, 7, (200, 8), generator=torch.Generator().manual_seed(1)).double()
        simple = torch.stack([row for row in points if Polygon(row.view(4, 2).tolist()).is_valid])[:50]
        torch.testing.assert_close(
            rotated_overlaps(simple, simple, "xyxyxyxy", device), shapely_overlaps(simple, simple), atol=1e-6, rtol=0
        )

    @pytest.mark.parametrize("seed", range(6))
    def test_upright_ones_score_as_boxes_do(self, seed, device):
        preds, target = tied_scene(seed, most=25)
        thresholds = [0.2, 0.5] if seed % 2 else None
        turned = (
            [
                item | {"boxes": torch.nn.functional.pad(box_convert(item["boxes"], "xyxy", "cxcywh"), (0, 1))}
                for item in side
            ]
            for side in (preds, target)
        )
        result = computed(*turned, device, box_format="cxcywhr", iou_thresholds=thresholds)
        assert_identical(result, computed(preds, target, iou_thresholds=thresholds))

    @pytest.mark.parametrize("protocol", ["coco", "ultralytics"])
    @pytest.mark.parametrize("threshold", [0.1, 0.3, 0.5])
    def test_cores_lose_no_pair(self, protocol, threshold):
        generator = torch.Generator().manual_seed(2)
        scale = torch.tensor([50, 50, 60, 30, 360])
        found, true = (torch.rand(2, 60, 5, generator=generator) * scale + 1).unbind()
        reached = rotated_overlaps(found, true, "cxcywhr", protocol=protocol).amax(0) >= threshold
        labels = torch.zeros(60, dtype=torch.long)
        preds = [{"boxes": found, "labels": labels, "scores": torch.ones(60)}] * 60
        target = [{"boxes": box[None], "labels": labels[:1]} for box in true]
        report = filled(preds, target, box_format="cxcywhr", protocol=protocol, iou_thresholds=[threshold]).report()
        assert report.operating_point(0).tp == reached.sum() > 0

    def test_probiou_follows_its_formula(self, device):
        def gaussian(x, y, width, height, degrees):
            turn = math.radians(-degrees)
            rotation = np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
            return np.array([x, y]), rotation @ np.diag([width**2 / 12, height**2 / 12]) @ rotation.T

        def probiou(first, second):
            (mean1, spread1), (mean2, spread2) = gaussian(*first), gaussian(*second)
            spread, offset = (spread1 + spread2) / 2, mean1 - mean2
            volumes = np.linalg.det(spread) / math.sqrt(np.linalg.det(spread1) * np.linalg.det(spread2))
            distance = offset @ np.linalg.inv(spread) @ offset / 8 + math.log(volumes) / 2
            return 1 - math.sqrt(1 - math.exp(-max(distance, 1e-7)) + 1e-7)

        boxes = torch.rand(12, 5, generator=torch.Generator().manual_seed(3)) * torch.tensor([30, 30, 60, 20, 360]) + 3
        expected = torch.tensor([[probiou(a, b) for b in boxes.tolist()] for a in boxes.tolist()])
        torch.testing.assert_close(
            rotated_overlaps(boxes, boxes, "cxcywhr", device, protocol="ultralytics"), expected, atol=1e-5, rtol=0
        )

    def test_bad_boxes(self):
        good, labels = torch.tensor([[5.0, 5, 4, 2, 30]]), torch.tensor([0])
        metric = MeanAveragePrecision("cxcywhr")
        with pytest.raises(ValueError, match=r"\(N, 5\)"):
            metric.update(
                [{"boxes": good[:, :4], "labels": labels, "scores": [1]}], [{"boxes": good, "labels": labels}]
            )
        metric.update(
            [{"boxes": good * math.nan, "labels": labels, "scores": [1]}], [{"boxes": good, "labels": labels}]
        )
        with pytest.warns(UserWarning, match="not finite"):
            assert metric.compute()["map"] == 0
        metric.update([{"boxes": good, "labels": labels, "scores": [1]}], [{"boxes": -good, "labels": labels}])
        with pytest.raises(ValueError, match=r"image 1.*box_format"):
            metric.compute()
