"""The evaluation, from a state to the records that all results are read from."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_map.distributed.fingerprints import ground_truth_checksums
from lightning_map.distributed.shards import Job, on_all_ranks
from lightning_map.engine.assignment import Assignment
from lightning_map.engine.class_limit import within_class_limit
from lightning_map.engine.lanes import Lanes
from lightning_map.engine.overlaps import Overlaps
from lightning_map.engine.records import Records, TruePositiveErrors, TruePositives
from lightning_map.geometry import Geometry
from lightning_map.inputs.instances import ImageRows
from lightning_map.inputs.tags import Tags
from lightning_map.protocols.base import SIZES
from lightning_map.settings import Scoring, Settings

_LARGEST_NORMALISED_AREA = 1.25


@dataclass(frozen=True)
class Checksums(ImageRows):
    """One row for each image, by which two reports can tell whether they had the same ground truth."""

    value: Tensor


@dataclass(frozen=True)
class Tables:
    """Each is by IoU type, and is empty where nothing asks for it."""

    by_class: dict[str, Records] = field(default_factory=dict)
    #: Under `average="micro"`: records that know one class.
    pooled: dict[str, Records] = field(default_factory=dict)
    overlaps: dict[str, Overlaps] = field(default_factory=dict)
    checksums: dict[str, Checksums] = field(default_factory=dict)
    #: Of `by_class`, unless shapes match by distance.
    true_positives: dict[str, TruePositives] = field(default_factory=dict)
    errors: dict[str, TruePositiveErrors] = field(default_factory=dict)

    @property
    def headline(self) -> dict[str, Records]:
        """What the summary comes from."""
        return self.pooled or self.by_class


@dataclass(frozen=True)
class Evaluation:
    """The records of all ranks."""

    scoring: Scoring
    #: `[images]`: the id of each image, or its position where ids do not identify the images.
    image_ids: np.ndarray
    tables: Tables
    findings: Counter[str]
    tags: Tags = field(default_factory=dict)

    @cached_property
    def limited(self) -> Tables:
        """What results are read from: the `tables`, under any limit that counts over all of these images."""
        tables = Tables(**{name: dict(part) for name, part in vars(self.tables).items()})
        for iou_type, protocol in self.scoring.protocols.items():
            if protocol.class_limit:
                tables.by_class[iou_type], kept = within_class_limit(tables.by_class[iou_type], protocol)
                if iou_type in tables.true_positives:
                    tables.true_positives[iou_type] = tables.true_positives[iou_type].filter(kept)
                if iou_type in tables.errors:
                    tables.errors[iou_type] = tables.errors[iou_type].filter(kept)
        return tables


def evaluate(job: Job, for_report: bool = True) -> Evaluation:
    """Each rank matches its own images; then all share the records, and put them in one order."""
    settings = job.settings
    # Other ranks may be making a report, and all must send the same tables.
    for_report = for_report or job.exchange is not None
    merged = on_all_ranks(
        job,
        lambda geometries: _match(geometries, settings, for_report),
        list(settings.geometries),
        "evaluate",
        for_report,
    )
    tables = _without_meaningless_sizes(merged.tables, settings, merged.findings)
    return Evaluation(settings.scoring, merged.image_ids, tables, merged.findings, merged.tags)


def _match(geometries: dict[str, Geometry], settings: Settings, for_report: bool) -> Tables:
    tables = Tables()
    for iou_type, geometry in geometries.items():
        for pooled in (False, True) if settings.average == "micro" else (False,):
            assignment = Assignment(geometry, geometry.protocol, pooled, complete=settings.extended_summary)
            matches = assignment.match()
            (tables.pooled if pooled else tables.by_class)[iou_type] = assignment.records(matches)
            if for_report and not pooled and not geometry.protocol.by_distance:
                tables.true_positives[iou_type] = assignment.true_positives(matches)
        if geometry.protocol.errors:
            tables.errors[iou_type] = assignment.errors(matches)
        if settings.extended_summary:
            tables.overlaps[iou_type] = Overlaps.of(assignment)
        if for_report:
            values = ground_truth_checksums(geometry)
            images = torch.arange(values.shape[0], dtype=torch.int32, device=values.device)
            tables.checksums[iou_type] = Checksums(images, values)
        _note_units(iou_type, geometry)
    return tables


def _note_units(iou_type: str, geometry: Geometry) -> None:
    if geometry.has_areas and geometry.in_pixels:
        geometry.instances.count_later(f"{iou_type} in pixels", geometry.gt_areas > _LARGEST_NORMALISED_AREA)
        geometry.instances.count_later(f"{iou_type} in fractions", geometry.gt_areas.frac())


def _without_meaningless_sizes(tables: Tables, settings: Settings, findings: Counter[str]) -> Tables:
    """Ignore all ground truth in the size ranges that its shape or its units give no meaning, so they are undefined."""

    def corrected(iou_type: str, records: Records) -> Records:
        geometry, protocol = settings.geometries[iou_type], settings.scoring.protocols[iou_type]
        is_normalised = findings[f"{iou_type} in fractions"] and not findings[f"{iou_type} in pixels"]
        lacks_coco_sizes = is_normalised or not (geometry.in_pixels or settings.area_ranges)
        sizes = enumerate(protocol.area_ranges[1:], 1)
        bits = sum(
            1 << index for index, size in sizes if not geometry.has_areas or (lacks_coco_sizes and size in SIZES)
        )
        return records.ignoring(bits, Lanes(protocol, records.device)) if bits else records

    by_class, pooled = (
        {iou_type: corrected(iou_type, records) for iou_type, records in part.items()}
        for part in (tables.by_class, tables.pooled)
    )
    return replace(tables, by_class=by_class, pooled=pooled)
