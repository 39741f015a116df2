"""The pipeline: each process matches its own images, then all share the records and put them in one order."""

import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_map.analysis.confusion import Confusions, confuse, confusion_rules
from lightning_map.analysis.errors import BACKGROUND_OVERLAP, CountedGroundTruth, Verdicts, judge
from lightning_map.distributed.exchange import Exchange
from lightning_map.distributed.repeats import Replay, SeenImages, fingerprints, order_images
from lightning_map.engine.assignment import Assignment
from lightning_map.engine.findings import describe
from lightning_map.engine.overlaps import Overlaps
from lightning_map.engine.pairs import Edges
from lightning_map.engine.records import ImageRows, Records, merge_rows
from lightning_map.geometry import Geometry, geometry_of
from lightning_map.inputs.instances import Instances, State
from lightning_map.settings import Settings


@dataclass(frozen=True)
class Job:
    """What to evaluate, where, and with whom."""

    state: State
    settings: Settings
    device: torch.device
    exchange: Exchange | None = None
    replay: Replay | None = None


@dataclass(frozen=True)
class Evaluation:
    """The records of all ranks, for each IoU type."""

    settings: Settings
    #: `[images]`: the id of each image, or its position where ids do not identify the images.
    image_ids: Tensor
    warnings: list[str]
    by_class: dict[str, Records]
    #: What the summary figures come from: `by_class`, or under `average="micro"`, records that know one class.
    headline: dict[str, Records]
    overlaps: dict[str, Overlaps]


@dataclass(frozen=True)
class Examination:
    """Every rank's mistakes, for one IoU type."""

    settings: Settings
    iou_type: str
    confidence: float
    iou: float
    image_ids: Tensor
    warnings: list[str]
    verdicts: Verdicts
    ground_truth: CountedGroundTruth
    confusions: Confusions


def evaluate(job: Job) -> Evaluation:
    settings = job.settings

    def match(instances: Instances, geometries: dict[str, Geometry]) -> dict[str, Any]:
        parts: dict[str, dict[str, Any]] = {"by_class": {}, "headline": {}, "overlaps": {}}
        for iou_type, geometry in geometries.items():
            for part in ("by_class", "headline") if settings.average == "micro" else ("by_class",):
                rules, pooled = settings.rules[iou_type], part == "headline"
                assignment = Assignment(instances, geometry, rules, pooled, complete=settings.extended_summary)
                parts[part][iou_type] = assignment.records(assignment.match())
                _note(instances.findings, assignment)
            if settings.extended_summary:
                parts["overlaps"][iou_type] = Overlaps.of(assignment)
        return parts

    image_ids, warnings, parts = _on_all_ranks(job, match, list(settings.rules), "evaluate")
    headline = parts["headline"] or parts["by_class"]
    return Evaluation(settings, image_ids, warnings, parts["by_class"], headline, parts["overlaps"])


def examine(job: Job, iou_type: str | None, confidence: float, iou: float) -> Examination:
    """Find the error types at the protocol's main threshold, and the confusions at `confidence` and `iou`."""
    if not 0 <= iou <= 1:
        raise ValueError(f"`iou` must lie in [0, 1], got {iou!r}")
    if math.isnan(confidence):
        raise ValueError("`confidence` must be a number, got nan")
    iou_type = job.settings.choose_iou_type(iou_type)
    protocol = job.settings.rules[iou_type]

    def inspect(instances: Instances, geometries: dict[str, Geometry]) -> dict[str, Any]:
        by_class = Assignment(instances, geometries[iou_type], protocol.at_threshold(protocol.main_threshold))
        _note(instances.findings, by_class)
        pooled = Assignment(instances, geometries[iou_type], confusion_rules(protocol, iou), pooled=True)
        pairs = Edges.cat(list(pooled.edges(min(BACKGROUND_OVERLAP, iou, protocol.main_threshold))))
        verdicts, ground_truth = judge(by_class, pooled, pairs)
        excused = by_class.excused().bool()
        return {
            "verdicts": verdicts,
            "ground_truth": ground_truth,
            "confusions": confuse(pooled, pairs, excused, confidence),
        }

    image_ids, warnings, parts = _on_all_ranks(job, inspect, [iou_type], f"examine {iou_type} {confidence} {iou}")
    return Examination(job.settings, iou_type, confidence, iou, image_ids, warnings, **parts)


@dataclass(frozen=True)
class _Shard:
    images: SeenImages
    findings: Counter[str]
    parts: dict[str, Any]


def _on_all_ranks(
    job: Job, work: Callable[[Instances, dict[str, Geometry]], dict[str, Any]], iou_types: list[str], purpose: str
) -> tuple[Tensor, list[str], dict[str, Any]]:
    """Run `work` on this rank's images, and merge every rank's result: `(image ids, warnings, parts)`."""
    settings = job.settings

    @torch.inference_mode()  # it makes every op cheaper
    def own_shard() -> _Shard:
        instances = Instances(job.state, job.device)
        geometries = {
            name: geometry_of(name, settings)(instances, settings, settings.rules[name]) for name in iou_types
        }
        prints = fingerprints(instances, geometries[iou_types[0]]) if job.exchange else instances.image_ids
        images = SeenImages(instances.image_count, instances.image_ids, prints, job.replay or Replay.none())
        return _Shard(images, instances.findings, work(instances, geometries))

    with torch.no_grad(), torch.autocast(job.device.type, enabled=False):
        if job.exchange is None:
            shards = [own_shard()]
        else:
            signature = repr((purpose, settings.rules, settings.sigmas, settings.average, settings.extended_summary))
            shards = job.exchange.share(own_shard, zlib.crc32(signature.encode()), job.device)
        findings = sum((Counter(shard.findings) for shard in shards), Counter[str]())
        order = order_images([shard.images for shard in shards], findings)
        parts = shards[0].parts
        if not order.is_unchanged:
            parts = _merge([shard.parts for shard in shards], order.slots, order.ids.shape[0])
    return order.ids, describe(findings, settings), parts


def _merge(parts: list[Any], slots: list[Tensor], images: int) -> Any:
    if isinstance(parts[0], ImageRows):
        return merge_rows(parts, slots, images)
    if isinstance(parts[0], Records):
        return Records(**_merge(list(map(vars, parts)), slots, images))
    return {name: _merge([part[name] for part in parts], slots, images) for name in parts[0]}


def _note(findings: Counter[str], assignment: Assignment) -> None:
    """Keep the largest count of any assignment, as they all see the same detections."""
    flags = {"not_finite": assignment.broken, "cut": assignment.groups.cut}
    findings |= Counter({name: int(flag.count_nonzero()) for name, flag in flags.items() if flag is not None})
