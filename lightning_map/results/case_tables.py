"""The rows of `Diagnosis.errors` and `Diagnosis.suspect_labels`, laid out for a reader."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_map.results.text import Cell, TextTable

_HEADER = ("Image", "Type", "Annotated", "Predicted", "Score", "IoU")


def errors_table(rows: Sequence[dict[str, Any]]) -> TextTable:
    return TextTable("The costliest errors", [*_HEADER, "Cost"], [[*_cells(row), row["cost"]] for row in rows])


def suspects_table(rows: Sequence[dict[str, Any]]) -> TextTable:
    cells = [[*_cells(row), row["suspicion"]] for row in rows]
    return TextTable("Annotations that the model contradicts", [*_HEADER, "Suspicion"], cells)


def _cells(row: dict[str, Any]) -> list[Cell]:
    names = ("-" if row[key] is None else row[key] for key in ("true_name", "name"))
    numbers = (math.nan if row[key] is None else row[key] for key in ("score", "iou"))
    return [str(row["image_id"]), row["type"].replace("_", " "), *names, *numbers]
