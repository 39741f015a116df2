"""YOLOv5, and its successor from Ultralytics."""

from dataclasses import replace

from lightning_map.protocols.base import ANY_SIZE, SIZES, Protocol
from lightning_map.protocols.interpolation import INTERPOLATIONS

YOLOV5 = Protocol(
    "yolov5",
    interpolation=INTERPOLATIONS["yolov5"],
    area_ranges=(ANY_SIZE, *SIZES),
    max_detections=(),
    arithmetic="yolo",
    second_choice=False,
    tie="first",
    crowds="dropped",
    smoothed_f1=True,
)
ULTRALYTICS = replace(
    YOLOV5,
    name="ultralytics",
    interpolation=INTERPOLATIONS["ultralytics"],
    rotated_overlap="probiou",
    second_choice=True,
)
