"""Which class is taken for which: confident detections matched to ground truth without regard to class."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_map.engine.assignment import Assignment
from lightning_map.engine.pairs import Edges
from lightning_map.inputs.instances import ImageRows
from lightning_map.ops import constant, mask_of, order_by, rows_at
from lightning_map.protocols import Protocol


@dataclass(frozen=True)
class Confusions(ImageRows):
    """One row for each confident detection, and for each ground truth that none of them took."""

    #: `[n, 2]`: the predicted and the true label, and whether each is there; a side that is not is the background.
    labels: Tensor
    present: Tensor

    def cells(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The non-zero cells `[c, 2]` of the matrix and their counts `[c]`. Index `K` is the background."""
        side = classes.shape[0] + 1
        index = torch.searchsorted(classes, self.labels).masked_fill_(~self.present, side - 1)
        cells, counts = (index[:, 0] * side + index[:, 1]).unique(return_counts=True)
        return torch.stack([cells // side, cells % side], 1), counts


def confusion_rules(protocol: Protocol, iou: float) -> Protocol:
    """The rules by which Ultralytics fills its confusion matrix, on the protocol's own overlaps."""
    return replace(protocol.at_threshold(iou), max_detections=(), strict=True, second_choice=True, tie="first")


def confuse(pooled: Assignment, pairs: Edges, ignored: Tensor, confidence: float) -> Confusions:
    """`pooled` follows `confusion_rules`, and `pairs` include its edges. `ignored` `[N]` are never false positives."""
    detections, ground_truth, of_row = (
        pooled.instances.detections,
        pooled.instances.ground_truth,
        pooled.groups.detection,
    )
    confident, is_counted = detections.score > confidence, pooled.gt_ignored == 0
    close = pairs.overlap >= pooled.protocol.least_overlaps[0]
    matches = pooled.match(pairs.filter(rows_at(rows_at(confident, of_row), pairs.row) & close))
    unmatched = detections.filter(confident & ~mask_of(matches.detection, len(detections)) & ~ignored)
    matches = matches.filter(matches.tp[:, 0])
    missed = ground_truth.filter(is_counted & ~mask_of(matches.gt, len(ground_truth)))
    found = detections.at(matches.detection)

    def rows(image: Tensor, predicted: Tensor, true: Tensor, present: list[bool]) -> Confusions:
        flags = constant(present, torch.bool, image.device).expand(image.shape[0], 2)
        return Confusions(image, torch.stack([predicted, true], 1), flags)

    confusions = Confusions.cat(
        [
            rows(found.image, found.label, rows_at(ground_truth.label, matches.gt), [True, True]),
            rows(unmatched.image, unmatched.label, unmatched.label, [True, False]),
            rows(missed.image, missed.label, missed.label, [False, True]),
        ]
    )
    return confusions.at(order_by(confusions.image, pooled.instances.image_count))
