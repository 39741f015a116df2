"""Tables for a terminal, a notebook and a spreadsheet, in which users' names stay plain text."""

import csv
import html
import io
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
_WIDEST_NAME = 40

Cell = str | int | float


@dataclass(frozen=True)
class TextTable:
    """Text is aligned left and numbers right. A row with one cell is a remark across the table."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        cells = [list(self.header), *([_shown(cell) for cell in row] for row in self.rows)]
        full = [row for row in cells if len(row) > 1]
        widths = [max(display_width(row[column]) for row in full) for column in range(len(self.header))]
        is_text = self.text_columns()

        def line(row: list[str]) -> str:
            gaps = [" " * (width - display_width(cell)) for cell, width in zip(row, widths, strict=False)]
            return "  ".join(
                c + gap if left else gap + c for c, gap, left in zip(row, gaps, is_text, strict=False)
            ).rstrip()

        return "\n".join([self.title, *map(line, cells), *self.notes])

    def html(self) -> str:
        aligns = ["left" if is_text else "right" for is_text in self.text_columns()]

        def line(tag: str, row: Sequence[Cell]) -> str:
            span = f' colspan="{len(aligns)}"' if len(row) == 1 else ""
            cells = zip(aligns, map(html.escape, map(_shown, row)), strict=False)
            return "<tr>" + "".join(f'<{tag}{span} style="text-align:{a}">{c}</{tag}>' for a, c in cells) + "</tr>"

        body = "".join(line("td", row) for row in self.rows)
        table = f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
        notes = "<br>".join(map(html.escape, self.notes))
        content = f"<p><b>{html.escape(self.title)}</b></p>{table}<p>{notes}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'  # or Jupyter would typeset `$x$`

    def text_columns(self) -> list[bool]:
        first = self.rows[0] if self.rows else self.header
        return [isinstance(cell, str) for cell in first]


class Tabulated:
    """Prints, and shows in a notebook, as the tables that `_tables` gives."""

    def _tables(self) -> list[TextTable]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def printable(name: str) -> str:
    """`name` with line breaks, escape codes and the like spelled out."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in name)


def shortened(name: str, width: int = _WIDEST_NAME) -> str:
    name = printable(name)
    if display_width(name) <= width:
        return name
    name = name[:width]
    while display_width(name) >= width:
        name = name[:-1]
    return name + "…"


def as_csv(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe; NaN is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(columns)
    for row in strict_json(rows):
        cells = (row[column] for column in columns)
        writer.writerow(f"'{c}" if isinstance(c, str) and c.lstrip()[:1] in tuple("=+-@") else c for c in cells)
    return output.getvalue()


def strict_json(data: Any) -> Any:
    """`data` with `None` for every number that JSON cannot hold."""
    if isinstance(data, dict):
        return {key: strict_json(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [strict_json(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _shown(cell: Cell) -> str:
    if isinstance(cell, str):
        return shortened(cell)
    return number(cell) if isinstance(cell, float) else str(cell)


def display_width(text: str) -> int:
    """Terminal columns: two for a Chinese or Korean character, none for an accent."""
    if text.isascii():
        return len(text)
    composed = unicodedata.normalize("NFC", text)
    return sum(
        0 if unicodedata.category(c) in ("Mn", "Me") else 1 + (unicodedata.east_asian_width(c) in ("W", "F"))
        for c in composed
    )
