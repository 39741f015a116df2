"""nuScenes' average errors of the true positives, and the detection score (NDS) that joins them with mAP."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.analysis.confidence import Sweep
from lightning_map.engine.ordering import Ordering
from lightning_map.engine.records import TruePositiveErrors
from lightning_map.engine.sampling import along_step, true_positives_within
from lightning_map.ops import constant
from lightning_map.protocols import INTERPOLATIONS, Protocol

_MAP_WEIGHT = 5
_RECALLS = INTERPOLATIONS["nuscenes"]


def average_errors(ordering: Ordering, sweep: Sweep, errors: TruePositiveErrors) -> Tensor:
    """`[E, K]`: each of the protocol's errors for each class, from the sweep at its main threshold.

    At each recall past the first tenth, an error is its mean over the true positives up to there. Those means are
    averaged in turn. It is 1 where no such recall is reached, and NaN where it does not apply.
    """
    points = constant(_RECALLS.points, torch.float64, sweep.score.device)
    bounds = torch.searchsorted(sweep.tp_rows, sweep.starts)
    found = bounds.diff()[:, None]
    # `[K, H]`: each class's true positives, and then a spare one that has no score and no errors.
    column = torch.arange(int(pad(found[:, 0], (0, 1)).max()) + 1, device=points.device)
    hit = (bounds[:-1, None] + column).masked_fill_(column >= found, len(errors))
    row = pad(sweep.tp_rows, (0, 1), value=len(sweep.score))[hit]
    scores = pad(sweep.score.double().nan_to_num(), (0, 1), value=-math.inf)
    means = _running_means(pad(sweep.in_order(errors.values).T, (0, 1), value=math.nan)[:, hit])

    cuts = _scores_at_recalls(sweep, scores, row, found, points)
    is_reached = (cuts != 0).flip(1).cumsum(1).flip(1) > 0  # up to the last score that is not 0
    is_counted = is_reached & (points > _RECALLS.floor) & (found > 0)
    averages = _at_scores(means, scores[row], found, cuts).masked_fill_(~is_counted, math.nan).nanmean(2)
    return averages.nan_to_num_(1.0, math.inf).where(_applies(ordering), math.nan)


def detection_scores(mean_ap: Tensor, errors: Tensor, protocol: Protocol) -> dict[str, Tensor]:
    """`nds`, and the mean over classes of each of the `errors` `[E, K]`."""
    means = errors.nanmean(1)
    score = (_MAP_WEIGHT * mean_ap + (1 - means).clamp(min=0).sum()) / (_MAP_WEIGHT + len(means))
    return {"nds": score} | {f"m{error.name}": mean for error, mean in zip(protocol.errors, means, strict=True)}


def _applies(ordering: Ordering) -> Tensor:
    """`[E, K]`: which class has which error. None has any unless the preferred threshold is evaluated."""
    protocol, labels = ordering.lanes.protocol, ordering.classes.tolist()
    names = dict(zip(protocol.labels, protocol.classes, strict=True))
    applies = [[names.get(label) not in error.undefined_for for label in labels] for error in protocol.errors]
    is_evaluated = protocol.preferred_index is not None
    return constant(applies, torch.bool, ordering.lanes.device) & ordering.has_ap(ordering.gt_counts)[0] & is_evaluated


def _scores_at_recalls(sweep: Sweep, scores: Tensor, row: Tensor, found: Tensor, points: Tensor) -> Tensor:
    """`[K, R]`, read as precision is. The `found` `[K, 1]` true positives are at `row` `[K, H]` of `scores`."""
    objects = sweep.ground_truth.double()[:, None]
    tp = true_positives_within(points, objects)
    following = torch.where(tp < found, row.gather(1, tp.long().minimum(found)), sweep.starts[1:, None])
    before = scores[(following - 1).maximum(sweep.starts[:-1, None])]
    return along_step(before, torch.where(tp < found, scores[following], before), points, tp, found, objects)


def _running_means(errors: Tensor) -> Tensor:
    """Along the last axis, skipping NaN: 0 before the first number, and 1 throughout where there is none."""
    counts = (~errors.isnan()).cumsum(-1)
    means = errors.nan_to_num(0.0, math.inf).cumsum(-1) / counts.clamp(min=1)
    return means.masked_fill_(counts[..., -1:] == 0, 1)


def _at_scores(values: Tensor, scores: Tensor, found: Tensor, cuts: Tensor) -> Tensor:
    """`[E, K, R]`: `values` `[E, K, H]` at the `cuts` `[K, R]`, straight between the descending `scores` `[K, H]`."""
    lower = torch.searchsorted(-scores, -cuts)
    ends = lower.minimum(found - 1).clamp_(min=0), (lower - 1).clamp_(min=0)
    low, high = (scores.gather(1, end) for end in ends)
    at_low, at_high = (values.gather(2, end.expand(len(values), -1, -1)) for end in ends)
    return torch.where(high > low, (at_high - at_low) / (high - low) * (cuts - low) + at_low, at_low)
