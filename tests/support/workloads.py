"""Seeded data sets that look like a detector's output."""

from dataclasses import dataclass

import numpy as np
import torch

Images = list[dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Workload:
    images: int
    classes: int
    truths: float  # mean, per image
    detections: int  # per image
    typical_side: float = 55.0
    side_spread: float = 0.9
    count_spread: float = 0.95

    @property
    def max_detections(self) -> list[int]:
        return [1, 10, 300 if self.detections >= 300 else 100]


WORKLOADS = {
    "tiny": Workload(50, 5, 6, 100),
    "sparse": Workload(5_000, 80, 7.3, 10),
    "coco": Workload(5_000, 80, 7.3, 100),
    "detr": Workload(5_000, 80, 7.3, 300),
    "dense": Workload(1_000, 1, 147, 300, typical_side=30, side_spread=0.3, count_spread=0.25),
    "lvis": Workload(5_000, 1_203, 12, 300),
    "large": Workload(50_000, 365, 15, 100, count_spread=0.7),
}
CANVAS = np.array([640.0, 480.0])


def generate(workload: Workload, seed: int = 0) -> tuple[Images, Images]:
    """Return `(preds, target)` with float32 `xyxy` boxes."""
    rng = np.random.default_rng(seed)
    popularity = np.cumsum(1 / np.arange(1, workload.classes + 1))
    preds, target = [], []
    for image in range(workload.images):
        palette = np.searchsorted(popularity, rng.random(24) * popularity[-1])
        boxes, labels = _objects(rng, workload, palette[:4])
        crowd = rng.random(len(labels)) < 0.01
        target.append({"boxes": _corners(boxes), "labels": torch.tensor(labels), "iscrowd": torch.tensor(crowd).long()})
        boxes, labels, scores = _detections(rng, workload, boxes, labels, palette)
        order = rng.permutation(len(scores)) if image % 2 else np.argsort(-scores)
        preds.append(
            {
                "boxes": _corners(boxes[order]),
                "scores": torch.tensor(scores[order], dtype=torch.float32),
                "labels": torch.tensor(labels[order]),
            }
        )
    return preds, target


def untrained_detr(images: int = 500, seed: int = 0) -> tuple[Images, Images]:
    """900 near-identical boxes an image, all of one class."""
    preds, target = generate(Workload(images, 1, 7.3, 900, typical_side=200, side_spread=0.4), seed)
    generator = torch.Generator().manual_seed(seed)
    for image in preds:
        image["boxes"] = torch.tensor([160.0, 120, 480, 360]) + torch.randn(900, 4, generator=generator)
    return preds, target


def _random_boxes(rng: np.random.Generator, workload: Workload, count: int) -> np.ndarray:
    """`[count, 4]` centres and sides."""
    side = workload.typical_side * rng.lognormal(0, workload.side_spread, (count, 1))
    sides = np.minimum(side * rng.lognormal(0, 0.3, (count, 2)), CANVAS)
    return np.hstack([sides / 2 + rng.random((count, 2)) * (CANVAS - sides), sides])


def _jitter(rng: np.random.Generator, boxes: np.ndarray, amount: np.ndarray | float) -> np.ndarray:
    noise = rng.normal(size=boxes.shape) * np.reshape(amount, (-1, 1))
    return np.hstack([boxes[:, :2] + noise[:, :2] * boxes[:, 2:], boxes[:, 2:] * np.exp(noise[:, 2:])])


def _objects(rng: np.random.Generator, workload: Workload, palette: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = round(workload.truths * rng.lognormal(-(workload.count_spread**2) / 2, workload.count_spread))
    boxes = _random_boxes(rng, workload, count)
    labels = palette[np.minimum(rng.geometric(0.5, count) - 1, len(palette) - 1)]
    neighbours = np.flatnonzero(rng.random(count) < 0.25)
    boxes[neighbours] = _jitter(rng, boxes[neighbours - 1], 0.35)
    labels[neighbours] = labels[neighbours - 1]
    return boxes, labels


def _detections(
    rng: np.random.Generator, workload: Workload, boxes: np.ndarray, labels: np.ndarray, palette: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One good box for most objects, loose duplicates, and clutter; the best-scored ones are kept."""
    found = np.flatnonzero(rng.random(len(labels)) < 0.92)
    error = rng.uniform(0.015, 0.11, len(found))
    copies = np.repeat(np.arange(len(labels)), rng.poisson(6, len(labels)))
    clutter = workload.detections
    all_boxes = [_jitter(rng, boxes[found], error), _jitter(rng, boxes[copies], 0.18)]
    all_boxes.append(_random_boxes(rng, workload, clutter))
    all_labels = [labels[found], labels[copies], rng.choice(palette, clutter)]
    scores = np.concatenate(
        [rng.beta(3, 1.5, len(found)) * (1 - 3 * error), rng.beta(1, 7, len(copies)), rng.beta(0.7, 25, clutter)]
    )
    kept = np.argsort(-scores)[: workload.detections]
    return np.vstack(all_boxes)[kept], np.concatenate(all_labels)[kept], np.maximum(scores[kept], 1e-3)


def _corners(boxes: np.ndarray) -> torch.Tensor:
    centres, sides = boxes[:, :2], boxes[:, 2:]
    return torch.tensor(np.hstack([centres - sides / 2, centres + sides / 2]), dtype=torch.float32)
