"""Where two sides can be joined in several ways, find the one that puts confident predictions on their objects."""

import warnings
from typing import NamedTuple

import numpy as np

from lightning_map.analysis.wiring_readings import FORMATS, Pairing, iou, to_corners
from lightning_map.files.annotations import Annotations, envelopes, refuse, to_xywh

_MOST_OBJECTS = 2000


class Sample(NamedTuple):
    """The rows of the predictions and of the ground truth in some images, and their pairs."""

    found: np.ndarray
    true: np.ndarray
    pairing: Pairing

    @classmethod
    def of(cls, image: np.ndarray, scores: np.ndarray, gt_image: np.ndarray) -> "Sample":
        """Objects of image -1 are left out. The ground truth alone decides which images are taken."""
        labelled = np.unique(gt_image[gt_image >= 0])
        is_taken = np.zeros(max(image.max(initial=0), gt_image.max(initial=0)) + 2, dtype=bool)
        is_taken[labelled[:: max(len(gt_image) // _MOST_OBJECTS, len(labelled) // 200) + 1]] = True
        found, true = np.flatnonzero(is_taken[image]), np.flatnonzero(is_taken[gt_image])
        true = true[np.argsort(gt_image[true], kind="stable")]
        return cls(found, true, Pairing.of(image[found], scores[found], gt_image[true]))

    def credit(self, boxes: np.ndarray, gt_boxes: np.ndarray) -> np.ndarray:
        """How well each object is found, from the `xywh` boxes or the corners of `found` and of `true`."""
        with np.errstate(all="ignore"):
            found, true = (to_corners(envelopes(own), "xywh") for own in (boxes, gt_boxes))
            return self.pairing.credit(iou(found[self.pairing.detection], true[self.pairing.gt]))


def settle_box_formats(ground_truth: Annotations, side: Annotations, may_change_ground_truth: bool) -> None:
    """Read a side whose box format was only assumed in another, if that is clearly right. Stop if it may be."""
    changeable = [own for own in (side, ground_truth)[: 1 + may_change_ground_truth] if own.assumed_format]
    if changeable and len(side.boxes) and len(ground_truth.boxes):
        _try_formats(ground_truth, side, changeable)
    if side.assumed_format == "xyxy":
        refuse_inverted(side, "xyxy")


def refuse_inverted(side: Annotations, box_format: str) -> None:
    inverted = (side.boxes[:, 2] < 0) | (side.boxes[:, 3] < 0)
    if "scores" not in side.columns or inverted.sum() > 0.2 * len(inverted):  # a few inverted predictions are normal
        side.refuse(inverted, f"the box has a negative side when read as {box_format}; set the box format")


def _try_formats(ground_truth: Annotations, side: Annotations, changeable: list[Annotations]) -> None:
    sample = Sample.of(side.image, side.columns["scores"], ground_truth.image)
    pairing, found, true = sample.pairing, side.boxes[sample.found], ground_truth.boxes[sample.true]

    def boxes_under(own: Annotations, box_format: str) -> tuple[np.ndarray, np.ndarray]:
        if own is side:
            return _read_as(found, own.assumed_format, box_format), true
        return found, _read_as(true, own.assumed_format, box_format)

    readings = [
        (own, name)
        for own in changeable
        for name in FORMATS
        if name != own.assumed_format and not (boxes_under(own, name)[1][:, 2:] < 0).any()
    ]
    if not readings:
        return
    own, name = max(readings, key=lambda reading: sample.credit(*boxes_under(*reading)).sum())
    given, best = sample.credit(found, true), sample.credit(*boxes_under(own, name))
    gained, lost = (best > given + 0.05).sum(), (given > best + 0.05).sum()
    option = "--prediction-box-format" if own is side else "--box-format for plain text, or --prediction-box-format"
    if pairing.is_clearly_better(best, given):
        warnings.warn(
            f"The boxes of {own.path} are read as {name}, not {own.assumed_format}: that puts confident predictions "
            f"on their objects. To settle it, give {option}.",
            stacklevel=2,
        )
        own.boxes, own.assumed_format = _read_as(own.boxes, own.assumed_format, name), None
    elif gained >= max(3, 4 * lost) and best.sum() >= max(1.1 * given.sum(), 0.3 * pairing.detection_count):
        refuse(own.path, f"its boxes may be {name}, which fits better than {own.assumed_format}; give {option}")


def _read_as(boxes: np.ndarray, assumed: str | None, box_format: str) -> np.ndarray:
    """`xywh` boxes, had their numbers been read in `box_format` and not in the `assumed` one."""
    near, sides = boxes[:, :2], boxes[:, 2:]
    with np.errstate(all="ignore"):
        written = [near + sides / 2 if assumed == "cxcywh" else near, near + sides if assumed == "xyxy" else sides]
        return to_xywh(np.hstack(written), box_format)


def settle_image_join(ground_truth: Annotations, side: Annotations, by_id: np.ndarray, by_name: np.ndarray) -> bool:
    """Whether the side's ids are file names. Both ways give a position in the ground truth to each of its images."""
    is_contested = np.zeros(len(ground_truth.images) + 1, dtype=bool)
    is_contested[by_id[by_id != by_name]] = is_contested[by_name[by_id != by_name]] = True
    gt_image = np.where(is_contested[ground_truth.image], ground_truth.image, -1)
    sizes = np.array([image.size or (1, 1) for image in ground_truth.images])[:, ::-1]
    credits = []
    for position in (by_id, by_name):
        image = np.maximum(position, -1)[side.image]
        sample = Sample.of(image, side.columns["scores"], gt_image)
        boxes = _outline(side, sample.found)
        if side.normalised and not ground_truth.normalised:
            boxes = boxes * np.tile(sizes[image[sample.found]], 2)
        credits.append(sample.credit(boxes, _outline(ground_truth, sample.true)))
    if not len(credits[0]) or credits[0].sum() > 1.3 * credits[1].sum():
        return False
    if not sample.pairing.is_clearly_better(credits[1], credits[0]):
        problem = f"its image ids are both ids and file names in {ground_truth.path}, of different images"
        refuse(side.path, f"{problem}; give --join-by id or --join-by name")
    warnings.warn(
        f"The image ids of {side.path} are read as file names: that puts confident predictions on their objects. "
        "To settle it, give --join-by.",
        stacklevel=2,
    )
    return True


def _outline(side: Annotations, rows: np.ndarray) -> np.ndarray:
    """`xywh` boxes, which results with only keypoints or masks take from those."""
    boxes = envelopes(side.boxes[rows])
    if not np.isnan(boxes).any():
        return boxes
    if "keypoints" in side.columns:
        return envelopes(side.columns["keypoints"][rows, :, :2].reshape(len(rows), -1), is_points=True)
    return boxes
