"""The shapes that can be evaluated. The engine sees only the `Geometry` interface."""

from lightning_map.geometry.base import Geometry
from lightning_map.geometry.boxes import Boxes
from lightning_map.geometry.keypoints import Keypoints
from lightning_map.geometry.masks import Masks
from lightning_map.geometry.rotated import RotatedBoxes
from lightning_map.settings import Settings

__all__ = ["Geometry", "geometry_of"]

_GEOMETRIES: dict[str, type[Geometry]] = {"bbox": Boxes, "segm": Masks, "keypoints": Keypoints}


def geometry_of(iou_type: str, settings: Settings) -> type[Geometry]:
    return RotatedBoxes if iou_type == "bbox" and settings.rotated else _GEOMETRIES[iou_type]
