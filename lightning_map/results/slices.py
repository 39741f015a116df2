"""A report for each value of a tag, and the table that sets them side by side."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_map.inputs.tags import TagValue
from lightning_map.results.report_table import ap_name, named_aps
from lightning_map.results.summary import recall_key
from lightning_map.results.text import FORMAT_VERSION, Cell, Tabulated, TextTable, printable, strict_json

if TYPE_CHECKING:
    from lightning_map.results.report import Report

_MOST_ROWS = 100


class Slices(Tabulated, Mapping[TagValue, "Report"]):
    """A mapping from each value of a tag to the `Report` of its images, from `Report.slices`. Print it for a table.

    The key `None` has the images without a value. Each report is computed when you first read it.
    """

    def __init__(self, whole: "Report", tag: str | None, images: dict[TagValue, np.ndarray]) -> None:
        #: The name of the tag, or `None` if the values came from a mapping.
        self.tag = tag
        self._whole, self._images = whole, images
        self._reports: dict[TagValue, Report] = {}

    def __getitem__(self, value: TagValue) -> "Report":
        if value not in self._reports:
            self._reports[value] = self._whole._of_images(self._images[value])
        return self._reports[value]

    def __contains__(self, value: object) -> bool:
        return value in self._images

    def __iter__(self) -> Iterator[TagValue]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)

    def to_dict(self) -> dict[str, Any]:
        """Return a row for each slice, ready for JSON.

        As in a report, `summary` covers every IoU type, and the rest is about the first.
        """
        shared, rows = _compared(self._whole, list(self.values()))
        slices = [
            {"value": value, **row, "summary": report.scalars()}
            for (value, report), row in zip(self.items(), rows[1:], strict=True)
        ]
        data = {"format_version": FORMAT_VERSION, "tag": self.tag, "shared_classes": shared, "slices": slices}
        return dict(strict_json(data))

    def _tables(self) -> list[TextTable]:
        largest = set(sorted(self, key=lambda value: -len(self._images[value]))[:_MOST_ROWS])
        return [self._table(part, [value for value in self if value in largest]) for part in self._whole.parts()]

    def _table(self, whole: "Report", values: list[TagValue]) -> TextTable:
        reports, rules = [self[value][whole.iou_type] for value in values], whole._rules
        shared, compared = _compared(whole, reports)
        overall = ap_name(rules)
        columns = {heading: f"map_{percent}" for heading, percent in named_aps(rules).items()}
        columns |= {overall: "map", overall.replace("AP", "AR"): recall_key(rules)} | (
            {"NDS": "nds"} if rules.errors else {}
        )
        differ = whole._scoring.average == "macro" and any(row["classes"] > len(shared) for row in compared[1:])
        extra = {"Shared AP": "shared_map"} if differ and shared else {}

        names = ["all", *("(none)" if value is None else str(value) for value in values)]
        rows: list[list[Cell]] = [
            [name, row["images"], row["instances"], row["classes"]]
            + [report._summary[key] for key in columns.values()]
            + [row[key] for key in extra.values()]
            for name, report, row in zip(names, [whole, *reports], compared, strict=True)
        ]
        if len(values) < len(self):
            rows.append([f"… {len(self) - len(values):,} smaller: .to_dict() has all"])
        notes = []
        if differ:
            fair = f"Shared AP is over the {len(shared):,} that all have" if shared else "no class is in all of them"
            notes.append(f"The slices average different classes; {fair}")
        title = "Slices" if self.tag is None else f"Slices by {printable(self.tag)}"
        header = ["Slice", "Images", "Instances", "Classes", *columns, *extra]
        return TextTable(f"{title}, {whole.iou_type}", header, rows, notes)


def _compared(whole: "Report", slices: list["Report"]) -> tuple[list[int], list[dict[str, Any]]]:
    """The labels that every slice with ground truth has, and a row for the whole and then for each slice."""
    reports, labels = [whole, *slices], whole.classes.cpu()
    ap = torch.full((len(reports), len(labels)), torch.nan, dtype=torch.float64, device="cpu")
    for row, report in zip(ap, reports, strict=True):
        of_present = report.average_precision.mean(1).where(report.instances > 0, torch.nan)
        row[torch.searchsorted(labels, report.classes.cpu())] = of_present.cpu()
    has_class = ~ap.isnan()
    is_shared = has_class[0] & has_class[has_class.any(1)].all(0)
    columns = zip(reports, has_class.sum(1).tolist(), ap[:, is_shared].mean(1).tolist(), strict=True)
    return labels[is_shared].tolist(), [
        {"images": len(report.image_ids), "instances": int(report.instances.sum())}
        | {"classes": classes, "shared_map": shared_map}
        for report, classes, shared_map in columns
    ]
