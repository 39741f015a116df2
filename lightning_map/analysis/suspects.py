"""Which annotations are likely to be wrong: those that a detection, their *witness*, contradicts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.analysis.errors import Aims, GroundTruthVerdicts, Verdicts, best_pairs
from lightning_map.engine.assignment import Assignment
from lightning_map.engine.pairs import Edges
from lightning_map.ops import indices_of, is_among, mask_of, order_by, pair_keys, rows_at
from lightning_map.protocols import Protocol

SUSPECT_TYPES = ("wrong_class", "misplaced", "missing")
_WRONG_CLASS, _MISPLACED, _MISSING = range(3)
# A witness with this score makes a label that nothing supports as likely to have the wrong class as not.
# It is lower if the model sees nothing of the label's class anywhere in the image.
_EVEN_SCORE, _EVEN_SCORE_IF_UNSEEN = 0.03, 0.0003
# How much more a detection that agrees with a label weighs than one that names another class.
_SUPPORT_WEIGHT = 30
# Below this score, a detection is no sign of a missing or a misplaced annotation.
_LEAST_SCORE = 0.1


@dataclass(frozen=True)
class Suspects(Aims):
    """A witness and the ground truth that it contradicts; `gt` means nothing where that is missing."""

    #: An index into `SUSPECT_TYPES`.
    kind: Tensor
    #: From 0 to 1.
    suspicion: Tensor


def find_suspects(
    pooled: Assignment, pairs: Edges, verdicts: Verdicts, ground_truth: GroundTruthVerdicts, protocol: Protocol
) -> tuple[Suspects, Tensor]:
    """At most one suspect for each ground truth and each detection, and `[N]` which detections are witnesses."""
    threshold, objects = protocol.least_overlaps[0], len(ground_truth)
    is_false = verdicts.counted & ~verdicts.is_tp
    is_sure = verdicts.score >= _LEAST_SCORE
    of_false, of_sure = (rows_at(rows_at(flags, pooled.groups.detection), pairs.row) for flags in (is_false, is_sure))
    pairs = pairs.filter(of_false & (of_sure | (pairs.overlap >= threshold)))
    detection = rows_at(pooled.groups.detection, pairs.row)
    same = rows_at(verdicts.label, detection) == rows_at(ground_truth.label, pairs.gt)
    score = rows_at(verdicts.score, detection).float().clamp(0, 1)
    support = rows_at(ground_truth.found_at, pairs.gt).float().nan_to_num(0).clamp(0, 1)
    is_close = pairs.overlap >= threshold
    # A distance becomes something like an IoU: 1 on the spot, and a half at the threshold.
    fit = (threshold / (threshold + pairs.overlap) if protocol.by_distance else pairs.overlap).float().nan_to_num(1)

    # A second box on an object that is found already says nothing about its neighbours.
    spare = mask_of(rows_at(detection, indices_of(same & is_close)), len(verdicts))
    against = score * fit * fit
    even = torch.where(rows_at(_is_class_seen(pooled), pairs.gt), _EVEN_SCORE, _EVEN_SCORE_IF_UNSEEN)
    wrong_class = against / (against + _SUPPORT_WEIGHT * support + even) * (~same & is_close)
    misplaced = (score - support) * (same & ~is_close)
    suspicion = torch.maximum(wrong_class, misplaced).masked_fill_(rows_at(spare, detection), 0)

    # Each ground truth keeps its best witness, and then each witness its best ground truth.
    row = torch.arange(len(pairs), dtype=torch.int32, device=score.device)
    claims, chosen = replace(pairs, gt=row, overlap=suspicion), indices_of(suspicion > 0)
    for owner, count in ((pairs.gt.long(), objects), (detection, len(verdicts))):
        best, claim = best_pairs(claims, owner, chosen, count)
        chosen = rows_at(claim, indices_of(best > 0))
    witness = rows_at(detection, chosen)

    nearest = score.new_zeros(len(verdicts)).scatter_reduce_(0, detection, fit, "amax")
    explained = spare | mask_of(witness, len(verdicts)) | (nearest >= 0.5)
    alone = indices_of(is_false & ~explained & is_sure)
    missing = rows_at(verdicts.score, alone).float().clamp(0, 1) * (1 - rows_at(nearest, alone))

    witness, without = torch.cat([witness, alone]), (0, len(alone))
    order = order_by(witness, len(verdicts))
    gt, overlap, kind = (
        rows_at(pad(rows_at(column, chosen), without, value=filler), order)
        for column, filler in ((pairs.gt, 0), (pairs.overlap, 0), (same.to(torch.uint8) * _MISPLACED, _MISSING))
    )
    aims = Aims.between(pooled.instances, rows_at(witness, order), gt, overlap)
    suspicion = rows_at(torch.cat([rows_at(suspicion, chosen), missing]), order)
    return Suspects(aims.image, aims.detection, aims.gt, aims.overlap, kind, suspicion), mask_of(witness, len(verdicts))


def _is_class_seen(pooled: Assignment) -> Tensor:
    """`[G]`: whether any detection in its image has each ground truth's class."""
    instances = pooled.instances
    sides = [(objects.image, objects.label) for objects in (instances.detections, instances.ground_truth)]
    bound, (found, true) = pair_keys(sides, instances.image_count)
    return is_among(true, [found], bound)
