"""Indoor 3D detection, as on ScanNet and SUN RGB-D."""

from lightning_map.protocols.base import ANY_SIZE, SIZES, Protocol
from lightning_map.protocols.interpolation import INTERPOLATIONS

SCANNET = Protocol(
    "scannet",
    shapes=("xyzlwh_yaw", "xyzxyz"),
    iou_thresholds=(0.25, 0.5),
    named_thresholds=(0.25, 0.5, 0.75),
    interpolation=INTERPOLATIONS["all-point"],
    area_ranges=(ANY_SIZE, *SIZES),
    max_detections=(),
    strict=True,
    second_choice=False,
    tie="first",
)
