"""A maximum number of detections for each class over all images, as in LVIS's fixed AP.

It can be applied only once all ranks' records are together. That is soon enough, as a match never depends on a
detection that ranks lower.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.engine.records import Records
from lightning_map.ops import count_each, indices_of, number_labels, order_by_descending, rows_at, run_positions
from lightning_map.protocols import Protocol


def positions_in_class(labels: Tensor, scores: Tensor, protocol: Protocol) -> Tensor:
    """`[N]` int32: how many of its class rank before each detection; 0 in a class that reaches no maximum."""
    classes, (number,) = number_labels(labels)
    crowded = indices_of(rows_at(count_each(number, len(classes)) > protocol.max_detections[0], number))
    order = order_by_descending(
        rows_at(scores, crowded), rows_at(number, crowded), len(classes), crowded, protocol.equal_scores == "last"
    )
    return torch.zeros_like(labels, dtype=torch.int32).scatter_(0, order, run_positions(rows_at(number, order)))


def within_class_limit(records: Records, protocol: Protocol) -> tuple[Records, Tensor]:
    """The records with all beyond the maximum ignored, and which of the `TruePositives` `[TP]` stay."""
    found, lanes, limit = records.detections, Lanes(protocol, records.device), protocol.max_detections[-1]
    position = positions_in_class(found.label, found.score, protocol)
    is_tp, _ = records.outcomes(lanes, protocol.main_index)
    limited = replace(records, detections=replace(found, position=position)).limited(limit, lanes)
    return limited, rows_at(position, indices_of(is_tp)) < limit
