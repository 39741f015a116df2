"""What is known of the images that all ranks have seen, on the host."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

#: The predictions for two copies of an image differ by less than `NEAR`, even if they sat in batches of different
#: shapes, and nearly always by less than `SAME`. The frames of a still camera can be `NEAR` too, so to be told from
#: them, copies must be `CLOSER` times as close.
NEAR, SAME, CLOSER = 0.05, 0.002, 8

#: Runs `start:end` of a rank's images, in each of which its sampler says that one image is padding.
Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class SeenImages:
    """`T` images, rank after rank. An image is named by its index among them."""

    #: How many each rank has, and what its sampler says, if that is known.
    counts: list[int]
    padding: list[Spans | None]
    #: Shorter than `T` unless every image has one.
    ids: np.ndarray
    #: `[T]` and `[T, 4]`, from `fingerprints`.
    ground_truth: np.ndarray
    predictions: np.ndarray

    @cached_property
    def rank(self) -> np.ndarray:
        """`[T]`"""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def by_rank(self) -> list[np.ndarray]:
        return np.split(np.arange(len(self.rank)), np.cumsum(self.counts[:-1], dtype=np.int64))

    @cached_property
    def sharing(self) -> np.ndarray:
        """`[T]`: how many images have each one's ground truth."""
        _, kind, counts = np.unique(self.ground_truth, return_inverse=True, return_counts=True)
        return counts[kind]

    def distance(self, first: np.ndarray, second: np.ndarray | int) -> np.ndarray:
        """`[n]`: by what share the predictions for pairs of images differ."""
        return relative_distance(self.predictions[first], self.predictions[second])

    def is_varied(self, images: np.ndarray) -> bool:
        """Whether the images differ in their ground truth, as those of a still camera do not."""
        return bool((self.ground_truth[images] != self.ground_truth[images[0]]).any())

    def look_alike(self, copies: np.ndarray, originals: np.ndarray) -> bool:
        """Whether pairs with equal ground truth agree in their predictions, far better than other images do."""
        if not (self.predictions[copies].any() or self.predictions[originals].any()):
            return self.is_varied(originals)
        gap, spread = (
            np.quantile(self.distance(others, originals), 0.75) for others in (copies, np.roll(originals, 1))
        )
        return bool(gap <= NEAR and CLOSER * gap < spread)


def relative_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`[n]`: the largest relative difference between rows of non-negative numbers."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(first - second) / np.maximum(first, second)).max(-1)  # type: ignore[no-any-return]


def interleaved(ranks: list[np.ndarray]) -> np.ndarray:
    """The ranks' images in the order that `DistributedSampler` deals them: one to each rank in turn."""
    turn = np.concatenate([np.arange(len(images)) for images in ranks])
    return np.concatenate(ranks)[np.argsort(turn, kind="stable")]
