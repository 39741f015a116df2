"""How far an mAP, or a difference of two, can be trusted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_map.analysis.resampling import Resampled
from lightning_map.results.text import FORMAT_VERSION, Tabulated, TextTable, number, strict_json

_MOVERS_SHOWN = 10
# Below this many objects a class, mAP measured about 0.01 or more above that of a large set.
_FEW_OBJECTS = 30


@dataclass(frozen=True)
class Interval:
    """A value, and a range that covers its mean over validation sets of this size with probability `level`."""

    value: float
    low: float
    high: float
    level: float
    #: Whether classes have so few objects that a larger set would score lower. Never set for a difference.
    has_thin_classes: bool = False

    def to_dict(self) -> dict[str, Any]:
        return dict(strict_json({"value": self.value, "low": self.low, "high": self.high, "level": self.level}))

    def __str__(self) -> str:
        text = f"{number(self.value)} ({100 * self.level:g}% interval {number(self.low)} to {number(self.high)})"
        return f"{text}; with so few objects a class, a larger set would score lower" if self.has_thin_classes else text


@dataclass(frozen=True, repr=False)
class Comparison(Tabulated):
    """One report against a baseline on the same images. Differences are the report's mAP minus the baseline's."""

    baseline_map: float
    map: float
    difference: Interval
    #: `label`, `name`, `baseline_ap`, `ap` and `difference` of each class with ground truth, largest change first.
    classes: list[dict[str, Any]]

    @property
    def is_significant(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.difference.low > 0 or self.difference.high < 0

    def to_dict(self) -> dict[str, Any]:
        data = {"format_version": FORMAT_VERSION, **vars(self), "difference": self.difference.to_dict()}
        return dict(strict_json(data))

    def _tables(self) -> list[TextTable]:
        rows = [[row["name"], row["baseline_ap"], row["ap"], row["difference"]] for row in self.classes[:_MOVERS_SHOWN]]
        verdict = "more than" if self.is_significant else "within"
        return [
            TextTable(
                "Against the baseline, with the classes that moved most",
                ["Class", "Baseline", "AP", "Difference"],
                [["all", self.baseline_map, self.map, self.difference.value], *rows],
                [f"Difference {self.difference}: {verdict} what the choice of images explains"],
            )
        ]


def interval_around(value: float, resampled: Resampled, level: float, lowest: float = 0.0) -> Interval:
    """Student's interval with the halves' standard error, longer on the side of the skew, within `lowest` and 1."""
    images, halves = resampled.images, _defined(resampled.halves)
    if len(halves) < 2:
        return Interval(value, math.nan, math.nan, level)
    # A half varies within its set as much as the set does among all sets. The factor is for an odd number of images.
    standard_error = float(halves.std()) * math.sqrt(images // 2 / (images - images // 2))
    # Both the images and the halves drawn are few, and each adds noise to the standard error.
    reach = student_quantile(level, max(1.0, 1 / (1 / (images - 1) + 1 / (len(halves) - 1))))
    # The Cornish-Fisher term of a studentised mean. It is too noisy to shorten the other side by.
    shift = _skewness(_defined(resampled.jackknife)) * (2 * reach**2 + 1) / 6
    low, high = value - standard_error * (reach - min(shift, 0)), value + standard_error * (reach + max(shift, 0))
    return Interval(value, max(low, lowest), min(high, 1.0), level)


def are_thin(gt_counts: Tensor) -> bool:
    """Whether classes with `gt_counts` `[K]` objects raise mAP. The harmonic mean lets the rarest weigh most."""
    return bool((_FEW_OBJECTS / gt_counts[gt_counts > 0].double()).mean() > 1)


def student_quantile(level: float, degrees_of_freedom: float) -> float:
    """The bound that Student's t stays within, on either side, with probability `level`."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the cosine, over a finite range.
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.append(0, np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1)))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(level * mass[-1], mass, edges))


def _defined(values: Tensor) -> Tensor:
    return values[~values.isnan()]


def _skewness(jackknife: Tensor) -> float:
    """That of a value, from what it becomes without each group of images `[groups]`."""
    influence = jackknife.mean() - jackknife
    return float((influence.pow(3).sum() / influence.square().sum() ** 1.5).nan_to_num(0.0))


def class_changes(baseline: list[dict[str, Any]], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`Comparison.classes`, from the rows of two reports on the same ground truth."""
    before, after = ([row for row in side if row["instances"]] for side in (baseline, rows))
    changes = [
        {key: new[key] for key in ("label", "name", "ap")}
        | {"baseline_ap": old["ap"], "difference": new["ap"] - old["ap"]}
        for old, new in zip(before, after, strict=True)
    ]
    return sorted(changes, key=lambda change: -abs(change["difference"]))


def check_resampling(resamples: int, level: float) -> None:
    if not isinstance(resamples, int) or resamples < 2:
        raise ValueError(f"`resamples` must be an integer of at least 2, got {resamples!r}")
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, got {level!r}")
