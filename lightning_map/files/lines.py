"""The lines of many small text files, parsed together, and traceable to their file and line."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from lightning_map.files.annotations import refuse
from lightning_map.files.disk import read_text, with_progress


class Lines:
    """`texts` has the lines that are not blank and that `is_record` accepts; `file` `[n]` indexes `files`."""

    def __init__(self, files: list[Path], is_record: Callable[[str], object] = str.strip) -> None:
        self.files = files
        self.is_record = is_record
        self.texts: list[str] = []
        counts = []
        for path in with_progress(files, f"Reading {files[0].parent.name}" if files else ""):
            records = list(filter(is_record, read_text(path).splitlines()))
            self.texts += records
            counts.append(len(records))
        self.file = np.repeat(np.arange(len(files)), counts)

    def locate(self, index: int) -> str:
        path, skip = self.files[self.file[index]], index - int(np.searchsorted(self.file, self.file[index]))
        numbers = (number for number, text in enumerate(read_text(path).splitlines(), 1) if self.is_record(text))
        return f"{path}, line {next(islice(numbers, skip, None))}"

    def refuse(self, index: int, problem: str) -> NoReturn:
        refuse(self.locate(index), f"{problem}; got {self.texts[index].strip()[:80]!r}")

    def all_numbers(self, columns: int) -> np.ndarray | None:
        """`[n, columns]`, if every line is just that many numbers."""
        if not self.texts:
            return np.empty((0, columns))
        first = self.texts[0].split()
        if len(first) != columns:
            return None
        if self.texts[0] == " ".join(first) and (numbers := _singly_spaced(self.texts, columns)) is not None:
            return numbers
        try:
            numbers = np.loadtxt(self.texts, comments=None, ndmin=2)
        except ValueError:
            return None
        return numbers if numbers.shape == (len(self.texts), columns) else None

    def by_length(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each length of line, shortest first: which lines `[m]` have it, and their numbers `[m, length]`."""
        lengths = np.fromiter(map(len, map(str.split, self.texts)), np.int64, len(self.texts))
        groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
        try:
            return [(rows, np.loadtxt([self.texts[row] for row in rows], comments=None, ndmin=2)) for rows in groups]
        except ValueError:
            bad = (index for index, text in enumerate(self.texts) if not all(map(is_number, text.split())))
            self.refuse(next(bad, 0), "expected only numbers, with a point before any decimals")

    def class_numbers(self, values: np.ndarray) -> np.ndarray:
        bad = ~(np.abs(values) < 2**53) | (values != np.floor(values))
        if bad.any():
            self.refuse(int(bad.argmax()), "the class must be a whole number or a name")
        return values.astype(np.int64)

    def named_numbers(self, columns: int, expected: str) -> tuple[list[str], np.ndarray]:
        """The name, which may have spaces, and the `[n, columns]` numbers that end each line."""
        rows = [text.rsplit(None, columns) for text in self.texts]
        return [" ".join(row[0].split()) for row in rows], self.numbers([row[1:] for row in rows], columns, expected)

    def numbers(self, rows: list[list[str]], columns: int, expected: str) -> np.ndarray:
        """`[n, columns]` from each line's words."""
        try:
            return np.array(rows, dtype=np.float64).reshape(len(rows), columns)
        except ValueError:
            is_good = (len(row) == columns and all(map(is_number, row)) for row in rows)
            self.refuse(next(index for index, good in enumerate(is_good) if not good), f"expected {expected}")


def _singly_spaced(texts: list[str], columns: int) -> np.ndarray | None:
    """`[n, columns]`, if every line is that many numbers with one blank between them."""
    import pyarrow  # slow to import, but it parses seven times as fast as NumPy
    from pyarrow import csv

    names = list(map(str, range(columns)))
    try:
        table = csv.read_csv(
            pyarrow.py_buffer("\n".join(texts).encode()),
            csv.ReadOptions(column_names=names),
            csv.ParseOptions(delimiter=" ", quote_char=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.float64()), null_values=[]),
        )
    except pyarrow.ArrowInvalid:
        return None
    return np.column_stack([np.concatenate(list(map(np.from_dlpack, own.chunks))) for own in table.columns])


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
