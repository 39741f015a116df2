"""Optimal LRP: one error for loose shapes, false positives and false negatives, at each class's best threshold."""

import math
from typing import Any

from torch import Tensor

from lightning_map.results.text import FORMAT_VERSION, Cell, Tabulated, TextTable, strict_json

_KEYS = ("olrp", "localization", "false_positive", "false_negative", "confidence")
_MOST_ROWS = 100


class LRP(Tabulated):
    """The optimal LRP (localization, recall, precision) error, from `Report.lrp`. Print it for a table.

    Errors run from 0, the best, to 1. Each is the mean over the classes for which it is defined.
    """

    def __init__(self, values: Tensor, labels: list[int], names: list[str], threshold: str) -> None:
        """`values` `[5, K]` are those of `optimal_lrp`."""
        self._threshold, values = threshold, values.cpu()
        means: list[float] = values.nanmean(1).tolist()
        #: The optimal LRP error, which combines the three parts.
        self.olrp = means[0]
        #: The localization part, which is the mean of 1 - IoU over the true positives.
        self.localization = means[1]
        #: The false positive part, which is 1 - precision.
        self.false_positive = means[2]
        #: The false negative part, which is 1 - recall.
        self.false_negative = means[3]
        #: A dict for each class with ground truth. It has `label`, `name`, the four errors and the best `confidence`.
        self.classes: list[dict[str, Any]] = [
            {"label": label, "name": name, **dict(zip(_KEYS, row, strict=True))}
            for label, name, row in zip(labels, names, values.T.tolist(), strict=True)
            if not math.isnan(row[0])
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the four errors and `classes`, ready for JSON."""
        means = {key: getattr(self, key) for key in _KEYS[:4]}
        return dict(strict_json({"format_version": FORMAT_VERSION, **means, "classes": self.classes}))

    def _tables(self) -> list[TextTable]:
        hidden = len(self.classes) - _MOST_ROWS
        shown = sorted(self.classes, key=lambda row: -row["olrp"])[:_MOST_ROWS] if hidden > 0 else self.classes
        rows: list[list[Cell]] = [["all", *(getattr(self, key) for key in _KEYS[:4]), math.nan]]
        rows += [[row["name"], *(row[key] for key in _KEYS)] for row in shown]
        if hidden > 0:
            rows.append([f"… {hidden:,} better: .classes has all"])
        header = ["Class", "oLRP", "Localization", "FP", "FN", "Confidence"]
        return [TextTable(f"Optimal LRP at {self._threshold}; lower is better", header, rows)]
