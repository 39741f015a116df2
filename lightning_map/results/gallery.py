"""`Gallery`: sheets of pictures of a diagnosis's errors."""

import html
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from lightning_map.analysis.errors import ERROR_TYPES
from lightning_map.results.cases import Case, Cases
from lightning_map.results.drawing import (
    FALSE_NEGATIVE,
    FALSE_POSITIVE,
    TRUE_POSITIVE,
    Colour,
    Mark,
    Pen,
    Window,
    check_drawable,
    corners_in,
    marked,
    whole_image,
)
from lightning_map.results.page.markup import jpeg_url
from lightning_map.results.photos import PhotoSource, photo_reader
from lightning_map.results.text import printable, shortened

_PAPER, _INK, _FAINT_INK = (24, 26, 31), (240, 240, 240), (165, 170, 180)
_WIDTH, _GAP, _HEADING, _LINE = 1000, 8, 62, 19
_CROP_COLUMNS, _WHOLE_COLUMNS = 4, 2
# A crop is so many times as large as its shapes, and has at least so many of the photo's pixels a side.
_CONTEXT, _LEAST_CROP = 1.5, 64
_SUSPECTS, _WORST = "Suspect labels", "Worst images"

_Words = Sequence[tuple[str, Colour]]


class _Tile(NamedTuple):
    picture: Image.Image
    lines: _Words


class Gallery:
    """Pictures of errors, from `Diagnosis.gallery`. A notebook shows it."""

    def __init__(self, sheets: dict[str, Image.Image]) -> None:
        #: A PIL image for each title, such as `"Class errors"`. An error type without errors has no sheet.
        self.sheets = sheets

    def save(self, path: str | PathLike[str]) -> None:
        """Write all the sheets as one picture. If `path` has no suffix, write a folder with a PNG of each sheet."""
        path = Path(path)
        if path.is_dir() or not path.suffix:
            path.mkdir(parents=True, exist_ok=True)
            for title in (*(f"{kind} errors" for kind in ERROR_TYPES), _SUSPECTS, _WORST):
                (path / _file_name(title)).unlink(missing_ok=True)  # or an earlier model's sheet would pass for ours
            for title, sheet in self.sheets.items():
                sheet.save(path / _file_name(title))
            return
        sheets = list(self.sheets.values()) or [_sheet("No errors", [], [], 1, Pen(None))]
        page, top = Image.new("RGB", (_WIDTH, sum(sheet.height for sheet in sheets))), 0
        for sheet in sheets:
            page.paste(sheet, (0, top))
            top += sheet.height
        page.save(path, quality=90)

    def __repr__(self) -> str:
        return f"Gallery({', '.join(self.sheets) or 'no errors'})"

    def _repr_html_(self) -> str:
        tags = []
        for title, sheet in self.sheets.items():
            source = jpeg_url(sheet, quality=90)
            tags.append(f'<img alt="{html.escape(title)}" src="{source}" style="display:block;max-width:100%">')
        return "".join(tags) or "<p>No errors</p>"


def gallery_of(
    cases: Cases,
    images: PhotoSource,
    count: int,
    worst: Mapping[int, list[int]],
    meanings: Mapping[str, str],
    font: str | None,
) -> Gallery:
    """`worst` has the TP, FP and FN of some images, by position, and `meanings` says what each error type is."""
    check_drawable(cases.examination.drawn_as)
    read, pen = photo_reader(images), Pen(font)
    groups = {f"{kind.capitalize()} errors": cases.errors(kind, count, standing_out=True) for kind in meanings}
    groups[_SUSPECTS] = cases.suspects(None, count)
    remarks = dict(zip(groups, [*meanings.values(), "annotations that the model contradicts"], strict=True))
    worst = {image: counts for image, counts in worst.items() if sum(counts[1:])}

    # Photo by photo, so that each is read once and only one is in memory.
    wanted = defaultdict[int, list[tuple[str, int]]](list, {image: [] for image in worst})
    for title, group in groups.items():
        for place, case in enumerate(group):
            wanted[case.image].append((title, place))
    tiles: dict[tuple[str, int], _Tile] = {}
    for image, photo in _photos(read, {image: cases.image_ids[image] for image in wanted}):
        places = wanted[image]
        tiles |= {(title, place): _crop(photo, cases, groups[title][place], pen) for title, place in places}
        if image in worst:
            tiles[_WORST, image] = _whole(photo, cases, image, worst[image], pen)

    sheets, key = {}, [("detection", FALSE_POSITIVE), ("ground truth", FALSE_NEGATIVE)]
    for title, group in groups.items():
        if crops := [tiles[title, place] for place in range(len(group)) if (title, place) in tiles]:
            sheets[title] = _sheet(title, [(remarks[title], _FAINT_INK), *key], crops, _CROP_COLUMNS, pen)
    if wholes := [tiles[_WORST, image] for image in worst if (_WORST, image) in tiles]:
        key = [("true positive", TRUE_POSITIVE), ("false positive", FALSE_POSITIVE), ("false negative", FALSE_NEGATIVE)]
        key.insert(0, (f"from confidence {cases.examination.confidence:.3g}", _FAINT_INK))
        sheets[_WORST] = _sheet(_WORST, key, wholes, _WHOLE_COLUMNS, pen)
    return Gallery(sheets)


def _photos(read: Callable[[int | str], Image.Image], ids: dict[int, int | str]) -> Iterator[tuple[int, Image.Image]]:
    """Those that can be read, by position. The others get one warning, unless that is all of them."""
    problems = []
    for image, image_id in ids.items():
        try:
            yield image, read(image_id)
        except (LookupError, OSError, ValueError) as error:
            problems.append(f"image {image_id!r} ({type(error).__name__}: {error})")
            if len(problems) == len(ids):
                raise
    if problems:
        message = f"The gallery leaves out {len(problems):,} photo(s) that cannot be read, such as {problems[0]}."
        warnings.warn(message, stacklevel=4)


def _file_name(title: str) -> str:
    return f"{title.lower().replace(' ', '_')}.png"


def _crop(photo: Image.Image, cases: Cases, case: Case, pen: Pen) -> _Tile:
    row, marks, lines = case.row, [], []
    if case.detection is not None:
        marks.append(Mark(cases.sketch(case.detection, False), FALSE_POSITIVE))
        lines.append((f"{shortened(row['name'], 24)} {row['score']:#.2g}", FALSE_POSITIVE))
    if case.gt is not None:
        marks.append(Mark(cases.sketch(case.gt, True), FALSE_NEGATIVE))
        overlap = "" if row["iou"] is None else f", {_overlap_name(cases)} {row['iou']:.2f}"
        lines.append((shortened(row["true_name"], 20) + overlap, FALSE_NEGATIVE))
    start = f"{row['type'].replace('_', ' ')}, " if "suspicion" in row else ""
    lines.append((start + _image_name(row["image_id"], 30 - len(start)), _FAINT_INK))
    window = _window_round(np.concatenate([corners_in(photo, mark.sketch) for mark in marks]), photo.size)
    size = _fitted(window[2] - window[0], window[3] - window[1], _CROP_COLUMNS)
    return _Tile(marked(photo, marks, window, size, pen), lines)


def _whole(photo: Image.Image, cases: Cases, image: int, counts: list[int], pen: Pen) -> _Tile:
    picture = whole_image(photo, cases, image, _fitted(*photo.size, _WHOLE_COLUMNS), pen)
    return _Tile(picture, [("{}: {} TP, {} FP, {} FN".format(_image_name(cases.image_ids[image], 36), *counts), _INK)])


def _overlap_name(cases: Cases) -> str:
    return "distance" if cases.by_distance else "OKS" if cases.examination.drawn_as == "keypoints" else "IoU"


def _image_name(image_id: int | str, width: int) -> str:
    """Long ids lose their start, since paths differ at the end."""
    name = printable(image_id) if isinstance(image_id, str) else f"image {image_id}"
    return name if len(name) <= width else f"...{name[3 - width :]}"


def _window_round(corners: np.ndarray, size: tuple[int, int]) -> Window:
    """A part of a photo of `size` round the `corners` `[n, 2]`, as square as the photo allows."""
    corners = np.nan_to_num(corners).clip(0, size)
    low, high = corners.min(0), corners.max(0)
    sides = np.minimum(np.ceil(max(_CONTEXT * (high - low).max(), _LEAST_CROP)), size)
    start = np.floor((low + high - sides) / 2).clip(0, size - sides)
    return start[0], start[1], start[0] + sides[0], start[1] + sides[1]


def _cell_width(columns: int) -> int:
    return (_WIDTH - _GAP) // columns - _GAP


def _fitted(width: float, height: float, columns: int) -> tuple[int, int]:
    scale = _cell_width(columns) / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _sheet(title: str, key: _Words, tiles: list[_Tile], columns: int, pen: Pen) -> Image.Image:
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    heights = [max(tile.picture.height for tile in row) for row in rows]
    below = _LINE * max((len(tile.lines) for tile in tiles), default=0) + 2 * _GAP
    sheet = Image.new("RGB", (_WIDTH, _HEADING + sum(heights) + below * len(rows)), _PAPER)
    draw, font, cell = ImageDraw.Draw(sheet), pen.font(15), _cell_width(columns)
    draw.text((_GAP, 6), title, _INK, pen.font(26))
    left, top = _GAP, _HEADING
    for words, colour in key:
        draw.text((left, 38), words, colour, font)
        left += int(font.getlength(words)) + 3 * _GAP
    for row, height in zip(rows, heights, strict=True):
        for column, (picture, lines) in enumerate(row):
            left = _GAP + column * (cell + _GAP)
            sheet.paste(picture, (left, top + height - picture.height))
            for number, (words, colour) in enumerate(lines):
                while font.getlength(words) > cell:
                    words = words[:-4] + "..."
                draw.text((left, top + height + 3 + number * _LINE), words, colour, font)
        top += height + below
    return sheet
