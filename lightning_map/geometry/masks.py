"""Instance masks, encoded as they arrive and compared by pixel IoU."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from lightning_map.geometry.base import Geometry, could_reach, ratio
from lightning_map.geometry.run_lengths import RunLengthError, read_run_lengths, size_of
from lightning_map.geometry.strips import MAX_SIDE, Strips, from_dense, measure, shared_pixels
from lightning_map.inputs.columns import join, on_host
from lightning_map.inputs.fields import Side
from lightning_map.inputs.instances import Instances
from lightning_map.ops import indices_of, rows_at
from lightning_map.protocols import Protocol
from lightning_map.settings import Settings

_Size = tuple[int, int]


class Masks(Geometry):
    @staticmethod
    def read(detections: Side, ground_truth: Side, settings: Settings) -> dict[str, Tensor]:
        sizes = []
        for index in range(len(ground_truth.images)):
            found, true = _size(detections, index), _size(ground_truth, index)
            if found and true and found != true:
                detections.refuse(index, "masks", f"have size {found}, but the target's masks have size {true}")
            sizes.append(found or true or (0, 0))
        batch = {"mask_sizes": on_host(sizes).reshape(-1, 2)}
        for prefix, side in (("pred", detections), ("target", ground_truth)):
            parts = list(_encode(side, sizes))
            batch[f"{prefix}_mask_changes"] = join([part.changes for part in parts], torch.int32)
            batch[f"{prefix}_mask_counts"] = join([part.counts for part in parts], torch.int64)
        return batch

    def __init__(self, instances: Instances, settings: Settings, protocol: Protocol) -> None:
        self.protocol = protocol
        heights = instances.column("mask_sizes")[:, 0]
        self.masks, self.gt_masks = (stored_masks(instances, prefix) for prefix in ("pred", "target"))
        self.detection_areas, self.extents = measure(self.masks, rows_at(heights, instances.detections.image))
        self.gt_areas, self.gt_extents = measure(self.gt_masks, rows_at(heights, instances.ground_truth.image))
        self.pixels = self.detection_areas
        if "pred_area" in instances.state:  # a COCO results file sizes masks by the boxes beside them
            given = instances.column("pred_area")
            self.detection_areas = torch.where(given > 0, given, self.pixels)

    def overlap(self, detection: Tensor, gt: Tensor, region: Tensor, least: float) -> Tensor:
        extents = rows_at(self.extents, detection), rows_at(self.gt_extents, gt)
        areas = rows_at(self.pixels, detection), rows_at(self.gt_areas, gt)
        near = indices_of(could_reach(extents, areas, region, least, self.protocol))
        shared = shared_pixels(self.masks, self.gt_masks, rows_at(detection, near), rows_at(gt, near))
        return ratio(torch.zeros_like(areas[0]).scatter_(0, near, shared.double()), *areas, region, self.protocol)


def stored_masks(instances: Instances, prefix: str) -> Strips:
    return Strips(instances.column(f"{prefix}_mask_changes"), instances.column(f"{prefix}_mask_counts"))


def _has_run_lengths(side: Side, index: int) -> bool:
    return isinstance(side.get(index, "masks"), (list, tuple))


def _size(side: Side, index: int) -> _Size | None:
    """Check one image's masks and return their size, or `None` if it has none."""
    masks = side.get(index, "masks")
    side.check_length(index, "masks", len(masks) if hasattr(masks, "__len__") else 0)
    if not side.counts[index]:
        return None
    if not _has_run_lengths(side, index):
        shape = tuple(side.tensor(index, "masks").shape)
        if len(shape) < 3 or shape[1:-2] not in ((), (1,)) or max(shape[-2:]) > MAX_SIDE:
            side.refuse(index, "masks", f"must be (N, H, W) or (N, 1, H, W), with sides to {MAX_SIDE:,}, got {shape}")
        return shape[-2], shape[-1]
    try:
        sizes = {size_of(mask, number) for number, mask in enumerate(masks)}
    except RunLengthError as error:
        side.refuse(index, "masks", f"item {error.index} {error}")
    if len(sizes) > 1:
        side.refuse(index, "masks", f"differ in size: {sorted(sizes)}")
    return sizes.pop()


def _encode(side: Side, sizes: list[_Size]) -> Iterator[Strips]:
    filled = [index for index, count in enumerate(side.counts) if count]
    for has_run_lengths, images in groupby(filled, key=lambda index: _has_run_lengths(side, index)):
        if not has_run_lengths:
            yield from (from_dense(side.tensor(index, "masks").flatten(0, -3)) for index in images)
            continue
        items = [(index, number, mask) for index in images for number, mask in enumerate(side.get(index, "masks"))]
        try:
            yield read_run_lengths([mask for _, _, mask in items], [sizes[index] for index, _, _ in items])
        except RunLengthError as error:
            index, number, _ = items[error.index]
            side.refuse(index, "masks", f"item {number} {error}")
