"""Average precision and recall from curves.

Under every interpolation, AP is a weighted sum of one height for each true positive. The weight depends only on the
recall before and after it, so it is worked out once for each truth, not for each lane.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.curves import Curves, trace
from lightning_map.engine.lanes import spread_bits
from lightning_map.engine.ranking import Ranking
from lightning_map.instances import shown_scores
from lightning_map.protocols import Interpolation
from lightning_map.segments import count_before, expand, in_each_row, offsets, take


@dataclass(frozen=True)
class Scores:
    """Float64 figures for `T` thresholds, `A` area ranges and `K` classes; NaN for a class without truths."""

    #: `[T, A, K]`
    average_precision: Tensor
    #: `[T, A, K]`
    recall: Tensor
    #: `[caps - 1, T, K]`: recall over all sizes, under each cap but the last.
    capped_recall: Tensor
    #: `[A, K]` int64
    truths: Tensor


def score(ranking: Ranking) -> Scores:
    truths, interpolation = ranking.truth_counts, ranking.lanes.protocol.interpolation
    # For each area range and class, the weight of its first 0 to `n` true positives.
    sizes = truths.view(-1) + 1
    owner, hits = expand(torch.zeros_like(sizes), sizes)
    weights = _weight_up_to(hits.double().div_(take(truths.view(-1), owner)), interpolation)
    first_weight = offsets(sizes)[:-1].view_as(truths).int()

    areas, found = [], []
    for curves in trace(ranking, range(ranking.lanes.thresholds), peaks_only=interpolation.kind != "trapezoid"):
        reached = take(weights, curves.spread(first_weight).add_(curves.hits))
        before = pad(reached, (1, 0)).index_fill_(0, curves.starts, 0)[:-1]
        area = curves.total(reached.sub_(before).mul_(_heights(curves, interpolation)))
        if interpolation.triangle:
            area += _triangle(curves, truths, interpolation)
        areas.append(area)
        found.append(curves.found)

    undefined = truths == 0
    known = truths.double().masked_fill_(undefined, torch.nan)
    average_precision = torch.cat(areas).div_(_full_weight(interpolation)).masked_fill_(undefined, torch.nan)
    return Scores(average_precision, torch.cat(found) / known, _found_under_caps(ranking) / known[0], truths)


def sample(ranking: Ranking, thresholds: range) -> tuple[Tensor, Tensor]:
    """The envelope, and the score that reaches it, at each recall point and the given thresholds: `[T, A, K, R]` each.

    Both are 0 at a recall that is never reached, and NaN for a class without truths.
    """
    truths = ranking.truth_counts.double()[..., None]
    points = truths.new_tensor(ranking.lanes.protocol.interpolation.points)
    # The fewest hits whose recall, as float64 rounds it, reaches the point.
    needed = (points * truths).ceil()
    needed -= ((needed - 1) / truths >= points).double()
    needed += (needed / truths < points).double()
    needed = needed.long().clamp_(min=1)

    scores = pad(shown_scores(take(ranking.records.detections.score, ranking.order)).double(), (0, 1))
    # Recall 0 is reached at a class's first detection, whatever became of it.
    top_scores = take(scores, ranking.class_starts[:-1]).masked_fill_(ranking.class_starts.diff() == 0, 0)
    precisions, confidences = [], []
    for curves in trace(ranking, thresholds):
        point = needed + curves.starts[:-1].view(*curves.found.shape, 1)
        point.masked_fill_(needed > curves.found[..., None], 0)
        precisions.append(pad(curves.envelope(), (1, 0))[point])
        confidence = pad(take(scores, curves.places()), (1, 0))[point]
        confidences.append(torch.where(points == 0, top_scores[:, None], confidence))
    undefined = truths == 0
    precision, confidence = (torch.cat(part).masked_fill_(undefined, torch.nan) for part in (precisions, confidences))
    return precision, confidence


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
    """`[T, A, K]`: the weight under the straight line from each curve's last point to (1, 0)."""
    found = curves.found.double()
    recall, points = found / truths, found.new_tensor(interpolation.points)
    remaining = pad((1 - points).flip(0).cumsum(0).flip(0), (0, 1))[torch.bucketize(recall, points)]
    return (found / curves.kept * remaining / (1 - recall)).nan_to_num_(0.0)


def _found_under_caps(ranking: Ranking) -> Tensor:
    """`[caps - 1, T, K]`: true positives over all sizes, under each cap but the last."""
    lanes, caps = ranking.lanes, ranking.lanes.protocol.caps[:-1]
    if not caps:
        return ranking.classes.new_empty(0, lanes.thresholds, ranking.classes.shape[0])
    rank = take(ranking.records.detections.rank, take(ranking.order, ranking.place))
    words = lanes.words_of(range(lanes.thresholds))
    hits = torch.cat([spread_bits(ranking.matches.hits[:, word], bits) for word, bits in words])
    bounds = in_each_row(torch.searchsorted(ranking.place, ranking.class_starts), *hits.shape)
    found = [count_before((hits & (rank < cap)).view(-1), bounds.view(-1)).view_as(bounds) for cap in caps]
    return torch.stack(found).diff()
