"""What a protocol is: a frozen record of rules, which the engine reads."""

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args, get_origin

import numpy as np
from torch import Tensor

from lightning_map.inputs.fields import Field
from lightning_map.inputs.instances import Instances
from lightning_map.protocols.interpolation import INTERPOLATIONS, Interpolation

if TYPE_CHECKING:
    from lightning_map.geometry import Geometry


class AreaRange(NamedTuple):
    """Object sizes, as areas, lengths or volumes; both ends are included."""

    #: It ends the result keys, as in `map_small`.
    name: str
    #: The smallest size in the range.
    low: float
    #: The largest.
    high: float


SIZES = (AreaRange("small", 0, 32**2), AreaRange("medium", 32**2, 96**2), AreaRange("large", 96**2, 1e10))
ANY_SIZE, COCO_ANY_SIZE = AreaRange("all", -math.inf, math.inf), AreaRange("all", 0, 1e10)


class TruePositiveError(NamedTuple):
    """One of a geometry's `errors`, and the classes that do not have it."""

    #: Its key in `Geometry.errors`. The mean over the classes has the result key `m` + name.
    name: str
    #: Names among the protocol's `classes`.
    undefined_for: tuple[str, ...] = ()


class Exclusion:
    """A rule that leaves some objects out of an evaluation. Each method gives a mask of them, or `None`."""

    #: What it needs from each batch, beside the geometry's fields.
    fields: tuple[Field, ...] = ()

    def dropped_ground_truth(self, instances: Instances, geometry: "Geometry") -> Tensor | None:
        """`[G]`: ground truth that is neither matched nor a false negative."""
        return None

    def dropped_detections(self, instances: Instances, geometry: "Geometry") -> Tensor | None:
        """`[N]`: detections that are neither matched nor false positives."""
        return None

    def ignored_detections(self, instances: Instances, geometry: "Geometry") -> Tensor | None:
        """`[N]`: detections that may match, but are no false positives if they do not."""
        return None

    def __repr__(self) -> str:
        """Two exclusions that print alike are the same rule, to other ranks and to `Report.compare`."""
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


@dataclass(frozen=True)
class Protocol:
    """Every rule of an evaluation. The defaults are COCO's."""

    #: What reports call it.
    name: str
    #: The IoUs, or the distances, at which AP is taken.
    iou_thresholds: tuple[float, ...] = tuple(np.linspace(0.5, 0.95, 10).tolist())
    #: Whether the thresholds are distances, which a match must stay within. The geometry sets this.
    by_distance: bool = False
    #: How a precision-recall curve becomes AP.
    interpolation: Interpolation = INTERPOLATIONS["101-point"]
    #: The first range is the one behind the headline values.
    area_ranges: tuple[AreaRange, ...] = (COCO_ANY_SIZE, *SIZES)
    #: The maximum numbers of detections, ascending. AP uses the last; none means no limit.
    max_detections: tuple[int, ...] = (1, 10, 100)
    #: What they count. A `class` is counted over all images and ranks.
    limit_per: Literal["image and class", "image", "class"] = "image and class"
    #: `voc` counts both end pixels of a side; `yolo` works in float32, with an epsilon.
    arithmetic: Literal["coco", "voc", "yolo"] = "coco"
    #: How rotated 2D boxes are compared: by exact IoU, or by Ultralytics' ProbIoU.
    rotated_overlap: Literal["polygon", "probiou"] = "polygon"
    #: Whether an overlap must exceed the threshold, not only reach it.
    strict: bool = False
    #: Whether a detection whose best ground truth is taken may try the next best.
    second_choice: bool = True
    #: Which of two equally good ground truths a detection prefers.
    tie: Literal["first", "last"] = "last"
    #: Which of two detections with equal scores goes first, in the order of the images and then of the input.
    equal_scores: Literal["first", "last"] = "first"
    #: Detections inside a `region` are ignored; a `difficult` crowd is like any difficult ground truth. A `group` takes
    #: what matches no single object, and is one object that the first of them finds, unless it is an `ignored_group`.
    crowds: Literal["region", "difficult", "dropped", "group", "ignored_group"] = "region"
    #: Difficult ground truth is ordinary, or it is ignored along with the first or with all detections that match it.
    difficult: Literal["counted", "ignores_one", "ignores_all"] = "counted"
    #: The rules that leave objects out.
    exclusions: tuple[Exclusion, ...] = ()
    #: Whether results give AP for rare, common and frequent classes even if no `class_frequencies` are given.
    by_frequency: bool = False
    #: Whether precision, recall and F1 are read off YOLO's interpolated, smoothed confidence curves.
    smoothed_f1: bool = False
    #: The only box formats and other IoU types that it is for, if it is not for all. The first is the default.
    shapes: tuple[str, ...] = ()
    #: The IoUs that have a result key of their own, such as `map_50`.
    named_thresholds: tuple[float, ...] = (0.5, 0.75)
    #: The `main_threshold`, if it is evaluated. By default it is IoU 0.5.
    preferred_threshold: float | None = None
    #: The names of a benchmark's own classes, which score 0 if they have no ground truth.
    classes: tuple[str, ...] = ()
    #: The label of each of them, which `class_names` gives.
    labels: tuple[int, ...] = ()
    #: What is measured of the true positives at the preferred threshold, for a detection score.
    errors: tuple[TruePositiveError, ...] = ()
    #: Pairs of a label and an ancestor's, which `class_hierarchy` gives; `None` if the protocol knows no hierarchy.
    ancestors: tuple[tuple[int, int], ...] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value, allowed = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in allowed:
                raise ValueError(f"A protocol's `{field.name}` must be one of {allowed}, got {value!r}")
            if get_origin(field.type) is tuple:
                object.__setattr__(self, field.name, tuple(value))
        if not (self.iou_thresholds and self.area_ranges) or list(self.max_detections) != sorted(self.max_detections):
            raise ValueError("A protocol needs a threshold, an area range, and `max_detections` in ascending order")

    @property
    def least_overlaps(self) -> list[float]:
        """The smallest overlap that passes each threshold. To the engine, a distance is a negative overlap."""
        thresholds = [-value if self.by_distance else value for value in self.iou_thresholds]
        if self.arithmetic == "yolo":
            thresholds = np.array(thresholds, dtype=np.float32).tolist()
        return [min(math.nextafter(value, 2) if self.strict else value, 1 - 1e-10) for value in thresholds]

    def threshold_index(self, threshold: float) -> int | None:
        """Where it is among the thresholds, give or take float32 rounding."""
        return next((index for index, value in enumerate(self.iou_thresholds) if abs(value - threshold) < 1e-6), None)

    def iou_index(self, iou: float) -> int | None:
        """The same for an IoU, such as that of `map_50`, which no distance is."""
        return None if self.by_distance else self.threshold_index(iou)

    @property
    def named_indices(self) -> dict[int, int | None]:
        """The same for each of the `named_thresholds`, by its percentage."""
        return {round(100 * iou): self.iou_index(iou) for iou in self.named_thresholds}

    @property
    def preferred_index(self) -> int | None:
        """Where the preferred threshold is among the thresholds."""
        preferred = self.preferred_threshold
        return self.iou_index(0.5) if preferred is None else self.threshold_index(preferred)

    @property
    def main_index(self) -> int:
        """Where the `main_threshold` is."""
        return self.preferred_index or 0

    @property
    def main_threshold(self) -> float:
        """The threshold for counts, curves and diagnoses: the preferred one where it is evaluated, else the first."""
        return self.iou_thresholds[self.main_index]

    @property
    def class_limit(self) -> int | None:
        """The maximum number of detections of a class over all images, if there is one."""
        return self.max_detections[-1] if self.limit_per == "class" and self.max_detections else None

    @property
    def headline_keys(self) -> list[str]:
        """The results that people quote."""
        return ["map", *(["nds"] if self.errors else [f"map_{name}" for name in self.named_indices if name <= 50])]

    @property
    def measure(self) -> str:
        """What the thresholds are of, for a reader."""
        return "distance" if self.by_distance else "IoU"

    def label_of(self, name: str) -> int:
        """That of one of its own `classes`."""
        return self.labels[self.classes.index(name)]

    def at_threshold(self, threshold: float) -> "Protocol":
        """The same rules with one threshold and no size breakdown."""
        return replace(self, iou_thresholds=(threshold,), area_ranges=self.area_ranges[:1])
