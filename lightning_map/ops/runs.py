"""Flat tensors that hold many *runs* back to back: stretches of equal keys, or slices given by a start and a count."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.ops.kernels import indices_of, on_cpu, repeat_each, rows_at

_EVERY_BYTE = 0x0101010101010101


def offsets(counts: Tensor) -> Tensor:
    """`[..., n + 1]` running totals from 0: run `i` spans `offsets[i]:offsets[i + 1]`."""
    return pad(counts, (1, 0)).cumsum(-1)


def owners(counts: Tensor, total: int | None = None) -> Tensor:
    """The run of each element: `[2, 0, 1]` gives `[0, 0, 2]`. Passing `total` saves a wait for the device."""
    return torch.repeat_interleave(counts, output_size=total) if counts.numel() else counts


def ranges(starts: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    """The ranges `starts[i]:starts[i] + counts[i]`, end to end."""
    shift = repeat_each(starts + counts - counts.cumsum(0, dtype=counts.dtype), counts, total)
    return shift.add_(torch.arange(shift.shape[0], dtype=shift.dtype, device=shift.device))


def expand_ranges(starts: Tensor, counts: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """The `owners` of the elements of some `ranges`, and the elements."""
    owner = owners(counts, total)
    return owner, ranges(starts, counts, owner.shape[0])


def run_starts(keys: Tensor) -> Tensor:
    """Whether each element differs from the one before it."""
    starts = torch.ones_like(keys, dtype=torch.bool)
    torch.ne(keys[1:], keys[:-1], out=starts[1:])
    return starts


def run_positions(keys: Tensor) -> Tensor:
    """Each element's int32 position within its run of the ascending `keys`."""
    return torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device).sub_(_run_bound(keys, right=False))


def run_ends(keys: Tensor) -> Tensor:
    """The position of the last element in each one's run of the ascending `keys`."""
    return _run_bound(keys, right=True).sub_(1)


def _run_bound(keys: Tensor, right: bool) -> Tensor:
    if not on_cpu(keys):  # one launch and no wait, but three times the work
        return torch.searchsorted(keys, keys, right=right, out_int32=True)
    bounds = pad(indices_of(run_starts(keys)).int(), (0, 1), value=keys.shape[0])
    return repeat_each(bounds[1:] if right else bounds[:-1], bounds.diff(), keys.shape[0])


def run_lengths(keys: Tensor, bound: int) -> Tensor:
    """`[bound]` int32: how often each key from `[0, bound)` is among the ascending `keys`."""
    every_key = torch.arange(bound + 1, dtype=keys.dtype, device=keys.device)
    return torch.searchsorted(keys, every_key, out_int32=True).diff()


def run_sums(values: Tensor, bounds: Tensor) -> Tensor:
    """Sums of integer `values` `[..., n]` between consecutive `bounds`."""
    return offsets(values).index_select(-1, bounds).diff()


def segment_sums(values: Tensor, bounds: Tensor) -> Tensor:
    """The same for `[n]` floats, each run summed by itself, so that its sum does not depend on the others."""
    if not values.numel():
        return values.new_zeros(bounds.shape[0] - 1)
    return torch.segment_reduce(values, "sum", offsets=bounds, unsafe=True)


def count_before(mask: Tensor, index: Tensor) -> Tensor:
    """How many elements of the boolean `mask` `[n]` hold before each of the positions `index`, from 0 to `n`."""
    if not on_cpu(mask):
        return rows_at(offsets(mask), index)
    # One product gives the running sums within eight bytes, which leaves an eighth of the scan: up to 19% of `compute`.
    within = pad(mask, (1, 7 - mask.shape[0] % 8)).view(torch.int64).mul_(_EVERY_BYTE)
    return rows_at(offsets(within >> 56), index >> 3).add_(rows_at(within.view(torch.uint8), index))


def in_each_row(columns: Tensor, rows: int, width: int) -> Tensor:
    """`[rows, c]`: where the `columns` `[c]` are in a flattened `[rows, width]` grid."""
    return columns.add(torch.arange(rows, device=columns.device).unsqueeze_(1), alpha=width)


def earlier_bits(bits: Tensor, keys: Tensor, longest: int) -> Tensor:
    """The bitwise OR of the `bits` `[..., n]` before each one in its run of `keys` `[n]`, in `log2(longest)` steps."""
    earlier = pad(bits[..., :-1] * (keys[1:] == keys[:-1]), (1, 0))
    step = 1
    while step < longest - 1:
        earlier[..., step:].bitwise_or_(earlier[..., :-step] * (keys[step:] == keys[:-step]))
        step *= 2
    return earlier


def split_runs(counts: Tensor, size: int, total: int | None = None) -> Iterator[tuple[slice, int]]:
    """Split runs into slices of about `size` elements: `(slice of runs, elements in it)`, at least once."""
    total = int(counts.sum()) if total is None else total
    if total <= size:
        yield slice(0, None), total
        return
    bounds = offsets(counts)
    cuts = torch.searchsorted(bounds, torch.arange(0, total, size, device=counts.device))
    cuts = pad(cuts, (0, 1), value=counts.shape[0]).unique_consecutive()
    for (first, before), (last, after) in pairwise(torch.stack([cuts, rows_at(bounds, cuts)], 1).tolist()):
        yield slice(first, last), after - before
