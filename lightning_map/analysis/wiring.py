"""Name the wiring mistake behind a wrong mAP: labels that are shifted, or boxes in another format, scale or order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_map.analysis.wiring_readings import (
    FEWEST_OBJECTS,
    BoxReading,
    LabelReading,
    Pairing,
    better_boxes,
    better_labels,
    distinct_boxes,
    evident_format,
    iou,
    to_corners,
)
from lightning_map.analysis.wiring_samples import glance_at, sample_of
from lightning_map.distributed.shards import Job
from lightning_map.engine.pipeline import evaluate
from lightning_map.geometry import Boxes, Pairs
from lightning_map.inputs.batch import Batch, Rows
from lightning_map.inputs.instances import Instances
from lightning_map.inputs.state import State
from lightning_map.ops import CPU, in_threads
from lightning_map.results.report import Report
from lightning_map.results.summary import Summary
from lightning_map.settings import Settings

# Below the first, an mAP is always looked into. From the second on, only a wrong box format is still likely.
_LOW_MAP, _HIGH_MAP = 0.15, 0.5


def suggest_fix(
    state: State,
    settings: Settings,
    results: Summary | Report,
    findings: Mapping[str, int],
    memory: dict[str, Any] | None = None,
) -> str | None:
    """The warning for a wiring mistake that this process's images clearly show. It never raises.

    Args:
        state: The images.
        settings: How they were read.
        results: What that gave: a summary or a report.
        findings: Of that evaluation, so that nothing is said twice.
        memory: A dict that the caller keeps between calls, for one hint at most and for no second look at sound data.
    """
    memory = {} if memory is None else memory
    if "hint" in memory:
        return None
    try:
        iou_type = next((name for name, kind in settings.geometries.items() if kind is Boxes), None)
        iou_type = settings.scoring.choose_iou_type(iou_type)
        mean_ap = _mean_ap_in(results, settings, iou_type)
        if not mean_ap >= 0 or _is_as_before(memory, mean_ap, state, settings):
            return None
        memory["sound"] = mean_ap, state.image_count, settings.layout.box_format
        with np.errstate(all="ignore"):
            if not _is_suspect(state, settings, iou_type, mean_ap):
                return None

        def search(name: str) -> str | None:
            with np.errstate(all="ignore"), torch.autocast("cpu", enabled=False):
                return _search(state, settings, name, mean_ap, findings)

        (hint,) = in_threads(search, [iou_type], CPU)
    except Exception:  # a hint is never worth a result
        return None
    if hint:
        memory["hint"] = hint
    return hint


def _mean_ap_in(results: Summary | Report, settings: Settings, iou_type: str) -> float:
    if isinstance(results, Summary):
        return float(results.scalars[iou_type]["map"])
    if settings.average == "macro":  # `scalars` would also sweep the confidences
        return float(results[iou_type].average_precision.nanmean())
    return results[iou_type].scalars()["map"]


def _is_as_before(memory: dict[str, Any], mean_ap: float, state: State, settings: Settings) -> bool:
    """Whether nothing was found in a run like this one. A sanity check's few images do not speak for an epoch."""
    if mean_ap < _LOW_MAP or "sound" not in memory:
        return False
    known_ap, images, box_format = memory["sound"]
    is_alike = known_ap / 1.3 < mean_ap < known_ap * 1.3 and state.image_count < 2 * images
    return bool(is_alike and box_format == settings.layout.box_format)


def _is_suspect(state: State, settings: Settings, iou_type: str, mean_ap: float) -> bool:
    box_format = settings.layout.box_format
    if mean_ap < _LOW_MAP:
        return True
    if settings.geometries[iou_type] is not Boxes:
        return mean_ap < 1.5 * _LOW_MAP
    if mean_ap >= _HIGH_MAP and box_format == "xyxy":
        return False
    if (glance := glance_at(state)) is None or evident_format(glance.gt_boxes, box_format, 1.5) != box_format:
        return True
    if mean_ap >= _HIGH_MAP:
        return False
    overlaps = iou(to_corners(glance.boxes, box_format), to_corners(glance.gt_boxes, box_format))
    best = np.fmax.reduceat(overlaps * (glance.has_same_label | (settings.average == "micro")), glance.starts)
    return bool(np.count_nonzero(best > 0.75) < 0.6 * len(best))


def _search(state: State, settings: Settings, iou_type: str, mean_ap: float, findings: Mapping[str, int]) -> str | None:
    if sum(sum(batch.target.counts) for batch in state.batches) < FEWEST_OBJECTS:
        return None
    sample = Instances(State(state.layout, [sample_of(state)], may_be_padded=state.may_be_padded), CPU)
    found, true, kind = sample.detections, sample.ground_truth, settings.geometries[iou_type]
    image = found.image.numpy()
    pairing = Pairing.of(image, found.score.numpy(), true.image.numpy())
    if pairing.detection_count < FEWEST_OBJECTS:
        return None

    reading = None
    if kind is Boxes:
        reading, overlaps = _read_boxes(sample, pairing, settings.layout.box_format)
    else:
        protocol = settings.scoring.protocols[iou_type]
        detection, gt = torch.from_numpy(pairing.detection), torch.from_numpy(pairing.gt)
        pairs = Pairs(detection, gt, torch.zeros_like(gt, dtype=torch.bool), 0.0 if kind.is_distance else 0.5)
        overlaps = kind(sample, settings.shape_options, protocol).overlap(pairs).double().numpy()
        if kind.is_distance:
            overlaps = 1 - overlaps / (2 * max(protocol.iou_thresholds))
    labels = None
    if settings.average != "micro":
        labels = better_labels(found.label.long().numpy(), true.label.long().numpy(), overlaps, pairing)

    changes = _box_changes(reading, settings.layout.box_format) if reading else []
    changes += [f"predicted labels {labels.change}"] if labels else []
    is_told = findings.get("normalised_preds") or findings.get("normalised_target")
    if not changes or (is_told and len(changes) == 1 and reading and reading.scale is not None):
        return None
    fixed = _mean_ap_with(reading, labels, sample, settings, iou_type)
    # Only a wrong format for the targets can have raised the mAP.
    if fixed < 1.1 * mean_ap + 0.01 and (reading is None or reading.gt_format == settings.layout.box_format):
        return None
    scope = "" if sample.image_count == state.image_count else f" on a sample of {sample.image_count} images"
    if reading and reading.is_scaled_by_image:  # an image's few objects give its scale only roughly
        scope = " or more" + scope
    return (
        f"mAP is {mean_ap:.3f}, but the inputs look wrongly wired: with {' and '.join(changes)}, "
        f"mAP would be about {fixed:.2f}{scope}."
    )


def _read_boxes(sample: Instances, pairing: Pairing, declared: str) -> tuple[BoxReading | None, np.ndarray]:
    """A better reading than the `declared` one, if there is any, and the pairs' overlaps `[P]` under the best."""
    boxes, gt_boxes = _boxes_of(sample)
    evident = evident_format(distinct_boxes(gt_boxes), declared)
    given = BoxReading(evident, evident)
    better = better_boxes(boxes, sample.detections.image.numpy(), gt_boxes, pairing, given)
    overlaps = (better or given).overlaps(boxes, gt_boxes, pairing)
    if better is None and evident != declared and pairing.lands_enough(pairing.credit(overlaps)):
        better = given
    return better, overlaps


def _boxes_of(sample: Instances) -> tuple[np.ndarray, np.ndarray]:
    return sample.detection_fields["boxes"].double().numpy(), sample.gt_fields["boxes"].double().numpy()


def _box_changes(reading: BoxReading, declared: str) -> list[str]:
    """What the user must do, in order, for the boxes to be read so."""
    changes = ["x and y swapped in the predicted boxes"] if reading.is_swapped else []
    if reading.pred_format == reading.gt_format != declared:
        changes.append(f"`box_format={reading.gt_format!r}` in place of {declared!r}")
    else:
        formats = {"predicted": reading.pred_format, "target": reading.gt_format}
        changes += [
            f"{side} boxes converted from {name} to {declared}" for side, name in formats.items() if name != declared
        ]
    if reading.is_scaled_by_image:
        changes.append("predicted boxes rescaled, image by image, to the size that the targets are in")
    elif reading.scale is not None:
        x, y = (np.format_float_positional(factor, 3, fractional=False, trim="-") for factor in reading.scale)
        changes.append(f"predicted boxes multiplied by {x}" + ("" if x == y else f" in x and {y} in y"))
    return changes


def _mean_ap_with(
    reading: BoxReading | None, labels: LabelReading | None, sample: Instances, settings: Settings, iou_type: str
) -> float:
    preds, target = dict(sample.detection_fields), dict(sample.gt_fields)
    if reading:
        boxes, gt_boxes = _boxes_of(sample)
        preds["boxes"] = torch.from_numpy(np.ascontiguousarray(reading.pred_corners(boxes)))
        target["boxes"] = torch.from_numpy(to_corners(gt_boxes, reading.gt_format))
    if labels:
        preds["labels"] = torch.from_numpy(labels.labels)
    box_format = "xyxy" if reading else settings.layout.box_format
    settings = replace(settings, box_format=box_format, iou_type=settings.geometries[iou_type], extended_summary=False)
    counts, gt_counts = sample.detection_starts.diff().tolist(), sample.gt_starts.diff().tolist()
    batch = Batch(Rows(counts, preds), Rows(gt_counts, target), sample.image_fields, [])
    evaluation = evaluate(Job(State(settings.layout, [batch]), settings, CPU), for_report=False)
    return float(Summary(evaluation, settings).scalars[iou_type]["map"])
