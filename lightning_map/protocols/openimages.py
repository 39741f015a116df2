"""The Open Images challenge: boxes around groups, classes verified image by image, and a hierarchy of classes."""

from dataclasses import dataclass
from functools import reduce
from operator import le
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_map.inputs.columns import Column
from lightning_map.inputs.fields import Field, LabelList, Presence
from lightning_map.inputs.instances import Instances
from lightning_map.inputs.sides import Side
from lightning_map.ops import compare, is_among, moved, pair_keys
from lightning_map.protocols.base import ANY_SIZE, SIZES, Exclusion, Protocol
from lightning_map.protocols.interpolation import INTERPOLATIONS
from lightning_map.protocols.relatives import with_relatives

if TYPE_CHECKING:
    from lightning_map.geometry import Geometry

_LOWEST_SCORE = -10


@dataclass(frozen=True)
class GroupOf(Field):
    """`is_group_of`, kept as `iscrowd`, which is its name in Open Images converted to COCO's format.

    The CSV files have -1 for unknown, which is no group.
    """

    def read(self, side: Side, other: Side) -> Column | None:
        given = [side.column(key, (), self.default) for key in ("is_group_of", self.key) if side.has(key)]
        masks = (moved(flags if flags.dtype is torch.bool else flags > 0, given[0].device) for flags in given)
        return reduce(torch.logical_or, masks) if given else None


class VerifiedLabels(Exclusion):
    """A detection counts only where its class has a box or an image label, of either sign."""

    fields = (
        GroupOf("iscrowd", of="target", default=0),
        LabelList("pos_category_ids"),
        LabelList("neg_category_ids"),
        Presence("lists_labels", subjects=("pos_category_ids", "neg_category_ids")),
    )

    def dropped_detections(self, instances: Instances, geometry: "Geometry") -> Tensor:
        instances.count_later("unverified", ~instances.image_fields["lists_labels"].bool())
        ancestors = geometry.protocol.ancestors or ()
        kinds = (
            instances.detections,
            instances.ground_truth,
            with_relatives(instances.listed("pos_category_ids"), ancestors)[0],
            with_relatives(instances.listed("neg_category_ids"), tuple(pair[::-1] for pair in ancestors))[0],
        )
        bound, (found, *verified) = pair_keys([(kind.image, kind.label) for kind in kinds], instances.image_count)
        return ~is_among(found, verified, bound) | geometry.is_empty() | _is_too_low(instances)


def _is_too_low(instances: Instances) -> Tensor:
    score = instances.detections.score
    is_low = compare(le, score, _LOWEST_SCORE)
    return is_low & score.isfinite() if instances.has_nan_scores else is_low  # NaN, by now -inf, is a false positive


OPEN_IMAGES = Protocol(
    "openimages",
    shapes=("xyxy", "xywh", "cxcywh", "segm"),
    iou_thresholds=(0.5,),
    interpolation=INTERPOLATIONS["all-point"],
    area_ranges=(ANY_SIZE, *SIZES),
    max_detections=(10_000,),
    second_choice=False,
    tie="first",
    crowds="group",
    exclusions=(VerifiedLabels(),),
    ancestors=(),
)
