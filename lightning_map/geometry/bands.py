"""The *band* of a mask: what is left of it when its erosion by a square is taken away.

The two masks of a pair are unpacked from their strips into one *frame*, which is just large enough to hold both. It
has a bit for each pixel, and seven strips side by side in a word: the spare byte keeps the sign out of shifts. Words
run down the frame's columns, and frames follow one another, so that one op works on masks of any sizes and radii.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.geometry.strips import located, steps_of
from lightning_map.inputs.columns import Ragged
from lightning_map.ops import Table, chunk_size, expand_ranges, offsets, repeat_each, rows_at, run_sums, split_runs

_STRIPS_PER_WORD = 7
WORD = 8 * _STRIPS_PER_WORD
_ELEMENTS_PER_WORD = 3  # of a chunk: there are two masks, and several temporaries of each
_EVERY_BYTE = 0x0101010101010101


@dataclass(frozen=True)
class Frames(Table):
    """One int64 row for each pair. A frame ends with an empty row and an empty strip, which stop the erosion."""

    first_strip: Tensor
    top: Tensor
    height: Tensor
    words: Tensor
    image_height: Tensor
    #: The square that erodes has a side of `2 * radius + 1`.
    radius: Tensor

    @classmethod
    def around(cls, first: Tensor, second: Tensor, image_height: Tensor, radius: Tensor) -> "Frames":
        """From the extents `[P, 4]` that `strips.measure` gives."""
        left, top = torch.minimum(first, second)[:, :2].long().unbind(1)
        right, bottom = torch.maximum(first, second)[:, 2:].long().unbind(1)
        height = bottom - top + 1
        return cls(left // 8, top, height, ((right - left) // WORD + 1) * height, image_height, radius)


def band_areas(first: Ragged, second: Ragged, first_index: Tensor, second_index: Tensor, frames: Frames) -> Tensor:
    """`[3, P]`: the pixels in both bands of each pair, in the first and in the second. There must be a pair."""
    sides = located(first, first_index), located(second, second_index)
    areas = []
    # Noise has several changes for each word, so those count towards a chunk too.
    work = _ELEMENTS_PER_WORD * frames.words + sides[0][2] + sides[1][2]
    for rows, _ in split_runs(work, chunk_size(work.device)):
        own = Frames(*(column[rows] for column in vars(frames).values()))
        total = int(own.words.sum())
        masks = torch.stack(
            [unpacked(changes, start[rows], count[rows], own, total) for changes, start, count in sides]
        )
        bands = masks ^ eroded(masks, own)
        areas.append(run_sums(_count_bits(torch.cat([bands[:1] & bands[1:], bands])), offsets(own.words)))
    return torch.cat(areas, 1)


def unpacked(changes: Tensor, start: Tensor, count: Tensor, frames: Frames, total: int) -> Tensor:
    """The `[total]` words of all `frames`, each holding the mask that has `count` `[P]` changes from `start` `[P]`."""
    frame, index = expand_ranges(start, count)
    changes = rows_at(changes, index)
    position, period = changes.long() >> 8, rows_at(frames.image_height + 1, frame)
    strip = position // period
    row = position.sub_(strip * period)
    column = strip.sub_(rows_at(frames.first_strip, frame)) // _STRIPS_PER_WORD
    shift = strip.sub_(column, alpha=_STRIPS_PER_WORD).mul_(8)
    word = column.mul_(rows_at(frames.height, frame)).add_(row)
    word += rows_at(offsets(frames.words)[:-1] - frames.top, frame)
    return word.new_zeros(total).scatter_add_(0, word, steps_of(changes).long() << shift).cumsum_(0)


def eroded(masks: Tensor, frames: Frames) -> Tensor:
    """`[n, total]`: the pixels of `masks` `[n, total]` whose whole square is set."""
    total = masks.shape[1]

    def for_each_word(values: Tensor) -> Tensor:
        return repeat_each(values, frames.words, total)

    def ahead(distance: Tensor) -> Tensor:
        # What lies beyond a word's own frame only ever meets pixels that are already 0.
        return distance.add_(here).clamp_(max=total - 1).expand_as(masks)

    here = torch.arange(total, device=masks.device)
    to_the_right = ahead(for_each_word(frames.height))
    # A bit says that the square of `side` is set which has its top left corner there. Each round doubles the side.
    corners, side, longest = masks, 1, 2 * int(frames.radius.max()) + 1
    while side < longest:
        most = min(side, WORD)
        step = for_each_word((2 * frames.radius + (1 - side)).clamp_(0, most))
        beside = corners.gather(1, to_the_right).bitwise_left_shift_(WORD - step).bitwise_or_(corners >> step)
        corners = beside.bitwise_and_(corners)
        corners &= corners.gather(1, ahead(step))
        side += most

    # From the corners to the centres, which lie in up to two words.
    step, skipped = for_each_word(frames.radius % WORD), frames.radius // WORD * frames.height + frames.radius
    centres = torch.zeros_like(masks)
    centres.scatter_add_(1, ahead(for_each_word(skipped)), (corners << step).bitwise_and_((1 << WORD) - 1))
    return centres.scatter_add_(1, ahead(for_each_word(skipped + frames.height)), corners >> (WORD - step))


def _count_bits(words: Tensor) -> Tensor:
    """Sums over two bits, then four, then eight, and then over the bytes. `words` are overwritten."""
    words -= (words >> 1).bitwise_and_(0x55 * _EVERY_BYTE)
    words = (words >> 2).bitwise_and_(0x33 * _EVERY_BYTE).add_(words.bitwise_and_(0x33 * _EVERY_BYTE))
    return words.add_(words >> 4).bitwise_and_(0x0F * _EVERY_BYTE).mul_(_EVERY_BYTE).bitwise_right_shift_(56)
