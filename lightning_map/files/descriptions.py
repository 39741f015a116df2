"""Open Images' class descriptions, which put words to ids such as `/m/01yrx`."""

import re
import warnings
from collections import Counter
from pathlib import Path

from lightning_map.files.annotations import Annotations
from lightning_map.files.disk import suffix_of
from lightning_map.files.tables import Table

_MACHINE_ID = re.compile(r"/\w+/\w+")


def read_descriptions(path: Path) -> dict[str, str]:
    """By id, in the file's order. Empty for any other kind of class list."""
    if suffix_of(path) not in (".csv", ".tsv"):
        return {}
    # Older releases have no header, so the first class is taken for one in all.
    table = Table(path, _is_description)
    rows = [table.header, *(row for _, row in table.rows())] if _is_description(table.header) else []
    return {row[0]: row[1] for row in rows if _is_description(row)}


def describe_classes(sides: list[Annotations], path: Path) -> dict[str, str]:
    """Rename the classes that the file describes, and return each id's new name. Namesakes stay apart by their ids.

    The first of the `sides` is the ground truth.
    """
    descriptions = read_descriptions(path)
    described = {name: descriptions[name] for side in sides for name in side.names.values() if name in descriptions}
    counts = Counter(described.values())
    renamed = {name: words if counts[words] == 1 else f"{words} ({name})" for name, words in described.items()}
    if bare := [name for name in sides[0].names.values() if _MACHINE_ID.fullmatch(name) and name not in renamed]:
        message = f"{len(bare):,} class(es), such as {bare[0]!r}, keep their ids: {path} should be a CSV table"
        warnings.warn(f"{message} with a row of the id and then the name for each.", stacklevel=2)
    for side in sides:
        side.names = {label: renamed.get(name, name) for label, name in side.names.items()}
    return renamed


def _is_description(row: list[str]) -> bool:
    return len(row) > 1 and _MACHINE_ID.fullmatch(row[0]) is not None and bool(row[1])
