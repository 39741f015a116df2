"""The compact form in which masks are kept: run lengths of bytes, down strips that are eight pixels wide.

A mask is a sorted list of *changes*, each `position << 8 | pixels`: from that position on, the strip has those eight
pixels in every row. `position = strip * (height + 1) + row`, and the extra row closes every strip with zeros.

Runs down the image, as COCO's are, make its run lengths convertible without decoding. Eight pixels at a time make
dense masks quick to read, and bound noise at four times its bit-packed size.
"""

from itertools import accumulate, pairwise
from operator import gt

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.inputs.columns import Ragged
from lightning_map.ops import (
    chunk_size,
    compare,
    constant,
    expand_ranges,
    indices_of,
    offsets,
    order_by,
    owners,
    repeat_each,
    rows_at,
    run_lengths,
    run_sums,
    sort_keys,
    split_runs,
)

MAX_SIDE = 1 << 16
_BYTES_TO_BITS = 0x0102040810204080  # multiplying by this gathers the low bit of each byte in the top byte
_PIXELS_PER_ELEMENT = 128  # of a chunk: only occupied rows are worked on, and eight pixels at a time
_SET_BITS = [byte.bit_count() for byte in range(256)]


def from_dense(stacks: list[Tensor]) -> list[Ragged]:
    """Encode stacks `[n, H, W]` of one size, type and device, many at a time. Pixels above 0.5 are set."""
    device, pixels = stacks[0].device, 0
    groups: list[list[Tensor]] = [[]]
    for stack in stacks:
        if pixels and pixels + stack.numel() > _PIXELS_PER_ELEMENT * chunk_size(device):
            groups, pixels = [*groups, []], 0
        groups[-1].append(stack)
        pixels += stack.numel()
    return list(map(_from_dense, groups))


def _from_dense(stacks: list[Tensor]) -> Ragged:
    first, count = stacks[0], sum(map(len, stacks))
    height, width = first.shape[1:]
    if not count * height * width:
        return Ragged(first.new_empty(0, dtype=torch.int32), first.new_zeros(count, dtype=torch.int64))
    if all(stack.stride(1) == 1 < stack.stride(2) for stack in stacks):
        return _from_columns(stacks, count)
    rows, occupied = _rows(stacks)
    occupied = pad(occupied.view(count, height), (0, 1)).view(-1)
    line = indices_of(occupied | occupied.roll(1)).int()
    mask = line // (height + 1)
    row = line.sub(mask, alpha=height + 1)
    pixels = _rows_of_all(rows, row.clamp(max=height - 1).add_(mask, alpha=height))
    pixels = pixels if pixels.dtype == torch.uint8 else (pixels > 0.5).view(torch.uint8)
    if width % 8:
        pixels = pad(pixels, (0, -width % 8))
    strips = pixels.shape[1] // 8
    words = pixels.view(-1).view(torch.int64)
    if line.numel():  # the last line of every mask is empty, be it the extra row or not
        ends = torch.searchsorted(mask, torch.arange(count, dtype=torch.int32, device=mask.device), right=True)
        words.view(-1, strips).index_fill_(0, ends.sub_(1), 0)

    # Every block of rows ends with an empty one, so the row before is always the one above.
    changed = torch.empty_like(words, dtype=torch.bool)
    changed[:strips] = words[:strips]
    torch.ne(words[strips:], words[:-strips], out=changed[strips:])
    cell = indices_of(changed)
    bits = rows_at(words, cell).view(torch.uint8).clamp_(max=1).view(torch.int64).mul_(_BYTES_TO_BITS) >> 56
    line = cell.int() // strips
    strip, mask = cell.sub_(line, alpha=strips), rows_at(mask, line)
    changes = bits.bitwise_and_(255).add_(rows_at(row, line), alpha=256).add_(strip, alpha=256 * (height + 1))
    order = order_by(strip.add_(mask, alpha=strips), count * strips)
    return Ragged(rows_at(_compact(changes, strips * (height + 1)), order), run_lengths(mask, count).long())


def _from_columns(stacks: list[Tensor], count: int) -> Ragged:
    """For stacks that are stored by column, as COCO's decoder gives them. Reading those by row is 3 times slower."""
    height, width = stacks[0].shape[1:]
    columns, occupied = _rows([stack.mT for stack in stacks])
    line = indices_of(occupied)
    pixels = _rows_of_all(columns, line)
    # An empty pixel after each column ends its last run, so starts and ends alternate.
    pixels = pixels.clamp_(max=1) if pixels.dtype == torch.uint8 else (pixels > 0.5).view(torch.uint8)
    edges = pad(pixels, (0, 1))
    edges[:, 1:] ^= pixels
    start, end = indices_of(edges.view(torch.bool).view(-1)).view(-1, 2).unbind(1)
    place = start // (height + 1)
    line = rows_at(line, place)
    shift = line % width * height - place * (height + 1)
    sizes = constant([[height, width]], torch.int64, line.device).expand(count, 2)
    return from_runs(line // width, start + shift, end + shift, sizes)


def _rows(stacks: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Each stack as `[n * H, W]`, and which of all those rows may have a pixel set."""
    rows = [(stack.view(torch.uint8) if stack.dtype == torch.bool else stack).flatten(0, 1) for stack in stacks]
    # Most rows are empty, and finding those is the only pass over all the pixels.
    return rows, ~(torch.cat([part.amax(1) for part in rows]).float() <= 0.5)


def _rows_of_all(parts: list[Tensor], index: Tensor) -> Tensor:
    """The rows at the ascending `index` of the joined `parts` `[n, W]`, which are too large to join."""
    if len(parts) == 1:
        return rows_at(parts[0], index)
    starts = [0, *accumulate(map(len, parts))]
    cuts = torch.searchsorted(index, constant(starts, index.dtype, index.device)).tolist()
    firsts, counts = constant([starts[:-1], np.diff(cuts).tolist()], index.dtype, index.device)
    index = index - repeat_each(firsts, counts, cuts[-1])
    rows = parts[0].new_empty(index.shape[0], parts[0].shape[1])
    for part, (start, end) in zip(parts, pairwise(cuts), strict=True):
        torch.index_select(part, 0, index[start:end], out=rows[start:end])
    return rows


def from_runs(mask: Tensor, start: Tensor, end: Tensor, sizes: Tensor) -> Ragged:
    """Encode the runs `start:end` of set pixels, counted down the columns, of masks of `sizes` `[n, 2]`."""
    height = rows_at(sizes[:, 0], mask)
    column = start // height
    rows = torch.stack([start, end]).sub_(column * height)
    if compare(gt, rows[1], height).any():  # few runs go on into the next column
        run, column = expand_ranges(column, (end - 1) // height - column + 1)
        mask, start, end, height = (rows_at(values, run) for values in (mask, start, end, height))
        rows = torch.stack([start, end]).sub_(column * height).clamp_(min=0).minimum(height)
    bit = 1 << (column & 7)

    span = int((((sizes[:, 1] + 7) // 8) * (sizes[:, 0] + 1)).max()) if sizes.numel() else 1
    keys = rows.add_((column >> 3) * (height + 1) + mask * span).view(-1)
    keys, order = sort_keys(keys, span * sizes.shape[0])
    pixels = rows_at(torch.cat([bit, -bit]), order).cumsum(0)
    last = indices_of(keys.diff(append=keys.new_tensor([-1])))
    keys = rows_at(keys, last).long()
    firsts = torch.arange(sizes.shape[0] + 1, device=keys.device) * span
    counts = torch.searchsorted(keys, firsts).diff()
    changes = keys.sub_(repeat_each(firsts[:-1], counts, len(keys))).mul_(256).add_(rows_at(pixels, last))
    return Ragged(_compact(changes, span), counts)


def to_dense(changes: Tensor, height: int, width: int) -> Tensor:
    """One mask's changes as `[H, W]` bool."""
    strips = -(-width // 8)
    steps = changes.new_zeros(strips * (height + 1)).index_put_(
        (changes.long() >> 8,), steps_of(changes).to(changes.dtype)
    )
    packed = steps.cumsum(0).view(strips, height + 1)[:, :height].T
    return ((packed[..., None] >> torch.arange(8, device=changes.device)) & 1).flatten(1)[:, :width].bool()


def measure(masks: Ragged, heights: Tensor) -> tuple[Tensor, Tensor]:
    """The areas `[n]` and the extents `[n, 4]` of masks, in float64. Extents are rounded out to whole strips."""
    bounds = offsets(masks.counts)
    set_bits = constant(_SET_BITS, torch.int32, bounds.device)
    areas, extents = [], []
    for rows, total in split_runs(masks.counts, chunk_size(heights.device)):
        counts = masks.counts[rows]
        first = int(bounds[:-1][rows][0]) if total else 0
        changes = masks.values[first : first + total]
        position, local = changes >> 8, offsets(counts)
        areas.append(run_sums(rows_at(set_bits, changes & 255) * (position.roll(-1) - position), local))

        period = heights[rows].to(position.dtype) + 1
        row = (position % rows_at(period, owners(counts, total))).float()
        top, bottom = (_reduce(row, extreme, local) for extreme in ("min", "max"))
        ends = pad(position, (0, 1))
        left, right = (rows_at(ends, index) // period for index in (local[:-1], (local[1:] - 1).clamp_(min=0)))
        extents.append(torch.stack([left * 8.0, top, right * 8.0 + 8, bottom], 1).where(counts[:, None] > 0, 0.0))
    return torch.cat(areas).double(), torch.cat(extents)


def shared_pixels(first: Ragged, second: Ragged, first_index: Tensor, second_index: Tensor) -> Tensor:
    """The number of pixels `[P]` set in both masks of each pair, by merging their changes."""
    sides = located(first, first_index), located(second, second_index)
    both = sides[0][2] + sides[1][2]
    set_bits = constant(_SET_BITS, torch.int32, both.device)
    shared = []
    for rows, total in split_runs(both, chunk_size(both.device) // 2):
        pairs, changes = [], []
        for all_changes, start, count in sides:
            pair, index = expand_ranges(start[rows], count[rows])
            pairs.append(pair)
            changes.append(rows_at(all_changes, index))
        position = torch.cat(changes) >> 8
        span = int(position.max()) + 1 if total else 1
        keys = torch.cat(pairs).mul_(span).add_(position)
        keys, order = sort_keys(keys, span * both[rows].shape[0])
        pixels = rows_at(torch.cat([steps_of(changes[0]), steps_of(changes[1]) * 256]), order).cumsum(
            0, dtype=torch.int32
        )
        common = rows_at(set_bits, (pixels >> 8).bitwise_and_(pixels))
        shared.append(run_sums(common * (keys.roll(-1) - keys), offsets(both[rows])))
    return torch.cat(shared)


def located(masks: Ragged, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All changes, and where those of the masks at `index` `[P]` start `[P]`, and how many `[P]` they are."""
    return masks.values, rows_at(offsets(masks.counts), index), rows_at(masks.counts, index)


def steps_of(changes: Tensor) -> Tensor:
    """Differences whose running sum is the pixels. Whole masks end on zero, so they can follow one another."""
    pixels = (changes & 255).int()
    return pixels - pixels.roll(1)


def tightened(extents: Tensor, masks: Ragged, heights: Tensor) -> Tensor:
    """The `extents` `[n, 4]` that `measure` gave, with their left and right sides exact to the pixel."""
    bounds, device, sides = offsets(masks.counts), heights.device, []
    # A byte without pixels must decide neither side.
    starts = constant([MAX_SIDE, *((byte & -byte).bit_length() - 1 for byte in range(1, 256))], torch.float32, device)
    ends = constant([-MAX_SIDE, *(byte.bit_length() for byte in range(1, 256))], torch.float32, device)
    for rows, total in split_runs(masks.counts, chunk_size(device)):
        counts = masks.counts[rows]
        first = int(bounds[:-1][rows][0]) if total else 0
        changes, local = masks.values[first : first + total], offsets(counts)
        column = (changes >> 8) // rows_at(heights[rows].to(changes.dtype) + 1, owners(counts, total)) * 8
        left = _reduce(rows_at(starts, changes & 255) + column, "min", local)
        right = _reduce(rows_at(ends, changes & 255) + column, "max", local)
        sides.append(torch.stack([left, right], 1).where(counts[:, None] > 0, 0.0))
    left, right = torch.cat(sides).unbind(1)
    return torch.stack([left, extents[:, 1].float(), right, extents[:, 3].float()], 1)


def _reduce(values: Tensor, extreme: str, bounds: Tensor) -> Tensor:
    if not values.numel():
        return values.new_zeros(bounds.shape[0] - 1)
    return torch.segment_reduce(values, extreme, offsets=bounds, unsafe=True)


def _compact(changes: Tensor, positions: int) -> Tensor:
    return changes.int() if positions <= 1 << 23 else changes
