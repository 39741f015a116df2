"""`Report`: everything that can be read from one evaluation."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_map.analysis.calibration import binned
from lightning_map.analysis.confidence import Sweep, smoothed_peak
from lightning_map.analysis.detection_score import average_errors
from lightning_map.analysis.lrp import optimal_lrp
from lightning_map.analysis.resampling import Resampled, resample_ap
from lightning_map.analysis.slicing import images_by_value, images_with_ids
from lightning_map.engine.average_precision import Scores, score
from lightning_map.engine.ordering import Ordering
from lightning_map.engine.pipeline import Evaluation
from lightning_map.engine.sampling import sample
from lightning_map.engine.selection import select_images
from lightning_map.inputs.image_ids import shown_ids
from lightning_map.ops import CPU
from lightning_map.protocols import Protocol
from lightning_map.results import plots, stored
from lightning_map.results.calibration import Calibration
from lightning_map.results.comparable import pair_images
from lightning_map.results.froc import FROCCurve, confidence_meeting, subject_of
from lightning_map.results.lrp import LRP
from lightning_map.results.operating import OperatingPoint, counted_points, interpolated_points, point_by_class
from lightning_map.results.page.sections import Page
from lightning_map.results.report_table import report_table
from lightning_map.results.slices import Slices
from lightning_map.results.summary import Scored, scalars_of
from lightning_map.results.text import FORMAT_VERSION, Tabulated, TextTable, as_csv, strict_json
from lightning_map.results.uncertainty import (
    Comparison,
    Interval,
    are_thin,
    check_resampling,
    class_changes,
    interval_around,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_map.results.diagnosis import Diagnosis
    from lightning_map.results.photos import PhotoSource

#: Labels or class names.
Classes = Iterable[int | str] | int | str

MOST_ROWS = 100
_BY_THRESHOLD = "ap_by_threshold"


class PRCurve(NamedTuple):
    """Precision against recall, from `Report.pr_curves` (`K` classes, `R` recalls) or `Report.raw_pr_curve`."""

    #: The recall at each point, `[R]` or `[n]`.
    recall: Tensor
    #: The precision at each point, `[K, R]` or `[n]`.
    precision: Tensor
    #: The confidence threshold that gives each point, `[K, R]` or `[n]`.
    confidence: Tensor


class Report(Tabulated):
    """The results of one evaluation, for `K` classes and `T` IoU thresholds. Print it for a table.

    You get one from `MeanAveragePrecision.report`, `log_to`, `evaluate_files` or `Report.load`. Undefined values are
    NaN. No method communicates with other ranks. The plots need matplotlib.

    With several IoU types, the table, `scalars` and the exports cover them all, and the rest is about the first.
    `report["segm"]` is the report of one type.

    Where a method takes `iou`, it must be one of the `iou_thresholds`. The default is 0.5 (for nuScenes, 2 m), or the
    first threshold if that was not evaluated.
    """

    def __init__(self, evaluation: Evaluation, iou_type: str | None = None) -> None:
        self._evaluation = evaluation
        self._scoring = scoring = evaluation.scoring
        self._only_type = iou_type
        #: The IoU type that this report is about, such as `"bbox"`.
        self.iou_type = scoring.choose_iou_type(iou_type)
        self._rules = scoring.protocols[self.iou_type]
        self._sweeps: dict[int, Sweep] = {}
        self._intervals: dict[tuple[int, float, int], Interval] = {}
        # Empty for one IoU type: a report that held itself would keep its tensors until the garbage collector ran.
        is_whole = iou_type is None and len(scoring.protocols) > 1
        self._parts = [Report(evaluation, name) for name in scoring.protocols if is_whole]
        self._ordering: Ordering = (
            self._parts[0]._ordering
            if is_whole
            else Ordering.of(evaluation.limited.by_class[self.iou_type], self._rules)
        )

        #: The name of the protocol, such as `"coco"`.
        self.protocol = self._rules.name
        #: The `T` IoU thresholds that were evaluated.
        self.iou_thresholds = self._rules.iou_thresholds
        #: What this IoU type's result keys start with, such as `"segm_"`. It is empty if there is only one type.
        self.key_prefix = scoring.key_prefix(self.iou_type)
        #: The id of each image, or its position if the ids do not identify the images. It is a tensor, or a NumPy array
        #: if there are string ids.
        self.image_ids = shown_ids(evaluation.image_ids, self._ordering.records.device)
        #: The labels `[K]` that occur in the predictions or the ground truth, in ascending order.
        self.classes = self._ordering.classes
        #: The name of each of the `classes`.
        self.class_names = [scoring.name_of(label) for label in self.classes.tolist()]
        #: The names of the tags that any image has. Pass one to `slices`.
        self.tag_names = sorted(evaluation.tags)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report to one file. `Report.load` reads it back, in this release and any later one."""
        torch.save(stored.to_stored(self._evaluation, self._only_type, CPU), path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Report":
        """Return the report in a saved file, or in a pickle of any release, on the CPU. No code in the file is run."""
        return cls(*stored.load(path))

    def __getstate__(self) -> dict[str, Any]:
        return stored.to_stored(self._evaluation, self._only_type)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, *stored.from_stored(state))

    def __getitem__(self, iou_type: str) -> "Report":
        return {part.iou_type: part for part in self.parts()}[iou_type]

    def parts(self) -> list["Report"]:
        """Return a list with the report of each IoU type."""
        return list(self._parts) or [self]

    def subset(self, image_ids: Iterable[Any]) -> "Report":
        """Return the report that a metric would give for only the images with these ids."""
        return self._of_images(images_with_ids(self._evaluation, image_ids))

    def slices(self, tag: str | Mapping[Any, Any]) -> Slices:
        """Split the images by a tag, and return a mapping from each of its values to the `Report` of those images.

        `tag` is a key of the targets' `tags`, or your own mapping from image id to value.
        """
        return Slices(self, tag if isinstance(tag, str) else None, images_by_value(self._evaluation, tag))

    @property
    def average_precision(self) -> Tensor:
        """The AP `[K, T]` of each class at each IoU threshold."""
        return self._scores.average_precision[:, 0].T

    @property
    def instances(self) -> Tensor:
        """The number of ground truth objects `[K]` in each class, without the ignored ones."""
        return self._scores.ground_truth[0]

    @cached_property
    def images(self) -> Tensor:
        """The number of images `[K]` that have such an object of each class."""
        ground_truth, count = self._ordering.records.ground_truth, len(self.class_names)
        pairs: Tensor = self._ordering.gt_class.add(ground_truth.image.long(), alpha=count)[
            ground_truth.ignored & 1 == 0
        ].unique()
        return (pairs % max(count, 1)).bincount(minlength=count)

    def scalars(self, prefix: str = "") -> dict[str, float]:
        """Return the scalar results of `compute` as floats, with `prefix` before each key.

        It adds `confidence`, which is `best_confidence`, and `precision`, `recall` and `f1` at that threshold.
        """
        return {
            prefix + (part.key_prefix if self._parts else "") + key: value
            for part in self.parts()
            for key, value in part._scalars.items()
        }

    def operating_point(self, confidence: float | Tensor | None = None, iou: float | None = None) -> OperatingPoint:
        """Return TP, FP, FN, precision, recall and F1 for the detections that score `confidence` or more.

        The default is `best_confidence`. A tensor `[K]`, such as `best_confidence_per_class`, gives each class its own
        threshold. A class whose threshold is NaN keeps no detections.
        """
        sweep = self._sweep(iou)
        if isinstance(confidence, (Tensor, np.ndarray, list, tuple)) and np.ndim(confidence):
            is_tensor = isinstance(confidence, Tensor)
            return point_by_class(sweep, torch.as_tensor(confidence, dtype=None if is_tensor else torch.float64))
        if confidence is None and self._rules.smoothed_f1:
            curves = self.confidence_curves(iou=iou)
            if curves.recall.nansum() > 0:
                return curves.at(smoothed_peak(curves.macro_f1))
        confidence = sweep.best_confidence() if confidence is None else confidence
        # Where nothing is ever found, there is no best confidence, and every detection is kept.
        asked = self.classes.new_tensor([confidence], dtype=torch.float64)
        point = counted_points(sweep, asked.masked_fill(asked.isnan(), -math.inf)).at(0)
        return replace(point, confidence=asked[0])

    @property
    def best_confidence(self) -> float:
        """The confidence threshold with the highest macro F1, to deploy with. It is NaN if nothing is found."""
        return float(self._best.confidence)

    @cached_property
    def best_confidence_per_class(self) -> Tensor:
        """The confidence threshold `[K]` with the highest F1 for each class. It is NaN if the class is never found."""
        return self._sweep(None).best_confidence_per_class()

    def confidence_for(
        self,
        *,
        precision: float | None = None,
        recall: float | None = None,
        false_positives_per_image: float | None = None,
        label: int | str | None = None,
        iou: float | None = None,
    ) -> float:
        """Return the confidence threshold that meets one requirement, such as `precision=0.9`.

        For `recall`, it is the highest threshold that reaches that recall. For the other two, it is the highest of the
        thresholds that meet the requirement and find the most objects.

        Args:
            precision: The lowest precision that you accept.
            recall: The lowest recall that you accept.
            false_positives_per_image: The most false positives per image that you accept.
            label: The label or the name of one class. The default is all classes together.
            iou: The IoU threshold for a true positive.

        Raises:
            ValueError: If no threshold meets the requirement. The message gives the nearest value.
        """
        curve = self.froc_curve(label, iou)
        return confidence_meeting(
            curve, precision=precision, recall=recall, false_positives_per_image=false_positives_per_image
        )

    def froc_curve(self, label: int | str | None = None, iou: float | None = None) -> FROCCurve:
        """Return recall against false positives per image, for all classes together or for one label or name."""
        index = None if label is None else self._index_of(label)
        subject = subject_of(None if index is None else self.class_names[index], self._threshold_name(iou))
        return FROCCurve.of(self._sweep(iou), index, len(self.image_ids), subject)

    def calibration(self, confidence: float | None = None) -> Calibration:
        """Return the calibration: how well the scores predict precision and IoU.

        It covers the detections that score `confidence` or more. The default is `best_confidence`.
        """
        if confidence is None:
            confidence = 0.0 if math.isnan(self.best_confidence) else self.best_confidence
        elif not 0 <= confidence <= 1:
            raise ValueError(f"`confidence` must be from 0 to 1, got {confidence!r}")
        by_outcome, by_iou = binned(self._sweep(None), self._ious, float(confidence))
        return Calibration(float(confidence), self._threshold_name(None), by_outcome, by_iou or self._why_no_ious())

    def lrp(self) -> LRP:
        """Return the optimal LRP (localization, recall, precision) error and its parts, overall and for each class."""
        if self._ious is None:
            raise ValueError(f"`lrp` needs the IoU of each true positive, but {self._why_no_ious()}")
        values = optimal_lrp(self._sweep(None), self._ious, self._rules.main_threshold)
        return LRP(values, self.classes.tolist(), self.class_names, self._threshold_name(None))

    def confidence_curves(self, confidences: Tensor | None = None, iou: float | None = None) -> OperatingPoint:
        """Return the counts and rates at `Q` confidence thresholds, as an `OperatingPoint` with fields `[K, Q]`.

        `confidences` `[Q]` must be in ascending order. The default is 1,000 values from 0 to 1.
        """
        sweep = self._sweep(iou)
        if confidences is None:
            read = interpolated_points if self._rules.smoothed_f1 else counted_points
            return read(sweep, sweep.grid())
        if confidences.ndim != 1 or (confidences.diff() < 0).any():
            raise ValueError("`confidences` must be a 1-D tensor in ascending order")
        return counted_points(sweep, confidences.to(self.classes.device, torch.float64))

    def pr_curves(self, iou: float | None = None) -> PRCurve:
        """Return the interpolated precision-recall curves: `recall` `[R]`, `precision` and `confidence` `[K, R]`."""
        index = self._threshold(iou)
        precision, confidence = sample(self._ordering.headline(), range(index, index + 1))
        return PRCurve(precision.new_tensor(self._rules.interpolation.points), precision[0, 0], confidence[0, 0])

    def raw_pr_curve(self, label: int | str, iou: float | None = None) -> PRCurve:
        """Return the precision-recall curve of one class, given by label or name, without interpolation.

        It has a point `[n]` for each true or false positive, by descending confidence.
        """
        index, sweep = self._index_of(label), self._sweep(iou)
        rows = slice(*sweep.starts[index : index + 2].tolist())
        tp = sweep.tp[rows].double()
        return PRCurve(tp / sweep.ground_truth[index], tp / sweep.kept[rows], sweep.score[rows])

    def bootstrap(self, resamples: int = 200, level: float = 0.95, seed: int = 0) -> Interval:
        """Return `map` with a confidence interval, which covers the mean `map` of validation sets of this size.

        Args:
            resamples: How many random halves of the images to evaluate.
            level: The probability that the interval covers that mean.
            seed: The same seed gives the same interval.
        """
        check_resampling(resamples, level)
        if (key := (resamples, level, seed)) not in self._intervals:  # the page asks again
            interval = interval_around(self._summary["map"], self._resampled(resamples, seed)[0], level)
            # A detector that is always right, or never, scores the same on any set.
            is_thin = interval.high - interval.low > 1e-9 and are_thin(self._headline.gt_counts[0])
            self._intervals[key] = replace(interval, has_thin_classes=is_thin)
        return self._intervals[key]

    def compare(
        self,
        baseline: "Report | str | PathLike[str]",
        resamples: int = 200,
        level: float = 0.95,
        seed: int = 0,
        *,
        on_common: bool = False,
    ) -> Comparison:
        """Return the gain over a baseline in `map` and in each class's AP, with confidence intervals.

        Both reports are resampled with the same images. `resamples`, `level` and `seed` are as for `bootstrap`.

        Args:
            baseline: A report, or the path of a saved one, with the same IoU type, protocol and settings.
            on_common: Whether to leave out the images that only one report has, or whose ground truth differs. Without
                it, such images raise `ValueError`.
        """
        check_resampling(resamples, level)
        if not isinstance(baseline, Report):
            saved = Report.load(Path(baseline))
            baseline = next((part for part in saved.parts() if part.iou_type == self.iou_type), saved)
        if len({(report.iou_type, repr(report._rules), report._scoring.average) for report in (self, baseline)}) > 1:
            raise ValueError("Reports can be compared only under the same IoU type, protocol and settings")
        pairing = pair_images(self._evaluation, baseline._evaluation, self.iou_type, on_common)
        if pairing.baseline is not baseline._evaluation:
            baseline = Report(pairing.baseline, baseline._only_type)
        new, old = self._of_images(pairing.ours), baseline._of_images(pairing.theirs)
        ours, theirs = (report._resampled(resamples, seed, by_class=True) for report in (new, old))
        after, before = new._summary["map"], old._summary["map"]
        difference = interval_around(after - before, ours[0] - theirs[0], level, lowest=-1.0)
        classes = class_changes(old._rows, new._rows, ours[1] - theirs[1], level)
        return Comparison(before, after, difference, classes, len(pairing.ours), pairing.left_out)

    def table(self, max_rows: int | None = MOST_ROWS) -> str:
        """Return the table that `print(report)` shows.

        With more than `max_rows` classes, it has only the best and the worst. `None` gives all.
        """
        if max_rows is not None and max_rows < 0:
            raise ValueError(f"`max_rows` must be None or at least 0, got {max_rows!r}")
        return "\n\n".join(table.text() for table in self._tables(max_rows))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings, `scalars` and a row for each class, ready for JSON. Undefined values are `None`."""
        data = {
            "format_version": FORMAT_VERSION,
            "protocol": self.protocol,
            "interpolation": self._rules.interpolation.name,
            "iou_types": [part.iou_type for part in self.parts()],
            "iou_thresholds": self.iou_thresholds,
            "images": self.image_ids.shape[0],
            "summary": self.scalars(),
            "classes": [row for part in self.parts() for row in part._rows],
        }
        return dict(strict_json(data))

    def to_csv(self, path: str | PathLike[str] | None = None) -> str:
        """Return CSV text with one row for each class. If `path` is given, also write it there."""
        columns = [
            "iou_type",
            "label",
            "name",
            *(name for name in self._columns if name not in ("label", _BY_THRESHOLD)),
        ]
        text = as_csv([row for part in self.parts() for row in part._rows], columns)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8-sig", newline="")  # Excel needs the mark to read UTF-8
        return text

    def to_html(
        self,
        path: str | PathLike[str] | None = None,
        *,
        title: str = "Detection report",
        diagnosis: "Diagnosis | None" = None,
        images: "PhotoSource | None" = None,
        baseline: "Report | Comparison | str | PathLike[str] | None" = None,
        slices: str | Iterable[str] | None = None,
    ) -> str:
        """Return one HTML page that needs no network, as text. If `path` is given, also write it there.

        Args:
            path: The file to write.
            title: The heading of the page.
            diagnosis: Adds the errors and the suspect labels.
            images: The photos, as `Diagnosis.gallery` takes them. They add the gallery, and need a `diagnosis`.
            baseline: Adds a comparison. It is what `compare` takes, or what it returns.
            slices: The tags to show slices for. The default is every tag that has from 2 to 20 values.
        """
        if images is not None and diagnosis is None:
            raise ValueError("A gallery of `images` needs the `diagnosis` too; the metric's `to_html` passes both")
        tags = None if slices is None else [slices] if isinstance(slices, str) else list(slices)
        gallery = None if diagnosis is None or images is None else diagnosis.gallery(images)
        comparison = baseline if baseline is None or isinstance(baseline, Comparison) else self.compare(baseline)
        text = Page(title, self, tags, diagnosis, gallery, comparison).html()
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def plot_pr_curves(self, iou: float | None = None, classes: Classes | None = None) -> "Figure":
        """Return a figure of precision against recall, for each class and for their mean.

        `classes` are the labels or names to draw in colour. The default is the most common classes.
        """
        curves, ap = self.pr_curves(iou), self.average_precision[:, self._threshold(iou)]
        return plots.pr_curves(self._legend(classes), curves.recall, curves.precision, ap, self._at(iou))

    def plot_confidence_curves(self, iou: float | None = None, classes: Classes | None = None) -> "Figure":
        """Return a figure of precision, recall and F1 against confidence, with the best threshold marked.

        `classes` is as for `plot_pr_curves`.
        """
        curves, best = self.confidence_curves(iou=iou), self.operating_point(iou=iou)
        return plots.confidence_curves(self._legend(classes), curves, best, self._at(iou))

    def plot_ap_per_class(self, classes: Classes | None = None) -> "Figure":
        """Return a figure with a bar for the AP of each class, and its number of objects.

        `classes` are the labels or names to show. Of many classes, the default shows the best and the worst.
        """
        shown = None if classes is None else list(self._legend(classes))
        ap = self.average_precision.mean(1)
        return plots.ap_per_class(self.class_names, ap, self.instances.tolist(), shown, self._rules)

    def plot_ap_by_iou(self, classes: Classes | None = None) -> "Figure":
        """Return a figure of AP against the IoU threshold. `classes` is as for `plot_pr_curves`."""
        return plots.ap_by_iou(self._legend(classes), self._rules, self.average_precision)

    def _legend(self, classes: Classes | None) -> dict[int, str]:
        """The names of the classes to pick out, by their index."""
        if classes is None:
            counts = self.instances.tolist()
            commonest = sorted((index for index, count in enumerate(counts) if count), key=lambda i: -counts[i])
            indices = sorted(commonest[: len(plots.COLOURS)])
        else:
            indices = list(map(self._index_of, [classes] if isinstance(classes, (int, str)) else classes))
        return {index: self.class_names[index] for index in indices}

    def _index_of(self, label: int | str) -> int:
        """Where a class is in `classes`, given its label or its name."""
        known: list[Any] = self.class_names if isinstance(label, str) else self.classes.tolist()
        if known.count(label) != 1:
            problem = "Several classes have" if label in known else "No object has"
            raise ValueError(f"{problem} the {'name' if isinstance(label, str) else 'label'} {label!r}")
        return known.index(label)

    @cached_property
    def _scores(self) -> Scores:
        return score(self._ordering)

    @cached_property
    def _headline(self) -> Ordering:
        records = self._evaluation.limited.headline[self.iou_type]
        return self._ordering if records is self._ordering.records else Ordering.of(records, self._rules)

    @cached_property
    def _best(self) -> OperatingPoint:
        return self.operating_point()

    @cached_property
    def _summary(self) -> dict[str, float]:
        """The scalar keys of `compute`."""
        ordering = self._headline
        scores = self._scores if ordering is self._ordering else score(ordering)
        values = scalars_of(Scored(ordering.classes, scores, self._errors), self._rules, self._scoring)
        return dict(zip(values, torch.stack(list(values.values())).tolist(), strict=True))

    @cached_property
    def _scalars(self) -> dict[str, float]:
        best = self._best
        values = torch.stack([best.macro_precision, best.macro_recall, best.macro_f1, best.confidence]).tolist()
        return self._summary | dict(zip(("precision", "recall", "f1", "confidence"), values, strict=True))

    @cached_property
    def _ious(self) -> Tensor | None:
        """`[TP]`: those of the true positives at the main threshold, in the order of its sweep."""
        found = self._evaluation.limited.true_positives.get(self.iou_type)
        return None if found is None else self._sweep(None).in_order(found.iou)

    @cached_property
    def _errors(self) -> Tensor | None:
        """`[E, K]`: the average of each of the protocol's errors, if it has any."""
        errors = self._evaluation.limited.errors.get(self.iou_type)
        return None if errors is None else average_errors(self._ordering, self._sweep(None), errors)

    def _why_no_ious(self) -> str:
        if self._rules.by_distance:
            return "these shapes match by distance"
        return "this report was made by version 0.1, which kept none: evaluate again"

    def _of_images(self, positions: np.ndarray) -> "Report":
        if np.array_equal(positions, np.arange(len(self.image_ids))):
            return self
        return Report(select_images(self._evaluation, positions), self._only_type)

    @cached_property
    def _columns(self) -> dict[str, Tensor]:
        ap, best = self.average_precision, self._best
        columns = {"label": self.classes, "images": self.images, "instances": self.instances, "ap": ap.mean(1)}
        for percent, index in self._rules.named_indices.items():
            columns[f"ap_{percent}"] = ap[:, 0] * math.nan if index is None else ap[:, index]
        columns["ar"] = self._scores.recall[:, 0].mean(0)
        columns |= {name: getattr(best, name) for name in ("tp", "fp", "fn", "precision", "recall", "f1")}
        columns["best_confidence"] = self.best_confidence_per_class
        if self._errors is not None:
            columns |= {error.name: values for error, values in zip(self._rules.errors, self._errors, strict=True)}
        return columns | {_BY_THRESHOLD: ap}

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        columns = self._columns
        rows = zip(self.class_names, *(values.tolist() for values in columns.values()), strict=True)
        return [{"iou_type": self.iou_type, **dict(zip(["name", *columns], row, strict=True))} for row in rows]

    def _tables(self, max_rows: int | None = MOST_ROWS) -> list[TextTable]:
        images, is_micro = self.image_ids.shape[0], self._scoring.average == "micro"
        return [
            report_table(part._rules, part.iou_type, images, part._scalars, part._rows, max_rows, is_micro)
            for part in self.parts()
        ]

    def _threshold(self, iou: float | None) -> int:
        index = self._rules.threshold_index(self._rules.main_threshold if iou is None else iou)
        if index is None:
            evaluated = [round(threshold, 6) for threshold in self.iou_thresholds]
            raise ValueError(f"`iou` must be one of the evaluated thresholds {evaluated}, got {iou}")
        return index

    def _sweep(self, iou: float | None) -> Sweep:
        index = self._threshold(iou)
        if index not in self._sweeps:
            self._sweeps[index] = Sweep(self._ordering, index)
        return self._sweeps[index]

    def _threshold_name(self, iou: float | None) -> str:
        return f"{self._rules.measure} {self.iou_thresholds[self._threshold(iou)]:.4g}"

    def _resampled(self, resamples: int, seed: int, by_class: bool = False) -> tuple[Resampled, Resampled]:
        """`map`, and the APs behind it. With `by_class`, those are the classes' even under a micro average."""
        ap = resample_ap(self._headline, len(self.image_ids), resamples, seed)
        is_apart = by_class and self._headline is not self._ordering
        return ap.mean(), resample_ap(self._ordering, len(self.image_ids), resamples, seed) if is_apart else ap

    def _at(self, iou: float | None) -> Protocol:
        return self._rules.at_threshold(self.iou_thresholds[self._threshold(iou)])
