"""Single errors and suspect labels, looked up in an examination: as rows for users, and as shapes to draw."""

from dataclasses import is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_map.analysis.errors import ERROR_TYPES, repairs
from lightning_map.analysis.examination import Examination
from lightning_map.analysis.exhibits import Shapes
from lightning_map.analysis.single_costs import single_costs
from lightning_map.analysis.suspects import SUSPECT_TYPES
from lightning_map.geometry.box_inputs import NORMALISED_REACH
from lightning_map.geometry.corners import corners_of
from lightning_map.geometry.rotated import polygons_of
from lightning_map.geometry.strips import to_dense
from lightning_map.inputs.instances import shown_scores
from lightning_map.ops import indices_of

_Tree = TypeVar("_Tree")
_NONE = -1


class Case(NamedTuple):
    row: dict[str, Any]
    #: The image's position, and the rows of the detection and of the ground truth, where it has them.
    image: int
    detection: int | None
    gt: int | None


class Sketch(NamedTuple):
    """One shape, in shares of the image's width and height if `is_relative`, and else in pixels."""

    #: `[4, 2]`: the corners of its box, in turn.
    corners: Tensor
    is_relative: bool
    #: `[H, W]`, over the whole image.
    mask: Tensor | None = None
    #: `[K, 2]`; NaN where not labelled.
    keypoints: Tensor | None = None


class Cases:
    """It works on the CPU, where its results are wanted, and so sorts them alike wherever they were found."""

    def __init__(self, examination: Examination) -> None:
        self.examination, self._mistakes = examination, _on_cpu(examination.mistakes)
        self.detections, self.ground_truth = self._mistakes.detections, self._mistakes.ground_truth
        self.image_ids: list[int | str] = examination.image_ids.tolist()
        self.by_distance = examination.scoring.protocols[examination.iou_type].by_distance
        self._exhibits = self._mistakes.exhibits
        self._starts, self._gt_starts = (
            side.starts(len(self.image_ids)) for side in (self.detections, self.ground_truth)
        )

    def errors(self, kind: str | None, count: int | None, standing_out: bool = False) -> list[Case]:
        kinds, detection, gt, overlap, cost = self._errors
        wanted = torch.ones_like(kinds, dtype=torch.bool) if kind is None else kinds == ERROR_TYPES.index(kind)
        if standing_out:
            stands_out = self.detections.stands_out(self.examination.confidence)
            wanted &= torch.cat([stands_out, stands_out.new_ones(1)])[detection]
        rows = indices_of(wanted)[:count]
        return self._cases(ERROR_TYPES, kinds[rows], detection[rows], gt[rows], overlap[rows], "cost", cost[rows])

    def suspects(self, kind: str | None, count: int | None) -> list[Case]:
        found = self._mistakes.suspects
        found = found if kind is None else found.filter(found.kind == SUSPECT_TYPES.index(kind))
        found = found.at(found.suspicion.argsort(descending=True, stable=True)[:count])
        detection, gt = found.rows(self._starts, self._gt_starts)
        gt = gt.masked_fill(found.kind == SUSPECT_TYPES.index("missing"), _NONE)
        return self._cases(SUSPECT_TYPES, found.kind, detection, gt, found.overlap, "suspicion", found.suspicion)

    def in_image(self, image: int) -> tuple[list[int], list[int]]:
        """The rows of an image's detections that are kept, by descending score, and of its false negatives."""
        found, true = (
            torch.arange(*starts[image : image + 2].tolist(), device="cpu")
            for starts in (self._starts, self._gt_starts)
        )
        confidence = self.examination.confidence
        found = found[self.detections.counted[found] & (self.detections.score[found] >= confidence)]
        true = true[self.ground_truth.counted[true] & ~(self.ground_truth.found_at[true] >= confidence)]
        return found[self.detections.score[found].argsort(descending=True, stable=True)].tolist(), true.tolist()

    def sketch(self, row: int, is_ground_truth: bool) -> Sketch:
        shapes = self._exhibits.ground_truth if is_ground_truth else self._exhibits.detections
        objects = self.ground_truth if is_ground_truth else self.detections
        drawn_as, box_format, box = self.examination.drawn_as, self.examination.box_format, objects.box[row, None]
        if drawn_as == "rotated box":
            corners = polygons_of(box, box_format)[..., 0].T
        else:
            corners = corners_of(box, box_format).double()[0, [0, 1, 2, 1, 2, 3, 0, 3]].view(4, 2)
        if drawn_as not in ("mask", "keypoints"):
            return Sketch(corners, self._are_normalised[is_ground_truth])
        image = int(objects.image[row])
        detail = _detail(shapes, image, row - int((self._gt_starts if is_ground_truth else self._starts)[image]))
        if drawn_as == "keypoints":
            return Sketch(corners, self._are_normalised[is_ground_truth], keypoints=detail.view(-1, 2))
        height, width = self._exhibits.mask_sizes.values[image].tolist()
        return Sketch(corners / corners.new_tensor([width, height]), True, mask=to_dense(detail, height, width))

    @cached_property
    def _are_normalised(self) -> tuple[bool, bool]:
        """For the detections and the ground truth: whether three quarters of the boxes lie within about [0, 1]."""
        reaches = (side.box[:, :4].abs().amax(1) for side in (self.detections, self.ground_truth))
        found, true = (
            int((reach <= NORMALISED_REACH).sum()) >= 3 * int((reach > NORMALISED_REACH).sum()) for reach in reaches
        )
        return found, true

    @cached_property
    def _errors(self) -> tuple[Tensor, ...]:
        """Every error's type, detection, ground truth, overlap and cost; by descending cost, and then score."""
        verdicts, aims = self.detections, self._mistakes.aims
        aiming, aimed_at = aims.rows(self._starts, self._gt_starts)
        gt = torch.full_like(verdicts.label, _NONE).index_put_((aiming,), aimed_at)
        overlap = aims.overlap.new_zeros(len(verdicts)).index_put_((aiming,), aims.overlap)
        repaired = repairs(verdicts, self.ground_truth, aims, len(self.image_ids))
        costs, gt_costs = single_costs(verdicts, repaired, self.ground_truth)
        wrong, missed = indices_of(verdicts.is_error), indices_of(self.ground_truth.missed)
        wrong = wrong[verdicts.score[wrong].argsort(descending=True, stable=True)]
        nothing = torch.full_like(missed, _NONE)
        columns = [
            torch.cat([torch.full_like(missed, ERROR_TYPES.index("missed"), dtype=torch.uint8), verdicts.kind[wrong]]),
            torch.cat([nothing, wrong]),
            torch.cat([missed, gt[wrong]]),
            torch.cat([nothing.float(), overlap[wrong]]),
            torch.cat([gt_costs[missed], costs[wrong]]).float(),  # so that rounding in the running sums splits no tie
        ]
        order = columns[-1].argsort(descending=True, stable=True)
        return tuple(column[order] for column in columns)

    def _cases(
        self,
        names: tuple[str, ...],
        kind: Tensor,
        detection: Tensor,
        gt: Tensor,
        overlap: Tensor,
        key: str,
        value: Tensor,
    ) -> list[Case]:
        """A case for each row of these columns `[n]`, with the `value` under `key`."""
        found, true, name_of = self.detections, self.ground_truth, self.examination.scoring.name_of
        detections = _picked(detection, found.image, found.box, found.label, shown_scores(found.score))
        objects = _picked(gt, true.image, true.box, true.label)
        overlaps, cases = (overlap.abs() if self.by_distance else overlap).tolist(), []
        for index, seen, aim, iou, number in zip(
            kind.tolist(), detections, objects, overlaps, value.tolist(), strict=True
        ):
            (row, image, box, label, score), (gt_row, gt_image, true_box, true_label) = seen, aim
            image = gt_image if row is None else image
            shown = {
                "image_id": self.image_ids[image],
                "type": names[index],
                "box": box,
                "label": label,
                "name": None if row is None else name_of(label),
                "score": score,
                "true_box": true_box,
                "true_label": true_label,
                "true_name": None if gt_row is None else name_of(true_label),
                "iou": None if row is None or gt_row is None else iou,
                key: number,
            }
            cases.append(Case(shown, image, row, gt_row))
        return cases


def _picked(rows: Tensor, *columns: Tensor) -> list[tuple[Any, ...]]:
    """Each of the `rows` `[n]` and its values in the `columns`, or as many times `None`."""
    there = rows[rows != _NONE]
    values = zip(there.tolist(), *(column[there].tolist() for column in columns), strict=True)
    return [(None,) * (len(columns) + 1) if row == _NONE else next(values) for row in rows.tolist()]


def _detail(shapes: Shapes, image: int, position: int) -> Tensor:
    positions, lengths = shapes.detailed.values.unbind(1)
    index = int(indices_of((shapes.detailed.image == image) & (positions == position))[0])
    start = int(lengths[:index].sum())
    return shapes.details.values[start : start + int(lengths[index])]


def _on_cpu(tree: _Tree) -> _Tree:
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{name: _on_cpu(child) for name, child in vars(tree).items()})
    return tree.cpu()  # type: ignore[attr-defined,no-any-return]
