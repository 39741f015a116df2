"""The shapes that can be evaluated. The engine sees only the `Geometry` interface."""

from lightning_map.geometry.aligned import AlignedBoxes
from lightning_map.geometry.base import Geometry, Pairs, ShapeOptions
from lightning_map.geometry.boundaries import Boundaries
from lightning_map.geometry.boxes import Boxes
from lightning_map.geometry.centres import Centres
from lightning_map.geometry.cuboids import Cuboids
from lightning_map.geometry.keypoints import Keypoints
from lightning_map.geometry.masks import Masks
from lightning_map.geometry.rotated import RotatedBoxes
from lightning_map.inputs.fields import Field

__all__ = ["Boxes", "Field", "Geometry", "Keypoints", "Masks", "Pairs", "RotatedBoxes", "ShapeOptions"]

#: What `iou_type="bbox"` means under each `box_format`.
BY_BOX_FORMAT: dict[str, type[Geometry]] = {
    box_format: geometry for geometry in (Boxes, RotatedBoxes, AlignedBoxes, Cuboids) for box_format in geometry.widths
}
#: The same, under a protocol that matches by distance.
BY_BOX_FORMAT_AND_DISTANCE: dict[str, type[Geometry]] = dict.fromkeys(Centres.widths, Centres)

#: What the other values of `iou_type` mean.
BY_NAME: dict[str, type[Geometry]] = {geometry.name: geometry for geometry in (Masks, Boundaries, Keypoints)}
