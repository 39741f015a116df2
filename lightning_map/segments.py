"""Primitives on flat tensors that hold many runs back to back.

A *run* is a stretch of equal keys, or a slice given by a start and a count. Nothing here knows about detection, and
nothing elsewhere knows about devices: where NumPy has the much faster CPU kernel, it runs on the tensor's own memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

# A CPU is fastest while its temporaries stay in cache; a GPU pays for launches, not bytes.
CPU_CHUNK = 1 << 18
GPU_CHUNK = 1 << 26

# Torch's CPU sort is a radix sort from the first length up, and the fastest until its buffers leave the cache.
_RADIX_LENGTH, _CACHED_LENGTH = 1 << 15, 1 << 20
_POSITION_BITS = 31

_Table = TypeVar("_Table", bound="Table")


@dataclass(frozen=True)
class Table:
    """Base of the records whose fields are all tensors of one length."""

    def __len__(self) -> int:
        return int(next(iter(vars(self).values())).shape[0])

    def select(self: _Table, index: Tensor) -> _Table:
        """The rows at the integer positions `index`."""
        return type(self)(*[take(column, index) for column in vars(self).values()])

    def filter(self: _Table, keep: Tensor) -> _Table:
        """The rows where the boolean `keep` holds."""
        return self.select(where(keep))

    @classmethod
    def cat(cls: type[_Table], tables: list[_Table]) -> _Table:
        if len(tables) == 1:
            return tables[0]
        return cls(*map(torch.cat, zip(*(vars(table).values() for table in tables), strict=True)))


def on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def chunk_size(like: Tensor) -> int:
    """How many elements to work on at a time, on the device of `like`."""
    return CPU_CHUNK if on_cpu(like) else GPU_CHUNK


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, several times faster."""
    if values.ndim == 2 and values.shape[1] == 1:  # torch has a fast path for one axis only
        return values[:, 0].index_select(0, index)[:, None]
    return values.index_select(0, index)


def put(values: Tensor, index: Tensor) -> Tensor:
    """The inverse of `take` for a permutation: `result[index] = values`."""
    return torch.empty_like(values).scatter_(0, index, values)


def where(mask: Tensor) -> Tensor:
    """Positions of the non-zero elements of a 1-D tensor."""
    return torch.from_numpy(mask.bool().numpy().nonzero()[0]) if on_cpu(mask) else mask.nonzero().squeeze(1)


def repeat(values: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    """Each of the 1-D `values`, `counts` times. Passing the `total` saves a wait for the device."""
    if on_cpu(values) and total != 0:
        return torch.from_numpy(values.numpy().repeat(counts.numpy()))
    return values.repeat_interleave(counts, output_size=total)


def mark(index: Tensor, length: int) -> Tensor:
    """The inverse of `where`: a `[length]` mask that holds at `index`."""
    return index.new_zeros(length, dtype=torch.bool).index_fill_(0, index.long(), True)


def sort(keys: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Stable ascending sort of 1-D integers: `(sorted keys, order)`. Ascending `positions` renumber the order."""
    length = keys.shape[0]
    if on_cpu(keys) and keys.element_size() < 8 and not _RADIX_LENGTH <= length <= _CACHED_LENGTH:
        packed = _sort_packed(positions, (keys, _POSITION_BITS))
        return (packed >> _POSITION_BITS).to(keys.dtype), packed.bitwise_and_((1 << _POSITION_BITS) - 1)
    if on_cpu(keys) and _RADIX_LENGTH // 4 < length < _RADIX_LENGTH:
        keys = torch.cat([keys, keys.new_full((_RADIX_LENGTH - length,), torch.iinfo(keys.dtype).max)])
    keys, order = keys.sort(stable=True)
    return keys[:length], order[:length] if positions is None else take(positions, order[:length])


def _sort_packed(positions: Tensor | None, *fields: tuple[Tensor, int]) -> Tensor:
    """The sorted sums of each position and its `(values, shift)` fields. They are unique, so any sort is stable."""
    packed = np.arange(len(fields[0][0]), dtype=np.int64) if positions is None else positions.numpy().astype(np.int64)
    for values, shift in fields:
        for start in range(0, len(packed), CPU_CHUNK):
            part = slice(start, start + CPU_CHUNK)
            packed[part] += np.left_shift(values.numpy()[part], shift, dtype=np.int64)
    packed.sort()
    return torch.from_numpy(packed)


def narrow(keys: Tensor, bound: int) -> Tensor:
    """Keys from `[0, bound)` in the narrowest type that keeps their order: a radix sort costs one pass a byte."""
    if bound <= 1 << 8:
        return keys.to(torch.uint8)
    if bound <= 1 << 16:
        return keys.to(torch.int16) ^ -(1 << 15)
    return keys.to(torch.int32 if bound <= 1 << 31 else torch.int64)


def argsort(keys: Tensor, bound: int) -> Tensor:
    """Stable ascending order of keys from `[0, bound)`."""
    return sort(narrow(keys, bound))[1]


def ordered_bits(values: Tensor) -> Tensor:
    """Integers that sort as the float32 or float64 `values` do, with -0.0 equal to 0.0."""
    bits = (values + 0.0).view(torch.int32 if values.dtype == torch.float32 else torch.int64)
    sign = bits >> (8 * bits.element_size() - 1)
    return bits.bitwise_xor_(sign.bitwise_and_(torch.iinfo(bits.dtype).max))


def descending(values: Tensor, keys: Tensor | None = None, bound: int = 1) -> Tensor:
    """Stable order of floats from the largest to the smallest, within ascending `keys` from `[0, bound)` if given."""
    bits = ordered_bits(values).bitwise_not_()
    if keys is None or bound <= 1:
        return sort(bits)[1]
    if on_cpu(bits) and bits.numel():
        low, high = map(int, bits.aminmax())
        for_position, for_value = bits.shape[0].bit_length(), (high - low).bit_length()
        if for_value < 32 and for_position + for_value + (bound - 1).bit_length() < 64:
            packed = _sort_packed(None, (bits.sub_(low), for_position), (keys, for_position + for_value))
            return packed.bitwise_and_((1 << for_position) - 1)
    order = sort(bits)[1]
    return take(order, sort(take(narrow(keys, bound), order))[1])


def offsets(counts: Tensor) -> Tensor:
    """`[..., n + 1]` running totals from 0: run `i` spans `offsets[i]:offsets[i + 1]`."""
    return pad(counts, (1, 0)).cumsum(-1)


def owners(counts: Tensor, total: int | None = None) -> Tensor:
    """The run of each element: `[2, 0, 1]` gives `[0, 0, 2]`. Passing `total` saves a wait for the device."""
    return torch.repeat_interleave(counts, output_size=total) if counts.numel() else counts


def expand(starts: Tensor, counts: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """List the ranges `starts[i]:starts[i] + counts[i]` end to end: `(i, position)` for each element."""
    owner = owners(counts, total)
    shift = repeat(starts + counts - counts.cumsum(0, dtype=counts.dtype), counts, owner.shape[0])
    return owner, shift.add_(torch.arange(shift.shape[0], dtype=shift.dtype, device=shift.device))


def run_starts(keys: Tensor) -> Tensor:
    """Whether each element differs from the one before it."""
    starts = torch.ones_like(keys, dtype=torch.bool)
    torch.ne(keys[1:], keys[:-1], out=starts[1:])
    return starts


def run_bounds(keys: Tensor) -> Tensor:
    """`[runs + 1]`: where each run of equal keys starts, and where the last ends."""
    return pad(where(run_starts(keys)), (0, 1), value=keys.shape[0])


def run_positions(keys: Tensor, bounds: Tensor | None = None) -> Tensor:
    """Each element's int32 position within its run of equal keys, whose `run_bounds` may be given."""
    index = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
    if bounds is None:
        return index - (index * run_starts(keys)).cummax(0).values
    return index.sub_(repeat(bounds[:-1].int(), bounds.diff(), keys.shape[0]))


def find_runs(sorted_keys: Tensor, bounds: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """`(start, count)` of the run of each wanted key, given the `run_bounds`."""
    distinct = take(sorted_keys, bounds[:-1])
    run = torch.searchsorted(distinct, wanted)
    is_there = take(pad(distinct, (0, 1)), run) == wanted
    return take(bounds, run), take(pad(bounds.diff(), (0, 1)), run).mul_(is_there)


def run_sums(values: Tensor, bounds: Tensor) -> Tensor:
    """Sums of integer `values` `[..., n]` between consecutive `bounds`."""
    return offsets(values).index_select(-1, bounds).diff()


def earlier_bits(bits: Tensor, positions: Tensor) -> Tensor:
    """The bitwise OR of the elements before each one in its run, in `log2(longest run)` steps.

    `bits` is `[..., n]`, and `positions` comes from `run_positions`.
    """
    earlier = torch.zeros_like(bits)
    earlier[..., 1:] = bits[..., :-1] * (positions[1:] > 0)
    step, last = 1, int(positions.max())
    while step < last:
        earlier[..., step:].bitwise_or_(earlier[..., :-step] * (positions[step:] > step))
        step *= 2
    return earlier


def chunks(counts: Tensor, size: int, total: int | None = None) -> Iterator[tuple[slice, int]]:
    """Split runs into slices of about `size` elements: `(slice of runs, elements in it)`, at least once."""
    total = int(counts.sum()) if total is None else total
    if total <= size:
        yield slice(0, None), total
        return
    bounds = offsets(counts)
    cuts = torch.searchsorted(bounds, torch.arange(0, total, size, device=counts.device))
    cuts = pad(cuts, (0, 1), value=counts.shape[0]).unique_consecutive()
    for (first, before), (last, after) in pairwise(torch.stack([cuts, take(bounds, cuts)], 1).tolist()):
        yield slice(first, last), after - before
