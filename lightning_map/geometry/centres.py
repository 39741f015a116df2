"""3D boxes compared as nuScenes compares them: by the distance between their centres on the ground."""

import math

import torch
from torch import Tensor

from lightning_map.geometry.base import Pairs
from lightning_map.geometry.cuboids import Cuboids, squares_around
from lightning_map.inputs.fields import Field
from lightning_map.ops import lengths, rows_at

_NO_ATTRIBUTE = -1
#: Its front cannot be told from its back.
_SYMMETRIC_CLASS = "barrier"


class Centres(Cuboids):
    is_distance = True
    extra_fields = (Field("velocities", (2,), default=math.nan), Field("attributes", default=_NO_ATTRIBUTE))

    def overlap(self, pairs: Pairs) -> Tensor:
        return lengths(rows_at(self.boxes, pairs.detection)[:, :2].double() - rows_at(self.gt_boxes, pairs.gt)[:, :2])

    def cores(self, detection: Tensor, least: float) -> Tensor:
        return squares_around(rows_at(self.boxes, detection), 0)

    def windows(self, is_region: Tensor, least: float) -> tuple[Tensor, Tensor]:
        return squares_around(self.gt_boxes, -least), self.gt_boxes.new_zeros(1)

    def errors(self, pairs: Pairs) -> dict[str, Tensor]:
        """In translation, scale, orientation, velocity and attribute."""

        def both(key: str) -> tuple[Tensor, Tensor]:
            found, true = rows_at(self.detections[key], pairs.detection), rows_at(self.ground_truth[key], pairs.gt)
            return found.double(), true.double()

        boxes, (velocity, gt_velocity), (attribute, gt_attribute) = map(both, ("boxes", "velocities", "attributes"))
        sides, gt_sides = map(self.sides_of, boxes)
        shared = sides.minimum(gt_sides).prod(1)

        period = torch.full_like(shared, 2 * math.pi)
        if _SYMMETRIC_CLASS in self.protocol.classes:
            labels = rows_at(self.instances.ground_truth.label, pairs.gt)
            period.masked_fill_(labels == self.protocol.label_of(_SYMMETRIC_CLASS), math.pi)
        turn = (boxes[1][:, 6] - boxes[0][:, 6]).remainder(period)
        return {
            "ate": self.overlap(pairs),
            "ase": 1 - (shared / (sides.prod(1) + gt_sides.prod(1) - shared)).nan_to_num_(0.0),
            "aoe": turn.minimum(period - turn),
            "ave": lengths(velocity - gt_velocity),
            "aae": (attribute != gt_attribute).double().masked_fill_(gt_attribute == _NO_ATTRIBUTE, math.nan),
        }
