"""What must travel with a diagnosis, beside boxes, for any rank to draw its errors: never pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.geometry import Geometry
from lightning_map.inputs.columns import Ragged
from lightning_map.inputs.instances import ImageRows
from lightning_map.ops import indices_of, repeat_each, rows_at


@dataclass(frozen=True)
class Values(ImageRows):
    values: Tensor


@dataclass(frozen=True)
class Shapes:
    """One side's shapes."""

    #: The geometry's `details`, back to back, and `[m, 2]`: their objects' positions in the image, and their lengths.
    details: Values
    detailed: Values


@dataclass(frozen=True)
class Exhibits:
    detections: Shapes
    ground_truth: Shapes
    #: `[images, 2]`: the height and width of each image's masks, or zeros.
    mask_sizes: Values


def exhibits_of(geometry: Geometry, in_detail: Tensor) -> Exhibits:
    """The masks or keypoints of the ground truth and of the detections `in_detail` `[N]`."""
    instances, chosen = geometry.instances, indices_of(in_detail)
    found, true = instances.detections.image, instances.ground_truth.image
    details = geometry.details(chosen) or (None, None)
    images = torch.arange(instances.image_count, dtype=found.dtype, device=found.device)
    sizes = instances.image_fields["mask_sizes"] if geometry.drawn_as == "mask" else images.new_zeros(len(images), 2)
    return Exhibits(
        _shapes(found, instances.detection_starts, chosen, details[0]),
        _shapes(true, instances.gt_starts, torch.arange(len(true), device=true.device), details[1]),
        Values(images, sizes),
    )


def _shapes(image: Tensor, starts: Tensor, rows: Tensor, details: Ragged | None) -> Shapes:
    if details is None:
        rows = rows[:0]
        details = Ragged(rows, rows)
    owner = rows_at(image, rows)
    return Shapes(
        Values(repeat_each(owner, details.counts, len(details.values)), details.values),
        Values(owner, torch.stack([rows - rows_at(starts, owner), details.counts], 1)),
    )
