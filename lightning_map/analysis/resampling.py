"""The spread of mAP over resamples of the images, from the match records alone."""

import torch
from torch import Tensor

from lightning_map.engine.average_precision import score
from lightning_map.engine.ordering import Ordering


def resample_map(ordering: Ordering, images: int, resamples: int, seed: int) -> Tensor:
    """`[resamples]` mAPs. The same `images`, `resamples` and `seed` draw the same images, on any device."""
    if images < 2:  # every resample would be the same, which says nothing of the spread
        return torch.full((resamples,), torch.nan, dtype=torch.float64, device=ordering.lanes.device)
    headline = ordering.headline()
    generator = torch.Generator("cpu").manual_seed(seed)
    figures = []
    for _ in range(resamples):
        drawn = torch.randint(images, (images,), generator=generator, device="cpu")
        times = drawn.bincount(minlength=images).to(ordering.lanes.device, torch.int32)
        figures.append(score(headline.repeated(times)).average_precision.nanmean())
    return torch.stack(figures)
