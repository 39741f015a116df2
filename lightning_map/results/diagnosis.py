"""`Diagnosis`: why the mAP is what it is."""

import math
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.analysis.errors import ERROR_TYPES, error_costs, error_counts, repairs
from lightning_map.analysis.examination import Examination
from lightning_map.analysis.suspects import SUSPECT_TYPES
from lightning_map.choices import CONFIDENCE
from lightning_map.inputs.image_ids import shown_ids
from lightning_map.ops import distinct_labels, indices_of, rows_at
from lightning_map.results import plots
from lightning_map.results.cases import Cases
from lightning_map.results.report_table import ap_name
from lightning_map.results.text import FORMAT_VERSION, Tabulated, TextTable, number, strict_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_map.results.gallery import Gallery
    from lightning_map.results.photos import PhotoSource
    from lightning_map.results.report import Report

_ROWS_SHOWN = 10
_MOST_CLASSES_DRAWN = 12
_MEANINGS = {
    "class": "well placed, with the wrong label",
    "localization": "the right label, badly placed",
    "both": "the wrong label, badly placed",
    "duplicate": "on an object already found",
    "background": "on no object",
    "missed": "an object that nothing came near",
}


class Diagnosis(Tabulated):
    """Why the mAP is what it is: error types and their cost, confusions, the worst images and suspect labels.

    You get one from `MeanAveragePrecision.diagnose` or `diagnose_files`. Print it for tables. The error types are
    `"class"`, `"localization"`, `"both"`, `"duplicate"`, `"background"` and `"missed"`.
    """

    def __init__(self, examination: Examination) -> None:
        mistakes, scoring = examination.mistakes, examination.scoring
        verdicts, ground_truth = mistakes.detections, mistakes.ground_truth.filter(mistakes.ground_truth.counted)
        rules = scoring.protocols[examination.iou_type]
        self._rules = rules.at_threshold(rules.main_threshold)
        self._examination = examination
        #: The IoU type that was diagnosed, such as `"bbox"`.
        self.iou_type = examination.iou_type
        #: The confidence threshold of the confusion matrix and of `image_counts`.
        self.confidence = examination.confidence
        #: The IoU threshold of the confusion matrix.
        self.iou = examination.iou
        #: The labels `[K]` of the detections and of the ground truth that is not ignored, in ascending order.
        self.classes = distinct_labels(verdicts.label, ground_truth.label)
        #: The name of each of the `classes`.
        self.class_names = [scoring.name_of(label) for label in self.classes.tolist()]

        repaired = repairs(verdicts, mistakes.ground_truth, mistakes.aims, len(examination.image_ids))
        baseline, costs = error_costs(verdicts, repaired, ground_truth, self._rules)
        #: The mAP at IoU 0.5 (for nuScenes, 2 m), or at the first threshold if that was not evaluated.
        self.baseline = baseline
        #: For each error type, how much `baseline` would rise if only the errors of that type were fixed.
        self.error_cost = costs
        #: For each error type, the number of errors.
        self.error_counts = error_counts(verdicts, ground_truth)
        self._cells, self._cell_counts = mistakes.confusions.cells(self.classes)

        #: The id of each image, or its position if the ids do not identify the images.
        self.image_ids = shown_ids(examination.image_ids, self.classes.device)
        kept = verdicts.counted & (verdicts.score >= self.confidence)
        found, positives, counted = (
            image.bincount(minlength=self.image_ids.shape[0])
            for image in (
                rows_at(verdicts.image, indices_of(kept & verdicts.is_tp)),
                rows_at(verdicts.image, indices_of(kept)),
                ground_truth.image,
            )
        )
        #: The true positives, false positives and false negatives of each image, `[images, 3]`.
        self.image_counts = torch.stack([found, positives - found, counted - found], 1)

    @cached_property
    def confusion_matrix(self) -> Tensor:
        """The counts `[K + 1, K + 1]`. Rows are predicted classes, columns are true ones, and background is last."""
        return self._matrix(torch.arange(len(self.class_names), device=self.classes.device))

    def most_confused(self, count: int = _ROWS_SHOWN) -> list[dict[str, Any]]:
        """Return the pairs of classes that are confused most often, as dicts of `predicted`, `true` and `count`."""
        predicted, true = self._cells.unbind(1)
        mixed = indices_of((predicted != true) & (self._cells.amax(1) < len(self.class_names)))
        top = rows_at(mixed, rows_at(self._cell_counts, mixed).argsort(descending=True, stable=True)[:count])
        return [
            {"predicted": self.class_names[row], "true": self.class_names[column], "count": times}
            for (row, column), times in zip(self._cells[top].tolist(), self._cell_counts[top].tolist(), strict=True)
        ]

    def worst_images(self, count: int | None = _ROWS_SHOWN) -> list[dict[str, Any]]:
        """Return the images with the most false positives and false negatives. `count=None` gives all.

        Each is a dict of `image_id`, `tp`, `fp` and `fn`.
        """
        order = self._worst_first(count)
        ids, rows = self.image_ids.tolist(), zip(order.tolist(), self.image_counts[order].tolist(), strict=True)
        return [{"image_id": ids[image], "tp": tp, "fp": fp, "fn": fn} for image, (tp, fp, fn) in rows]

    def errors(self, kind: str | None = None, count: int | None = _ROWS_SHOWN) -> list[dict[str, Any]]:
        """Return single errors as dicts, the most costly first. `kind` selects one type, and `count=None` gives all.

        Each has `image_id`, `type` and `cost`; the detection's `box`, `label`, `name` and `score`; the `true_box`,
        `true_label` and `true_name` of the ground truth that it aimed at; and their `iou`. A value that does not apply
        is `None`.
        """
        _check_selection(kind, ERROR_TYPES, count)
        return [case.row for case in self._cases.errors(kind, count)]

    def suspect_labels(self, count: int | None = _ROWS_SHOWN, kind: str | None = None) -> list[dict[str, Any]]:
        """Return the annotations most likely to be wrong, as dicts like those of `errors`, with `suspicion` for `cost`.

        The `type` is `"wrong_class"`, `"missing"` or `"misplaced"`, and `kind` selects one of them.
        """
        _check_selection(kind, SUSPECT_TYPES, count)
        return [case.row for case in self._cases.suspects(kind, count)]

    def gallery(self, images: "PhotoSource", *, count: int = 8, worst: int = 4, font: str | None = None) -> "Gallery":
        """Return a `Gallery` with pictures of the most costly errors, the suspect labels and the worst images.

        Args:
            images: A folder, a data set, a mapping or a function of the image id. For each image, it gives a path, a
                PIL image, an array or a tensor.
            count: How many crops to show for each error type, and for the suspect labels.
            worst: How many of the worst images to show whole.
            font: A TrueType file. Class names outside the Latin alphabet need one.
        """
        from lightning_map.results.gallery import gallery_of  # Pillow is needed for nothing else

        _check_count("count", count)
        _check_count("worst", worst)
        order = self._worst_first(worst)
        counts = dict(zip(order.tolist(), self.image_counts[order].tolist(), strict=True))
        return gallery_of(self._cases, images, count, counts, _MEANINGS, font)

    def to_dict(self) -> dict[str, Any]:
        """Return the error costs and counts, the confusions and the worst images, ready for JSON.

        The confusion matrix is a list of `[row, column, count]`, for the cells that are not 0.
        """
        data = {
            "format_version": FORMAT_VERSION,
            "protocol": self._rules.name,
            "iou_type": self.iou_type,
            "baseline": self.baseline,
            "error_cost": self.error_cost,
            "error_counts": self.error_counts,
            "confusion_matrix": {
                "confidence": self.confidence,
                "iou": self.iou,
                "labels": self.classes.tolist(),
                "names": self.class_names,
                "cells": torch.cat([self._cells, self._cell_counts[:, None]], 1).tolist(),
            },
            "most_confused": self.most_confused(),
            "worst_images": self.worst_images(),
        }
        return dict(strict_json(data))

    def plot_confusion_matrix(self) -> "Figure":
        """Return a figure of the confusion matrix, shaded by the share of each true class.

        Of many classes, it shows those that are confused most often.
        """
        count = len(self.class_names)
        mixed = (self._cells[:, 0] != self._cells[:, 1]) & (self._cells.amax(1) < count)
        weights = (self._cell_counts * (1 + mixed * self._cell_counts.sum())).repeat_interleave(2)
        trouble = weights.new_zeros(count + 1).index_add_(0, self._cells.view(-1), weights)[:count]
        shown = trouble.argsort(descending=True, stable=True)[:_MOST_CLASSES_DRAWN].sort().values
        totals = weights.new_zeros(count + 1).index_add_(0, self._cells[:, 1], self._cell_counts)
        names = [self.class_names[index] for index in shown.tolist()]
        title = f"Confidence > {self.confidence:g}, {'distance <' if self._rules.by_distance else 'IoU >'} {self.iou:g}"
        if len(names) < count:
            title += f"; the {len(names)} most confused of {count:,} classes"
        return plots.confusion_matrix(names, self._matrix(shown), torch.cat([totals[shown], totals[-1:]]), title)

    def plot_error_costs(self) -> "Figure":
        """Return a figure with a bar for each error type: the mAP that fixing it would add."""
        return plots.error_costs(self.error_cost, self.error_counts, ap_name(self._rules), self.baseline)

    @cached_property
    def _cases(self) -> Cases:
        return Cases(self._examination)

    def _worst_first(self, count: int | None) -> Tensor:
        return self.image_counts[:, 1:].sum(1).argsort(descending=True, stable=True)[:count]

    def _matrix(self, shown: Tensor) -> Tensor:
        """The rows and columns of the classes at the indices `shown`, and the background's."""
        side = shown.shape[0] + 1
        position = shown.new_full((len(self.class_names) + 1,), side)
        position[pad(shown, (0, 1), value=len(self.class_names))] = torch.arange(side, device=shown.device)
        row, column = position[self._cells].unbind(1)
        return shown.new_zeros(side + 1, side + 1).index_put_((row, column), self._cell_counts, True)[:side, :side]

    def _tables(self) -> list[TextTable]:
        name = ap_name(self._rules)
        errors = [[kind, self.error_counts[kind], cost, _MEANINGS[kind]] for kind, cost in self.error_cost.items()]
        confused = [[row["true"], row["predicted"], row["count"]] for row in self.most_confused()]
        worst = [list(row.values()) for row in self.worst_images() if row["fp"] + row["fn"]]
        tables = [
            TextTable(
                f"Errors, and what fixing each type alone would add to an {name} of {number(self.baseline)}",
                ["Type", "Count", "Cost", "Meaning"],
                errors,  # type: ignore[arg-type]
            ),
            TextTable(f"Most confused, above confidence {self.confidence:g}", ["True", "Predicted", "Count"], confused),
            TextTable(f"Worst images, from confidence {self.confidence:g}", ["Image", "TP", "FP", "FN"], worst),
        ]
        return [table for table in tables if table.rows]


def confidence_to_diagnose(report: "Report") -> float:
    """Just below the report's best, which is some detection's score: the confusion matrix keeps only what is above."""
    best = report.best_confidence
    return CONFIDENCE if math.isnan(best) else float(np.nextafter(np.float32(best), np.float32(-math.inf)))


def _check_selection(kind: str | None, kinds: tuple[str, ...], count: int | None) -> None:
    if kind is not None and kind not in kinds:
        raise ValueError(f"`kind` must be None or one of {', '.join(map(repr, kinds))}, got {kind!r}")
    if count is not None:
        _check_count("count", count)


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"`{name}` must be a whole number, 0 or more, got {count!r}")
