"""Greedy matching of detections to truths, for all groups and lanes at once.

The references walk down the scores, and each detection takes the best truth that is left. Since all truths prefer
the same detections, that outcome is the only stable matching, so it can be found in parallel rounds instead:
every detection proposes to the best truth that has not refused it, and a truth that gets a proposal refuses all
later detections. A few rounds settle ordinary data.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.pairs import Edges
from lightning_map.protocols import Protocol
from lightning_map.segments import (
    Table,
    argsort,
    descending,
    earlier_bits,
    mark,
    put,
    refine,
    run_positions,
    run_starts,
    take,
    where,
)

# A chain of overlapping objects settles one link a round; past this many, walking down the scores is faster.
MAX_ROUNDS = 10


@dataclass(frozen=True)
class _Offers(Table):
    """The edges still in play, in order of preference. `open` and `ignored` are words of lanes."""

    edge: Tensor
    place: Tensor
    truth: Tensor
    open: Tensor
    ignored: Tensor


def by_preference(edges: Edges, places: int, protocol: Protocol) -> Edges:
    """Sort edges, given by ascending truth, by place and then from the best truth to the worst."""
    order = argsort(edges.place, places)
    first = run_starts(take(edges.place, order))
    contested = where(~(first & first.roll(-1)))
    rivals = take(order, contested)
    if protocol.tie == "last":
        rivals = rivals.flip(0)
    best_first = refine(descending(take(edges.overlap, rivals)), take(edges.place, rivals), places)
    order.scatter_(0, contested, take(rivals, best_first))
    return edges.select(order if protocol.second_choice else take(order, where(first)))


def match(edges: Edges, passed: Tensor, ignored: Tensor, reusable: Tensor, group: Tensor) -> Tensor:
    """The lanes `[E]` in which each edge is a match, for one word of lanes.

    Args:
        edges: As `by_preference` returns them.
        passed: `[E]`, the lanes whose threshold each edge passes.
        ignored: `[G]`, the lanes in which a truth is chosen only when no other is left.
        reusable: `[G]`, the truths that any number of detections may take.
        group: `[G]`, non-negative, and equal for the truths that share detections.
    """
    truths = group.shape[0]
    groups = int(group.max()) + 1 if truths else 0
    matched = torch.zeros_like(passed)
    index = torch.arange(len(edges), device=passed.device)
    offers = _Offers(index, edges.place, edges.truth, passed, take(ignored, edges.truth))
    exclusive = reusable.long() - 1  # all lanes, or none
    for _ in range(MAX_ROUNDS):
        if not len(offers):
            return matched
        proposed, elsewhere = _propose(offers)
        refused = _refuse(offers.truth, proposed & take(exclusive, offers.truth), truths)
        matched.scatter_(0, offers.edge, proposed & ~refused)

        # A group is settled once no refused detection has another truth to try.
        offer_group = take(group, offers.truth)
        unsettled = mark(take(offer_group, where(proposed & refused & elsewhere)), groups)
        still_open = offers.open & ~refused
        offers = _Offers(offers.edge, offers.place, offers.truth, still_open, offers.ignored)
        offers = offers.filter(take(unsettled, offer_group) & still_open.bool())
    return matched.scatter_(0, offers.edge, _walk(offers, take(exclusive, offers.truth)))


def _propose(offers: _Offers) -> tuple[Tensor, Tensor]:
    """The lanes in which each offer is its detection's first choice, and those in which it may have a second."""
    counted = offers.open & ~offers.ignored
    positions = run_positions(offers.place)
    lanes = torch.stack([counted, offers.open])
    earlier = earlier_bits(lanes, positions, int(positions.max()) + 1)
    proposed = counted & ~earlier[0]

    starts = positions == 0
    last = take(where(starts.roll(-1)), starts.cumsum(0) - 1)
    any_counted = take(earlier[0] | counted, last)
    proposed |= offers.open & ~(earlier[1] | any_counted)
    return proposed, take(earlier[1], last)


def _refuse(truth: Tensor, proposed: Tensor, truths: int) -> Tensor:
    """The lanes in which an earlier detection has proposed to each offer's truth."""
    queue = argsort(truth, truths)
    positions = run_positions(take(truth, queue))
    return put(earlier_bits(take(proposed, queue), positions, int(positions.max()) + 1), queue)


def _walk(offers: _Offers, exclusive: Tensor) -> Tensor:
    """Match one detection after another, on the host."""
    columns = torch.stack([offers.truth, offers.open, offers.ignored, exclusive])
    truths, lanes, ignored, excludes = columns.tolist()
    starts = where(run_starts(offers.place)).tolist()
    matched = [0] * len(truths)
    taken = dict.fromkeys(truths, 0)
    for start, end in zip(starts, [*starts[1:], len(truths)], strict=False):
        wanted = -1
        for flip in (-1, 0):  # the truths that count, then the ignored ones
            for offer in range(start, end):
                won = wanted & lanes[offer] & (ignored[offer] ^ flip) & ~taken[truths[offer]]
                if won:
                    matched[offer] |= won
                    taken[truths[offer]] |= won & excludes[offer]
                    wanted &= ~won
    return columns.new_tensor(matched)
