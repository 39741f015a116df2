"""The spread of mAP over resamples of the images, from the match records alone."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_map.engine.average_precision import score
from lightning_map.engine.records import Records
from lightning_map.protocols import Protocol


def resample_map(records: Records, protocol: Protocol, images: int, resamples: int, seed: int) -> Tensor:
    """`[resamples]` mAPs. The same `images`, `resamples` and `seed` draw the same images, on any device."""
    headline = replace(protocol, area_ranges=protocol.area_ranges[:1], caps=())
    generator = torch.Generator("cpu").manual_seed(seed)
    figures = []
    for _ in range(resamples):
        drawn = torch.randint(max(images, 1), (images,), generator=generator, device="cpu")
        times = drawn.bincount(minlength=images).to(records.device, torch.int32)
        figures.append(score(records.repeated(times), headline).average_precision.nanmean())
    return torch.stack(figures)
