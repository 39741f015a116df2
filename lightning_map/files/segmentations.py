"""COCO segmentations, polygons or run lengths, to and from the form in which masks are kept."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_map.files.annotations import Annotations, refuse
from lightning_map.files.disk import with_progress
from lightning_map.geometry.run_lengths import RunLengthError, read_run_lengths, size_of
from lightning_map.inputs.columns import Ragged, join

MAX_PERIMETER = 10**7
_MASKS_AT_A_TIME = 2000


def encode_masks(side: Annotations, rows: np.ndarray, image: np.ndarray, sizes: list[Any]) -> Ragged:
    """Encode the masks at `rows`, which are in the images `image`. Fills in the `sizes` that are `None`."""
    parts = []
    for start in with_progress(range(0, len(rows), _MASKS_AT_A_TIME), f"Masks of {side.path.name}"):
        part = slice(start, start + _MASKS_AT_A_TIME)
        masks, own_sizes = [], []
        try:
            for index, (row, position) in enumerate(zip(rows[part].tolist(), image[part].tolist(), strict=True)):
                mask = side.masks[row]
                masks.append(mask if isinstance(mask, dict) else _rasterise(mask, sizes[position], index))
                own_sizes.append(size_of(masks[-1], index))
                sizes[position] = sizes[position] or own_sizes[-1]
                if own_sizes[-1] != sizes[position]:
                    raise RunLengthError(index, f"has size {own_sizes[-1]}, but its image has size {sizes[position]}")
            parts.append(read_run_lengths(masks, own_sizes))
        except RunLengthError as error:
            refuse(side.locate(int(rows[start + error.index])), f"the segmentation {error}")
    return Ragged(join([p.values for p in parts], torch.int32), join([p.counts for p in parts], torch.int64))


def _rasterise(polygons: list[Any], size: tuple[float, float] | None, index: int) -> Any:
    """With pycocotools, since no other rasteriser sets quite the same pixels."""
    if size is None or not polygons:
        raise RunLengthError(index, "is a polygon in an image without 'height' and 'width'" if polygons else "is empty")
    height, width = size_of({"size": [int(side) for side in size], "counts": ""}, index)
    if not any(isinstance(polygon, list) for polygon in polygons):
        polygons = [polygons]  # one polygon, without the list round it
    if not all(isinstance(polygon, list) for polygon in polygons):
        raise RunLengthError(index, "mixes numbers and lists of numbers")
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # fewer points cover nothing
    if not polygons:
        return {"size": [height, width], "counts": [height * width]}
    for polygon in polygons:
        # The rasteriser allocates memory for the whole outline, and does not check what it gets.
        points = np.array(polygon[: len(polygon) // 2 * 2]).reshape(-1, 2)
        if len(polygon) % 2 or not np.abs(np.diff(points, axis=0, prepend=0)).sum() <= MAX_PERIMETER:
            raise RunLengthError(
                index, f"is not pairs of coordinates, with an outline of up to {MAX_PERIMETER:,} pixels"
            )
    try:
        from pycocotools import mask as coco_mask
    except ImportError as error:
        raise ImportError("Polygons need pycocotools: install it, or the `polygons` extra of lightning_map") from error
    return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))


def compress(mask: Tensor) -> dict[str, Any]:
    """An `[H, W]` bool mask as COCO's compressed run lengths."""
    pixels = mask.T.flatten().numpy()
    runs = np.diff(np.flatnonzero(np.diff(pixels, prepend=False)), prepend=0, append=pixels.size)
    runs[3:] -= runs[1:-2].copy()
    text = bytearray()
    for number in runs.tolist():
        while not -16 <= number < 16:
            text.append(48 + 32 + (number & 31))
            number >>= 5
        text.append(48 + (number & 31))
    return {"size": list(mask.shape), "counts": text.decode()}
