"""Actions in time, as on ActivityNet and THUMOS."""

from lightning_map.protocols.base import ANY_SIZE, SIZES, Protocol
from lightning_map.protocols.interpolation import INTERPOLATIONS

ACTIVITYNET = Protocol(
    "activitynet",
    shapes=("start_end",),
    interpolation=INTERPOLATIONS["all-point"],
    area_ranges=(ANY_SIZE, *SIZES),
    max_detections=(),
    equal_scores="last",
)
