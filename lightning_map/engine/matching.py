"""Greedy matching of detections to truths, for all groups and lanes at once.

The references walk down the scores, and each detection takes the best truth that is left. Since all truths prefer
the same detections, that outcome is the only stable matching, so it can be reached in any order:

1. Most detections have one edge. Such a detection shuts every later one out of the thresholds that it passes, which
   is a running maximum. That settles every truth whose detections have no other choice.
2. The rest goes in parallel rounds: each detection proposes to the best truth that has not refused it, and a truth
   that gets a proposal refuses all later detections.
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
    earlier_bits,
    indices_of,
    mask_of,
    order_by,
    order_by_descending,
    rows_at,
    run_positions,
    run_starts,
    sort_keys,
    unpermute,
)

# The walk takes over at this many offers, or when a round leaves more than this share of them.
FEW_OFFERS, MOST_LEFT = 400, 0.9


@dataclass(frozen=True)
class _Offers(Table):
    """The edges still in play, by detection and then from its best truth to its worst."""

    edge: Tensor
    row: Tensor
    #: Both numbered from 0, for the truths in play.
    gt: Tensor
    group: Tensor
    #: Words of lanes: where the edge can still match, where its truth is a last resort, and where it can be used up.
    open: Tensor
    ignored: Tensor
    exclusive: Tensor


def match(edges: Edges, lanes: Lanes, ignored: Tensor, reusable: Tensor, group: Tensor) -> tuple[Edges, Tensor]:
    """The edges that may match, and the lanes `[E, W]` in which each does.

    For each truth, `ignored` has the area ranges in which it is chosen only when no other is left, `reusable` says
    whether any number of detections may take it, and `group` is a number that it shares with its rivals.
    """
    if not len(edges):
        return edges, lanes.passed(edges.row)
    rival = _has_rival(edges.row)
    if not lanes.protocol.second_choice:
        ranked = _by_preference(edges, indices_of(rival), lanes.protocol.tie)
        edges = edges.filter(
            ~rival | mask_of(rows_at(ranked, indices_of(run_starts(rows_at(edges.row, ranked)))), len(edges))
        )
        rival = torch.zeros_like(edges.row, dtype=torch.bool)

    # Step 1. An edge's `floor` is the most thresholds that an earlier detection without a rival edge passes for its
    # truth. Each truth's levels are lifted above the last one's, so one running maximum serves them all.
    level, is_reusable = lanes.level(edges.overlap), rows_at(reusable, edges.gt)
    before_gt = edges.gt.long() * (lanes.thresholds + 1)
    reached = (before_gt + level * ~(rival | is_reusable)).cummax(0).values
    floor = reached.roll(1).sub_(before_gt).clamp_(min=0)
    floor[0] = 0
    alive = indices_of(level > floor)
    edges, rival, is_reusable = edges.at(alive), rows_at(rival, alive), rows_at(is_reusable, alive)
    matched = lanes.passed(rows_at(level, alive)) ^ lanes.passed(rows_at(floor, alive))

    # Steps 2 and 3, for the truths that a detection with a choice could use up.
    contested = mask_of(rows_at(edges.gt, indices_of(rival & ~is_reusable)), ignored.shape[0])
    edge = _by_preference(edges, indices_of(rival | rows_at(contested, edges.gt)), lanes.protocol.tie)
    if edge.numel():
        row, gt = rows_at(edges.row, edge), rows_at(edges.gt, edge)
        group, last_resort = rows_at(group, gt), lanes.of_areas(rows_at(ignored, gt))
        gt, group = gt - gt.min(), group - group.min()
        exclusive = rows_at(is_reusable, edge).long() - 1  # all lanes, or none
        for word in matched.unbind(1):
            _settle(_Offers(edge, row, gt, group, rows_at(word, edge), last_resort, exclusive), word)
    return edges, matched


def _has_rival(row: Tensor) -> Tensor:
    """Whether each edge's detection has another."""
    row = row - row.min()
    return rows_at(row.bincount() > 1, row)


def _by_preference(edges: Edges, chosen: Tensor, tie: str) -> Tensor:
    """The ascending edge numbers `chosen`, by detection and then from its best truth to its worst."""
    chosen = chosen.flip(0) if tie == "last" else chosen
    chosen = rows_at(chosen, order_by_descending(rows_at(edges.overlap, chosen)))
    return rows_at(chosen, sort_keys(rows_at(edges.row, chosen))[1])


def _settle(offers: _Offers, matched: Tensor) -> None:
    """Write the lanes in which each offer matches into `matched`, at its edge."""
    before = math.inf
    while FEW_OFFERS < len(offers) <= before * MOST_LEFT:
        before = len(offers)
        ground_truth, groups = torch.stack([offers.gt.max(), offers.group.max()]).add_(1).tolist()
        proposed, with_fallback = _propose(offers)
        refused = _refuse(offers.gt, proposed & offers.exclusive, ground_truth)
        matched.scatter_(0, offers.edge, proposed & ~refused)
        # A group is settled once no refused detection has another truth to try.
        unsettled = mask_of(rows_at(offers.group, indices_of(proposed & refused & with_fallback)), groups)
        offers.open.bitwise_and_(~refused)
        offers = offers.filter(rows_at(unsettled, offers.group) & offers.open.bool())
    matched.scatter_(0, offers.edge, _walk(offers))


def _propose(offers: _Offers) -> tuple[Tensor, Tensor]:
    """The lanes in which each offer is its detection's first choice, and those in which it may have a second."""
    counted = offers.open & ~offers.ignored
    positions = run_positions(offers.row)
    earlier_counted, earlier_open = earlier_bits(torch.stack([counted, offers.open]), positions)
    starts = positions == 0
    last = rows_at(indices_of(starts.roll(-1)), starts.cumsum(0) - 1)
    any_counted = rows_at(earlier_counted | counted, last)
    proposed = (counted & ~earlier_counted) | (offers.open & ~(earlier_open | any_counted))
    return proposed, rows_at(earlier_open, last)


def _refuse(gt: Tensor, proposed: Tensor, ground_truth: int) -> Tensor:
    """The lanes in which an earlier detection has proposed to each offer's truth."""
    queue = order_by(gt, ground_truth)
    return unpermute(earlier_bits(rows_at(proposed, queue), run_positions(rows_at(gt, queue))), queue)


def _walk(offers: _Offers) -> Tensor:
    """Match one detection after another, on the host."""
    columns = torch.stack([offers.row, offers.gt, offers.open, offers.ignored, offers.exclusive])
    rows, ground_truth, lanes, ignored, exclusive = columns.tolist()
    starts = [offer for offer, row in enumerate(rows) if not offer or row != rows[offer - 1]]
    matched = [0] * len(rows)
    taken = dict.fromkeys(ground_truth, 0)
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        wanted = -1
        for flip in (-1, 0):  # the truths that count, then the ignored ones
            for offer in range(start, end):
                won = wanted & lanes[offer] & (ignored[offer] ^ flip) & ~taken[ground_truth[offer]]
                if won:
                    matched[offer] |= won
                    taken[ground_truth[offer]] |= won & exclusive[offer]
                    wanted &= ~won
    return columns.new_tensor(matched)
