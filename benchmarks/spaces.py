"""Seeded detections of segments and 3D boxes, at the sizes of the public validation sets."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.support.workloads import Images


@dataclass(frozen=True)
class Space:
    images: int
    classes: int
    truths: float  # mean, per image
    detections: int  # per image
    extent: tuple[float, ...]  # along each axis
    typical_sides: tuple[float, ...]
    has_yaw: bool = False


SPACES = {
    "ActivityNet": Space(4_926, 200, 1.5, 100, (120,), (30,)),
    "THUMOS14": Space(213, 20, 15.5, 200, (210,), (3,)),
    "CT scans": Space(1_000, 3, 4, 100, (512, 512, 300), (14, 14, 10)),
    "ScanNet": Space(312, 18, 14, 4_608, (6, 5, 2), (0.9, 0.6, 0.8), has_yaw=True),
    "SUN RGB-D": Space(5_050, 10, 4, 256, (5, 5, 2), (0.9, 0.6, 0.8), has_yaw=True),
    "nuScenes": Space(6_019, 10, 35, 500, (90, 90, 2), (3.5, 1.6, 1.7), has_yaw=True),
}


def generate(space: Space, seed: int) -> tuple[Images, Images]:
    """`(preds, target)`, with float32 boxes: `xyzlwh_yaw` if they have a yaw, and otherwise two corners."""
    rng, axes = np.random.default_rng(seed), len(space.extent)
    popularity = 1 / np.arange(1, space.classes + 1)
    popularity /= popularity.sum()

    def scattered(count: int) -> np.ndarray:
        sides = space.typical_sides * rng.lognormal(0, 0.4, (count, 1)) * rng.lognormal(0, 0.15, (count, axes))
        return np.hstack([rng.random((count, axes)) * space.extent, sides, rng.uniform(-np.pi, np.pi, (count, 1))])

    def jittered(boxes: np.ndarray, amount: np.ndarray | float) -> np.ndarray:
        noise, sides = rng.normal(size=boxes.shape) * amount, boxes[:, axes:-1]
        return boxes + noise * np.hstack([sides, sides / 2, np.ones((len(boxes), 1))])

    def side(boxes: np.ndarray, labels: np.ndarray) -> dict[str, torch.Tensor]:
        centres, sides = boxes[:, :axes], boxes[:, axes:-1]
        boxes = boxes if space.has_yaw else np.hstack([centres - sides / 2, centres + sides / 2])
        return {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}

    preds, target = [], []
    for _ in range(space.images):
        count, palette = round(space.truths * rng.lognormal(-0.18, 0.6)), rng.choice(space.classes, 24, p=popularity)
        boxes, labels = scattered(count), palette[np.minimum(rng.geometric(0.3, count) - 1, 23)]
        target.append(side(boxes, labels))

        # One good box for most objects, loose duplicates, and clutter; the best-scored ones are kept.
        found, copies = np.flatnonzero(rng.random(count) < 0.9), np.repeat(np.arange(count), rng.poisson(4, count))
        error, clutter = rng.uniform(0.02, 0.15, (len(found), 1)), space.detections
        boxes = np.vstack([jittered(boxes[found], error), jittered(boxes[copies], 0.25), scattered(clutter)])
        labels = np.concatenate([labels[found], labels[copies], rng.choice(palette, clutter)])
        good = rng.beta(3, 1.5, len(found)) * (1 - 3 * error[:, 0])
        scores = np.concatenate([good, rng.beta(1, 7, len(copies)), rng.beta(0.7, 25, clutter)])
        kept = rng.permutation(np.argsort(-scores)[: space.detections])
        preds.append(side(boxes[kept], labels[kept]) | {"scores": torch.tensor(scores[kept], dtype=torch.float32)})
    return preds, target
