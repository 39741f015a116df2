"""Find every rank's mistakes, for a diagnosis."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from lightning_map.analysis.confusion import Confusions, confuse, confusion_rules
from lightning_map.analysis.errors import (
    Aims,
    GroundTruthVerdicts,
    Verdicts,
    background_overlap,
    find_aims,
    judge,
    leave_out,
)
from lightning_map.analysis.exhibits import Exhibits, exhibits_of
from lightning_map.analysis.suspects import Suspects, find_suspects
from lightning_map.choices import CONFUSION_IOU
from lightning_map.distributed.shards import Job, on_all_ranks
from lightning_map.engine.assignment import Assignment
from lightning_map.engine.class_limit import positions_in_class
from lightning_map.engine.pairs import Edges
from lightning_map.geometry import Geometry
from lightning_map.geometry.base import DrawnAs
from lightning_map.ops import rows_at
from lightning_map.protocols.relatives import are_no_confusion
from lightning_map.settings import Scoring


@dataclass(frozen=True)
class Mistakes:
    detections: Verdicts
    ground_truth: GroundTruthVerdicts
    confusions: Confusions
    aims: Aims
    suspects: Suspects
    exhibits: Exhibits


@dataclass(frozen=True)
class Examination:
    """The mistakes of all ranks, for one IoU type."""

    scoring: Scoring
    iou_type: str
    confidence: float
    iou: float
    image_ids: np.ndarray
    mistakes: Mistakes
    findings: Counter[str]
    drawn_as: DrawnAs | None
    #: Of the verdicts' boxes.
    box_format: str


def examine(job: Job, iou_type: str | None, confidence: float, iou: float | None) -> Examination:
    """Find the error types at the protocol's main threshold, and the confusions at `confidence` and `iou`."""
    scoring = job.settings.scoring
    iou_type = scoring.choose_iou_type(iou_type)
    protocol = scoring.protocols[iou_type]
    if iou is None:
        iou = protocol.main_threshold if protocol.by_distance else CONFUSION_IOU
    if not 0 <= iou <= (math.inf if protocol.by_distance else 1):
        raise ValueError(f"`iou` must lie in [0, 1], or be a distance where shapes match by distance, got {iou!r}")
    if math.isnan(confidence):
        raise ValueError("`confidence` must be a number, got nan")

    def inspect(geometries: dict[str, Geometry]) -> Mistakes:
        by_class = Assignment(geometries[iou_type], protocol.at_threshold(protocol.main_threshold))
        pooled = Assignment(geometries[iou_type], confusion_rules(protocol, iou), pooled=True)
        least = min(
            background_overlap(by_class.protocol), *pooled.protocol.least_overlaps, *by_class.protocol.least_overlaps
        )
        pairs = _without_false_confusions(pooled, pooled.edges(least))
        confusions = confuse(pooled, pairs, by_class.detection_ignored.bool(), confidence)
        pairs = pairs.filter(rows_at(by_class.gt_ignored == 0, pairs.gt))
        verdicts, ground_truth = judge(by_class, pooled, pairs)
        aims = find_aims(pooled, pairs, verdicts, ground_truth)
        suspects, witnesses = find_suspects(pooled, pairs, verdicts, ground_truth, by_class.protocol)
        exhibits = exhibits_of(geometries[iou_type], verdicts.stands_out(confidence) | witnesses)
        return Mistakes(verdicts, ground_truth, confusions, aims, suspects, exhibits)

    merged = on_all_ranks(job, inspect, [iou_type], f"examine {iou_type} {confidence} {iou}")
    mistakes = merged.tables
    if protocol.class_limit:
        found, true, images = mistakes.detections, mistakes.ground_truth, len(merged.image_ids)
        beyond = positions_in_class(found.label, found.score, protocol) >= protocol.class_limit
        found, true = leave_out(beyond, found, true, mistakes.aims, images)
        mistakes = replace(mistakes, detections=found, ground_truth=true)
    drawn_as = job.settings.geometries[iou_type].drawn_as
    box_format = "xyxy" if drawn_as == "mask" else job.settings.shape_options.box_format
    return Examination(
        scoring, iou_type, confidence, iou, merged.image_ids, mistakes, merged.findings, drawn_as, box_format
    )


def _without_false_confusions(pooled: Assignment, pairs: Edges) -> Edges:
    """Two classes are not mixed up where one stands in front of a group of the other, or is its ancestor."""
    instances, protocol = pooled.instances, pooled.protocol
    if protocol.crowds == "group":
        found = rows_at(instances.detections.label, rows_at(pooled.groups.detection, pairs.row))
        pairs = pairs.filter(
            (found == rows_at(instances.ground_truth.label, pairs.gt)) | ~rows_at(pooled.is_region, pairs.gt)
        )
    if protocol.ancestors:
        detection = rows_at(pooled.groups.detection, pairs.row)
        pairs = pairs.filter(~are_no_confusion(instances, protocol.ancestors, detection, pairs.gt))
    return pairs
