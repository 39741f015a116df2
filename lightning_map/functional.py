"""Mean average precision, and a picture of one image's mistakes, each as one call without state."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_map.analysis.examination import examine
from lightning_map.analysis.wiring import suggest_fix
from lightning_map.choices import CONFIDENCE
from lightning_map.distributed.shards import Job
from lightning_map.engine.pipeline import evaluate
from lightning_map.inputs.batch import read_batch
from lightning_map.inputs.sides import Images
from lightning_map.inputs.state import State
from lightning_map.ops import CPU, working_device
from lightning_map.protocols import Protocol
from lightning_map.results.cases import Cases
from lightning_map.results.findings import describe
from lightning_map.results.summary import Summary
from lightning_map.settings import AreaRanges, ClassHierarchy, ClassNames, IouTypes, Settings

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["draw_mistakes", "mean_average_precision"]
_Picture = TypeVar("_Picture", bound="Tensor | np.ndarray | Image")


def mean_average_precision(
    preds: Images,
    target: Images,
    box_format: str | None = None,
    iou_type: IouTypes = "bbox",
    iou_thresholds: Sequence[float] | None = None,
    rec_thresholds: Sequence[float] | None = None,
    max_detection_thresholds: Sequence[int] | None = None,
    class_metrics: bool = False,
    extended_summary: bool = False,
    average: str = "macro",
    backend: str = "pycocotools",
    warn_on_many_detections: bool = True,
    *,
    protocol: str | Protocol = "coco",
    interpolation: str | None = None,
    area_ranges: AreaRanges | None = None,
    class_names: ClassNames | None = None,
    class_frequencies: Mapping[int, str] | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    class_hierarchy: ClassHierarchy | None = None,
) -> dict[str, Any]:
    """Return the dict of `MeanAveragePrecision.compute` for these images alone, without keeping any state.

    `preds` and `target` are as for `MeanAveragePrecision.update`, and the other arguments are those of that class.
    The result is on the device of the predictions. Ranks do not communicate.
    """
    settings = Settings(**{name: value for name, value in locals().items() if name not in ("preds", "target")})
    state = _state_of(preds, target, settings)
    device = state.device(CPU)
    evaluation = evaluate(Job(state, settings, working_device(device)), for_report=False)
    for message in describe(evaluation.findings, settings):
        warnings.warn(message, stacklevel=2)
    summary = Summary(evaluation, settings)
    if hint := suggest_fix(state, settings, summary, evaluation.findings):
        warnings.warn(hint, stacklevel=2)
    result = summary.result(device)
    return result | {key: result[key][0] for key in result if key.endswith("per_class") and not class_metrics}


def draw_mistakes(
    image: _Picture,
    pred: Mapping[str, Any],
    target: Mapping[str, Any],
    *,
    confidence: float = CONFIDENCE,
    iou: float = 0.5,
    box_format: str | None = None,
    protocol: str | Protocol = "coco",
    class_names: ClassNames | None = None,
    font: str | None = None,
    iou_type: str = "bbox",
    keypoint_sigmas: Sequence[float] | None = None,
) -> _Picture:
    """Return a copy of `image` with true positives in green, false positives in red and false negatives in yellow.

    The arguments that are not listed here are those of `MeanAveragePrecision`.

    Args:
        image: A PIL image, or a tensor or an array `[3, H, W]` or `[H, W, 3]`. Its values are uint8, in [0, 1], or
            normalised. The result is of the same kind, but a normalised image comes back in [0, 1].
        pred: The image's predictions, as for `update`. Boxes are in the image's pixels, or normalised.
        target: The image's ground truth, in the same units.
        confidence: Detections with a lower score are left out.
        iou: The IoU threshold for a true positive.
        font: A TrueType file. Class names outside the Latin alphabet need one.
    """
    from lightning_map.results.drawing import Pen, check_drawable, whole_image  # Pillow is needed for nothing else
    from lightning_map.results.photos import as_photo, in_kind_of

    settings = Settings(
        box_format,
        iou_type,
        iou_thresholds=[iou],
        protocol=protocol,
        area_ranges={},
        class_names=class_names,
        keypoint_sigmas=keypoint_sigmas,
    )
    check_drawable(settings.first_geometry.drawn_as)
    state = _state_of([pred], [target], settings)
    examination = examine(Job(state, settings, CPU), None, confidence, iou)
    photo = as_photo(image)
    drawn: _Picture = in_kind_of(image, whole_image(photo, Cases(examination), 0, photo.size, Pen(font)))
    return drawn


@torch.no_grad()
def _state_of(preds: Images, target: Images, settings: Settings) -> State:
    return State(settings.layout, [read_batch(preds, target, settings.layout)])
