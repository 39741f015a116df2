"""Tags to slice by, from the fields of a COCO file's images and from a CSV table."""

import re
import warnings
from pathlib import Path

from lightning_map.files.annotations import ImageInfo, folded, refuse
from lightning_map.files.images import find_by_id, find_by_name
from lightning_map.files.tables import read_table
from lightning_map.inputs.tags import Tags, TagValue, plain_tag

_NAMING_FIELDS = {"id", "file_name", "coco_url", "flickr_url"}
_NAMING_COLUMN = re.compile(r"(image|img|file)?[ _]?(id|name|path|file)?")


def tags_of(images: list[ImageInfo], table: Path | None) -> Tags:
    entries = [image.entry or {} for image in images]
    tags: Tags = {}
    for name in sorted(set().union(*entries) - _NAMING_FIELDS):
        values = [entry.get(name) for entry in entries]
        kinds = set(map(type, values)) - {type(None)}
        if kinds and kinds <= {str, int, float, bool}:
            tags[name] = list(map(plain_tag, values)) if float in kinds else values
    return tags if table is None else tags | _tabulated(table, images)


def _tabulated(path: Path, images: list[ImageInfo]) -> Tags:
    """A row for each image: its name or id, in a column that says so or else in the first, and then its tags."""
    columns = read_table(path)
    naming = [name for name in columns if _NAMING_COLUMN.fullmatch(folded(name))] or list(columns)[:1]
    tag_names = [name for name in columns if name not in naming]
    if not tag_names:
        refuse(path, f"needs a column of tags beside the images' {naming[0]!r}")
    # File names come first, since a column of ids may only number the rows.
    joins = {name: _join(name, columns[name], images) for name in sorted(naming, key=_is_of_ids)}
    key = max(joins, key=lambda name: sum(image >= 0 for image in joins[name]))
    found = joins[key]
    row_of: dict[int, int] = {}
    for row, image in enumerate(found):
        first = row_of.setdefault(image, row)
        if image >= 0 and any(columns[name][first] != columns[name][row] for name in tag_names):
            refuse(path, f"gives the image {columns[key][row]!r} two rows with different tags")
    rows = [row_of.get(image) for image in range(len(images))]
    if (missing := rows.count(None)) == len(rows):
        refuse(path, f"names none of the images in its column {key!r}")
    if missing:
        example = images[rows.index(None)].name
        warnings.warn(f"{missing:,} image(s), such as {example!r}, have no row in {path}, so no tags.", stacklevel=2)
    typed = {name: _typed(columns[name]) for name in tag_names}
    return {name: [None if row is None else values[row] for row in rows] for name, values in typed.items()}


def _is_of_ids(column: str) -> bool:
    return folded(column).endswith("id")


def _join(column: str, cells: list[str], images: list[ImageInfo]) -> list[int]:
    """The image of each row, or a negative number."""
    find = find_by_id if _is_of_ids(column) else find_by_name
    return list(find([ImageInfo(stem=cell, file=cell) for cell in cells], images).tolist())


def _typed(cells: list[str]) -> list[TagValue]:
    """Integers if all of them are, so that 10 sorts after 9; but "007" is a name."""
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell) for cell in cells if cell)
    return [(int(cell) if are_integers else cell) if cell else None for cell in cells]
