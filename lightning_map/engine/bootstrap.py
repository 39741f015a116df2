"""The spread of mAP over resamples of the images, from the match records alone."""

import torch
from torch import Tensor

from lightning_map.engine.average_precision import score
from lightning_map.engine.ranking import Ranking


def resample_map(ranking: Ranking, images: int, resamples: int, seed: int) -> Tensor:
    """`[resamples]` mAPs. The same `images`, `resamples` and `seed` draw the same images, on any device."""
    if images < 2:  # every resample would be the same, which says nothing of the spread
        return torch.full((resamples,), torch.nan, dtype=torch.float64, device=ranking.lanes.device)
    headline = ranking.headline()
    generator = torch.Generator("cpu").manual_seed(seed)
    figures = []
    for _ in range(resamples):
        drawn = torch.randint(images, (images,), generator=generator, device="cpu")
        times = drawn.bincount(minlength=images).to(ranking.lanes.device, torch.int32)
        figures.append(score(headline.repeated(times)).average_precision.nanmean())
    return torch.stack(figures)
