"""Read curves at fixed recalls."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.engine.curves import Curves, PlacedCurves, read_curves
from lightning_map.engine.ordering import Ordering
from lightning_map.inputs.instances import shown_scores
from lightning_map.ops import constant, rows_at


def sample(ordering: Ordering, thresholds: range) -> tuple[Tensor, Tensor]:
    """The precision, and the score that reaches it, at each recall point and the given thresholds: `[T, A, K, R]` each.

    Both are 0 at a recall that is never reached, and NaN for a class without ground truth.
    """
    ground_truth, interpolation = ordering.gt_counts.double()[..., None], ordering.lanes.protocol.interpolation
    points = constant(interpolation.points, torch.float64, ground_truth.device)
    within = true_positives_within(points, ground_truth)
    needed = (within + (within / ground_truth < points)).long().clamp_(min=1)

    scores = pad(shown_scores(rows_at(ordering.records.detections.score, ordering.order)).double(), (0, 1))
    # Recall 0 is reached at a class's first detection, whatever became of it.
    top_scores = rows_at(scores, ordering.class_starts[:-1]).masked_fill_(ordering.class_starts.diff() == 0, 0)

    def at_points(curves: PlacedCurves) -> tuple[Tensor, Tensor]:
        point = needed + curves.starts[:-1].view(*curves.found.shape, 1)
        point.masked_fill_(needed > curves.found[..., None], 0)
        confidence = torch.where(points == 0, top_scores[:, None], pad(rows_at(scores, curves.places()), (1, 0))[point])
        if interpolation.kind == "linear":
            return linear_precision(curves, points, ground_truth), confidence
        return pad(curves.envelope(), (1, 0))[point], confidence

    precisions, confidences = zip(*read_curves(ordering, thresholds, at_points), strict=True)
    undefined = ground_truth == 0
    precision, confidence = (torch.cat(part).masked_fill_(undefined, torch.nan) for part in (precisions, confidences))
    return precision, confidence


def true_positives_within(points: Tensor, ground_truth: Tensor) -> Tensor:
    """`[..., R]` float64: the most of `ground_truth` `[..., 1]` whose recall, as float64 rounds it, is within each of
    the `points` `[R]`.
    """
    most = (points * ground_truth).floor()
    most += ((most + 1) / ground_truth <= points).double()
    return most.sub_((most / ground_truth > points).double())


def linear_precision(curves: Curves, points: Tensor, ground_truth: Tensor) -> Tensor:
    """`[T, A, K, R]`: the raw curves at the recalls `points` `[R]`, for `ground_truth` `[A, K, 1]` objects."""
    tp, found = true_positives_within(points, ground_truth), curves.found[..., None]
    following = (curves.starts[:-1].view_as(found) + tp.long()).clamp_(max=curves.tp.shape[0])
    positives = torch.where(tp < found, pad(curves.positives, (0, 1))[following], curves.kept[..., None] + 1)
    # A curve that starts with a true positive is flat before it.
    before = torch.where(positives > 1, tp / (positives - 1), (found > 0).double())
    return along_step(before, (tp + 1) / positives, points, tp, found, ground_truth)


def along_step(before: Tensor, after: Tensor, points: Tensor, tp: Tensor, found: Tensor, objects: Tensor) -> Tensor:
    """A value at each of the recall `points`, which lie from `tp` of the `objects` to one more; 0 past all `found`.

    It runs straight from what it is just `before` that next true positive to what it is `after`, and rounds as
    `numpy.interp` does.
    """
    start, end = tp / objects, (tp + 1) / objects
    values = (after - before) / (end - start) * (points - start) + before
    return values.masked_fill_(~(points <= found / objects), 0)
