"""The rules that make each community's mAP what it is."""

from lightning_map.protocols.base import AreaRange, Exclusion, Protocol
from lightning_map.protocols.interpolation import INTERPOLATIONS, Interpolation
from lightning_map.protocols.lvis import LVIS
from lightning_map.protocols.voc import DOTA, VOC07, VOC12
from lightning_map.protocols.yolo import ULTRALYTICS, YOLOV5

__all__ = ["INTERPOLATIONS", "PROTOCOLS", "AreaRange", "Exclusion", "Interpolation", "Protocol"]

PROTOCOLS = {protocol.name: protocol for protocol in (Protocol("coco"), VOC07, VOC12, YOLOV5, ULTRALYTICS, LVIS, DOTA)}
