"""Spell a key so that a logger accepts it, and still tells it from every other."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lightning_map.results.text import printable

#: The headings and the name of one series, such as `("val_map_per_class", "cat")`. Slashes join them.
Key = tuple[str, ...]

# A file name has 255 bytes, and MLflow adds about 100 to an image's key.
_MOST_BYTES = 150
_SYMBOL_WORDS = {"<": "lt", ">": "gt", "=": "eq", "≤": "le", "≥": "ge", "+": "plus", "&": "and", "%": "pct"}


@dataclass(frozen=True)
class Spelling:
    """The rules of a logger that makes a path of each key.

    A name that breaks them ends in a digest of itself, so it stays distinct whichever other names are logged.
    """

    #: A pattern for the characters that the logger refuses or drops.
    refused: str
    reserved: tuple[str, ...] = ()

    def __call__(self, key: Key) -> str:
        path = "/".join(map(self._name, key))
        if len(path.encode()) <= _MOST_BYTES:
            return path
        digest = _digest("/".join(key))
        start = path.encode()[: _MOST_BYTES - len(digest) - 1].decode(errors="ignore")
        return f"{start}-{digest}"

    def _name(self, name: str) -> str:
        # Windows drops trailing dots and spaces, and `..` would leave the folder.
        readable = re.sub(f"(?:{self.refused})+", _in_words, name).rstrip(". ").lstrip(".")
        if name and readable == name and name not in self.reserved:
            return name
        return f"{readable.strip('_ ')}-{_digest(name)}".lstrip("-")


def class_tags(names: Mapping[int, str], compared_as: Callable[[str], str] = str) -> dict[int, str]:
    """A distinct tag for each label: its name, followed by the label where classes share a name."""
    # A slash would file the class under another heading.
    tags = {label: printable(name).replace("/", "_") for label, name in names.items()}
    while True:  # "crane 2" can be another class's name
        uses = Counter(map(compared_as, tags.values()))
        if len(uses) == len(tags):
            return tags
        tags = {label: tag if uses[compared_as(tag)] == 1 else f"{tag} {label}" for label, tag in tags.items()}


def _in_words(refused: re.Match[str]) -> str:
    return "_".join(["", *filter(None, map(_word, refused[0])), ""])


def _word(symbol: str) -> str | None:
    if unicodedata.category(symbol) == "So":  # emoji and the like
        return unicodedata.name(symbol, "").lower()
    return _SYMBOL_WORDS.get(symbol)


def _digest(name: str) -> str:
    return hashlib.blake2s(name.encode(), digest_size=4).hexdigest()
