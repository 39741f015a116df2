"""The named values of an evaluation, and the dict that torchmetrics users expect."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_map.analysis.confidence import Sweep
from lightning_map.analysis.detection_score import average_errors, detection_scores
from lightning_map.engine.average_precision import Scores, score, score_records
from lightning_map.engine.ordering import Ordering
from lightning_map.engine.overlaps import Matrices
from lightning_map.engine.pipeline import Evaluation
from lightning_map.engine.records import Records, TruePositiveErrors
from lightning_map.engine.sampling import sample
from lightning_map.ops import constant, moved, read_tensors
from lightning_map.protocols import Protocol
from lightning_map.settings import FREQUENCIES, Scoring, Settings


class Scored(NamedTuple):
    #: `[K]` labels, ascending.
    classes: Tensor
    scores: Scores
    #: `[E, K]`: the average of each of the protocol's errors, if it has any.
    errors: Tensor | None = None


def scalars_of(scored: Scored, protocol: Protocol, scoring: Scoring) -> dict[str, Tensor]:
    """The float64 scalars under their keys; NaN where undefined."""
    classes, scores, errors = scored
    precision = scores.average_precision
    by_area, by_threshold = precision.nanmean((0, 2)).unbind(), precision[:, 0].nanmean(1)
    recall_by_area = scores.recall.nanmean((0, 2)).unbind()
    sizes = [area.name for area in protocol.area_ranges[1:]]

    result = {"map": by_area[0]}
    if errors is not None:
        result |= detection_scores(by_area[0], errors, protocol)
    for percent, index in protocol.named_indices.items():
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


class Summary:
    """What `compute` reports. It is put together on the host, where its many small ops cost no launches."""

    def __init__(self, evaluation: Evaluation, settings: Settings) -> None:
        self._evaluation, self._settings = evaluation, settings
        scoring, tables = evaluation.scoring, evaluation.limited
        self._by_class = {
            name: _scored(tables.by_class[name], rules, tables.errors.get(name))
            for name, rules in scoring.protocols.items()
        }
        self._headline = {name: _scored(records, scoring.protocols[name]) for name, records in tables.pooled.items()}
        self._headline = self._headline or self._by_class
        #: By IoU type, float64 on the CPU.
        self.scalars = {
            name: scalars_of(scored, scoring.protocols[name], scoring) for name, scored in self._headline.items()
        }

    def result(self, device: torch.device) -> dict[str, Any]:
        """float32 tensors with -1 where undefined. Without `class_metrics`, the per-class keys hold one placeholder."""
        scoring = self._evaluation.scoring
        result: dict[str, Any] = {}

        def published(values: Tensor) -> Tensor:
            return moved(values.nan_to_num(-1.0).float(), device)

        for iou_type, protocol in scoring.protocols.items():
            scalars, (classes, scores, _) = self.scalars[iou_type], self._by_class[iou_type]
            part: dict[str, Any] = dict(zip(scalars, published(torch.stack(list(scalars.values()))), strict=True))
            if self._settings.extended_summary:
                part |= self._extended(iou_type, device)
            per_class = scores.recall.new_full((2, 1), torch.nan)
            if self._settings.class_metrics:
                per_class = torch.stack([scores.average_precision[:, 0], scores.recall[:, 0]]).mean(1)
            part["map_per_class"], part[f"{recall_key(protocol)}_per_class"] = published(per_class)
            result |= {scoring.key_prefix(iou_type) + key: value for key, value in part.items()}
        narrow = classes.int()
        return result | {"classes": moved(narrow if torch.equal(narrow.long(), classes) else classes.clone(), device)}

    def _extended(self, iou_type: str, device: torch.device) -> dict[str, Any]:
        tables, protocol = self._evaluation.limited, self._evaluation.scoring.protocols[iou_type]
        images, labels = len(self._evaluation.image_ids), self._headline[iou_type].classes.tolist()
        arrays = _arrays(Ordering.of(tables.headline[iou_type], protocol))
        ious = Matrices(tables.overlaps[iou_type], images, labels, device)
        return {"ious": ious} | {key: moved(array, device) for key, array in arrays.items()}


def _scored(records: Records, protocol: Protocol, errors: TruePositiveErrors | None = None) -> Scored:
    """On the CPU."""
    if errors is None:
        classes, scores = score_records(records, protocol)
        classes, *columns = read_tensors(classes, *vars(scores).values())
        return Scored(classes, Scores(*columns))
    ordering = Ordering.of(records, protocol)
    averages = average_errors(ordering, Sweep(ordering, protocol.main_index), errors)
    classes, averages, *columns = read_tensors(ordering.classes, averages, *vars(score(ordering)).values())
    return Scored(classes, Scores(*columns), averages)


def _arrays(ordering: Ordering) -> dict[str, Tensor]:
    """pycocotools' float64 `precision` and `scores` `[T, R, K, A, M]`, and `recall` `[T, K, A, M]`."""
    lanes, protocol = ordering.lanes, ordering.lanes.protocol
    by_limit = [
        Ordering.of(ordering.records.limited(limit, lanes), protocol) for limit in protocol.max_detections[:-1]
    ] + [ordering]
    sampled = zip(*(sample(limited, range(lanes.thresholds)) for limited in by_limit), strict=True)
    precision, scores = (_side_by_side(part.transpose(1, 3) for part in parts) for parts in sampled)
    recall = _side_by_side(score(limited).recall.transpose(1, 2) for limited in by_limit)
    return {"precision": precision, "recall": recall, "scores": scores}


def _side_by_side(arrays: Iterable[Tensor]) -> Tensor:
    """Along a new last axis, with -1 where undefined."""
    return torch.stack([array.nan_to_num(-1, math.inf, -math.inf) for array in arrays], -1).contiguous()
