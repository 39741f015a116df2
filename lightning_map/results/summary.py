"""The named figures of an evaluation, and the dict that torchmetrics users expect."""

from typing import Any

import torch
from torch import Tensor

from lightning_map.engine.average_precision import Scores, sample, score
from lightning_map.engine.labels import distinct_labels
from lightning_map.engine.ranking import Ranking
from lightning_map.evaluation import Evaluation
from lightning_map.protocols import Protocol
from lightning_map.settings import FREQUENCIES, Settings


def figures(scores: Scores, classes: Tensor, protocol: Protocol, settings: Settings) -> dict[str, Tensor]:
    """The float64 scalars under their keys; NaN where undefined."""
    precision = scores.average_precision
    by_area, by_threshold = precision.nanmean((0, 2)).unbind(), precision[:, 0].nanmean(1)
    recall_by_area = scores.recall.nanmean((0, 2)).unbind()
    sizes = [area.name for area in protocol.area_ranges[1:]]

    result = {"map": by_area[0]}
    for percent in (50, 75):
        index = protocol.threshold_index(percent / 100)
        result[f"map_{percent}"] = precision.new_full((), torch.nan) if index is None else by_threshold[index]
    result |= {f"map_{size}": value for size, value in zip(sizes, by_area[1:], strict=True)}
    if protocol.federated or settings.class_frequencies is not None:
        known = settings.frequencies if settings.average == "macro" else {}
        frequencies = [known.get(label) for label in classes.tolist()]
        for code, name in FREQUENCIES.items():
            members = classes.new_tensor([frequency == code for frequency in frequencies], dtype=torch.bool)
            result[f"map_{name}"] = precision[:, 0].masked_fill(~members, torch.nan).nanmean()
    capped = scores.capped_recall.nanmean((1, 2)).unbind()
    result |= {f"mar_{cap}": value for cap, value in zip(protocol.caps[:-1], capped, strict=True)}
    result[recall_key(protocol)] = recall_by_area[0]
    return result | {f"mar_{size}": value for size, value in zip(sizes, recall_by_area[1:], strict=True)}


def recall_key(protocol: Protocol) -> str:
    return f"mar_{protocol.caps[-1]}" if protocol.caps else "mar"


def summarise(evaluation: Evaluation, device: torch.device) -> dict[str, Any]:
    """The result of `compute`: float32 tensors on `device`, with -1 where undefined."""
    settings = evaluation.settings

    def published(values: Tensor) -> Tensor:
        return values.nan_to_num(-1.0).float().to(device)

    result: dict[str, Any] = {}
    for iou_type, protocol in settings.rules.items():
        records, by_class = evaluation.headline[iou_type], evaluation.by_class[iou_type]
        with torch.inference_mode():  # it makes every op cheaper, but users get ordinary tensors
            ranking = Ranking.of(records, protocol)
            scores = score(ranking)
            scalars = figures(scores, ranking.classes, protocol, settings)
        part: dict[str, Any] = dict(zip(scalars, published(torch.stack(list(scalars.values()))), strict=True))
        if settings.extended_summary:
            images = evaluation.image_ids.shape[0]
            part["ious"] = evaluation.overlaps[iou_type].matrices(images, ranking.classes.tolist(), device)
            arrays = _arrays(ranking)
            part |= {key: array if device.type == "mps" else array.to(device) for key, array in arrays.items()}

        per_class = scores.recall.new_full((2,), torch.nan)
        if settings.class_metrics:
            scores = scores if by_class is records else score(Ranking.of(by_class, protocol))
            per_class = torch.stack([scores.average_precision[:, 0], scores.recall[:, 0]]).mean(1)
        part["map_per_class"], part[f"{recall_key(protocol)}_per_class"] = published(per_class)
        result |= {settings.key_prefix(iou_type) + key: value for key, value in part.items()}

    classes = (
        ranking.classes if by_class is records else distinct_labels(by_class.detections.label, by_class.truths.label)
    )
    result["classes"] = (classes.int() if torch.equal(classes.int().long(), classes) else classes).to(device, copy=True)
    return result


def _arrays(ranking: Ranking) -> dict[str, Tensor]:
    """pycocotools' float64 `precision` and `scores` `[T, R, K, A, M]`, and `recall` `[T, K, A, M]`."""
    lanes, protocol = ranking.lanes, ranking.lanes.protocol
    by_cap = [Ranking.of(ranking.records.capped(cap, lanes), protocol) for cap in protocol.caps[:-1]] + [ranking]
    sampled = zip(*(sample(capped, range(lanes.thresholds)) for capped in by_cap), strict=True)
    precision, scores = (torch.stack(arrays, -1).transpose(1, 3) for arrays in sampled)
    recall = torch.stack([score(capped).recall for capped in by_cap], -1).transpose(1, 2)
    arrays = {"precision": precision, "recall": recall, "scores": scores}
    return {key: array.masked_fill(array.isnan(), -1).contiguous() for key, array in arrays.items()}
