"""The Open Images challenge's submissions: a row for each image, with all of its boxes in one cell."""

from typing import Any

import numpy as np

from lightning_map.files.annotations import refuse
from lightning_map.files.lines import is_number
from lightning_map.files.tables import Table

_WORDS = 6
_EXPECTED = "its PredictionString must repeat 'class confidence xmin ymin xmax ymax'"


def read_prediction_strings(
    table: Table, image_column: int, string_column: int
) -> tuple[list[tuple[np.ndarray, list[str]]], np.ndarray]:
    """As `Table.columns` would give a row for each box: the image and the class, and `[n, 5]` corners and score.

    An image without boxes has one row, of zeros.
    """
    import pyarrow  # slow to import
    from pyarrow import compute

    files: list[str] = []
    classes: list[str] = [""]
    images, labels, values = [np.empty(0, np.int64)], [np.empty(0, np.int64)], [np.empty((0, _WORDS - 1))]
    for batch in table.strings([image_column, string_column]).to_batches():
        names = [name.strip() for name in batch[0].to_pylist()]
        cells = compute.ascii_trim_whitespace(batch[1])
        lengths = compute.binary_length(cells)
        is_filled = _integers(lengths) > 0
        words = compute.ascii_split_whitespace(cells.filter(lengths.cast(pyarrow.bool_())))
        counts, rows = _integers(words.value_lengths()), np.flatnonzero(is_filled)
        try:
            boxes = pyarrow.FixedSizeListArray.from_arrays(words.flatten(), _WORDS)
            numbers = [compute.list_element(boxes, place).cast(pyarrow.float64()) for place in (2, 3, 4, 5, 1)]
        except (pyarrow.ArrowInvalid, ValueError):
            numbers = []
        if not numbers or (counts % _WORDS).any():
            _refuse_first_bad(table, [names[row] for row in rows], words)
        coded = compute.list_element(boxes, 0).dictionary_encode()
        bare = np.array([row for row in np.flatnonzero(~is_filled) if names[row]], dtype=np.int64)
        images += [len(files) + np.repeat(rows, counts // _WORDS), len(files) + bare]
        labels += [len(classes) + _integers(coded.indices), np.zeros_like(bare)]
        values += [np.column_stack(list(map(np.from_dlpack, numbers))), np.zeros((len(bare), _WORDS - 1))]
        files += names
        classes += coded.dictionary.to_pylist()
    return [(np.concatenate(images), files), (np.concatenate(labels), classes)], np.concatenate(values)


def _integers(column: Any) -> np.ndarray:
    return np.from_dlpack(column).astype(np.int64)


def _refuse_first_bad(table: Table, names: list[str], words: Any) -> None:
    for name, own in zip(names, words.to_pylist(), strict=True):
        for start in range(0, len(own), _WORDS):
            box = own[start : start + _WORDS]
            if len(box) < _WORDS or not all(map(is_number, box[1:])):
                refuse(f"{table.path}, image {name!r}", f"{_EXPECTED}; got {' '.join(box)[:80]!r}")
    refuse(table.path, _EXPECTED)
