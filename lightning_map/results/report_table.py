"""The layout of a printed report."""

import math
from typing import Any

from lightning_map.protocols import Protocol
from lightning_map.results.text import Cell, TextTable, number, printable
from lightning_map.settings import FREQUENCIES


def ap_name(protocol: Protocol) -> str:
    """`AP50` or `AP50-95`, for instance, and `AP@2-8` for distances."""
    start, scale = ("AP@", 1) if protocol.by_distance else ("AP", 100)
    ends = dict.fromkeys(f"{scale * end(protocol.iou_thresholds):.4g}" for end in (min, max))
    return start + "-".join(ends)


def named_aps(protocol: Protocol) -> dict[str, int]:
    """The headings, such as `AP50`, and the percentages of the single thresholds that a table shows."""
    return {f"AP{name}": name for name, index in protocol.named_indices.items() if name <= 50 and index is not None}


def report_table(
    protocol: Protocol,
    iou_type: str,
    images: int,
    scalars: dict[str, float],
    classes: list[dict[str, Any]],
    max_rows: int | None,
    is_micro: bool,
) -> TextTable:
    """A row for all classes, one for each class that has an AP, and the breakdowns underneath."""
    overall = ap_name(protocol)
    columns = {"P": "precision", "R": "recall", "F1": "f1"}
    columns |= {heading: f"ap_{percent}" for heading, percent in named_aps(protocol).items()}
    columns |= {overall: "ap"} | {error.name.upper(): error.name for error in protocol.errors}

    present = [row for row in classes if not math.isnan(row["ap"])]
    hidden = 0 if max_rows is None else max(0, len(present) - max_rows)
    if hidden:
        present.sort(key=lambda row: -row["ap"])
    rows: list[list[Cell]] = [
        [row["name"], row["images"], row["instances"], *(row[key] for key in columns.values())] for row in present
    ]
    if hidden:
        shown = (len(rows) - hidden + 1) // 2
        rows[shown : shown + hidden] = [[f"… {hidden:,} more: .table(None) has all"]]
    totals = (scalars[key if key in scalars else f"m{key}"] for key in columns.values())
    rows.insert(0, ["all", images, sum(row["instances"] for row in present), *totals])

    def breakdown(title: str, prefix: str, names: list[str]) -> list[str]:
        values = {name: scalars[prefix + name] for name in names if prefix + name in scalars}
        parts = [f"{printable(name)} {number(value)}" for name, value in values.items()]
        return [] if all(map(math.isnan, values.values())) else [f"{title}: {', '.join(parts)}"]

    sizes = [area.name for area in protocol.area_ranges[1:]]
    notes = [
        f"P, R and F1 at {protocol.measure} {protocol.main_threshold:.4g} "
        f"and the best confidence, {number(scalars['confidence'])}",
        *breakdown(f"{overall} by size", "map_", sizes),
        *breakdown(f"{overall} by frequency", "map_", list(FREQUENCIES.values())),
        *breakdown(f"{overall.replace('AP', 'AR')} by size", "mar_", sizes),
    ]
    if protocol.errors:
        notes.insert(0, f"NDS {number(scalars['nds'])}")
    if is_micro:
        notes.append("Micro average: the AP of all classes, and the breakdowns, disregard the labels")
    if len(present) < len(classes):
        notes.append(f"Left out, as they have no ground truth: {len(classes) - len(present):,} class(es)")
    title = f"Protocol {protocol.name}, {iou_type}, {protocol.interpolation.name} interpolation"
    return TextTable(title, ["Class", "Images", "Instances", *columns], rows, notes)
