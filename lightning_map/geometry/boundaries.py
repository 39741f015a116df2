"""Instance masks, compared along their outlines (Boundary IoU, Cheng et al., 2021)."""

from torch import Tensor

from lightning_map.geometry.bands import Frames, band_areas
from lightning_map.geometry.base import Pairs
from lightning_map.geometry.iou import iou
from lightning_map.geometry.masks import Masks
from lightning_map.ops import indices_of, rows_at

#: How wide a band is, as a share of the image's diagonal.
BAND_WIDTH = 0.02


class Boundaries(Masks):
    """The overlap is the smaller of the masks' IoU and their bands' IoU. With a crowd, it is the masks' alone."""

    name = "boundary"

    def overlap(self, pairs: Pairs) -> Tensor:
        overlap = super().overlap(pairs)
        # Bands can only lower an overlap, so few pairs need them.
        overlap.masked_fill_(overlap < pairs.least, 0)
        near = indices_of((overlap > 0) & ~pairs.is_region)
        if not near.numel():
            return overlap
        detection, gt, is_region = (rows_at(column, near) for column in (pairs.detection, pairs.gt, pairs.is_region))
        sizes = rows_at(self.instances.image_fields["mask_sizes"], rows_at(self.instances.ground_truth.image, gt))
        extents = rows_at(self.extents, detection), rows_at(self.gt_extents, gt)
        frames = Frames.around(*extents, sizes[:, 0], band_width(sizes))
        shared, found, true = band_areas(self.masks, self.gt_masks, detection, gt, frames).double()
        of_bands = iou(shared, found, true, is_region, self.protocol)
        return overlap.scatter_(0, near, of_bands.minimum(rows_at(overlap, near)))


def band_width(sizes: Tensor) -> Tensor:
    """`[n]` int64 pixels, for images of `sizes` `[n, 2]`. A half rounds to even, as in the reference."""
    return sizes.double().square().sum(1).sqrt_().mul_(BAND_WIDTH).round_().clamp_(min=1).long()
