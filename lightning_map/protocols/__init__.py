"""The rules that make each community's mAP what it is."""

from lightning_map.protocols.activitynet import ACTIVITYNET
from lightning_map.protocols.base import AreaRange, Exclusion, Protocol, TruePositiveError
from lightning_map.protocols.interpolation import INTERPOLATIONS, Interpolation
from lightning_map.protocols.lvis import LVIS, LVIS_FIXED
from lightning_map.protocols.nuscenes import NUSCENES
from lightning_map.protocols.openimages import OPEN_IMAGES
from lightning_map.protocols.scannet import SCANNET
from lightning_map.protocols.voc import DOTA, VOC07, VOC12
from lightning_map.protocols.yolo import ULTRALYTICS, YOLOV5

__all__ = ["INTERPOLATIONS", "PROTOCOLS", "AreaRange", "Exclusion", "Interpolation", "Protocol", "TruePositiveError"]

_IN_IMAGES = Protocol("coco"), VOC07, VOC12, YOLOV5, ULTRALYTICS, LVIS, LVIS_FIXED, DOTA, OPEN_IMAGES
PROTOCOLS = {protocol.name: protocol for protocol in (*_IN_IMAGES, NUSCENES, SCANNET, ACTIVITYNET)}
