"""Small inputs for tests."""

import warnings

import numpy as np
import torch

from lightning_map import MeanAveragePrecision


def image(boxes, labels=None, scores=None, **more):
    """One image's mapping from lists; every label is 0 unless given."""
    result = {
        "boxes": torch.tensor(boxes, dtype=torch.float32),
        "labels": torch.tensor(labels or [0] * len(boxes)).long(),
    }
    if scores is not None:
        result["scores"] = torch.tensor(scores, dtype=torch.float32)
    return result | {key: torch.tensor(value) if isinstance(value, list) else value for key, value in more.items()}


def row_of_boxes(count, side=12):
    return [[20 * i, 0, 20 * i + side, side] for i in range(count)]


def ranking(truths, outcomes):
    """One image with `truths` objects, and a detection for each of `outcomes`, true for a hit, by descending score."""
    boxes = row_of_boxes(truths)
    free = iter(boxes)
    found = [next(free) if hit else [0, 100, 12, 112] for hit in outcomes]
    return [image(found, scores=[0.9 - 0.01 * i for i in range(len(found))])], [image(boxes)]


def tied_scene(seed, images=6, classes=3, most=12, step=16, crowds=0.15):
    """Boxes on a coarse grid, so that scores and overlaps tie and areas fall on the edges of their ranges."""
    rng = np.random.default_rng(seed)

    def boxes(count):
        corner = rng.integers(0, 3, (count, 2))
        boxes = np.hstack([corner, corner + rng.choice([0, 1, 2, 2, 3, 3, 4, 6, 6, 7], (count, 2))])
        boxes[~boxes.any(1)] = 1  # all zeros would be padding
        return torch.tensor(boxes * step).float()

    preds, target = [], []
    for _ in range(images):
        found, true = rng.integers(0, most + 1), rng.integers(0, most // 2 + 2)
        truths = boxes(true)
        detections = boxes(found)
        if true:
            copies = torch.tensor(rng.random(found) < 0.4)
            detections[copies] = truths[rng.integers(0, true, int(copies.sum()))]
        preds.append(
            {
                "boxes": detections,
                "scores": torch.tensor(rng.integers(0, 6, found) / 5).float(),
                "labels": torch.tensor(rng.integers(0, classes, found)),
            }
        )
        target.append(
            {
                "boxes": truths,
                "labels": torch.tensor(rng.integers(0, classes, true)),
                "iscrowd": torch.tensor(rng.random(true) < crowds).long(),
                "area": torch.tensor(rng.choice([0, 0, 0, 500, 1024, 9216, 20000], true)).float(),
            }
        )
    return preds, target


def mask_scene(seed, **arguments):
    """The boxes of a tied scene, painted with holes into images of odd and differing sizes."""
    preds, target = tied_scene(seed, step=5, **arguments)
    generator = torch.Generator().manual_seed(seed)
    for pair in zip(preds, target):
        height, width = torch.randint(8, 50, (2,), generator=generator).tolist()
        for item in pair:
            item["masks"] = torch.zeros(len(item["boxes"]), height, width, dtype=torch.bool)
            for mask, (x1, y1, x2, y2) in zip(item["masks"], item["boxes"].long().tolist()):
                mask[y1:y2, x1:x2] = True
            if seed % 2:
                item["masks"] &= torch.rand(item["masks"].shape, generator=generator) > 0.05
    return preds, target


def keypoint_scene(seed, count=17):
    preds, target = tied_scene(seed, classes=1 + seed % 2, most=25)
    generator = torch.Generator().manual_seed(seed)
    pose = torch.rand(count, 2, generator=generator)
    for item in [*preds, *target]:
        near, sides = item["boxes"][:, None, :2], (item["boxes"][:, 2:] - item["boxes"][:, :2])[:, None]
        points = near + sides * (pose + 0.04 * torch.randn(len(near), count, 2, generator=generator))
        visible = torch.randint(0, 3, (len(near), count, 1), generator=generator)
        visible *= torch.rand(len(near), 1, 1, generator=generator) > 0.2
        item["keypoints"] = torch.cat([points, visible], 2)
    return preds, target


def rotated_scene(seed):
    return [
        [item | {"boxes": torch.cat([item["boxes"], item["boxes"][:, :1]], 1)} for item in side]
        for side in tied_scene(seed)
    ]


def rotated_as(box_format, boxes):
    """`cxcywhr` boxes in any rotated format. With y pointing down, a positive angle turns them anticlockwise."""
    x, y, width, height, degrees = boxes.double()[:, :, None].unbind(1)
    across, down = torch.tensor([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])
    offsets = torch.complex(across * width, down * height) * torch.exp(-1j * degrees.deg2rad())
    corners = torch.view_as_real(torch.complex(x, y) + offsets).flatten(1)
    return {"cxcywhr": boxes, "xywhr": torch.cat([corners[:, :2], boxes[:, 2:]], 1), "xyxyxyxy": corners}[box_format]


def federated_scene(seed):
    preds, target = tied_scene(seed)
    return preds, [item | {"neg_category_ids": [0], "not_exhaustive_category_ids": [1]} for item in target]


def whole_batch(images, filler=7, valid=True):
    """One mapping for all `images`, each padded with `filler` to one row more than the longest has."""
    counts = torch.tensor([len(item["labels"]) for item in images])
    rows = int(counts.max()) + 1

    def column(key):
        values = [item[key] for item in images]
        if not isinstance(values[0], torch.Tensor) or key == "image_id":
            return values
        return torch.stack([torch.cat([v, v.new_full((rows - len(v), *v.shape[1:]), filler)]) for v in values])

    return {key: column(key) for key in images[0]} | ({"valid": torch.arange(rows) < counts[:, None]} if valid else {})


def to_device(images, device):
    if isinstance(images, dict):
        return to_device([images], device)[0]
    return [{k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in item.items()} for item in images]


def filled(preds, target, device="cpu", batch=4, **arguments):
    metric = MeanAveragePrecision(**arguments).to(device)
    for start in range(0, len(preds), batch):
        metric.update(to_device(preds[start : start + batch], device), to_device(target[start : start + batch], device))
    return metric


def quietly(call, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return call(*args, **kwargs)


def computed(preds, target, device="cpu", **arguments):
    return quietly(filled(preds, target, device, **arguments).compute)


def assert_identical(result, expected):
    assert list(result) == list(expected)
    for key in expected:
        torch.testing.assert_close(result[key], expected[key], rtol=0, atol=0, check_device=False, msg=key)
