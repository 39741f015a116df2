"""Pascal VOC, and DOTA, whose devkit grew out of VOC's."""

from dataclasses import replace

from lightning_map.protocols.base import ANY_SIZE, SIZES, Protocol
from lightning_map.protocols.interpolation import INTERPOLATIONS, Interpolation

VOC07 = Protocol(
    "voc07",
    iou_thresholds=(0.5,),
    interpolation=INTERPOLATIONS["11-point"],
    area_ranges=(ANY_SIZE, *SIZES),
    max_detections=(),
    arithmetic="voc",
    second_choice=False,
    tie="first",
    crowds="difficult",
    difficult="ignores_all",
)
VOC12 = replace(VOC07, name="voc12", interpolation=INTERPOLATIONS["all-point"])
DOTA = replace(
    VOC07,
    name="dota",
    interpolation=Interpolation("11-point", "sampled", tuple(step * 0.1 for step in range(11))),
    arithmetic="coco",
    strict=True,
)
