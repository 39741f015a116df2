"""How far an mAP, or a difference of two, can be trusted."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_map.results.text import FORMAT_VERSION, Tabulated, TextTable, number, strict_json

_MOVERS_SHOWN = 10


@dataclass(frozen=True)
class Interval:
    """A figure, and the range that would cover its true value at the given `level`."""

    value: float
    low: float
    high: float
    level: float

    def to_dict(self) -> dict[str, Any]:
        return dict(strict_json(vars(self)))

    def __str__(self) -> str:
        return f"{number(self.value)} ({100 * self.level:g}% interval {number(self.low)} to {number(self.high)})"


@dataclass(frozen=True, repr=False)
class Comparison(Tabulated):
    """One report against a baseline on the same images. Differences are the report's mAP minus the baseline's."""

    baseline_map: float
    map: float
    difference: Interval
    #: `label`, `name`, `baseline_ap`, `ap` and `difference` of each class with truths, largest change first.
    classes: list[dict[str, Any]]

    @property
    def is_significant(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.difference.low > 0 or self.difference.high < 0

    def to_dict(self) -> dict[str, Any]:
        data = {"format_version": FORMAT_VERSION, **vars(self), "difference": vars(self.difference)}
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


def interval_around(value: float, resampled: Tensor, level: float) -> Interval:
    """The central share `level` of the `resampled` figures, moved so that its median is `value`.

    Resampling shifts mAP, as rare classes drop out and repeated images raise the envelope. That is no uncertainty.
    """
    tail = (1 - level) / 2
    low, median, high = resampled.nanquantile(resampled.new_tensor([tail, 0.5, 1 - tail])).tolist()
    return Interval(value, value + low - median, value + high - median, level)


def class_changes(baseline: list[dict[str, Any]], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`Comparison.classes`, from the rows of two reports on the same truths."""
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
