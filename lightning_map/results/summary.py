"""The named figures of an evaluation, and the dict that torchmetrics users expect."""

from typing import Any

import torch
from torch import Tensor

from lightning_map.engine.average_precision import Scores, sample, score, score_records
from lightning_map.engine.ordering import Ordering
from lightning_map.engine.overlaps import Matrices
from lightning_map.engine.pipeline import Evaluation
from lightning_map.ops import constant, distinct_labels, moved
from lightning_map.protocols import Protocol
from lightning_map.settings import FREQUENCIES, Scoring, Settings


def scalars_of(scores: Scores, classes: Tensor, protocol: Protocol, scoring: Scoring) -> dict[str, Tensor]:
    """The float64 scalars under their keys; NaN where undefined."""
    precision = scores.average_precision
    by_area, by_threshold = precision.nanmean((0, 2)).unbind(), precision[:, 0].nanmean(1)
    recall_by_area = scores.recall.nanmean((0, 2)).unbind()
    sizes = [area.name for area in protocol.area_ranges[1:]]

    result = {"map": by_area[0]}
    for percent in (50, 75):
        index = protocol.iou_index(percent / 100)
        result[f"map_{percent}"] = precision.new_full((), torch.nan) if index is None else by_threshold[index]
    result |= {f"map_{size}": value for size, value in zip(sizes, by_area[1:], strict=True)}
    if scoring.class_frequencies is not None:
        known = scoring.class_frequencies if scoring.average == "macro" else {}
        frequencies = [known.get(label) for label in classes.tolist()]
        for code, name in FREQUENCIES.items():
            members = constant([frequency == code for frequency in frequencies], torch.bool, classes.device)
            result[f"map_{name}"] = precision[:, 0].masked_fill(~members, torch.nan).nanmean()
    limited = scores.limited_recall.nanmean((1, 2)).unbind()
    result |= {f"mar_{limit}": value for limit, value in zip(protocol.max_detections[:-1], limited, strict=True)}
    result[recall_key(protocol)] = recall_by_area[0]
    return result | {f"mar_{size}": value for size, value in zip(sizes, recall_by_area[1:], strict=True)}


def recall_key(protocol: Protocol) -> str:
    return f"mar_{protocol.max_detections[-1]}" if protocol.max_detections else "mar"


def summarise(evaluation: Evaluation, settings: Settings, device: torch.device) -> dict[str, Any]:
    """The result of `compute`: float32 tensors on `device`, with -1 where undefined.

    Without `class_metrics`, the per-class keys hold a `[1]` placeholder.
    """
    scoring, tables = evaluation.scoring, evaluation.tables

    def published(values: Tensor) -> Tensor:
        return values.nan_to_num(-1.0).float().to(device)

    result: dict[str, Any] = {}
    for iou_type, protocol in scoring.protocols.items():
        records, by_class = tables.headline[iou_type], tables.by_class[iou_type]
        classes, scores = score_records(records, protocol)
        scalars = scalars_of(scores, classes, protocol, scoring)
        part: dict[str, Any] = dict(zip(scalars, published(torch.stack(list(scalars.values()))), strict=True))
        if settings.extended_summary:
            images = evaluation.image_ids.shape[0]
            part["ious"] = Matrices(tables.overlaps[iou_type], images, classes.tolist(), device)
            arrays = _arrays(Ordering.of(records, protocol))
            part |= {key: moved(array, device) for key, array in arrays.items()}

        per_class = scores.recall.new_full((2, 1), torch.nan)
        if settings.class_metrics:
            scores = scores if by_class is records else score_records(by_class, protocol)[1]
            per_class = torch.stack([scores.average_precision[:, 0], scores.recall[:, 0]]).mean(1)
        part["map_per_class"], part[f"{recall_key(protocol)}_per_class"] = published(per_class)
        result |= {scoring.key_prefix(iou_type) + key: value for key, value in part.items()}

    if by_class is not records:
        classes = distinct_labels(by_class.detections.label, by_class.ground_truth.label)
    result["classes"] = (classes.int() if torch.equal(classes.int().long(), classes) else classes).to(device, copy=True)
    return result


def _arrays(ordering: Ordering) -> dict[str, Tensor]:
    """pycocotools' float64 `precision` and `scores` `[T, R, K, A, M]`, and `recall` `[T, K, A, M]`."""
    lanes, protocol = ordering.lanes, ordering.lanes.protocol
    by_limit = [
        Ordering.of(ordering.records.limited(limit, lanes), protocol) for limit in protocol.max_detections[:-1]
    ] + [ordering]
    sampled = zip(*(sample(limited, range(lanes.thresholds)) for limited in by_limit), strict=True)
    precision, scores = (torch.stack(arrays, -1).transpose(1, 3) for arrays in sampled)
    recall = torch.stack([score(limited).recall for limited in by_limit], -1).transpose(1, 2)
    arrays = {"precision": precision, "recall": recall, "scores": scores}
    return {key: array.masked_fill(array.isnan(), -1).contiguous() for key, array in arrays.items()}
