"""Mean average precision as one call, without state."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_map.engine.pipeline import Job, evaluate
from lightning_map.inputs.batch import as_state, read_batch
from lightning_map.inputs.fields import Images
from lightning_map.inputs.instances import working_device
from lightning_map.results.summary import summarise
from lightning_map.settings import AreaRanges, Settings

__all__ = ["mean_average_precision"]


def mean_average_precision(
    preds: Images,
    target: Images,
    box_format: str = "xyxy",
    iou_type: str | Sequence[str] = "bbox",
    iou_thresholds: Sequence[float] | None = None,
    rec_thresholds: Sequence[float] | None = None,
    max_detection_thresholds: Sequence[int] | None = None,
    class_metrics: bool = False,
    extended_summary: bool = False,
    average: str = "macro",
    backend: str = "pycocotools",
    warn_on_many_detections: bool = True,
    *,
    protocol: str = "coco",
    interpolation: str | None = None,
    area_ranges: AreaRanges | None = None,
    class_frequencies: Mapping[int, str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
) -> dict[str, Any]:
    """What `MeanAveragePrecision`, which documents the arguments, computes for these images alone.

    The result is on the device of the predictions. Ranks do not communicate.
    """
    settings = Settings(**{name: value for name, value in locals().items() if name not in ("preds", "target")})
    with torch.no_grad():
        batch = read_batch(preds, target, settings)
    state, device = as_state(batch), batch["pred_scores"].device
    evaluation = evaluate(Job(state, settings, working_device(state, device)))
    for message in evaluation.warnings:
        warnings.warn(message, stacklevel=2)
    return summarise(evaluation, device)
