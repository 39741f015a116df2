"""Precision-recall curves, one for each lane and class, held as their true positives alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.records import Records
from lightning_map.segments import chunk_size, owners, take, where


@dataclass(frozen=True)
class Curves:
    """The curves of `L` lanes and `K` classes, back to back. Each of the `H` points is a true positive."""

    #: `[L]`: the area range of each lane.
    area: Tensor
    #: `[L * K + 1]`: where each curve's points start.
    starts: Tensor
    #: `[L, K]`: the true and false positives in the whole of each curve.
    positives: Tensor
    #: `[H]` each: the point's curve, its cell in an `[L, M]` grid of matches, the true positives so far, and the true
    #: and false positives so far.
    curve: Tensor
    cell: Tensor
    hits: Tensor
    counted: Tensor

    def found(self) -> Tensor:
        """`[L, K]`: the true positives in the whole of each curve."""
        return self.starts.diff().view(self.positives.shape)

    def precision(self) -> Tensor:
        """`[H]` float64."""
        return self.hits.double().div_(self.counted)

    def envelope(self) -> Tensor:
        """`[H]`: the best precision at each point or later in its curve."""
        precision = self.precision().flip(0)
        # One running maximum serves all curves, if the curve sits above the precision in an integer key.
        scale = 1 << (61 - self.positives.numel().bit_length())
        key = (precision * scale).long().sub_(self.curve.flip(0), alpha=2 * scale)
        return take(precision, key.cummax(0).indices).flip(0)

    def total(self, values: Tensor) -> Tensor:
        """`[L, K]`: the sum of `values` `[H]` over each curve."""
        if not values.numel():
            return values.new_zeros(self.positives.shape)
        return torch.segment_reduce(values, "sum", offsets=self.starts, unsafe=True).view(self.positives.shape)


def trace(records: Records, lanes: Lanes, wanted: range) -> Iterator[Curves]:
    """The curves of the `wanted` lanes, in order, some lanes at a time."""
    matches = records.matches
    # The positives up to each match, if nothing matched. Matches then correct this count, lane by lane.
    counted = 1 - lanes.area_flags(records.detections.excused)
    running = pad(counted, (1, 0)).cumsum(1, dtype=torch.int32)
    at_match = running.gather(1, (matches.place + 1).expand(lanes.areas, -1))
    at_class = running.index_select(1, records.class_starts)
    counted = counted.gather(1, matches.place.expand(lanes.areas, -1))
    del running
    class_starts = torch.searchsorted(matches.place, records.class_starts)
    hit_bytes, match_bytes = lanes.bytes_of(matches.hits), lanes.bytes_of(matches.hits | matches.ignored)

    size = max(1, 4 * chunk_size(records.device) // max(1, len(matches)))
    for chunk in torch.arange(wanted.start, wanted.stop, device=records.device).split(size):
        area = chunk // lanes.thresholds
        hits = lanes.flags(hit_bytes, chunk)
        change = hits.view(torch.int8) - lanes.flags(match_bytes, chunk).bitwise_and_(take(counted, area)).view(
            torch.int8
        )
        correction = pad(change, (1, 0)).cumsum(1, dtype=torch.int32)
        before = correction.index_select(1, class_starts) + take(at_class, area)

        cell = where(hits.view(-1))
        first_cells = torch.arange(chunk.shape[0], device=chunk.device)[:, None] * len(matches) + class_starts[:-1]
        starts = pad(torch.searchsorted(cell, first_cells.view(-1)), (0, 1), value=cell.shape[0])
        curve = owners(starts.diff().int(), cell.shape[0])
        so_far = take(take(at_match, area).add_(correction[:, 1:]).view(-1), cell)
        point = torch.arange(1, cell.shape[0] + 1, dtype=torch.int32, device=cell.device)
        yield Curves(
            area,
            starts,
            before.diff(),
            curve,
            cell,
            hits=point.sub_(take(starts.int(), curve)),
            counted=so_far.sub_(take(before[:, :-1].reshape(-1), curve)),
        )
