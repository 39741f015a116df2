"""Find and read files, within the size limits."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from lightning_map.files.annotations import refuse

_Item = TypeVar("_Item")

MAX_BYTES = {".json": 32 << 30, ".xml": 64 << 20, ".yaml": 4 << 20, ".yml": 4 << 20}
MAX_TEXT_BYTES = 4 << 30


def read_bytes(path: Path) -> bytes:
    size, limit = path.stat().st_size, MAX_BYTES.get(path.suffix.lower(), MAX_TEXT_BYTES)
    if size > limit:
        refuse(path, f"has {size:,} bytes, and the limit for such a file is {limit:,}")
    return path.read_bytes()


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        refuse(path, f"is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8")


def files_in(folder: Path, suffixes: Collection[str], recursive: bool = False) -> list[Path]:
    """The visible files with one of the lower-case `suffixes`, in any letter case, by name."""
    entries = folder.rglob("*") if recursive else folder.iterdir()
    found = (path for path in entries if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted(found, key=lambda path: path.stem)


def with_progress(items: Collection[_Item], doing: str) -> Iterable[_Item]:
    """Shows a bar on a terminal, once the work has taken half a second."""
    return tqdm(items, desc=doing, disable=None, delay=0.5, leave=False)
