"""Greedy matching of detections to ground truth, for all groups and lanes at once.

The references walk down the scores, and each detection takes the best ground truth that is left. Since all ground truth
prefers the same detections, that outcome is the only stable matching, so it can be reached in any order:

1. Most detections have one edge. Such a detection shuts every later one out of the thresholds that it passes, which
   is a running maximum. That settles all ground truth whose detections have no other choice.
2. The rest goes in parallel rounds: each detection proposes to the best ground truth that has not refused it, and a
   ground truth that gets a proposal refuses all later detections.
3. Once little is left, or rounds settle little, as along a chain of overlapping objects, walking is faster.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.pairs import Edges
from lightning_map.ops import (
    Table,
    constant,
    count_each,
    earlier_bits,
    indices_of,
    mask_of,
    order_by,
    order_by_descending,
    rows_at,
    run_ends,
    run_starts,
    running_max,
    unpermute,
)

# The walk takes over at this many offers, or when a round leaves more than this share of them.
FEW_OFFERS, MOST_LEFT = 400, 0.9


@dataclass(frozen=True)
class Claimed(Table):
    """What matching must know of each of the `G` ground truths."""

    #: Bit `a` is set where it is chosen, in area range `a`, only when no other is left.
    ignored: Tensor
    #: Whether any number of detections may take it.
    reusable: Tensor
    #: The first row of its group.
    group: Tensor


@dataclass(frozen=True)
class _Offers(Table):
    """The edges still in play, by detection and then from its best ground truth to its worst."""

    edge: Tensor
    row: Tensor
    gt: Tensor
    #: Words of lanes: where the edge can still match, where its ground truth counts, and where that can be used up.
    open: Tensor
    counts: Tensor
    exclusive: Tensor


def match(edges: Edges, lanes: Lanes, claimed: Claimed, rows: int) -> tuple[Edges, Tensor]:
    """The edges that may match, and the lanes `[E, W]` in which each does. There are `rows` detections."""
    if not len(edges):
        return edges, lanes.passed(edges.row)
    if lanes.protocol.second_choice:
        has_choice = _has_choice(edges, rows)
    else:
        edges = first_choices(edges, lanes, rows)
        has_choice = torch.zeros_like(edges.row, dtype=torch.bool)

    # Step 1. An edge's `floor` is the most thresholds that an earlier detection without a choice passes for its ground
    # truth. Each ground truth's levels are lifted above the last one's, so one running maximum serves them all.
    level, is_exclusive = lanes.level(edges.overlap), rows_at(~claimed.reusable, edges.gt)
    lift = edges.gt.long() * (lanes.thresholds + 1)
    reached, _ = running_max(torch.addcmul(lift, level, is_exclusive & ~has_choice))
    floor = torch.cat([lift[:1], reached[:-1]]).sub_(lift).clamp_(min=0)
    alive = indices_of(level > floor)
    edges, has_choice, is_exclusive = edges.at(alive), rows_at(has_choice, alive), rows_at(is_exclusive, alive)
    matched = lanes.passed(rows_at(level, alive)) ^ lanes.passed(rows_at(floor, alive))

    # Steps 2 and 3, for the ground truth that a detection with a choice could use up.
    is_contested = count_each(edges.gt, len(claimed), has_choice & is_exclusive) > 0
    edge = _by_preference(edges, indices_of(has_choice | rows_at(is_contested, edges.gt)), lanes, rows)
    if edge.numel():
        row, gt = rows_at(edges.row, edge), rows_at(edges.gt, edge)
        counts, exclusive = lanes.of_areas(~rows_at(claimed.ignored, gt)), -rows_at(is_exclusive, edge).long()
        for word in matched.unbind(1):
            _settle(_Offers(edge, row, gt, rows_at(word, edge), counts, exclusive), claimed.group, rows, word)
    return edges, matched


def first_choices(edges: Edges, lanes: Lanes, rows: int) -> Edges:
    """Each detection's edge to its best ground truth."""
    has_choice = _has_choice(edges, rows)
    preferred = _by_preference(edges, indices_of(has_choice), lanes, rows)
    best = rows_at(preferred, indices_of(run_starts(rows_at(edges.row, preferred))))
    return edges.filter(~has_choice | mask_of(best, len(edges)))


def _has_choice(edges: Edges, rows: int) -> Tensor:
    return rows_at(count_each(edges.row, rows), edges.row) > 1


def _by_preference(edges: Edges, chosen: Tensor, lanes: Lanes, rows: int) -> Tensor:
    """The ascending edge numbers `chosen`, by detection and then from its best ground truth to its worst."""
    chosen = chosen.flip(0) if lanes.protocol.tie == "last" else chosen
    return rows_at(chosen, order_by_descending(rows_at(edges.overlap, chosen), rows_at(edges.row, chosen), rows))


def _settle(offers: _Offers, gt_group: Tensor, rows: int, matched: Tensor) -> None:
    """Write the lanes in which each offer matches into `matched`, at its edge."""
    before, ground_truth = math.inf, gt_group.shape[0]
    if len(offers) > FEW_OFFERS:
        most = [count_each(keys, bound).max() for keys, bound in ((offers.row, rows), (offers.gt, ground_truth))]
        most_choices, most_rivals = torch.stack(most).tolist()
    while FEW_OFFERS < len(offers) <= before * MOST_LEFT:
        before = len(offers)
        proposed, with_fallback = _propose(offers, most_choices)
        queue = order_by(offers.gt, ground_truth)
        claims = rows_at(proposed & offers.exclusive, queue)
        allowed = ~unpermute(earlier_bits(claims, rows_at(offers.gt, queue), most_rivals), queue)
        won = proposed & allowed
        matched.scatter_(0, offers.edge, won)
        # A group is settled once no refused detection has another ground truth to try.
        group = rows_at(gt_group, offers.gt)
        unsettled = count_each(group, rows, ((proposed ^ won) & with_fallback).bool())
        offers = offers.filter(torch.logical_and(rows_at(unsettled, group), offers.open.bitwise_and_(allowed)))
    if len(offers):
        matched.scatter_(0, offers.edge, _walk(offers))


def _propose(offers: _Offers, most_choices: int) -> tuple[Tensor, Tensor]:
    """The lanes in which each offer is its detection's first choice, and those in which it may have a second."""
    counted = offers.open & offers.counts
    earlier_counted, earlier_open = earlier_bits(torch.stack([counted, offers.open]), offers.row, most_choices)
    last = run_ends(offers.row)
    any_counted = rows_at(earlier_counted | counted, last)
    proposed = (counted & ~earlier_counted) | (offers.open & ~(earlier_open | any_counted))
    return proposed, rows_at(earlier_open, last)


def _walk(offers: _Offers) -> Tensor:
    """Match one detection after another, on the host."""
    columns = torch.stack([offers.row, offers.gt, offers.open, offers.counts, offers.exclusive])
    rows, ground_truth, lanes, counts, exclusive = columns.tolist()
    starts = [offer for offer, row in enumerate(rows) if not offer or row != rows[offer - 1]]
    matched = [0] * len(rows)
    taken = dict.fromkeys(ground_truth, 0)
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        wanted = -1
        for flip in (0, -1):  # the ground truth that counts, then the ignored
            for offer in range(start, end):
                won = wanted & lanes[offer] & (counts[offer] ^ flip) & ~taken[ground_truth[offer]]
                if won:
                    matched[offer] |= won
                    taken[ground_truth[offer]] |= won & exclusive[offer]
                    wanted &= ~won
    return constant(matched, torch.int64, columns.device)
