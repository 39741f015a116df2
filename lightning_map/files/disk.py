"""Find and read files, within the size limits."""

import codecs
import gzip
import locale
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from bs4.dammit import UnicodeDammit
from tqdm import tqdm

from lightning_map.files.annotations import refuse

_Item = TypeVar("_Item")

MAX_BYTES = {".json": 32 << 30, ".xml": 64 << 20, ".yaml": 4 << 20, ".yml": 4 << 20}
MAX_TEXT_BYTES = 4 << 30
MAX_GZIP_RATIO = 200
# Of text that has no byte-order mark; XML declares its own. A fixed list reads a name alike in every small file.
_ENCODINGS = ["utf-8", locale.getpreferredencoding(False), "windows-1252"]
_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE)
_START, _BLOCK, _LONG_READ = 1 << 18, 16 << 20, 32 << 20


def suffix_of(path: Path) -> str:
    """In lower case, and that of the content for a gzip file."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix == ".gz" else suffix


def read_text(path: Path, only_start: bool = False) -> str:
    """With `only_start`, enough of it to tell its format."""
    suffix = suffix_of(path)
    data = _read_bytes(path, MAX_BYTES.get(suffix, MAX_TEXT_BYTES), only_start)
    if data in _EMPTY:
        return ""
    return UnicodeDammit(data, user_encodings=[] if suffix == ".xml" else _ENCODINGS).unicode_markup or ""


def _read_bytes(path: Path, limit: int, only_start: bool) -> bytes:
    size = os.stat(path).st_size
    if size > limit:
        refuse(path, f"has {size:,} bytes, and the limit for such a file is {limit:,}")
    if not path.name.lower().endswith(".gz"):
        with open(path, "rb", buffering=0) as whole:
            return whole.read(_START) if only_start else whole.readall()
    limit, blocks = min(limit, max(_BLOCK, MAX_GZIP_RATIO * size)), []
    try:
        with gzip.open(path) as file:
            if only_start:
                return file.read(_START)
            while block := file.read(_BLOCK):
                blocks.append(block)
                if file.tell() > limit:
                    refuse(path, f"unpacks to more than its limit of {limit:,} bytes; unpack it first")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        refuse(path, f"cannot be unpacked: {error}")
    return b"".join(blocks)


@contextmanager
def steps_of_reading(path: Path, steps: int) -> Iterator[Callable[[], object]]:
    """Gives what to call after each step. On a terminal, a large file has a bar from the start."""
    is_long = path.stat().st_size * (10 if path.suffix.lower() == ".gz" else 1) >= _LONG_READ
    layout = "{desc}: {bar} step {n} of {total} done [{elapsed}]"
    with tqdm(
        total=steps, desc=f"Reading {path.name}", disable=None if is_long else True, leave=False, bar_format=layout
    ) as bar:
        yield bar.update


def files_in(folder: Path, suffixes: Collection[str], recursive: bool = False) -> list[Path]:
    """The visible files with one of the lower-case `suffixes`, in any letter case, by name."""
    endings = tuple(suffixes)
    if recursive:
        found = [path for path in folder.rglob("*") if path.name.lower().endswith(endings) and path.name[0] != "."]
        return sorted(found, key=lambda path: (path.stem, str(path)))
    names = (name for name in os.listdir(folder) if name.lower().endswith(endings) and name[0] != ".")
    return [folder / name for name in sorted(names, key=lambda name: name.rpartition(".")[0])]


def with_progress(items: Collection[_Item], doing: str) -> Iterable[_Item]:
    """Shows a bar on a terminal, once the work has taken half a second."""
    return tqdm(items, desc=doing, disable=None, delay=0.5, leave=False)
