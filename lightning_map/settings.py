"""The user's arguments, checked once and resolved into one protocol for each IoU type."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from lightning_map.geometry import BY_BOX_FORMAT, BY_BOX_FORMAT_AND_DISTANCE, BY_NAME, Geometry, ShapeOptions
from lightning_map.geometry.keypoints import COCO_SIGMAS
from lightning_map.inputs.fields import Layout
from lightning_map.protocols import INTERPOLATIONS, PROTOCOLS, AreaRange, Interpolation, Protocol
from lightning_map.protocols.hierarchy import ancestors_in
from lightning_map.protocols.stored import from_version_1

FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}
MAX_AREA_RANGES = 62  # with "all", one bit each in an int64

IouTypes = str | type[Geometry] | Sequence[str | type[Geometry]]
ClassNames = Sequence[str] | Mapping[int, str] | Mapping[str, int]
ClassHierarchy = Mapping[Any, Any]
AreaRanges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Scoring:
    """All that results need to know of the settings."""

    #: By IoU type.
    protocols: dict[str, Protocol]
    average: str
    class_names: dict[int, str]
    #: `None` unless results are to be broken down by frequency.
    class_frequencies: dict[int, str] | None

    @property
    def first_protocol(self) -> Protocol:
        """That of the first IoU type."""
        return next(iter(self.protocols.values()))

    def key_prefix(self, iou_type: str) -> str:
        """What result keys start with: the IoU type, where there are several."""
        return f"{iou_type}_" if len(self.protocols) > 1 else ""

    def name_of(self, label: int) -> str:
        return self.class_names.get(label, str(label))

    def choose_iou_type(self, iou_type: str | None) -> str:
        """The given IoU type, which must be among those evaluated, or the first of them."""
        if iou_type is None:
            return next(iter(self.protocols))
        check_choice("iou_type", iou_type, self.protocols)
        return iou_type


@dataclass
class Settings:
    """The arguments of `MeanAveragePrecision`, which documents them. Raises `ValueError` for a wrong one."""

    #: `None` means the protocol's own; the `layout` has the one in force.
    box_format: str | None = None
    iou_type: IouTypes = "bbox"
    iou_thresholds: Sequence[float] | None = None
    rec_thresholds: Sequence[float] | None = None
    max_detection_thresholds: Sequence[int] | None = None
    class_metrics: bool = False
    extended_summary: bool = False
    average: str = "macro"
    backend: str = "pycocotools"
    warn_on_many_detections: bool = True
    protocol: str | Protocol = "coco"
    interpolation: str | None = None
    area_ranges: AreaRanges | None = None
    class_names: ClassNames | None = None
    class_frequencies: Mapping[int, str] | None = None
    keypoint_sigmas: Sequence[float] | None = None
    class_hierarchy: ClassHierarchy | None = None

    #: By IoU type.
    geometries: dict[str, type[Geometry]] = field(init=False)
    shape_options: ShapeOptions = field(init=False)
    layout: Layout = field(init=False)
    scoring: Scoring = field(init=False)

    def __post_init__(self) -> None:
        check_choice("average", self.average, ("macro", "micro"))
        check_choice("backend", self.backend, ("pycocotools", "faster_coco_eval"))
        for flag in ("class_metrics", "extended_summary"):
            if not isinstance(getattr(self, flag), bool):
                raise ValueError(f"`{flag}` must be True or False, got {getattr(self, flag)!r}")
        if not isinstance(self.protocol, Protocol):
            check_choice("protocol", self.protocol, PROTOCOLS)
        protocol = self.protocol if isinstance(self.protocol, Protocol) else PROTOCOLS[self.protocol]
        own_format = next((shape for shape in protocol.shapes if shape in BY_BOX_FORMAT), "xyxy")
        box_format = own_format if self.box_format is None else self.box_format
        check_choice("box_format", box_format, BY_BOX_FORMAT)
        class_names = _by_class("class_names", self.class_names)
        protocol = self._for_classes(protocol, class_names)

        chosen = (_geometry(iou_type, box_format, protocol) for iou_type in as_tuple(self.iou_type))
        self.geometries = {geometry.name: geometry for geometry in chosen}
        sigmas = _numbers("keypoint_sigmas", self.keypoint_sigmas, "positive numbers", lambda x: 0 < x < math.inf)
        self.shape_options = ShapeOptions(box_format, sigmas or COCO_SIGMAS)
        self.layout = Layout(
            tuple(field for geometry in self.geometries.values() for field in geometry.fields_for(self.shape_options)),
            (
                *(field for geometry in self.geometries.values() for field in geometry.extra_fields),
                *(field for exclusion in protocol.exclusions for field in exclusion.fields),
            ),
            box_format,
        )
        frequencies = _by_class("class_frequencies", self.class_frequencies)
        for frequency in frequencies.values():
            check_choice("class_frequencies", frequency, FREQUENCIES)
        self.scoring = Scoring(
            {name: self._resolve(protocol, geometry) for name, geometry in self.geometries.items()},
            self.average,
            class_names,
            frequencies if protocol.by_frequency or self.class_frequencies is not None else None,
        )

    @property
    def first_geometry(self) -> type[Geometry]:
        """That of the first IoU type."""
        return next(iter(self.geometries.values()))

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, so that a pickle names no module that could move."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = {field.name: state[field.name] for field in fields(self) if field.init and field.name in state}
        if "rules" in state and state["protocol"] not in PROTOCOLS:  # version 0.1, with a protocol of the user's own
            arguments["protocol"] = from_version_1(vars(next(iter(state["rules"].values()))))
        vars(self).update(vars(Settings(**arguments)))

    def _for_classes(self, protocol: Protocol, class_names: dict[int, str]) -> Protocol:
        """The protocol, with what it must know of the user's classes."""
        if self.class_hierarchy is not None:
            if protocol.ancestors is None:
                raise ValueError(f"`class_hierarchy` is for `protocol='openimages'`, not for {protocol.name!r}")
            protocol = replace(protocol, ancestors=ancestors_in(self.class_hierarchy, class_names))
        goes_by_class = protocol.classes or protocol.errors or protocol.ancestors or protocol.limit_per == "class"
        if self.average == "micro" and goes_by_class:
            raise ValueError(f"`average='micro'` disregards the labels, but the rules of {protocol.name!r} go by them")
        labels = labels_by_name(class_names)
        if missing := [name for name in protocol.classes if name not in labels]:
            raise ValueError(
                f"`protocol` {protocol.name!r} averages over its {len(protocol.classes)} classes, each with its own "
                f"rules, so `class_names` must say which label each has. It lacks {', '.join(missing)}."
            )
        return replace(protocol, labels=tuple(labels[name] for name in protocol.classes))

    def _resolve(self, protocol: Protocol, geometry: type[Geometry]) -> Protocol:
        """The protocol's rules for one geometry, with those that the arguments set outright."""
        protocol = geometry.adapt(protocol)
        if geometry.is_distance:
            thresholds = _numbers("iou_thresholds", self.iou_thresholds, "distances", lambda x: 0 <= x < math.inf)
            if not (thresholds or protocol.by_distance):
                raise ValueError(f"{geometry.name!r} matches by distance: give the distances as `iou_thresholds`")
        else:
            thresholds = _fractions("iou_thresholds", self.iou_thresholds)
            if protocol.by_distance:
                raise ValueError(f"`protocol` {protocol.name!r} matches by distance, but {geometry.name!r} by overlap")
        limits = _numbers(
            "max_detection_thresholds",
            self.max_detection_thresholds,
            "positive integers",
            lambda limit: isinstance(limit, Integral) and 0 < int(limit) < 1 << 31,
        )
        ranges = protocol.area_ranges
        return replace(
            protocol,
            iou_thresholds=thresholds or protocol.iou_thresholds,
            by_distance=geometry.is_distance,
            max_detections=tuple(sorted(map(int, limits))) or protocol.max_detections,
            interpolation=self._interpolation(protocol.interpolation),
            area_ranges=ranges if self.area_ranges is None else _area_ranges(self.area_ranges, ranges[0]),
        )

    def _interpolation(self, chosen: Interpolation) -> Interpolation:
        if self.interpolation not in (None, chosen.name):
            check_choice("interpolation", self.interpolation, INTERPOLATIONS)
            chosen = INTERPOLATIONS[str(self.interpolation)]
        points = _fractions("rec_thresholds", self.rec_thresholds)
        if not points:
            return chosen
        if self.interpolation is not None:
            raise ValueError("`rec_thresholds` defines an interpolation of its own: pass it or `interpolation`")
        return Interpolation(f"{len(points)}-point", "sampled", points)


def as_tuple(iou_type: IouTypes) -> tuple[Any, ...]:
    return tuple(iou_type) if isinstance(iou_type, (tuple, list)) and iou_type else (iou_type,)


def labels_by_name(class_names: Mapping[int, str]) -> dict[str, int]:
    """With the names spelled as a benchmark spells them: "Traffic cone" is `traffic_cone`."""
    return {re.sub("[ -]", "_", name.casefold()): label for label, name in class_names.items()}


def check_choice(argument: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def _geometry(iou_type: Any, box_format: str, protocol: Protocol) -> type[Geometry]:
    by_format = BY_BOX_FORMAT | BY_BOX_FORMAT_AND_DISTANCE if protocol.by_distance else BY_BOX_FORMAT
    boxes = by_format[box_format]
    if isinstance(iou_type, type) and issubclass(iou_type, Geometry):
        geometry = iou_type
    else:
        check_choice("iou_type", iou_type, [boxes.name, *BY_NAME])
        geometry = BY_NAME.get(iou_type, boxes)
        if geometry.in_pixels and not boxes.in_pixels:
            raise ValueError(f"`iou_type` {iou_type!r} is for images, but `box_format` {box_format!r} is not")
    argument, shape = ("box_format", box_format) if geometry.name == boxes.name else ("iou_type", geometry.name)
    if protocol.shapes and shape not in protocol.shapes:
        shapes = ", ".join(map(repr, protocol.shapes))
        raise ValueError(f"`protocol` {protocol.name!r} is only for {shapes}, not for `{argument}` {shape!r}")
    return geometry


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
    if isinstance(given, Mapping) and all(isinstance(label, Integral) for label in given.values()):
        return {int(label): str(text) for text, label in given.items()}
    if isinstance(given, Collection) and not isinstance(given, (str, Mapping, set)):
        return dict(enumerate(map(str, given)))
    raise ValueError(
        f"`{argument}` must be a sequence of strings, or map integer labels to strings or back, got {given!r}"
    )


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
