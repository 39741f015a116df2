"""What models and data sets give, as the `(preds, target)` of `update`."""

from lightning_map.adapters.models import from_detr, from_yolo
from lightning_map.adapters.nuscenes import from_nuscenes

__all__ = ["from_detr", "from_nuscenes", "from_yolo"]
