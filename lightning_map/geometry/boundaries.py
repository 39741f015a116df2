"""Instance masks, compared along their outlines (Boundary IoU, Cheng et al., 2021)."""

from lightning_map.geometry.masks import Masks


class Boundaries(Masks):
    name = "boundary"
