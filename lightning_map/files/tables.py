"""CSV tables with a header, as programs write them and as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np

from lightning_map.files.annotations import refuse
from lightning_map.files.disk import read_text
from lightning_map.files.lines import is_number
from lightning_map.files.options import AnyPath

_DELIMITERS, _MOST_TITLE_LINES = ",;\t|", 30
# A submission has all of an image's boxes in one cell, so a line may be longer than either parser allows by default.
_LONGEST_HEADER, _BLOCK_BYTES = 100_000, 8 << 20


def read_table(path: AnyPath) -> dict[str, list[str]]:
    """A CSV file's cells by column, without the spaces round them and without empty rows."""
    try:
        table = Table(Path(path))
    except OSError as error:
        refuse(path, f"cannot be read: {error.strerror}")
    named = {name: index for index, name in enumerate(table.header) if name}
    if len(named) < len(list(filter(None, table.header))):
        refuse(path, f"has a column name twice: {table.header}")
    rows = [row for _, row in table.rows()]
    return {normalize("NFC", name): [normalize("NFC", row[index]) for row in rows] for name, index in named.items()}


class Table:
    """The header is the first of the fullest rows near the top that `is_header` accepts: titles may lie above it."""

    def __init__(self, path: Path, is_header: Callable[[list[str]], bool] = any) -> None:
        self.path = path
        text = read_text(path)
        lines = list(islice(io.StringIO(text[:200_000], newline=""), _MOST_TITLE_LINES))
        try:
            rows = [
                (
                    [cell.strip() for cell in next(_reader([line[:_LONGEST_HEADER]], delimiter))],
                    index,
                    delimiter,
                )
                for index, line in enumerate(lines)
                for delimiter in _DELIMITERS
                if not line.lower().startswith(("sep=", "# "))
            ]
        except csv.Error as error:
            refuse(path, f"cannot be read as a table: {error}")
        rows = [row for row in rows if any(row[0])]
        if not rows:
            refuse(path, "is empty, but a table needs a header")
        # Past two names, a fuller row further down is data with a delimiter in it, and no better header.
        self.header, index, self.delimiter = max(
            rows, key=lambda row: (is_header(row[0]), min(2, sum(map(bool, row[0]))), -row[1], len(row[0]))
        )
        self.header_line = index + 1
        self.body = text[sum(map(len, lines[: index + 1])) :]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, after its line number."""
        reader = _reader(io.StringIO(self.body, newline=""), self.delimiter)
        width = len(self.header)
        try:
            for cells in reader:
                row, line = [cell.strip() for cell in cells], self.header_line + reader.line_num
                if any(row[width:]):
                    refuse(f"{self.path}, line {line}", f"has {len(row)} cells, but the header has {width}")
                if any(row):
                    yield line, (row + [""] * width)[:width]
        except csv.Error as error:
            refuse(f"{self.path}, line {self.header_line + reader.line_num}", f"cannot be read as a table: {error}")

    def find(self, names: tuple[str, ...], meaning: str = "") -> list[int]:
        """The column with the first of the plain `names` that there is. One with a `meaning` must be there."""
        header, where = plain_names(self.header), f"{self.path}, line {self.header_line}"
        name = next((name for name in names if name in header), None)
        if name is None and meaning:
            refuse(where, f"has no column for {meaning}; its columns are {self.header}")
        if name is not None and header.count(name) > 1:
            refuse(where, f"has two columns called {self.header[header.index(name)]!r}")
        return [] if name is None else [header.index(name)]

    def locate(self, index: int) -> str:
        return f"{self.path}, line {next(islice(self.rows(), index, None), (self.header_line,))[0]}"

    def columns(self, texts: list[int], numbers: list[int]) -> tuple[list[tuple[np.ndarray, list[str]]], np.ndarray]:
        """Of the rows that are not empty: for each column of `texts`, `[n]` indices and the texts that they index,
        and `[n, len(numbers)]`, with NaN for an empty cell."""
        import pyarrow  # slow to import

        types = dict.fromkeys(texts, pyarrow.dictionary(pyarrow.int32(), pyarrow.string()))
        table = self._read(types, numbers).unify_dictionaries()
        coded = [table[str(index)].combine_chunks() for index in texts]
        words: list[tuple[np.ndarray, list[str]]] = [
            (np.from_dlpack(own.indices), [word.strip() for word in own.dictionary.to_pylist()]) for own in coded
        ]
        values = np.column_stack([_floats(table[str(index)].combine_chunks()) for index in numbers])
        is_empty = np.isnan(values[:, 0])
        for codes, distinct in words:
            is_empty &= np.array([not word for word in distinct], dtype=bool)[codes]
        if is_empty.any():
            return [(codes[~is_empty], distinct) for codes, distinct in words], values[~is_empty]
        return words, values

    def strings(self, columns: list[int]) -> Any:
        """An Arrow table of those columns, as they are written."""
        import pyarrow

        return self._read(dict.fromkeys(columns, pyarrow.string()), [])

    def _read(self, texts: dict[int, Any], numbers: list[int]) -> Any:
        """An Arrow table, whose columns are called by their positions. `texts` has Arrow's type for each."""
        import pyarrow

        point = "," if self.delimiter != "," and self._has_decimal_commas(numbers) else "."
        try:
            return self._parse(self.body, texts, numbers, point)
        except pyarrow.ArrowInvalid:  # rows of uneven length, or spaces beside quotes
            tidy = io.StringIO()
            csv.writer(tidy, delimiter=self.delimiter).writerows(row for _, row in self.rows())
        try:
            return self._parse(tidy.getvalue(), texts, numbers, point)
        except pyarrow.ArrowInvalid as error:
            self._refuse_number(numbers, point, str(error))

    def _has_decimal_commas(self, numbers: list[int]) -> bool:
        rows = csv.reader(self.body[:100_000].splitlines()[:500], delimiter=self.delimiter)
        return any("," in row[index] for row in rows for index in numbers if index < len(row))

    def _parse(self, body: str, texts: dict[int, Any], numbers: list[int], point: str) -> Any:
        import pyarrow
        from pyarrow import csv as arrow_csv

        types = {str(index): kind for index, kind in texts.items()}
        types |= {str(index): pyarrow.float64() for index in numbers}
        return arrow_csv.read_csv(
            pyarrow.py_buffer(body.encode() or b"\n"),
            arrow_csv.ReadOptions(column_names=list(map(str, range(len(self.header)))), block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values='"' in body),
            arrow_csv.ConvertOptions(column_types=types, include_columns=list(types), decimal_point=point),
        )

    def _refuse_number(self, numbers: list[int], point: str, otherwise: str) -> NoReturn:
        for line, row in self.rows():
            for index in numbers:
                cell = row[index]
                if cell and (not is_number(cell.replace(point, ".")) or re.search(rf"[^0-9A-Za-z+\-{point}]", cell)):
                    problem = f"{self.header[index]!r} must be a number such as 12{point}5, got {cell[:40]!r}"
                    refuse(f"{self.path}, line {line}", problem)
        refuse(self.path, f"cannot be read as a table: {otherwise}")


def plain_names(header: list[str]) -> list[str]:
    """In lower case, and with only their letters and digits."""
    return [re.sub(r"[\W_]+", "", name).lower() for name in header]


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _floats(column: Any) -> np.ndarray:
    """Arrow's own conversion imports pandas, which is slow, so it is kept for columns with empty cells."""
    values: np.ndarray = column.to_numpy(zero_copy_only=False) if column.null_count else np.from_dlpack(column)
    return values
