"""The rules that make each community's mAP what it is. A protocol is data; the engine reads it."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Interpolation:
    """How a precision-recall curve becomes one number.

    - `sampled`: the mean of the precision envelope at `points`.
    - `area`: the area under the envelope.
    - `trapezoid`: the area under the raw curve, drawn from (0, 1).
    - `yolo`: the trapezoid rule over the envelope just past each of `points`. With `triangle`, the curve runs
      straight from its last point to (1, 0), where otherwise it drops to 0.
    """

    name: str
    kind: Literal["sampled", "area", "trapezoid", "yolo"]
    # Figures depend on the last bit of these: NumPy's 0.7000000000000001 is not reached by a recall of 7/10.
    points: tuple[float, ...] = tuple(np.linspace(0, 1, 101).tolist())
    triangle: bool = False


class AreaRange(NamedTuple):
    """Object sizes in square pixels; both ends are included."""

    name: str
    low: float
    high: float


_MATLAB_TENTHS = (0.0, 0.1, 0.2, 3 * 0.1, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
INTERPOLATIONS = {
    interpolation.name: interpolation
    for interpolation in (
        Interpolation("101-point", "sampled"),
        Interpolation("11-point", "sampled", _MATLAB_TENTHS),
        Interpolation("all-point", "area"),
        Interpolation("trapezoid", "trapezoid"),
        Interpolation("yolov5", "yolo", triangle=True),
        Interpolation("ultralytics", "yolo"),
    )
}
_SIZES = (AreaRange("small", 0, 32**2), AreaRange("medium", 32**2, 96**2), AreaRange("large", 96**2, 1e10))


@dataclass(frozen=True)
class Protocol:
    """Every rule of an evaluation. The defaults are COCO's."""

    name: str
    iou_thresholds: tuple[float, ...] = tuple(np.linspace(0.5, 0.95, 10).tolist())
    interpolation: Interpolation = INTERPOLATIONS["101-point"]
    #: The first range is the one behind the headline figures.
    area_ranges: tuple[AreaRange, ...] = (AreaRange("all", 0, 1e10), *_SIZES)
    #: Most detections kept, ascending. AP uses the last; none means no limit.
    max_detections: tuple[int, ...] = (1, 10, 100)
    #: Whether a cap counts the whole image, not each class in it.
    limit_per_image: bool = False
    #: `voc` counts both end pixels of a side; `yolo` works in float32, with an epsilon.
    arithmetic: Literal["coco", "voc", "yolo"] = "coco"
    rotated_overlap: Literal["polygon", "probiou"] = "polygon"
    #: Whether an overlap must exceed the threshold, not only reach it.
    strict: bool = False
    #: Whether a detection whose best truth is taken may try the next best.
    second_choice: bool = True
    #: Which of two equally good truths a detection prefers.
    tie: Literal["first", "last"] = "last"
    #: A `region` excuses the detections that lie inside it; a `difficult` crowd is a difficult truth.
    crowds: Literal["region", "difficult", "dropped"] = "region"
    #: A difficult truth is an ordinary one, or no miss and the excuse of one or of any number of detections.
    difficult: Literal["counted", "excuses_one", "excuses_all"] = "counted"
    #: Whether images say which classes were checked in them, and objects without area are dropped.
    federated: bool = False
    #: Whether precision, recall and F1 are read off YOLO's interpolated, smoothed confidence curves.
    smoothed_f1: bool = False

    @property
    def least_overlaps(self) -> list[float]:
        """The smallest overlap that passes each threshold."""
        thresholds = self.iou_thresholds
        if self.arithmetic == "yolo":
            thresholds = tuple(np.array(thresholds, dtype=np.float32).tolist())
        return [min(math.nextafter(value, 2) if self.strict else value, 1 - 1e-10) for value in thresholds]

    def threshold_index(self, iou: float) -> int | None:
        """Where `iou` is among the thresholds, give or take float32 rounding."""
        return next((index for index, value in enumerate(self.iou_thresholds) if abs(value - iou) < 1e-6), None)

    @property
    def main_threshold(self) -> float:
        """The threshold for counts, curves and diagnoses: 0.5 where it is evaluated, else the first."""
        return self.iou_thresholds[self.threshold_index(0.5) or 0]

    def at_threshold(self, iou: float) -> "Protocol":
        """The same rules with one threshold and no size breakdown."""
        return replace(self, iou_thresholds=(iou,), area_ranges=self.area_ranges[:1])


_ANY_SIZE = (AreaRange("all", -math.inf, math.inf), *_SIZES)
_VOC = Protocol(
    "voc07",
    iou_thresholds=(0.5,),
    interpolation=INTERPOLATIONS["11-point"],
    area_ranges=_ANY_SIZE,
    max_detections=(),
    arithmetic="voc",
    second_choice=False,
    tie="first",
    crowds="difficult",
    difficult="excuses_all",
)
_YOLO = Protocol(
    "yolov5",
    interpolation=INTERPOLATIONS["yolov5"],
    area_ranges=_ANY_SIZE,
    max_detections=(),
    arithmetic="yolo",
    second_choice=False,
    tie="first",
    crowds="dropped",
    smoothed_f1=True,
)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("coco"),
        _VOC,
        replace(_VOC, name="voc12", interpolation=INTERPOLATIONS["all-point"]),
        _YOLO,
        replace(
            _YOLO,
            name="ultralytics",
            interpolation=INTERPOLATIONS["ultralytics"],
            rotated_overlap="probiou",
            second_choice=True,
        ),
        Protocol("lvis", max_detections=(300,), limit_per_image=True, difficult="excuses_one", federated=True),
        replace(
            _VOC,
            name="dota",
            interpolation=Interpolation("11-point", "sampled", tuple(step * 0.1 for step in range(11))),
            arithmetic="coco",
            strict=True,
        ),
    )
}
COCO_KEYPOINTS = Protocol("coco", area_ranges=(AreaRange("all", 0, 1e10), *_SIZES[1:]), max_detections=(20,))
# Divided as pycocotools divides them, which decides their last bits.
_SIGMA_THOUSANDTHS = (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89)
COCO_SIGMAS = tuple(value / 100 / 10 for value in _SIGMA_THOUSANDTHS)
