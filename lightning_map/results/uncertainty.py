"""How far an mAP, or a difference of two, can be trusted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_map.analysis.resampling import Resampled
from lightning_map.results.comparable import described
from lightning_map.results.text import FORMAT_VERSION, Tabulated, TextTable, number, strict_json

_MOVERS_SHOWN = 10
# Below this many objects a class, mAP measured about 0.01 or more above that of a large set.
_FEW_OBJECTS = 30
# Fewer images of a class too often all change alike by chance, which would give an interval of no width.
_FEWEST_IMAGES = 5


@dataclass(frozen=True)
class Interval:
    """A value with its confidence interval, from `Report.bootstrap` or `Comparison.difference`.

    With probability `level`, the interval covers the mean of the value over validation sets of this size.
    """

    #: The value on all the images.
    value: float
    #: The lower end of the interval.
    low: float
    #: The upper end of the interval.
    high: float
    #: The confidence level, such as 0.95.
    level: float
    #: Whether classes have so few objects that a larger set would score lower. Never set for a difference.
    has_thin_classes: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return `value`, `low`, `high` and `level`, ready for JSON."""
        return dict(strict_json({"value": self.value, "low": self.low, "high": self.high, "level": self.level}))

    def __str__(self) -> str:
        text = f"{number(self.value)} ({100 * self.level:g}% interval {number(self.low)} to {number(self.high)})"
        return f"{text}; with so few objects a class, a larger set would score lower" if self.has_thin_classes else text


@dataclass(frozen=True, repr=False)
class Comparison(Tabulated):
    """A report against a baseline on the same images, from `Report.compare`. Print it for a table."""

    #: The baseline's mAP on the images that were compared.
    baseline_map: float
    #: The report's mAP on those images.
    map: float
    #: `map` minus `baseline_map`, with its confidence interval.
    difference: Interval
    #: A dict for each class with ground truth, the largest change first. It has `label`, `name`, `baseline_ap`, `ap`,
    #: `difference`, and the `low` and `high` of the difference's interval.
    classes: list[dict[str, Any]]
    #: The number of images that were compared.
    images: int
    #: The ids of the images that were not compared, by reason.
    left_out: dict[str, list[int | str]]

    @property
    def is_significant(self) -> bool:
        """Whether the interval of the difference excludes zero."""
        return self.difference.low > 0 or self.difference.high < 0

    def to_dict(self) -> dict[str, Any]:
        """Return all the fields, ready for JSON."""
        data = {"format_version": FORMAT_VERSION, **vars(self), "difference": self.difference.to_dict()}
        return dict(strict_json(data))

    def _tables(self) -> list[TextTable]:
        keys, overall = ("name", "baseline_ap", "ap", "difference", "low", "high"), self.difference
        rows = [[row[key] for key in keys] for row in self.classes[:_MOVERS_SHOWN]]
        verdict = "more than" if self.is_significant else "within"
        notes = [f"Difference {overall}: {verdict} what the choice of images explains"]
        if any(math.isnan(row["low"]) for row in self.classes[:_MOVERS_SHOWN]):
            notes.append(f"A class needs {_FEWEST_IMAGES} images for an interval")
        if self.left_out:
            notes.append(f"On {self.images:,} common image(s): {described(self.left_out)}")
        return [
            TextTable(
                "Against the baseline, with the classes that moved most",
                ["Class", "Baseline", "AP", "Difference", "Low", "High"],
                [["all", self.baseline_map, self.map, overall.value, overall.low, overall.high], *rows],
                notes,
            )
        ]


def interval_around(value: float, resampled: Resampled, level: float, lowest: float = 0.0) -> Interval:
    """For a mean over classes, of which `resampled` has the one column."""
    values = resampled.halves.new_tensor([value])
    low, high = _bounds(values, resampled, values.new_tensor([resampled.images]), level, lowest)[0].tolist()
    return Interval(value, math.nan, math.nan, level) if math.isnan(low) else Interval(value, low, high, level)


def _bounds(values: Tensor, resampled: Resampled, own_images: Tensor, level: float, lowest: float) -> Tensor:
    """`[C, 2]`: Student's intervals with the halves' standard error, longer on the side of the skew, within `lowest`
    and 1. Each of the `values` `[C]` rests on `own_images` `[C]` images.
    """
    images, halves = resampled.images, resampled.halves
    drawn = (~halves.isnan()).sum(0).double()
    variance = (halves - halves.nanmean(0)).square().nansum(0) / (drawn - 1)
    # A half varies within its set as much as the set does among all sets. The factor is for an odd number of images.
    standard_error = (variance * (images // 2 / max(1, images - images // 2))).sqrt().masked_fill(drawn < 2, torch.nan)
    # Both the images and the halves drawn are few, and each adds noise to the standard error.
    freedom = (1 / (1 / (own_images - 1) + 1 / (drawn - 1))).nan_to_num(1, 1, 1).clamp(min=1)
    reach = values.new_tensor(student_quantiles(level, freedom.numpy()))
    # The Cornish-Fisher term of a studentised mean. It is too noisy to shorten the other side by.
    shift = _skewness(resampled.jackknife) * (2 * reach**2 + 1) / 6
    reaches = torch.stack([shift.clamp(max=0) - reach, shift.clamp(min=0) + reach], 1)
    return (values[:, None] + standard_error[:, None] * reaches).clamp(lowest, 1)


def are_thin(gt_counts: Tensor) -> bool:
    """Whether classes with `gt_counts` `[K]` objects raise mAP. The harmonic mean lets the rarest weigh most."""
    return bool((_FEW_OBJECTS / gt_counts[gt_counts > 0].double()).mean() > 1)


def student_quantile(level: float, degrees_of_freedom: float) -> float:
    """The bound that Student's t stays within, on either side, with probability `level`."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the cosine, over a finite range.
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.append(0, np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1)))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(level * mass[-1], mass, edges))


def student_quantiles(level: float, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """The same for `[C]` degrees of freedom, of which classes with few images share most."""
    distinct, index = np.unique(degrees_of_freedom, return_inverse=True)
    return np.array([student_quantile(level, degrees) for degrees in distinct.tolist()])[index]


def _skewness(jackknife: Tensor) -> Tensor:
    """`[C]`: that of each value, from what it becomes without each group of images `[groups, C]`."""
    influence = jackknife.nanmean(0) - jackknife
    return (influence.pow(3).nansum(0) / influence.square().nansum(0) ** 1.5).nan_to_num(0.0)


def class_changes(
    baseline: list[dict[str, Any]], rows: list[dict[str, Any]], resampled: Resampled, level: float
) -> list[dict[str, Any]]:
    """`Comparison.classes`, from the rows of two reports on the same ground truth and their `resampled` differences."""
    before, after = ([row for row in side if not math.isnan(row["ap"])] for side in (baseline, rows))
    changes = [
        {key: new[key] for key in ("label", "name", "ap")}
        | {"baseline_ap": old["ap"], "difference": new["ap"] - old["ap"]}
        for old, new in zip(before, after, strict=True)
    ]
    differences = resampled.halves.new_tensor([change["difference"] for change in changes])
    images = differences.new_tensor([row["images"] for row in after])
    bounds = _bounds(differences, resampled, images, level, lowest=-1.0)
    bounds[images < _FEWEST_IMAGES] = torch.nan
    for change, (low, high) in zip(changes, bounds.tolist(), strict=True):
        # One NaN object, so that equal comparisons compare equal.
        change["low"], change["high"] = (math.nan, math.nan) if math.isnan(low) else (low, high)
    return sorted(changes, key=lambda change: -abs(change["difference"]))


def check_resampling(resamples: int, level: float) -> None:
    if not isinstance(resamples, int) or resamples < 2:
        raise ValueError(f"`resamples` must be an integer of at least 2, got {resamples!r}")
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, got {level!r}")
