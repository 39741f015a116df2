"""What the engine needs to know about a kind of shape."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_map.inputs.columns import Ragged
from lightning_map.inputs.fields import Field
from lightning_map.inputs.instances import Instances
from lightning_map.protocols import Protocol

DrawnAs = Literal["box", "rotated box", "mask", "keypoints"]


class ShapeOptions(NamedTuple):
    """The metric's arguments that say what a shape's numbers mean."""

    #: As given, or else the protocol's own.
    box_format: str
    #: As given, or else COCO's.
    keypoint_sigmas: tuple[float, ...]


class Pairs(NamedTuple):
    """`P` pairs of a detection and a ground truth."""

    #: `[P]`: rows of the geometry's `detections`.
    detection: Tensor
    #: `[P]`: rows of its `ground_truth`.
    gt: Tensor
    #: `[P]`: where the ground truth is a crowd region, so that the overlap is the share of the detection inside it.
    is_region: Tensor
    #: An overlap below this may be given as 0.
    least: float


class Geometry(ABC):
    """The shapes of `N` detections and `G` ground truths. A subclass needs only `name`, `fields` and `overlap`.

    One is built for each block of images in an evaluation, which is the time to check values: `update` reads none.
    """

    #: Its `iou_type` in results.
    name: ClassVar[str]
    #: The keys that `update` must keep for it.
    fields: ClassVar[tuple[Field, ...]]
    #: Optional keys that say more of an object, but nothing of its shape.
    extra_fields: ClassVar[tuple[Field, ...]] = ()
    #: Whether `overlap` is a distance, so that less is better and the thresholds are the most that a match may have.
    is_distance: ClassVar[bool] = False
    #: Whether it sets the areas below. If not, results by size are undefined.
    has_areas: ClassVar[bool] = False
    #: Whether they are in the pixels of an image. If not, COCO's small, medium and large are undefined.
    in_pixels: ClassVar[bool] = True
    #: How its `shown_boxes` and `details` are drawn on a photo, if they can be.
    drawn_as: ClassVar[DrawnAs | None] = None

    #: `[N]` and `[G]` float64, for the size ranges. NaN lies in every range.
    detection_areas: Tensor
    gt_areas: Tensor
    #: `[N]`, if there are any: detections that are not finite, and so match nothing.
    broken: Tensor | None = None
    #: `[N]`, if there can be any: detections that match nothing because a side is negative.
    inverted: Tensor | None = None
    #: `[G]`, if the shape has any such: ground truth that is never a false negative.
    unlabelled: Tensor | None = None
    #: How far beyond its window a ground truth reaches.
    margin: int = 0

    def __init__(self, instances: Instances, options: ShapeOptions, protocol: Protocol) -> None:
        self.instances = instances
        self.protocol = protocol
        #: The `fields` by key, with a row for each object.
        self.detections: dict[str, Any] = instances.detection_fields
        self.ground_truth: dict[str, Any] = instances.gt_fields
        self._first_key = self.fields_for(options)[0].key
        if not self.has_areas:
            self.detection_areas, self.gt_areas = (
                torch.full_like(objects.label, math.nan, dtype=torch.float64)
                for objects in (instances.detections, instances.ground_truth)
            )

    def __init_subclass__(cls) -> None:
        # A filter is sound only for the overlap that it was written for, so a new `overlap` does not inherit one.
        if "cores" not in next(vars(base) for base in cls.__mro__ if {"overlap", "cores"} & vars(base).keys()):
            cls.cores = Geometry.cores  # type: ignore[method-assign]

    @classmethod
    def fields_for(cls, options: ShapeOptions) -> tuple[Field, ...]:
        """`fields`, for a shape whose fields depend on the metric's arguments."""
        return cls.fields

    @classmethod
    def adapt(cls, protocol: Protocol) -> Protocol:
        """The protocol's rules for this shape, if it has its own."""
        return protocol

    @abstractmethod
    def overlap(self, pairs: Pairs) -> Tensor:
        """`[P]`: the IoU, or whatever takes its place."""

    def errors(self, pairs: Pairs) -> dict[str, Tensor]:
        """For a protocol that has `errors`: each one's float64 `[P]` for these true positives; NaN if unknown."""
        raise NotImplementedError(f"{type(self).__name__} measures no errors of its true positives")

    def is_empty(self) -> Tensor:
        """`[N]`: the detections that cover nothing."""
        return self.detection_areas <= 0

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """`[N, d]` and `[G, d]`: numbers that tell one shape from another, by which repeated images are found."""
        found, true = (side[self._first_key].unsqueeze(-1).flatten(1) for side in (self.detections, self.ground_truth))
        return found, true

    def shown_boxes(self) -> tuple[Tensor, Tensor]:
        """`[N, d]` and `[G, d]`: the `box` by which a list of errors says where each shape is."""
        if "boxes" in self.detections and "boxes" in self.ground_truth:
            return self.detections["boxes"], self.ground_truth["boxes"]
        return self.coordinates()

    def details(self, detection: Tensor) -> tuple[Ragged, Ragged] | None:
        """What it takes beside a box to draw the detections at the rows `detection` `[n]`, and all ground truth."""
        return None

    def cores(self, detection: Tensor, least: float) -> Tensor | None:
        """An optional filter, which spares most pairs their `overlap`; `None` has the engine try them all.

        It gives `[n, 4]` corners, in a new tensor, of the part of each detection that must touch a ground truth's
        window to overlap it by `least`, which is above 0, or to lie within the distance `-least`.
        """
        return None

    def windows(self, is_region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        """For `cores`: `[G, 4]` corners of each ground truth's window, and how wide `[G]` a matching core can be."""
        raise NotImplementedError(f"{type(self).__name__} has `cores`, so it needs `windows` too")

    @cached_property
    def gt_sizes(self) -> Tensor:
        """`[G]`: the `area` that the user gave, or else the shape's own."""
        given = self.instances.ground_truth.area
        return torch.where(given > 0, given, self.gt_areas) if "area" in self.ground_truth else self.gt_areas
