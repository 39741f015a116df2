"""Decode JSON into typed records, with errors that name the line."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from lightning_map.files.annotations import refuse

NOT_FINITE = re.compile(r"(?:NaN|Infinity|-Infinity)(?=\s*[,\]}])")

#: Where a value of the wrong type is written, from the JSON text and the decoder's complaint.
Locator = Callable[[str, str], object]


def decode(path: Path, text: str, expected: Any, locate: Locator | None = None, had_nan: bool = False) -> Any:
    try:
        return msgspec.json.decode(text, type=expected, strict=False)
    except msgspec.ValidationError as error:
        is_nan = had_nan and "null" in str(error)
        problem = f"has NaN or Infinity where a number is needed: {error}" if is_nan else str(error)
        refuse(locate(text, str(error)) if locate else path, problem)
    except msgspec.DecodeError as error:
        if not had_nan and NOT_FINITE.search(text):  # JSON has no such values, but Python writes them
            return decode(path, NOT_FINITE.sub("null", text), expected, locate, had_nan=True)
        byte, data = re.search(r"byte (\d+)", str(error)), text.encode()
        refuse(f"{path}, line {line_at(data, int(byte[1]) if byte else len(data))}", str(error))
    except RecursionError:
        refuse(path, "is nested more deeply than the limit of about 1,000 levels")


def line_at(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1
