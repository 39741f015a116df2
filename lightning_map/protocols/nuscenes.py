"""nuScenes' detection benchmark: ten classes of 3D boxes, matched by the distance between their centres."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_map.inputs.fields import Field, ImageField, RowList
from lightning_map.inputs.instances import Instances, Objects
from lightning_map.ops import constant, expand_ranges, indices_of, lengths, mask_of, offsets, rows_at, turned
from lightning_map.protocols.base import ANY_SIZE, SIZES, Exclusion, Protocol, TruePositiveError
from lightning_map.protocols.interpolation import INTERPOLATIONS

if TYPE_CHECKING:
    from lightning_map.geometry import Geometry

#: How many metres from the ego vehicle each class is evaluated.
RANGES = {
    **dict.fromkeys(("car", "truck", "bus", "trailer", "construction_vehicle"), 50),
    **dict.fromkeys(("pedestrian", "motorcycle", "bicycle"), 40),
    **dict.fromkeys(("traffic_cone", "barrier"), 30),
}
CLASSES = tuple(RANGES)
_PARKED_IN_RACKS = ("bicycle", "motorcycle")
_BOX_WIDTH = 7
# Metres. Nothing so far from the vehicle is annotated, and few places on nuScenes' maps are so near their origin.
_BEYOND_SIGHT = 250


class Filters(Exclusion):
    """Leaves out what is too far away, has no lidar or radar point, or stands in a bicycle rack."""

    fields = (
        Field("num_points", of="target", default=1),
        ImageField("ego_position", (3,)),
        RowList("bicycle_racks", (_BOX_WIDTH,)),
    )

    def dropped_ground_truth(self, instances: Instances, geometry: "Geometry") -> Tensor:
        fields = instances.gt_fields
        ego = _ego_of(instances, instances.ground_truth)
        if (is_lost := ~ego.isfinite().all(1)).any():
            instances.refuse_ground_truth(is_lost, ego, "is not a finite 'ego_position'")
        instances.count_later("far_from_ego", lengths(fields["boxes"][:, :2] - ego) > _BEYOND_SIGHT)
        is_unseen: Tensor = fields["num_points"] == 0
        return is_unseen | _filtered(instances, instances.ground_truth, fields["boxes"], geometry.protocol)

    def dropped_detections(self, instances: Instances, geometry: "Geometry") -> Tensor:
        _refuse_too_many(instances, geometry.protocol)
        return _filtered(instances, instances.detections, instances.detection_fields["boxes"], geometry.protocol)


def _filtered(instances: Instances, objects: Objects, boxes: Tensor, protocol: Protocol) -> Tensor:
    """`[n]`: the objects that are out of range or in a rack."""
    labels, names = zip(*sorted(zip(protocol.labels, protocol.classes, strict=True)), strict=True)
    known = constant(labels, torch.int64, boxes.device)
    index = torch.bucketize(objects.label, known[:-1])
    if (is_unknown := rows_at(known, index) != objects.label).any():
        first = int(is_unknown.nonzero()[0])
        raise ValueError(
            f"In {instances.name_of(int(objects.image[first]))}, an object has the label {int(objects.label[first])}, "
            f"but by `class_names` the classes of nuScenes are {dict(zip(labels, names, strict=True))}"
        )
    ranges = constant([RANGES[name] for name in names], torch.float64, boxes.device)
    is_parked = constant([name in _PARKED_IN_RACKS for name in names], torch.bool, boxes.device)

    is_far = lengths(boxes[:, :2] - _ego_of(instances, objects)) >= rows_at(ranges, index)
    return is_far | _in_racks(instances, objects, boxes, indices_of(rows_at(is_parked, index)))


def _ego_of(instances: Instances, objects: Objects) -> Tensor:
    """`[n, 2]` float64: where on the ground the vehicle is in each object's sample."""
    return rows_at(instances.image_fields["ego_position"][:, :2].double(), objects.image)


def _in_racks(instances: Instances, objects: Objects, boxes: Tensor, cycles: Tensor) -> Tensor:
    """`[n]`: those of the objects at the rows `cycles` whose centre is in a rack, faces included."""
    numbers, counts = instances.image_fields["bicycle_racks"]
    image, counts = rows_at(objects.image, cycles), counts // _BOX_WIDTH
    cycle, rack = expand_ranges(rows_at(offsets(counts), image), rows_at(counts, image))
    cycle, racks = rows_at(cycles, cycle), rows_at(numbers.double().view(-1, _BOX_WIDTH), rack)
    offset, sides = rows_at(boxes, cycle)[:, :3] - racks[:, :3], racks[:, 3:6]
    along_sides = torch.cat([turned(offset[:, :2].T, -racks[:, 6]).T, offset[:, 2:]], 1)
    is_inside = ((along_sides.abs() <= sides / 2) & (sides > 0)).all(1)  # a rack without a size is padding
    return mask_of(rows_at(cycle, indices_of(is_inside)), len(objects))


def _refuse_too_many(instances: Instances, protocol: Protocol) -> None:
    if not protocol.max_detections or instances.most_detections <= protocol.max_detections[-1]:
        return
    most, sample = map(int, instances.detection_starts.diff().max(0))
    if most > protocol.max_detections[-1]:
        raise ValueError(
            f"There are {most:,} detections in {instances.name_of(sample)}, but nuScenes allows "
            f"{protocol.max_detections[-1]:,} for each. Keep the best, or raise `max_detection_thresholds`."
        )


NUSCENES = Protocol(
    "nuscenes",
    shapes=("xyzlwh_yaw",),
    iou_thresholds=(0.5, 1.0, 2.0, 4.0),
    by_distance=True,
    preferred_threshold=2.0,
    interpolation=INTERPOLATIONS["nuscenes"],
    area_ranges=(ANY_SIZE, *SIZES),
    max_detections=(500,),
    limit_per="image",
    strict=True,
    tie="first",
    equal_scores="last",
    exclusions=(Filters(),),
    classes=CLASSES,
    errors=(
        TruePositiveError("ate"),
        TruePositiveError("ase"),
        TruePositiveError("aoe", ("traffic_cone",)),
        TruePositiveError("ave", ("traffic_cone", "barrier")),
        TruePositiveError("aae", ("traffic_cone", "barrier")),
    ),
)
