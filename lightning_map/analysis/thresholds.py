"""What each confidence threshold gives, where one threshold serves all the classes that are asked about."""

import torch
from torch import Tensor

from lightning_map.analysis.confidence import Sweep
from lightning_map.ops import count_before, indices_of, order_by_descending, rows_at, run_starts


def useful_thresholds(sweep: Sweep, class_index: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Float64 `[n]` each: the descending scores of true positives, and the true and false positives that reach each.

    Any other threshold keeps more false positives than one of these, and finds no more.
    """
    rows = slice(None) if class_index is None else slice(*sweep.starts[class_index : class_index + 2].tolist())
    order = order_by_descending(sweep.score[rows])
    score, is_tp = rows_at(sweep.score[rows], order), rows_at(sweep.is_tp[rows], order)
    found = rows_at(score, indices_of(is_tp))
    confidence = rows_at(found, indices_of(run_starts(found)))
    kept = torch.searchsorted(-score, -confidence, right=True)
    tp = count_before(is_tp, kept)
    return confidence.double(), tp.double(), (kept - tp).double()
