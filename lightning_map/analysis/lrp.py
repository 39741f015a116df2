"""Optimal LRP (localization, recall, precision) error, of Oksuz et al."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.analysis.confidence import Sweep
from lightning_map.ops import offsets, rows_at


def optimal_lrp(sweep: Sweep, ious: Tensor, threshold: float) -> Tensor:
    """`[5, K]` float64: each class's least LRP, and at that cut its three parts and the confidence.

    `ious` `[TP]` are in the sweep's order. A false positive never lowers LRP, so only cuts at true positives are tried.
    """
    rows, ground_truth = sweep.tp_rows, sweep.ground_truth.double()
    class_index = rows_at(sweep.class_index, rows).long()
    tp, kept, score = (rows_at(values, rows).double() for values in (sweep.tp, sweep.kept, sweep.score))
    cut = torch.arange(rows.shape[0], device=rows.device)
    running = offsets(1 - ious.double())
    looseness = running[1:] - rows_at(running, cut + 1 - tp.long())
    objects = rows_at(ground_truth, class_index)
    fp, fn = kept - tp, objects - tp
    error = (looseness / max(1 - threshold, 1e-10) + fp + fn) / (kept + fn)

    least = torch.full_like(ground_truth, torch.inf).scatter_reduce_(0, class_index, error, "amin")
    # A class without a true positive reads one column past the cuts.
    none = rows.shape[0]
    candidates = cut.masked_fill(error != rows_at(least, class_index), none)
    best = torch.full_like(sweep.ground_truth, none).scatter_reduce_(0, class_index, candidates, "amin")
    values = pad(torch.stack([error, looseness / tp, fp / kept, fn / objects, score]), (0, 1), value=torch.nan)
    values[0, -1] = values[3, -1] = 1
    return values.index_select(1, best).masked_fill_(ground_truth == 0, torch.nan)
