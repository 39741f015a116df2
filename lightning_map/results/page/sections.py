"""What the page says, and in what order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lightning_map import __version__
from lightning_map.results.case_tables import suspects_table
from lightning_map.results.page.markup import Markup, columns, document, element, note, photo, plot, table
from lightning_map.results.report_table import ap_name
from lightning_map.results.text import Tabulated, number
from lightning_map.results.uncertainty import Comparison

if TYPE_CHECKING:
    from lightning_map.results.diagnosis import Diagnosis
    from lightning_map.results.gallery import Gallery
    from lightning_map.results.report import Report

# A class with fewer objects than this is too often the weakest by chance.
_ENOUGH_OBJECTS = 10
_SUSPECTS_SHOWN, _MOST_SLICES = 15, 20


@dataclass(frozen=True)
class Page:
    title: str
    report: "Report"
    #: The tags to slice by, or `None` for all that have few values.
    tags: Sequence[str] | None
    diagnosis: "Diagnosis | None"
    gallery: "Gallery | None"
    comparison: Comparison | None

    def html(self) -> str:
        sections = {
            "Summary": self._summary(),
            "Against the baseline": _tables(self.comparison),
            "Classes": self._classes(),
            "Curves": self._curves(),
            "Errors": self._errors(),
            "Slices": self._slices(),
            "Calibration": self._calibration(),
            "Suspect labels": self._suspects(),
            "Gallery": self._gallery(),
        }
        shown = {name: parts for name, content in sections.items() if (parts := list(content))}
        anchors = {name: name.lower().replace(" ", "-") for name in shown}
        links = (element("a", name, href=f"#{anchors[name]}") for name in shown)
        body = (element("section", element("h2", name), *parts, id=anchors[name]) for name, parts in shown.items())
        return document(
            self.title,
            element("header", element("h1", self.title), note(self._extent()), element("nav", *links)),
            element("main", *body),
            element("footer", note(f"Made with lightning_map {__version__}")),
        )

    def _extent(self) -> str:
        report = self.report
        return (
            f"Images: {len(report.image_ids):,} · Objects: {int(report.instances.sum()):,} · "
            f"Classes: {int(report.instances.count_nonzero()):,} · Protocol: {report.protocol}, {report.iou_type}"
        )

    def _summary(self) -> Iterator[Markup]:
        scalars, name = self.report._scalars, ap_name(self.report._rules)
        figures = {f"m{name}": scalars["map"], "NDS": scalars.get("nds", math.nan)}
        figures |= {f"mAP{percent}": scalars[f"map_{percent}"] for percent in self.report._rules.named_indices}
        figures |= {"Precision": scalars["precision"], "Recall": scalars["recall"], "F1": scalars["f1"]}
        shown = (
            element("div", element("dt", label), element("dd", number(value)))
            for index, (label, value) in enumerate(figures.items())
            if index == 0 or not math.isnan(value)
        )
        yield element("dl", *shown, class_="figures")
        yield element("ul", *(element("li", finding) for finding in self._findings()), class_="findings")

    def _findings(self) -> Iterator[str]:
        report, interval = self.report, self.report.bootstrap()
        if not math.isnan(interval.low):
            thin = " With so few objects a class, a larger set would score lower." if interval.has_thin_classes else ""
            yield f"The mAP's {interval.level:.0%} interval is {number(interval.low)} to {number(interval.high)}.{thin}"
        if self.comparison is not None:
            verdict = "more than" if self.comparison.is_significant else "within"
            yield (
                f"It differs from the baseline by {self.comparison.difference.value:+.3f}, "
                f"which is {verdict} what the choice of images explains."
            )
        if not math.isnan(report.best_confidence):
            yield f"Precision, recall and F1 are at confidence {number(report.best_confidence)}, where F1 is best."
        if self.diagnosis is not None:
            kind, cost = max(self.diagnosis.error_cost.items(), key=lambda item: item[1])
            if cost > 0:
                name = ap_name(self.diagnosis._rules)
                yield f"The costliest type of error is “{kind}”: fixing it would add {number(cost)} to the mean {name}."
        common = [row for row in report._rows if row["instances"] >= _ENOUGH_OBJECTS]
        if len(common) > 1:
            weakest = min(common, key=lambda row: row["ap"])
            yield (
                f"The weakest class with {_ENOUGH_OBJECTS} or more objects is “{weakest['name']}”, "
                f"with an AP of {number(weakest['ap'])}."
            )

    def _classes(self) -> Iterator[Markup]:
        for content in self.report._tables(None):
            # The row of all classes would be sorted in among them, and the summary has its figures.
            yield table(replace(content, rows=content.rows[1:]), barred=content.header[-1])

    def _curves(self) -> Iterator[Markup]:
        report = self.report
        figures = {
            "Precision against recall": report.plot_pr_curves(),
            "AP against the threshold": report.plot_ap_by_iou(),
            "Recall against false positives per image": report.froc_curve().plot(),
            "Precision, recall and F1 against confidence": report.plot_confidence_curves(),
        }
        yield columns([plot(figure, description) for description, figure in figures.items()])

    def _errors(self) -> Iterator[Markup]:
        if self.diagnosis is not None:
            costs, *others = _tables(self.diagnosis)
            yield columns([costs, plot(self.diagnosis.plot_error_costs(), "The cost of each type of error")])
            yield columns([element("div", *others), plot(self.diagnosis.plot_confusion_matrix(), "Confusion matrix")])

    def _slices(self) -> Iterator[Markup]:
        for tag in self.report.tag_names if self.tags is None else self.tags:
            slices = self.report.slices(tag)
            if self.tags is not None or 1 < len(slices) <= _MOST_SLICES:
                yield from _tables(slices)

    def _calibration(self) -> Iterator[Markup]:
        try:
            calibration = self.report.calibration(None if self.diagnosis is None else self.diagnosis.confidence)
        except ValueError:  # the scores are no probabilities
            return
        if calibration.detections:
            yield columns([*_tables(calibration), plot(calibration.plot(), "Precision against score")])

    def _suspects(self) -> Iterator[Markup]:
        if self.diagnosis is not None and (rows := self.diagnosis.suspect_labels(_SUSPECTS_SHOWN)):
            yield table(suspects_table(rows))

    def _gallery(self) -> Iterator[Markup]:
        for name, sheet in self.gallery.sheets.items() if self.gallery is not None else ():
            yield photo(sheet, name)


def _tables(result: Tabulated | None) -> list[Markup]:
    return [] if result is None else [table(content) for content in result._tables()]
