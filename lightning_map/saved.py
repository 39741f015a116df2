"""Evaluate saved truths and predictions. This imports neither torchmetrics nor Lightning."""

import warnings
from dataclasses import fields
from typing import Any

import torch

from lightning_map.choices import CONFIDENCE, CONFUSION_IOU
from lightning_map.engine.pipeline import Job, evaluate, examine
from lightning_map.files.images import has_integer_ids
from lightning_map.files.loading import load
from lightning_map.files.sources import AnyPath, FileOptions
from lightning_map.inputs.batch import as_state
from lightning_map.results.diagnosis import Diagnosis
from lightning_map.results.report import Report
from lightning_map.settings import Settings


def evaluate_files(truth: AnyPath, predictions: AnyPath, **options: Any) -> Report:
    """The report that a validation loop would give for these files. Bad input raises `ValueError`.

    Args:
        truth: COCO or LVIS JSON, a YOLO `data.yaml`, or a folder of YOLO, VOC XML, DOTA or plain text labels.
        predictions: COCO results JSON, or a folder of YOLO, plain text, VOC devkit or DOTA results.
        options: Any of these, and `MeanAveragePrecision`'s `protocol`, `iou_type`, `iou_thresholds` and the like.

            - `truth_format`, `prediction_format`: `"coco"`, `"yolo"`, `"voc"`, `"dota"` or `"text"`, where the path
              does not tell.
            - `box_format`: of plain text; by default `"xyxy"`, or `"cxcywh"` if it is normalised.
            - `split`: of a `data.yaml`; `"val"` by default.
            - `names`: a class list for files that have only numbers. `prediction_names`: the predictions' own.
            - `images`: a folder of the images, for their sizes.
            - `image_list`: a file that names the images to evaluate, one on each line.
            - `device`: where to compute; `"cpu"` by default.
    """
    return SavedRun(truth, [predictions], **options).report()


def diagnose_files(
    truth: AnyPath, predictions: AnyPath, *, confidence: float = CONFIDENCE, iou: float = CONFUSION_IOU, **options: Any
) -> Diagnosis:
    """`MeanAveragePrecision.diagnose` for files; the other arguments are those of `evaluate_files`."""
    return SavedRun(truth, [predictions], **options).diagnosis(confidence, iou)


class SavedRun:
    """Truths and one or more sets of predictions, read once and on one list of images."""

    def __init__(
        self, truth: AnyPath, predictions: list[AnyPath], device: str | torch.device = "cpu", **options: Any
    ) -> None:
        self.device = _usable(device)
        reading = {field.name: options.pop(field.name) for field in fields(FileOptions) if field.name in options}
        by_file = "protocol" not in options
        self.loaded = load(truth, predictions, FileOptions(**reading), Settings(**options), by_file)

    def report(self, index: int = 0) -> Report:
        evaluation = evaluate(self._job(index))
        _warn(evaluation.warnings)
        return Report(evaluation)

    def diagnosis(self, confidence: float, iou: float) -> Diagnosis:
        examination = examine(self._job(0), None, confidence, iou)
        _warn(examination.warnings)
        images = self.loaded.images
        return Diagnosis(examination, None if has_integer_ids(images) else [image.name for image in images])

    def _job(self, index: int) -> Job:
        return Job(as_state(self.loaded.batches[index]), self.loaded.settings, self.device)


def _usable(device: str | torch.device) -> torch.device:
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"The device {str(device)!r} cannot be used: {str(error).splitlines()[0]}") from None
    return torch.device(device)


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=4)
