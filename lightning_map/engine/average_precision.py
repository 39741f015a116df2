"""Average precision and recall from curves.

Under all interpolations but the linear one, AP is a weighted sum of one height for each true positive. The weight
depends only on the recall before and after it, so it is worked out once for each ground truth, not for each lane.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.curves import Curves, read_curves
from lightning_map.engine.lanes import spread_bits
from lightning_map.engine.ordering import Ordering
from lightning_map.engine.records import Records
from lightning_map.engine.sampling import linear_precision
from lightning_map.ops import (
    constant,
    count_before,
    expand_ranges,
    in_each_row,
    in_threads,
    offsets,
    rows_at,
    useful_threads,
)
from lightning_map.protocols import Interpolation, Protocol

_LABELS_SAMPLED = 997


@dataclass(frozen=True)
class Scores:
    """Float64 values for `T` thresholds, `A` area ranges and `K` classes; NaN for a class without ground truth."""

    #: `[T, A, K]`
    average_precision: Tensor
    #: `[T, A, K]`
    recall: Tensor
    #: `[limits - 1, T, K]`: recall over all sizes, under each of `max_detections` but the last.
    limited_recall: Tensor
    #: `[A, K]` int64
    ground_truth: Tensor


def score(ordering: Ordering) -> Scores:
    ground_truth, interpolation = ordering.gt_counts, ordering.lanes.protocol.interpolation
    integrate, thresholds = integrator(ground_truth, interpolation), range(ordering.lanes.thresholds)
    parts = read_curves(
        ordering, thresholds, lambda curves: (integrate(curves), curves.found), interpolation.reads_envelope
    )
    areas, found = zip(*parts, strict=True)
    known = ground_truth.double().masked_fill_(ground_truth == 0, torch.nan)
    average_precision = torch.cat(areas).where(ordering.has_ap(ground_truth), torch.nan)
    return Scores(average_precision, torch.cat(found) / known, _found_under_limits(ordering) / known[0], ground_truth)


def score_records(records: Records, protocol: Protocol) -> tuple[Tensor, Scores]:
    """The labels `[K]` seen on either side, and their scores. Classes are independent, so each core takes some."""
    labels = records.detections.label
    shares = useful_threads(labels.shape[0], records.device)
    cuts: list[int] = []
    if shares > 1 and not protocol.labels:  # each share would list those
        sampled = sorted(labels[:: labels.shape[0] // _LABELS_SAMPLED + 1].tolist())
        cuts = sorted({sampled[len(sampled) * share // shares] for share in range(1, shares)} - {sampled[0]})

    def score_share(bounds: tuple[int, int]) -> tuple[Tensor, Scores]:
        ordering = Ordering.of(records.of_labels(bounds[0], bounds[1] - 1) if cuts else records, protocol)
        return ordering.classes, score(ordering)

    results = in_threads(score_share, list(pairwise([-(1 << 63), *cuts, 1 << 63])), records.device)
    if not cuts:
        return results[0]
    columns = zip(*((classes, *vars(scores).values()) for classes, scores in results), strict=True)
    classes, *joined = (torch.cat(column, -1) for column in columns)
    return classes, Scores(*joined)


def integrator(ground_truth: Tensor, interpolation: Interpolation) -> Callable[[Curves], Tensor]:
    """A function that gives the APs `[T, A, K]` of curves of `ground_truth` `[A, K]` objects."""
    return (_linear_mean if interpolation.kind == "linear" else _weighted_sum)(ground_truth, interpolation)


def _weighted_sum(ground_truth: Tensor, interpolation: Interpolation) -> Callable[[Curves], Tensor]:
    # For each area range and class, the weight of its first 0 to `n` true positives.
    sizes = ground_truth.view(-1) + 1
    owner, tp = expand_ranges(torch.zeros_like(sizes), sizes, int(sizes.sum()))
    weights = _weight_up_to(tp.double().div_(rows_at(ground_truth.view(-1), owner)), interpolation)
    first_weight = offsets(sizes)[:-1].view_as(ground_truth).int()

    def integrate(curves: Curves) -> Tensor:
        reached = rows_at(weights, curves.spread(first_weight).add_(curves.tp))
        before = pad(reached, (1, 0)).index_fill_(0, curves.starts, 0)[:-1]
        area = curves.total(reached.sub_(before).mul_(_heights(curves, interpolation)))
        if interpolation.triangle:
            area += _triangle(curves, ground_truth, interpolation)
        return area.div_(_full_weight(interpolation))

    return integrate


def _linear_mean(ground_truth: Tensor, interpolation: Interpolation) -> Callable[[Curves], Tensor]:
    floor, objects = interpolation.floor, ground_truth.double()[..., None]
    points = constant([point for point in interpolation.points if point > floor], torch.float64, objects.device)
    return lambda curves: (linear_precision(curves, points, objects) - floor).clamp_(min=0).mean(-1) / (1 - floor)


def _weight_up_to(recall: Tensor, interpolation: Interpolation) -> Tensor:
    """The total weight of a curve's true positives, up to the one that reaches `recall`."""
    if interpolation.kind in ("area", "trapezoid"):
        return recall
    points = constant(sorted(interpolation.points), torch.float64, recall.device)
    if interpolation.kind == "sampled":
        return torch.bucketize(recall, points, right=True).double() * (recall > 0)
    return (torch.bucketize(recall, points).double() - 0.5).clamp_(min=0)


def _full_weight(interpolation: Interpolation) -> int:
    return {"sampled": len(interpolation.points), "yolo": len(interpolation.points) - 1}.get(interpolation.kind, 1)


def _heights(curves: Curves, interpolation: Interpolation) -> Tensor:
    if interpolation.kind != "trapezoid":
        return curves.envelope()
    previous = ((curves.tp - 1).double() / (curves.positives - 1)).nan_to_num_(1.0)
    return (previous + curves.precision()) / 2


def _triangle(curves: Curves, ground_truth: Tensor, interpolation: Interpolation) -> Tensor:
    """`[T, A, K]`: the weight under the straight line from each curve's last point to (1, 0)."""
    found = curves.found.double()
    recall, points = found / ground_truth, found.new_tensor(interpolation.points)
    remaining = pad((1 - points).flip(0).cumsum(0).flip(0), (0, 1))[torch.bucketize(recall, points)]
    return (found / curves.kept * remaining / (1 - recall)).nan_to_num_(0.0)


def _found_under_limits(ordering: Ordering) -> Tensor:
    """`[limits - 1, T, K]`: true positives over all sizes, under each of `max_detections` but the last."""
    lanes, max_detections = ordering.lanes, ordering.lanes.protocol.max_detections[:-1]
    if not max_detections:
        return ordering.classes.new_empty(0, lanes.thresholds, ordering.classes.shape[0])
    position = rows_at(ordering.records.detections.position, rows_at(ordering.order, ordering.place))
    words = lanes.words_of(range(lanes.thresholds))
    tp = torch.cat([spread_bits(ordering.matches.tp[:, word].int(), bits) for word, bits in words])
    class_starts = torch.searchsorted(ordering.place, ordering.class_starts)
    counted = tp & (position < constant(max_detections, position.dtype, lanes.device)[:, None, None])
    bounds = in_each_row(class_starts, len(max_detections) * lanes.thresholds, position.shape[0])
    return count_before(counted.view(-1), bounds.view(-1)).view(*counted.shape[:2], -1).diff()
