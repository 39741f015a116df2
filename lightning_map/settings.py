"""The user's arguments, checked once and resolved into one protocol for each IoU type."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from lightning_map.choices import IOU_TYPES
from lightning_map.protocols import (
    COCO_KEYPOINTS,
    COCO_SIGMAS,
    INTERPOLATIONS,
    PROTOCOLS,
    AreaRange,
    Interpolation,
    Protocol,
)

BOX_WIDTHS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}
MAX_AREA_RANGES = 62  # with "all", one bit each in an int64

ClassNames = Sequence[str] | Mapping[int, str]
AreaRanges = Mapping[str, tuple[float, float]]


@dataclass
class Settings:
    """The arguments of `MeanAveragePrecision`, which documents them. Raises `ValueError` for a wrong one."""

    box_format: str = "xyxy"
    iou_type: str | Sequence[str] = "bbox"
    iou_thresholds: Sequence[float] | None = None
    rec_thresholds: Sequence[float] | None = None
    max_detection_thresholds: Sequence[int] | None = None
    class_metrics: bool = False
    extended_summary: bool = False
    average: str = "macro"
    backend: str = "pycocotools"
    warn_on_many_detections: bool = True
    protocol: str = "coco"
    interpolation: str | None = None
    area_ranges: AreaRanges | None = None
    class_names: ClassNames | None = None
    class_frequencies: Mapping[int, str] | None = None
    keypoint_sigmas: Sequence[float] | None = None

    rules: dict[str, Protocol] = field(init=False)
    names: dict[int, str] = field(init=False)
    frequencies: dict[int, str] = field(init=False)
    sigmas: tuple[float, ...] = field(init=False)

    def __post_init__(self) -> None:
        check_choice("box_format", self.box_format, BOX_WIDTHS)
        check_choice("average", self.average, ("macro", "micro"))
        check_choice("backend", self.backend, ("pycocotools", "faster_coco_eval"))
        check_choice("protocol", self.protocol, PROTOCOLS)
        for flag in ("class_metrics", "extended_summary"):
            if not isinstance(getattr(self, flag), bool):
                raise ValueError(f"`{flag}` must be True or False, got {getattr(self, flag)!r}")
        iou_types: Sequence[Any] = (
            self.iou_type if isinstance(self.iou_type, (tuple, list)) and self.iou_type else [self.iou_type]
        )
        for iou_type in iou_types:
            check_choice("iou_type", iou_type, IOU_TYPES)
        if self.rotated and "keypoints" in iou_types:
            raise ValueError(f"`iou_type` 'keypoints' needs upright boxes, but `box_format` is {self.box_format!r}")

        overrides = self._overrides()
        self.rules = {iou_type: self._resolve(iou_type, overrides) for iou_type in iou_types}
        self.names = _by_class("class_names", self.class_names)
        self.frequencies = _by_class("class_frequencies", self.class_frequencies)
        for frequency in self.frequencies.values():
            check_choice("class_frequencies", frequency, FREQUENCIES)
        sigmas = _numbers("keypoint_sigmas", self.keypoint_sigmas, "positive numbers", lambda x: 0 < x < math.inf)
        self.sigmas = sigmas or COCO_SIGMAS

    @property
    def rotated(self) -> bool:
        return BOX_WIDTHS[self.box_format] > 4

    @property
    def federated(self) -> bool:
        return PROTOCOLS[self.protocol].federated

    def key_prefix(self, iou_type: str) -> str:
        """What result keys start with: the IoU type, where there are several."""
        return f"{iou_type}_" if len(self.rules) > 1 else ""

    def name_of(self, label: int) -> str:
        return self.names.get(label, str(label))

    def choose_iou_type(self, iou_type: str | None) -> str:
        """The given IoU type, which must be among those evaluated, or the first of them."""
        if iou_type is None:
            return next(iter(self.rules))
        check_choice("iou_type", iou_type, self.rules)
        return iou_type

    def _overrides(self) -> dict[str, Any]:
        """The rules that the arguments set outright."""
        thresholds = _fractions("iou_thresholds", self.iou_thresholds)
        max_detections = _numbers(
            "max_detection_thresholds",
            self.max_detection_thresholds,
            "positive integers",
            lambda limit: isinstance(limit, Integral) and 0 < int(limit) < 1 << 31,
        )
        overrides = {
            "iou_thresholds": thresholds,
            "max_detections": tuple(sorted(map(int, max_detections))),
            "interpolation": self._interpolation(),
        }
        return {rule: value for rule, value in overrides.items() if value}

    def _interpolation(self) -> Interpolation:
        chosen = PROTOCOLS[self.protocol].interpolation
        if self.interpolation not in (None, chosen.name):
            check_choice("interpolation", self.interpolation, INTERPOLATIONS)
            chosen = INTERPOLATIONS[str(self.interpolation)]
        points = _fractions("rec_thresholds", self.rec_thresholds)
        if not points:
            return chosen
        if self.interpolation is not None:
            raise ValueError("`rec_thresholds` defines an interpolation of its own: pass it or `interpolation`")
        return Interpolation(f"{len(points)}-point", "sampled", points)

    def _resolve(self, iou_type: str, overrides: dict[str, Any]) -> Protocol:
        base = COCO_KEYPOINTS if (self.protocol, iou_type) == ("coco", "keypoints") else PROTOCOLS[self.protocol]
        ranges = base.area_ranges if self.area_ranges is None else _area_ranges(self.area_ranges, base.area_ranges[0])
        return replace(base, area_ranges=ranges, **overrides)


def check_choice(argument: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def _numbers(argument: str, given: Any, wanted: str, is_valid: Callable[[Any], bool]) -> tuple[float, ...]:
    if given is None:
        return ()
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, Sequence) or not all(isinstance(x, Real) and is_valid(x) for x in values):
        raise ValueError(f"`{argument}` must be a list of {wanted}, got {given!r}")
    return tuple(map(float, values))


def _fractions(argument: str, given: Any) -> tuple[float, ...]:
    return _numbers(argument, given, "numbers that lie in [0, 1]", lambda x: 0 <= x <= 1)


def _by_class(argument: str, given: object) -> dict[int, str]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(isinstance(label, Integral) for label in given):
        return {int(label): str(text) for label, text in given.items()}
    if isinstance(given, Collection) and not isinstance(given, (str, Mapping, set)):
        return dict(enumerate(map(str, given)))
    raise ValueError(f"`{argument}` must be a sequence of strings, or map integer labels to strings, got {given!r}")


def _area_ranges(given: object, everything: AreaRange) -> tuple[AreaRange, ...]:
    if not isinstance(given, Mapping) or len(given) > MAX_AREA_RANGES:
        raise ValueError(f"`area_ranges` must map at most {MAX_AREA_RANGES} names to (low, high), got {given!r}")
    ranges = {everything.name: everything}
    for name, bounds in given.items():
        # These would overwrite other result keys, such as `map_50` or `mar_100`.
        if not isinstance(name, str) or name.isdigit() or name.endswith("per_class") or name in FREQUENCIES.values():
            raise ValueError(f"`area_ranges` cannot use the name {name!r}: choose a word such as 'tiny'")
        pair = _numbers(f"area_ranges[{name!r}]", bounds, "two numbers", lambda x: not math.isnan(x))
        if len(pair) != 2 or pair[0] > pair[1]:
            raise ValueError(f"`area_ranges[{name!r}]` must be (low, high) with low <= high, got {bounds!r}")
        ranges[name] = AreaRange(name, *pair)
    return tuple(ranges.values())
