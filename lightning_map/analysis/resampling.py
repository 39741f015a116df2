"""Draw the subsets of the images whose APs show how much AP varies."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.engine.ordering import Ordering
from lightning_map.engine.subsets import ap_of_subsets

# Each group costs one evaluation, and this many are enough to show a skew.
_MOST_GROUPS = 32


@dataclass(frozen=True)
class Resampled:
    """Float64 values, on the CPU, for subsets of `images` images. NaN without ground truth.

    The columns are the `C` classes that have an AP, or just one for their mean.
    """

    images: int
    #: `[resamples, C]`: for random halves, of `images // 2` each.
    halves: Tensor
    #: `[groups, C]`: for all the images but one group, each group in turn.
    jackknife: Tensor

    def __sub__(self, other: "Resampled") -> "Resampled":
        return Resampled(self.images, self.halves - other.halves, self.jackknife - other.jackknife)

    def mean(self) -> "Resampled":
        """From each class's AP to mAP."""
        return Resampled(self.images, self.halves.nanmean(1, keepdim=True), self.jackknife.nanmean(1, keepdim=True))


def resample_ap(ordering: Ordering, images: int, resamples: int, seed: int) -> Resampled:
    """The same `images`, `resamples` and `seed` draw the same subsets, on any device.

    Drawing with replacement would understate the spread. A class that one image holds keeps its AP however often that
    image is drawn, so it moves mAP only by dropping out, which gives about 0.6 of its variance. Halves give all of it.
    """
    is_present = ordering.has_ap(ordering.gt_counts)[0].cpu()
    if images < 2:  # nothing can be left out
        undefined = torch.full((resamples, int(is_present.sum())), torch.nan, dtype=torch.float64, device="cpu")
        return Resampled(images, undefined, undefined)
    generator = torch.Generator("cpu").manual_seed(seed)

    def shuffled() -> Tensor:
        return torch.randperm(images, generator=generator, device="cpu")

    halves = [shuffled() < images // 2 for _ in range(resamples)]
    groups = min(images, _MOST_GROUPS)
    group = shuffled() % groups
    subsets = torch.stack([*halves, *(group != left_out for left_out in range(groups))])
    return Resampled(images, *ap_of_subsets(ordering, subsets).cpu()[:, is_present].split([resamples, groups]))
