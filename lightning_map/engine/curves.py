"""Precision-recall curves, one for each lane and class, held as their true positives alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.records import Records
from lightning_map.segments import chunk_size, repeat, run_starts, take, where


@dataclass(frozen=True)
class Curves:
    """The curves of `L` lanes and `K` classes, back to back. Each of the `H` points is a true positive."""

    #: `[L]`: the area range of each lane.
    area: Tensor
    #: `[L, K]` each: the true and the false positives in the whole of each curve.
    found: Tensor
    false: Tensor
    #: `[L * K + 1]`: where each curve's points start.
    starts: Tensor
    #: `[H]` each: the true positives up to the point, the true and false positives up to it, and its cell in an
    #: `[L, M]` grid of the matches.
    hits: Tensor
    positives: Tensor
    cell: Tensor

    def spread(self, values: Tensor) -> Tensor:
        """`[H]`: each curve's one of `values` `[L, K]`, at all of its points."""
        return repeat(values.reshape(-1), self.starts.diff(), self.hits.shape[0])

    def total(self, values: Tensor) -> Tensor:
        """`[L, K]`: the sum of `values` `[H]` over each curve."""
        if not values.numel():
            return values.new_zeros(self.found.shape)
        return torch.segment_reduce(values, "sum", offsets=self.starts, unsafe=True).view(self.found.shape)

    def precision(self) -> Tensor:
        """`[H]` float64."""
        return self.hits.double().div_(self.positives)

    def envelope(self) -> Tensor:
        """`[H]`: the best precision at each point or later in its curve."""
        # One running maximum serves all curves, if the curve sits above the precision in an integer key.
        scale = 1 << (61 - self.found.numel().bit_length())
        curve = torch.arange(self.found.numel(), device=self.found.device).mul_(2 * scale)
        precision = self.precision()
        key = (precision * scale).long().sub_(self.spread(curve))
        return take(precision.flip(0), key.flip(0).cummax(0).indices).flip(0)


def trace(records: Records, lanes: Lanes, wanted: range, peaks_only: bool = False) -> Iterator[Curves]:
    """The curves of the `wanted` lanes, in order, some lanes at a time.

    `peaks_only` keeps just the last of consecutive true positives: precision rises up to it, so it has their envelope.
    """
    matches = records.matches
    if_unmatched, at_class, counted = _false_if_unmatched(records, lanes)
    class_starts = torch.searchsorted(matches.place, records.class_starts)
    hit_bytes, match_bytes = lanes.bytes_of(matches.hits), lanes.bytes_of(matches.hits | matches.ignored)

    size = max(1, 2 * chunk_size(counted) // max(1, len(matches)))
    for chunk in torch.arange(wanted.start, wanted.stop, device=records.device).split(size):
        area = chunk // lanes.thresholds
        # Column `m` of these has the false positives before match `m`: those if nothing matched, less those that did.
        spared = pad(lanes.flags(match_bytes, chunk).bitwise_and_(take(counted, area)), (1, 0))
        spared = spared.cumsum(1, dtype=torch.int32)
        before_class = take(at_class, area) - spared.index_select(1, class_starts)
        before_match = take(if_unmatched, area).sub_(spared[:, :-1])

        cell = where(lanes.flags(hit_bytes, chunk).view(torch.bool).view(-1))
        first_cells = torch.arange(chunk.shape[0], device=chunk.device)[:, None] * len(matches) + class_starts[:-1]
        first_hits = pad(torch.searchsorted(cell, first_cells.view(-1)), (0, 1), value=cell.shape[0])
        false = take(before_match.view(-1), cell)
        if peaks_only:
            point = where(run_starts(pad(false, (0, 1))).index_fill_(0, first_hits, True)[1:])
            false, cell, starts = take(false, point), take(cell, point), torch.searchsorted(point, first_hits)
        else:
            point, starts = torch.arange(cell.shape[0], device=cell.device), first_hits

        sizes = starts.diff()
        hits = point.sub_(repeat(first_hits[:-1] - 1, sizes, point.shape[0])).int()
        positives = false.sub_(repeat(before_class[:, :-1].reshape(-1), sizes, point.shape[0])).add_(hits)
        false_totals = before_class.diff()
        yield Curves(area, first_hits.diff().view_as(false_totals), false_totals, starts, hits, positives, cell)


def _false_if_unmatched(records: Records, lanes: Lanes) -> tuple[Tensor, Tensor, Tensor]:
    """If nothing matched: the false positives before each match `[A, M]`, those before each class `[A, K + 1]`, and
    whether each match `[A, M]` would be one.
    """
    marks = torch.cat([records.matches.place, records.class_starts])
    counted = pad(~records.detections.excused, (1, 0))
    before = [
        take((counted >> area).bitwise_and_(1).cumsum(0, dtype=torch.int32), marks) for area in range(lanes.areas)
    ]
    at_match, at_class = torch.stack(before).split([len(records.matches), records.class_starts.shape[0]], 1)
    return at_match, at_class, lanes.area_flags(take(counted[1:], records.matches.place))
