"""Sort detections into *groups*, each of one class in one image: only within a group can anything match.

Groups follow one another by image. Within one, detections go by descending score, and then by input order. A position
in this order is a *row*.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.inputs.instances import Instances
from lightning_map.ops import (
    indices_of,
    is_many,
    mask_of,
    order_by_descending,
    pair_keys,
    rows_at,
    run_positions,
    unpermute,
)
from lightning_map.protocols import Protocol


class Groups:
    """The groups of some images' detections.

    With `pooled`, all objects are of one class. Unless they are `complete`, a group that has no ground truth and is
    within the maximum number of detections may have no rows, and its detections then have position 0.
    """

    def __init__(self, instances: Instances, protocol: Protocol, pooled: bool, complete: bool) -> None:
        kinds = instances.detections, instances.ground_truth
        count, (group, gt_group) = instances.image_count, [objects.image for objects in kinds]
        if not pooled:
            count, (group, gt_group) = pair_keys([(objects.image, objects.label) for objects in kinds], count)
        most = protocol.max_detections[-1] if protocol.max_detections and protocol.limit_per != "class" else 0
        per_image, last_first = protocol.limit_per == "image", protocol.equal_scores == "last"
        limit = most if instances.most_detections > most else 0  # 0 where no image is full enough to reach it

        chosen = None
        if not complete and is_many(group.shape[0], instances.device):
            chosen = _that_matter(group, gt_group, count, 0 if per_image else limit)
        #: `[R]` each: the detection in each row, and the number of its group.
        self.detection = _sorted(instances, group, count, chosen, last_first)
        self.group = rows_at(group, self.detection)
        in_group = run_positions(self.group)

        #: `[N]`: how many detections come before each in the count towards the maximum, up to the maximum.
        self.position = torch.zeros_like(group, dtype=torch.uint8 if most < 256 else torch.int32)
        if most and not per_image:
            self.position.scatter_(0, self.detection, in_group.clamp(max=most).to(self.position.dtype))
        elif limit or (most and len(protocol.max_detections) > 1):
            image = instances.detections.image
            positions = run_positions(image).clamp_(max=most).to(self.position.dtype)
            self.position = unpermute(positions, _sorted(instances, image, instances.image_count, None, last_first))

        #: `[N]`, if there are any: the detections beyond the maximum, which have no rows.
        self.beyond_limit = self.position == limit if limit and int(self.position.max()) == limit else None
        if self.beyond_limit is not None:
            kept = indices_of(~rows_at(self.beyond_limit, self.detection))
            self.detection, self.group = rows_at(self.detection, kept), rows_at(self.group, kept)
            in_group = run_positions(self.group)

        #: `[G]` each: the first row and the number of rows in the group of each ground truth.
        end = torch.searchsorted(self.group, gt_group, right=True, out_int32=True)
        is_there = rows_at(pad(self.group, (1, 0), value=-1), end) == gt_group
        self.gt_count = rows_at(pad(in_group + 1, (1, 0)), end).mul_(is_there)
        self.gt_start = end.sub_(self.gt_count)


def _that_matter(group: Tensor, gt_group: Tensor, count: int, limit: int) -> Tensor:
    """The detections in groups that have ground truth or exceed the `limit`, and in a few that share their hash.

    Sorting only these saves up to a third of `compute`.
    """
    # A table of all groups could dwarf the detections, so its size follows theirs, and low bits are the hash.
    slots = 1 << min(count, 2 * group.shape[0]).bit_length()
    if slots < count:
        group, gt_group = group & (slots - 1), gt_group & (slots - 1)
    matters = mask_of(gt_group, slots)
    if limit:
        matters |= group.bincount(minlength=slots) > limit
    return indices_of(rows_at(matters, group))


def _sorted(instances: Instances, keys: Tensor, bound: int, chosen: Tensor | None, last_first: bool) -> Tensor:
    """The `chosen` detections, or all, by `keys` `[N]` that ascend with the image and then by descending score."""
    score, image = instances.detections.score, instances.detections.image
    if chosen is None:
        return order_by_descending(score, keys, bound, None, last_first)
    # No detection leaves its image, so its position there is name enough.
    first = rows_at(instances.detection_starts, rows_at(image, chosen))
    score, keys = rows_at(score, chosen), rows_at(keys, chosen)
    return order_by_descending(score, keys, bound, chosen - first, last_first).add_(first)
