"""The pieces of a page. Every `str` that they take is text, and is escaped; only `Markup` passes as it is."""

import base64
import hashlib
import html
import io
import math
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

from lightning_map.results.text import Cell, TextTable, number, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

# A longer table scrolls within the page, and gets a box to search it.
_MOST_ROWS_IN_VIEW = 16


class Markup(str):
    """HTML that is already safe."""


def element(name: str, *children: str, **attributes: str) -> Markup:
    """An attribute's underscores become hyphens, and a final one is dropped: `class_`, `data_value`."""
    return Markup(f"{_opening(name, **attributes)}{joined(children)}</{name}>")


def joined(children: Iterable[str]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else html.escape(printable(child)) for child in children))


def document(title: str, *body: Markup) -> str:
    """A whole page, which the browser allows to run its own script and no other, and to fetch nothing."""
    style, script = (Markup(files(__package__).joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = element(
        "head",
        _opening("meta", charset="utf-8"),
        _opening("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _opening("meta", http_equiv="Content-Security-Policy", content=policy),
        element("title", title),
        element("style", style),
    )
    return "<!DOCTYPE html>\n" + element("html", head, element("body", *body, element("script", script)), lang="en")


def table(content: TextTable, barred: str | None = None) -> Markup:
    """A click on a heading sorts by it. The column called `barred`, of values from 0 to 1, also shows them as bars."""
    kinds = ["text" if is_text else "number" for is_text in content.text_columns()]
    headings = [
        element("th", element("button", name), class_=kind) for name, kind in zip(content.header, kinds, strict=True)
    ]
    has_bar = [name == barred for name in content.header]
    rows = [element("tr", *map(_cell, row, has_bar)) for row in content.rows]
    grid = element("table", element("thead", element("tr", *headings)), element("tbody", *rows))
    search = _opening("input", type="search", placeholder=f"Search {len(rows):,} rows", aria_label="Search")
    return element(
        "div",
        element("h3", content.title),
        search if len(rows) > _MOST_ROWS_IN_VIEW else "",
        element("div", grid, class_="scroll"),
        *map(note, content.notes),
        class_="table",
    )


def note(text: str) -> Markup:
    return element("p", text, class_="note")


def columns(children: Sequence[Markup]) -> Markup:
    """Side by side where there is room."""
    return element("div", *children, class_="columns")


def plot(figure: "Figure", description: str) -> Markup:
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=190)
    return _opening("img", src=_data_url(encoded, "png"), alt=description, class_="plot")


def photo(image: "Image", description: str) -> Markup:
    return _opening("img", src=jpeg_url(image, quality=85), alt=description, class_="photo")


def jpeg_url(image: "Image", quality: int) -> str:
    encoded = io.BytesIO()
    image.save(encoded, format="jpeg", quality=quality, subsampling=0)  # subsampled colour would smear thin outlines
    return _data_url(encoded, "jpeg")


def _data_url(encoded: io.BytesIO, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _cell(value: Cell, has_bar: bool) -> Markup:
    if isinstance(value, str):
        return element("td", element("bdi", value), class_="text")
    if math.isnan(value):
        return element("td", "-")
    if isinstance(value, int):
        return element("td", str(value), data_value=str(value))
    bar = {"class_": "bar", "style": f"--share:{value:.0%}"} if has_bar else {}
    return element("td", number(value), data_value=f"{value:.6g}", **bar)


def _opening(name: str, /, **attributes: str) -> Markup:
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>")
