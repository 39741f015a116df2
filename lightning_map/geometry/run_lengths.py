"""Read COCO's run-length masks, `{"size": [H, W], "counts": ...}`, without decoding them to pixels."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from operator import ge, gt, lt
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.geometry.strips import MAX_SIDE, from_runs
from lightning_map.inputs.columns import Ragged, on_host
from lightning_map.ops import compare, indices_of, offsets, owners, repeat_each, rows_at, run_sums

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
    bounds, pixels_before = offsets(counts), offsets(lengths)
    first_pixel = rows_at(pixels_before, bounds)
    bad = first_pixel.diff() != size.prod(1)
    if bad.any() or (lengths.numel() and lengths.min() < 0):
        bad |= run_sums(lengths < 0, bounds) > 0
        index = int(indices_of(bad)[0])
        raise RunLengthError(index, f"has run lengths that do not fill its size {list(sizes[index])}")

    # Runs alternate, starting with the pixels that are not set.
    set_runs = counts // 2
    mask, run = owners(set_runs), repeat_each(bounds[:-1] + 1 - 2 * offsets(set_runs)[:-1], set_runs)
    run += torch.arange(0, 2 * len(run), 2, device=run.device)
    start, length = rows_at(pixels_before, run).sub_(rows_at(first_pixel, mask)), rows_at(lengths, run)
    if not length.all():
        filled = indices_of(length)
        mask, start, length = (rows_at(column, filled) for column in (mask, start, length))
    return from_runs(mask, start, length.add_(start), size)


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
    text_bounds = offsets(on_host(list(map(len, encoded))))
    codes = torch.from_numpy(np.frombuffer(b"".join(encoded), dtype=np.uint8) - np.uint8(48))
    last = indices_of(compare(lt, codes, 32))
    ends = pad(last + 1, (1, 0))
    digits, bounds = ends.diff(), torch.searchsorted(last, text_bounds)
    # A number must end where its mask does.
    broken = indices_of(rows_at(ends, bounds) != text_bounds) - 1
    strays = indices_of(compare(ge, codes, 64)), rows_at(last, indices_of(compare(gt, digits, _LONGEST_NUMBER)))
    broken = torch.cat([broken, torch.searchsorted(text_bounds, torch.cat(strays), right=True) - 1])
    if broken.numel():
        raise RunLengthError(int(broken.min()), "has 'counts' that are not COCO's compressed run lengths")

    # The last character has the sign. Most numbers have no other, and few have more than two.
    numbers = ((rows_at(codes, last) << 3).view(torch.int8) >> 3).long()
    longer, place = indices_of(compare(gt, digits, 1)), 1
    while longer.numel():
        low_bits = rows_at(codes, rows_at(last, longer) - place) & 31
        numbers.scatter_(0, longer, rows_at(numbers, longer).mul_(32).add_(low_bits))
        place += 1
        longer = longer[rows_at(digits, longer) > place]

    # Undo the differences with running sums over every other number, restarted in each mask.
    counts, total = bounds.diff(), numbers.shape[0]
    sums = pad(numbers, (2, total % 2)).view(-1, 2).cumsum(0).view(-1)
    second = repeat_each(bounds[:-1] + 1, counts, total)
    restart = torch.arange(total, device=numbers.device).sub_(second).bitwise_and_(1).add_(second)
    first = bounds[:-1][counts > 0]
    return sums[2 : 2 + total] - rows_at(sums, restart.scatter_(0, first, first)), counts
