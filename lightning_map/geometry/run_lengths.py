"""Read COCO's run-length masks, `{"size": [H, W], "counts": ...}`, without decoding them to pixels."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_map.geometry.strips import MAX_SIDE, from_runs
from lightning_map.inputs.columns import Ragged, on_host
from lightning_map.ops import expand_ranges, indices_of, offsets, owners, rows_at, run_sums

_LONGEST_NUMBER = 7  # characters: 35 bits, enough for any mask within the size limit


class RunLengthError(ValueError):
    """Says what is wrong with the mask at `index`."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def size_of(mask: object, index: int) -> tuple[int, int]:
    """The checked `(height, width)` of one run-length mask."""
    # The plain types come first, since the check for an abstract one is slow, and this runs for every mask.
    size: Any = mask.get("size") if isinstance(mask, (dict, Mapping)) and "counts" in mask else None
    height, width = size if isinstance(size, (list, tuple)) and len(size) == 2 else (None, None)
    if not (isinstance(height, (int, Integral)) and isinstance(width, (int, Integral))):
        raise RunLengthError(index, "is not a run-length mask {'size': [height, width], 'counts': ...}")
    if not (0 < int(height) <= MAX_SIDE and 0 < int(width) <= MAX_SIDE):
        raise RunLengthError(index, f"has size {list(size)}; each side must be from 1 to {MAX_SIDE:,}")
    return size[0], size[1]


def read_run_lengths(masks: Sequence[Mapping[str, Any]], sizes: Sequence[tuple[int, int]]) -> Ragged:
    """Convert masks whose `counts` are compressed strings or plain lists, on the host. `sizes` are from `size_of`."""
    texts = [mask["counts"] for mask in masks]
    plain = {index: counts for index, counts in enumerate(texts) if not isinstance(counts, (str, bytes))}
    lengths, counts = _decompress([b"" if index in plain else text for index, text in enumerate(texts)])
    if plain:
        parts = list(lengths.split(counts.tolist()))
        for index, listed in plain.items():
            parts[index] = _plain(listed, index)
        lengths, counts = torch.cat(parts), on_host([len(part) for part in parts])

    size = on_host(sizes).reshape(-1, 2)
    bounds = offsets(counts)
    bad = (run_sums(lengths, bounds) != size.prod(1)) | (run_sums(lengths < 0, bounds) > 0)
    if bad.any():
        index = int(indices_of(bad)[0])
        raise RunLengthError(index, f"has run lengths that do not fill its size {list(sizes[index])}")

    # Runs alternate, starting with the pixels that are not set.
    mask, pair = expand_ranges(torch.zeros_like(counts), counts // 2)
    run = rows_at(bounds, mask) + 2 * pair + 1
    filled = indices_of(rows_at(lengths, run))
    mask, run = rows_at(mask, filled), rows_at(run, filled)
    pixels_before = offsets(lengths)
    start = rows_at(pixels_before, run) - rows_at(pixels_before, rows_at(bounds, mask))
    return from_runs(mask, start, start + rows_at(lengths, run), size)


def _plain(listed: Any, index: int) -> Tensor:
    if not isinstance(listed, Sequence) or not all(isinstance(x, Integral) and abs(int(x)) <= 1 << 32 for x in listed):
        raise RunLengthError(index, "has 'counts' that are neither a string nor a list of run lengths")
    return on_host(listed)


def _decompress(texts: list[str | bytes]) -> tuple[Tensor, Tensor]:
    """The run lengths of all masks back to back, and how many each has.

    A character is 48 plus five bits of a signed number, low bits first, and a sixth that says more follow. From its
    fourth on, a mask's number is the difference from the run two before.
    """
    encoded = [text.encode(errors="replace") if isinstance(text, str) else text for text in texts]
    characters = on_host(list(map(len, encoded)))
    codes = torch.from_numpy(np.frombuffer(b"".join(encoded), dtype=np.uint8) - np.uint8(48)).long()
    text_bounds = offsets(characters)
    is_last = codes < 32
    is_last[text_bounds[1:][characters > 0] - 1] = True  # a cut-off number must not run into the next mask
    last = indices_of(is_last)
    digits = last.diff(prepend=last.new_tensor([-1]))
    counts = run_sums(is_last, text_bounds)
    bad = run_sums(codes >= 64, text_bounds) + run_sums(
        (digits > _LONGEST_NUMBER) | (codes[last] >= 32), offsets(counts)
    )
    if bad.any():
        raise RunLengthError(int(indices_of(bad)[0]), "has 'counts' that are not COCO's compressed run lengths")

    _, place = expand_ranges(torch.zeros_like(digits), digits, codes.shape[0])
    numbers = run_sums((codes & 31) << (5 * place), offsets(digits))
    numbers -= (rows_at(codes, last) & 16) << (5 * digits - 4)

    # Undo the differences with running sums over every other number, restarted in each mask.
    first = rows_at(offsets(counts), owners(counts, numbers.shape[0]))
    position = torch.arange(numbers.shape[0], device=numbers.device) - first
    padded = torch.cat([numbers.new_zeros(2), numbers, numbers.new_zeros(numbers.shape[0] % 2)])
    sums = padded.view(-1, 2).cumsum(0).view(-1)
    restart = first + torch.where(position == 0, 0, 2 - (position & 1))
    return sums[2 : 2 + numbers.shape[0]] - rows_at(sums, restart), counts
