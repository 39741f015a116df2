"""A few numbers for each image, by which it can be known again without its shapes."""

import torch
from torch import Tensor

from lightning_map.geometry import Geometry
from lightning_map.ops import rows_at, run_sums, segment_sums

_ODD_MULTIPLIER = -0x61C8864680B583EB  # 2**64 over the golden ratio
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def ground_truth_hashes(geometry: Geometry) -> Tensor:
    """`[images]`: 40 bits that are equal for the same ground truth, to the last bit, and 0 for none."""
    instances = geometry.instances
    words = torch.column_stack(
        [instances.ground_truth.label, (geometry.coordinates()[1].double() + 0.0).view(torch.int64)]
    )
    salts = torch.arange(1, words.shape[1] + 1, device=words.device) * _ODD_MULTIPLIER
    return run_sums(_mixed(_mixed(words + salts).sum(1)), instances.gt_starts) & (1 << 40) - 1


def ground_truth_checksums(geometry: Geometry) -> Tensor:
    """`[images]` float64 that are close for the same ground truth, whatever its box format and type."""
    instances, coordinates = geometry.instances, geometry.coordinates()[1].double().nan_to_num(0, 0, 0)
    # Uneven weights, so that a change in one coordinate does not cancel one in another.
    row, column = (torch.arange(size, dtype=torch.float64, device=instances.device) for size in coordinates.shape)
    row -= rows_at(instances.gt_starts, instances.ground_truth.image)
    weighted = (coordinates.abs_() * (column * _GOLDEN_RATIO).frac_().add_(1)).sum(1)
    return segment_sums(weighted * (row * _GOLDEN_RATIO**0.5).frac_().add_(1), instances.gt_starts)


def prediction_summaries(geometry: Geometry) -> Tensor:
    """`[images, 4]` float32 that are close for nearly the same detections, in any order and give or take a weak one."""
    instances, coordinates = geometry.instances, geometry.coordinates()[0]
    weight = instances.detections.score.float().abs()
    factors = 1, geometry.detection_areas.float(), coordinates[:, 0].float(), coordinates[:, -1].float()
    terms = ((weight * factor).abs_().nan_to_num_(0, 0) for factor in factors)
    return torch.stack([segment_sums(values, instances.detection_starts) for values in terms], 1)


def _mixed(words: Tensor) -> Tensor:
    words = (words ^ words >> 32) * _ODD_MULTIPLIER
    return words ^ words >> 29
