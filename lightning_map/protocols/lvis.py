"""LVIS, which labels only some of its classes in each image."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_map.inputs.fields import LabelList, Presence
from lightning_map.inputs.instances import Instances
from lightning_map.ops import is_among, pair_keys, rows_at
from lightning_map.protocols.base import Exclusion, Protocol

if TYPE_CHECKING:
    from lightning_map.geometry import Geometry


class FederatedLabels(Exclusion):
    """Only a class that an image was searched for, and to the end, can have false positives there."""

    fields = (
        LabelList("neg_category_ids"),
        LabelList("not_exhaustive_category_ids"),
        Presence("lists_negatives", subjects=("neg_category_ids",)),
    )

    def dropped_ground_truth(self, instances: Instances, geometry: "Geometry") -> Tensor:
        return geometry.gt_sizes <= 0

    def ignored_detections(self, instances: Instances, geometry: "Geometry") -> Tensor:
        lists_negatives = instances.image_fields["lists_negatives"].bool()
        instances.count_later("unlisted", ~lists_negatives)
        kinds = (
            instances.detections,
            instances.ground_truth.filter(~self.dropped_ground_truth(instances, geometry)),
            instances.listed("neg_category_ids"),
            instances.listed("not_exhaustive_category_ids"),
        )
        bound, (found, present, negative, partial) = pair_keys(
            [(objects.image, objects.label) for objects in kinds], instances.image_count
        )
        is_checked = is_among(found, [present, negative], bound) | ~rows_at(lists_negatives, instances.detections.image)
        return ~is_checked | is_among(found, [partial], bound) | (geometry.detection_areas <= 0)


LVIS = Protocol(
    "lvis",
    max_detections=(300,),
    limit_per="image",
    difficult="ignores_one",
    exclusions=(FederatedLabels(),),
    by_frequency=True,
)
#: Dave et al., 2021: a limit for each image lets a model gain AP by dropping its common classes.
LVIS_FIXED = replace(LVIS, name="lvis-fixed", max_detections=(10_000,), limit_per="class")
