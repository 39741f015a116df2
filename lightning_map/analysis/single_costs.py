"""What each error costs by itself: the gain in mAP if it alone had the fix of its type.

AP is here the mean over a class's objects of the precision at which each is found. Without interpolation, every gain
is a difference of running sums, and no error is hidden by the envelope.
"""

import torch
from torch import Tensor

from lightning_map.analysis.errors import GroundTruthVerdicts, Verdicts
from lightning_map.ops import distinct_labels, offsets, order_by_descending, unpermute


def single_costs(verdicts: Verdicts, repairs: Verdicts, ground_truth: GroundTruthVerdicts) -> tuple[Tensor, Tensor]:
    """`[N]` and `[G]` float64, which mean something for the errors and the missed. Rows are in image order."""
    classes = distinct_labels(verdicts.label, ground_truth.label)
    own, into, true = (
        torch.searchsorted(classes, labels) for labels in (verdicts.label, repairs.label, ground_truth.label)
    )
    objects = true[ground_truth.counted].bincount(minlength=len(classes)).double()
    scored_classes = max(int(objects.count_nonzero()), 1)
    weight = (1 / (objects * scored_classes)).nan_to_num(posinf=0)

    # One key sorts the detections by class and score, and finds where one would stand in another class.
    span = len(verdicts)
    place = unpermute(torch.arange(span, device=own.device), order_by_descending(verdicts.score).long())
    keys = own * span + place
    listed, hits = keys[verdicts.counted].sort().values, keys[verdicts.counted & verdicts.is_tp].sort().values
    class_keys = torch.arange(len(classes) + 1, device=own.device) * span
    first_listed, first_hit = torch.searchsorted(listed, class_keys), torch.searchsorted(hits, class_keys)

    def counts_before(keys: Tensor, of_class: Tensor) -> tuple[Tensor, Tensor]:
        found, kept = torch.searchsorted(hits, keys), torch.searchsorted(listed, keys)
        return (found - first_hit[of_class]).double(), (kept - first_listed[of_class]).double()

    def sum_after(values: Tensor, keys: Tensor, of_class: Tensor) -> Tensor:
        sums = offsets(values)
        return sums[first_hit[of_class + 1]] - sums[torch.searchsorted(hits, keys)]

    found, kept = (count + 1 for count in counts_before(hits, hits // max(span, 1)))
    precision = found / kept
    costs = sum_after(found / (kept - 1).clamp(min=1) - precision, keys, own) * weight[own] * verdicts.counted

    # A repair deletes the error as above, and adds a true positive at its place, in its own class or in another.
    rows = verdicts.repairable
    new_keys = into * span + place[rows]
    stays = (into == own[rows]) & verdicts.counted[rows]
    found_before, kept_before = counts_before(new_keys, into)
    replaced, added = (sum_after((found + 1) / (kept + more) - precision, new_keys, into) for more in (0, 1))
    gain = ((found_before + 1) / (kept_before + 1) + torch.where(stays, replaced, added)) * weight[into]
    costs[rows] = gain + costs[rows] * ~stays

    # Deleting a class's only object takes the class out of the mean, unless it has false positives.
    average_precision = offsets(precision)[first_hit].diff() / objects.clamp(min=1)
    leaving = average_precision.sum() / scored_classes / max(scored_classes - 1, 1) * (first_listed.diff() == 0)
    return costs, torch.where(objects > 1, average_precision / (objects - 1) / scored_classes, leaving)[true]
