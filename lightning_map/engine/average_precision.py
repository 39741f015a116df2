"""Average precision and recall from curves.

Under every interpolation, AP is a weighted sum of one height for each true positive. The weight depends only on the
recall before and after it, so it is worked out once for each truth, not for each lane.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.curves import Curves, trace
from lightning_map.engine.lanes import Lanes
from lightning_map.engine.records import Records
from lightning_map.protocols import Interpolation, Protocol
from lightning_map.segments import expand, offsets, take, where


@dataclass(frozen=True)
class Scores:
    """Float64 figures for `A` area ranges, `T` thresholds and `K` classes; NaN for a class without truths."""

    #: `[A, T, K]`
    average_precision: Tensor
    #: `[A, T, K]`
    recall: Tensor
    #: `[caps - 1, T, K]`: recall over all sizes, under each cap but the last.
    capped_recall: Tensor
    #: `[A, K]` int64
    truths: Tensor


def score(records: Records, protocol: Protocol) -> Scores:
    lanes = Lanes(protocol, records.device)
    truths = records.truth_counts(lanes)
    interpolation = protocol.interpolation
    # For each area range and class, the weight of its first 0 to `n` true positives.
    owner, hits = expand(torch.zeros_like(truths.view(-1)), truths.view(-1) + 1)
    weights = _weight_up_to(hits.double().div_(take(truths.view(-1), owner)), interpolation)
    first_weight = offsets(truths.view(-1) + 1)[:-1].view_as(truths).int()

    areas, found = [], []
    for curves in trace(records, lanes, range(lanes.count), peaks_only=interpolation.kind != "trapezoid"):
        reached = take(weights, curves.spread(take(first_weight, curves.area)).add_(curves.hits))
        before = pad(reached, (1, 0)).index_fill_(0, curves.starts, 0)[:-1]
        area = curves.total(reached.sub_(before).mul_(_heights(curves, interpolation)))
        if interpolation.triangle:
            area += _triangle(curves, take(truths, curves.area), interpolation)
        areas.append(area)
        found.append(curves.found)

    shape = (lanes.areas, lanes.thresholds, truths.shape[1])
    known = truths[:, None].double().masked_fill_(truths[:, None] == 0, torch.nan)
    average_precision = torch.cat(areas).view(shape) / _full_weight(interpolation) + 0 * known
    capped_recall = _found_under_caps(records, lanes, protocol.caps[:-1]) / known[0]
    return Scores(average_precision, torch.cat(found).view(shape) / known, capped_recall, truths)


def sample(records: Records, protocol: Protocol, wanted: range) -> tuple[Tensor, Tensor]:
    """The envelope, and the score that reaches it, at each recall point in the `wanted` lanes: `[L, K, R]` each.

    Both are 0 at a recall that is never reached, and NaN for a class without truths.
    """
    lanes = Lanes(protocol, records.device)
    truths = records.truth_counts(lanes).double()[..., None]
    points = truths.new_tensor(protocol.interpolation.points)
    # The fewest hits whose recall, as float64 rounds it, reaches the point.
    needed = (points * truths).ceil()
    needed -= ((needed - 1) / truths >= points).double()
    needed += (needed / truths < points).double()
    needed = needed.long().clamp_(min=1)

    scores = pad(records.detections.score.double(), (0, 1))
    match_scores = take(scores, records.matches.place)
    # Recall 0 is reached at a class's first detection, whatever became of it.
    top_scores = take(scores, records.class_starts[:-1]).masked_fill_(records.class_starts.diff() == 0, 0)
    precisions, confidences = [], []
    for curves in trace(records, lanes, wanted):
        hits = take(needed, curves.area)
        point = hits + curves.starts[:-1].view(*hits.shape[:2], 1)
        point.masked_fill_(hits > curves.found[..., None], 0)
        undefined = take(truths, curves.area) == 0
        precisions.append(pad(curves.envelope(), (1, 0))[point].masked_fill_(undefined, torch.nan))
        confidence = pad(take(match_scores, curves.cell % max(1, len(records.matches))), (1, 0))[point]
        confidences.append(torch.where(points == 0, top_scores[:, None], confidence).masked_fill_(undefined, torch.nan))
    return torch.cat(precisions), torch.cat(confidences)


def _weight_up_to(recall: Tensor, interpolation: Interpolation) -> Tensor:
    """The total weight of a curve's true positives, up to the one that reaches `recall`."""
    if interpolation.kind in ("area", "trapezoid"):
        return recall
    points = recall.new_tensor(sorted(interpolation.points))
    if interpolation.kind == "sampled":
        return torch.bucketize(recall, points, right=True).double() * (recall > 0)
    return (torch.bucketize(recall, points).double() - 0.5).clamp_(min=0)


def _full_weight(interpolation: Interpolation) -> int:
    return {"sampled": len(interpolation.points), "yolo": len(interpolation.points) - 1}.get(interpolation.kind, 1)


def _heights(curves: Curves, interpolation: Interpolation) -> Tensor:
    if interpolation.kind != "trapezoid":
        return curves.envelope()
    previous = ((curves.hits - 1).double() / (curves.positives - 1)).nan_to_num_(1.0)
    return (previous + curves.precision()) / 2


def _triangle(curves: Curves, truths: Tensor, interpolation: Interpolation) -> Tensor:
    """`[L, K]`: the weight under the straight line from each curve's last point to (1, 0)."""
    found = curves.found.double()
    recall, points = found / truths, found.new_tensor(interpolation.points)
    remaining = pad((1 - points).flip(0).cumsum(0).flip(0), (0, 1))[torch.bucketize(recall, points)]
    return (found / (found + curves.false) * remaining / (1 - recall)).nan_to_num_(0.0)


def _found_under_caps(records: Records, lanes: Lanes, caps: tuple[int, ...]) -> Tensor:
    """`[caps, T, K]`: true positives over all sizes."""
    matches, thresholds = records.matches, torch.arange(lanes.thresholds, device=records.device)
    rank = take(records.detections.rank, matches.place)
    found = [records.classes.new_empty(0, lanes.thresholds, records.classes.shape[0])]
    for cap in caps:
        within = where(rank < cap)
        hits = lanes.flags(lanes.bytes_of(take(matches.hits, within)), thresholds)
        class_starts = torch.searchsorted(take(matches.place, within), records.class_starts)
        found.append(pad(hits, (1, 0)).cumsum(1, dtype=torch.int32).index_select(1, class_starts).diff()[None])
    return torch.cat(found)
