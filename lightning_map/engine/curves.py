"""Precision-recall curves, one for each lane and class, held as their true positives alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.lanes import spread_bits
from lightning_map.engine.ordering import Ordering
from lightning_map.ops import (
    chunk_size,
    count_before,
    in_each_row,
    in_threads,
    indices_of,
    repeat_each,
    rows_at,
    running_max,
)

# A *twin counter* is an int64 with the true positives in its low half and all positives in its high half. One scan then
# serves both, which saves 4% of `compute` on a CPU and a dozen launches on a GPU.
_HALF = 32
_ONE_OF_EACH = 1 << _HALF | 1

_Read = TypeVar("_Read")


@dataclass(frozen=True)
class Curves:
    """The curves of `T` thresholds, `A` area ranges and `K` classes: `H` true positives, back to back."""

    #: `[T, A, K]` each: the true positives, and the true and false positives, in the whole of each curve.
    found: Tensor
    kept: Tensor
    #: `[T * A * K + 1]`: where each curve's points start.
    starts: Tensor
    #: `[H]` each: the true positives, and the true and false positives, up to the point.
    tp: Tensor
    positives: Tensor

    def spread(self, values: Tensor) -> Tensor:
        """`[H]`: each curve's one of `values` `[T, A, K]` or `[A, K]`, at all of its points."""
        return repeat_each(values.expand(self.found.shape).reshape(-1), self.starts.diff(), self.tp.shape[0])

    def total(self, values: Tensor) -> Tensor:
        """`[T, A, K]`: the sum of `values` `[H]` over each curve."""
        if not values.numel():
            return values.new_zeros(self.found.shape)
        return torch.segment_reduce(values, "sum", offsets=self.starts, unsafe=True).view(self.found.shape)

    def precision(self) -> Tensor:
        """`[H]` float64."""
        return self.tp.double().div_(self.positives)

    def envelope(self) -> Tensor:
        """`[H]`: the best precision at each point or later in its curve."""
        # One running maximum serves all curves, if the curve sits above the precision in an integer key.
        scale = 1 << (61 - self.found.numel().bit_length())
        curve = torch.arange(self.found.numel(), device=self.found.device).mul_(2 * scale).view_as(self.found)
        precision = self.precision()
        key = (precision * scale).long().sub_(self.spread(curve))
        return rows_at(precision.flip(0), running_max(key.flip(0))[1]).flip(0)


@dataclass(frozen=True)
class PlacedCurves(Curves):
    #: Gives the place `[H]` of each point, which few callers need.
    places: Callable[[], Tensor]


def read_curves(
    ordering: Ordering, thresholds: range, read: Callable[[PlacedCurves], _Read], peaks_only: bool = False
) -> list[_Read]:
    """What `read` makes of the curves of the given thresholds, in order, some thresholds at a time.

    `peaks_only` may leave out a true positive that is followed by another: precision rises, so the later one has their
    envelope. That saves up to a third of `compute`.
    """
    parts = []
    for word, bits in ordering.lanes.words_of(thresholds):
        steps = _Steps(ordering, word)
        points = steps.peaks() if peaks_only else steps.outcomes
        size = max(1, 4 * chunk_size(points.device) // points.shape[0])
        parts += [partial(steps.curves, points, bits[first : first + size]) for first in range(0, len(bits), size)]
    return in_threads(lambda curves: read(curves()), parts, ordering.lanes.device)


class _Steps:
    """Where the curves of one word's thresholds can part: at a match, in an area range in which it is a positive.

    All other detections are alike at every threshold, and are only counted. Steps go by area range and then by place,
    after one that is empty.
    """

    def __init__(self, ordering: Ordering, word: int) -> None:
        lanes, self.detections = ordering.lanes, ordering.order.shape[0]
        self.shape = (lanes.areas, ordering.classes.shape[0])
        tp, fp = ordering.matches.tp[:, word], ordering.matches.fp[:, word]
        outcomes = lanes.by_area(tp).long().add_(lanes.by_area(tp | fp), alpha=1 << _HALF).view(-1)
        step = indices_of(outcomes)
        #: `[S]`: the thresholds at which each step is a true positive, and in the high half, a positive.
        self.outcomes = pad(rows_at(outcomes, step), (1, 0))

        #: `[S - 1]`: where each real step is in an `[A, N]` grid of places.
        self.cell = rows_at(in_each_row(ordering.place, lanes.areas, self.detections).view(-1), step)
        class_cell = in_each_row(ordering.class_starts[:-1], lanes.areas, self.detections).view(-1)
        class_cell = pad(class_cell, (0, 1), value=lanes.areas * self.detections)
        #: `[A * K + 1]`: the step before each class's first.
        self.before_class = torch.searchsorted(self.cell, class_cell)
        is_false = lanes.inside(ordering.ignored).view(-1)
        others = count_before(is_false, torch.cat([class_cell, class_cell[:1], self.cell]))
        #: `[A * K + 1]` and `[S]`, in the high half: the other false positives before each class and each step.
        self.others_at_class, self.others = (others << _HALF).split([class_cell.shape[0], self.outcomes.shape[0]])

    def peaks(self) -> Tensor:
        """`[S]`: the thresholds at which each step is a true positive, unless another follows at once."""
        adjoins_next = (self.others == self.others.roll(-1)).index_fill_(0, self.before_class, False)
        return self.outcomes.roll(-1).mul_(adjoins_next).bitwise_not_().bitwise_and_(self.outcomes)

    def curves(self, points: Tensor, bits: range) -> PlacedCurves:
        """The curves of the thresholds at `bits`, with a point wherever `points` `[S]` has that bit."""
        shifts = torch.arange(bits.start, bits.stop, device=points.device).unsqueeze_(1)
        counts = (self.outcomes >> shifts).bitwise_and_(_ONE_OF_EACH)
        counts.view(-1).cumsum_(0)
        at_class = counts.index_select(1, self.before_class).add_(self.others_at_class)

        point = indices_of(spread_bits(points.int(), bits).view(-1))
        before_curve = in_each_row(self.before_class[:-1], *counts.shape).view(-1)
        starts = pad(torch.searchsorted(point, before_curve, right=True), (0, 1), value=point.shape[0])
        at_point = rows_at(counts.add_(self.others).view(-1), point)
        at_point -= repeat_each(at_class[:, :-1].reshape(-1), starts.diff(), point.shape[0])
        totals = at_class.diff().view(len(bits), *self.shape)
        tp, positives = at_point.int(), at_point.bitwise_right_shift_(_HALF)
        return PlacedCurves(totals.int(), totals >> _HALF, starts, tp, positives, lambda: self._places(point))

    def _places(self, point: Tensor) -> Tensor:
        return rows_at(pad(self.cell, (1, 0)), point % self.outcomes.shape[0]) % max(1, self.detections)
