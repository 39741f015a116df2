"""Evaluate saved ground truth and predictions. This imports neither torchmetrics nor Lightning."""

import math
import warnings
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from lightning_map.analysis.examination import Examination, examine
from lightning_map.choices import CONFIDENCE
from lightning_map.distributed.shards import Job
from lightning_map.engine.pipeline import Evaluation, evaluate
from lightning_map.files.classes import Evidence
from lightning_map.files.fitting import refuse_3d
from lightning_map.files.loading import Loaded, load
from lightning_map.files.options import AnyPath, FileOptions
from lightning_map.files.pictures import NOMINAL_SIDE
from lightning_map.files.tags import tags_of
from lightning_map.inputs.state import State
from lightning_map.ops import CPU
from lightning_map.results.diagnosis import Diagnosis
from lightning_map.results.findings import IN_PYTHON, describe
from lightning_map.results.report import Report
from lightning_map.settings import Settings

_Result = TypeVar("_Result", Evaluation, Examination)


def evaluate_files(truth: AnyPath, predictions: AnyPath, **options: Any) -> Report:
    """Evaluate saved predictions, and return the `Report` that a validation loop would. Bad input raises `ValueError`.

    Args:
        truth: COCO, LVIS or ActivityNet JSON, a YOLO `data.yaml`, a CSV table such as Open Images', CVAT XML, or a
            folder of YOLO, VOC XML, LabelMe, DOTA or plain text labels.
        predictions: COCO or ActivityNet results, a CSV table, or a folder of YOLO, plain text, VOC devkit or DOTA
            results.
        options: Any of these, and `MeanAveragePrecision`'s `protocol`, `iou_type`, `iou_thresholds` and the like.

            - `truth_format`, `prediction_format`: `"coco"`, `"yolo"`, `"voc"`, `"dota"`, `"text"`, `"csv"` or
              `"activitynet"`, and for ground truth `"cvat"` or `"labelme"`, where the path does not tell.
            - `box_format`: of plain text; by default `"xyxy"`, or `"cxcywh"` if it is normalised.
            - `prediction_box_format`: of the predictions alone, in plain text or COCO JSON.
            - `join_by`: `"id"` or `"name"`, where the predictions' image ids could be either.
            - `yolo_task`: `"detect"`, `"segment"`, `"pose"` or `"obb"`, where YOLO lines do not tell.
            - `split`: of a `data.yaml`, `"val"` by default; or an ActivityNet subset, by default the predictions'.
            - `names`: a class list for files that have only numbers. `prediction_names`: the predictions' own.
              `names` may also be Open Images' class descriptions.
            - `class_hierarchy`: Open Images' JSON file, or a mapping as for the metric. `image_labels`: its CSV file
              of verified labels.
            - `images`: a folder of the images, for their sizes.
            - `image_list`: a file that names the images to evaluate, one on each line.
            - `tags`: a CSV table of the images' tags, for `Report.slices`. The fields of COCO images are tags too.
            - `device`: where to compute; `"cpu"` by default.
    """
    return SavedRun(truth, [predictions], **options).report()


def diagnose_files(
    truth: AnyPath, predictions: AnyPath, *, confidence: float = CONFIDENCE, iou: float | None = None, **options: Any
) -> Diagnosis:
    """Return the `Diagnosis` of saved predictions.

    `confidence` and `iou` are as for `MeanAveragePrecision.diagnose`, and the rest as for `evaluate_files`.
    """
    return SavedRun(truth, [predictions], **options).diagnosis(confidence, iou)


def load_coco(truth: AnyPath, predictions: AnyPath, settings: Settings) -> Loaded:
    options = FileOptions("coco", "coco", prediction_box_format="xywh", join_by="id")
    return load(truth, [predictions], options, settings, _class_evidence, by_file=False)


class SavedRun:
    """Ground truth and one or more sets of predictions, read once and on one list of images."""

    def __init__(
        self,
        truth: AnyPath,
        predictions: list[AnyPath],
        device: str | torch.device = "cpu",
        limit_advice: str = IN_PYTHON,
        tags: AnyPath | None = None,
        **options: Any,
    ) -> None:
        refuse_3d(options.get("protocol"))
        self.device = _usable(device)
        self.limit_advice = limit_advice
        reading = FileOptions(
            **{field.name: options.pop(field.name) for field in fields(FileOptions) if field.name in options}
        )
        self.loaded = load(truth, predictions, reading, Settings(**options), _class_evidence, "protocol" not in options)
        self.tags = tags_of(self.loaded.images, None if tags is None else Path(tags))

    def report(self, index: int = 0) -> Report:
        return Report(replace(self._finished(evaluate(self._job(index))), tags=self.tags))

    def diagnosis(self, confidence: float, iou: float | None) -> Diagnosis:
        examination = self._finished(examine(self._job(0), None, confidence, iou))
        return Diagnosis(examination if self.loaded.in_pixels else _normalised_again(examination))

    def _job(self, index: int) -> Job:
        return Job(self.loaded.states[index], self.loaded.settings, self.device)

    def _finished(self, result: _Result) -> _Result:
        for message in describe(result.findings, self.loaded.settings, self.limit_advice):
            warnings.warn(message, stacklevel=4)
        return replace(result, image_ids=self.loaded.image_ids)


def _normalised_again(examination: Examination) -> Examination:
    found, true = examination.mistakes.detections, examination.mistakes.ground_truth
    found, true = replace(found, box=found.box / NOMINAL_SIDE), replace(true, box=true.box / NOMINAL_SIDE)
    return replace(examination, mistakes=replace(examination.mistakes, detections=found, ground_truth=true))


def _class_evidence(state: State, settings: Settings) -> Evidence:
    confusions = examine(Job(state, settings, CPU), None, -math.inf, 0.5).mistakes.confusions
    return Counter((predicted, true) for predicted, true in confusions.labels[confusions.present.all(1)].tolist())


def _usable(device: str | torch.device) -> torch.device:
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"The device {str(device)!r} cannot be used: {str(error).splitlines()[0]}") from None
    return torch.device(device)
