"""YOLO lines with more than a box: polygons, poses, oriented boxes and track ids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, envelopes, refuse, share_inside, to_xywh
from lightning_map.files.lines import Lines
from lightning_map.inputs.fields import Layout

_ENOUGH_POSES = 10  # to tell them from polygons by their numbers
_SAVE_CONF = "which YOLO saves with --save-conf or save_conf=True"


class Hints(NamedTuple):
    """What is known of the lines before they are read."""

    layout: Layout
    task: str | None = None
    #: How many keypoints a pose has.
    keypoint_count: int | None = None


def read_yolo(folder: Path, lines: Lines, is_truth: bool, hints: Hints) -> Annotations:
    groups = lines.by_length()
    wanted, count = hints.layout.target, len(lines.texts)
    if "keypoints" in wanted:
        hints = hints._replace(task="pose", keypoint_count=hints.keypoint_count or wanted["keypoints"].shape[0])
    elif "masks" in wanted:
        hints = hints._replace(task="segment")
    pose = _pose_shape(folder, [table[:, 1:] for _, table in groups], is_truth, hints)

    label, scores, boxes, corners = np.empty(count), np.empty(count), np.empty((count, 4)), np.empty((count, 8))
    points = np.zeros((count if "keypoints" in wanted else 0, pose[0] if pose else hints.keypoint_count or 0, 3))
    masks: list[object] = [None] * count
    widths = set()
    for rows, table in groups:
        values = table[:, 1:]
        width = _shape_width(lines, rows, values, is_truth, pose)
        widths.add(width)
        label[rows] = table[:, 0]
        if not is_truth:
            scores[rows] = values[:, width]
        is_polygon = width > 4 and not pose
        boxes[rows] = envelopes(values[:, :width]) if is_polygon else to_xywh(values[:, :4], "cxcywh")
        if width == 8:
            corners[rows] = values[:, :8]
        if "masks" in wanted:
            if not is_polygon:
                lines.refuse(rows[0], "has no polygon, which masks need")
            for row, polygon in zip(rows.tolist(), values[:, :width], strict=True):
                masks[row] = [polygon]
        if "keypoints" in wanted:
            if not pose or width == 4:
                lines.refuse(rows[0], "has no keypoints")
            points[rows] = _keypoints(values[:, :width], pose[1])

    is_oriented = widths == {8} and not pose and hints.task in (None, "obb")
    images = [ImageInfo(stem=path.stem, file=str(path)) for path in lines.files]
    side = Annotations(
        folder, images, lines.file, lines.class_numbers(label), {}, corners if is_oriented else boxes, lines.locate
    )
    side.normalised = side.is_yolo = True
    side.keypoint_count = pose[0] if pose else None
    if not is_truth:
        side.columns["scores"] = scores
        refuse_track_ids(side)
        if count and np.median(np.abs(boxes).max(1)) > 2:
            lines.refuse(0, "too many values for a box in pixels, and YOLO's lines are normalised")
    if "masks" in wanted:
        side.masks = masks
    if "keypoints" in wanted:
        if points.shape[1] != wanted["keypoints"].shape[0]:
            refuse(folder, f"has {points.shape[1]} keypoints in a pose; give as many keypoint sigmas")
        side.columns["keypoints"] = points
    return side


def refuse_track_ids(side: Annotations) -> None:
    """Tracking without confidences ends each line with a whole number, which no image has twice."""
    scores = side.columns["scores"]
    are_ids = scores.max(initial=0) > 1 and _is_whole(scores).all()
    if are_ids and len(np.unique(np.column_stack([side.image, scores]), axis=0)) == len(scores):
        side.refuse(scores > 1, f"ends with a track id, not a confidence, {_SAVE_CONF}")


def _shape_width(
    lines: Lines, rows: np.ndarray, values: np.ndarray, is_truth: bool, pose: tuple[int, int] | None
) -> int:
    """How many of the `values` are the shape. A prediction's confidence follows, and then perhaps a track id."""
    rest = values.shape[1] - (not is_truth)
    width = 4 + pose[0] * pose[1] if pose and rest > 5 else rest - rest % 2
    has_bad_end = ~_is_whole(values[:, -1]) & (rest > width)
    if width >= 4 and rest - width in (0, 1) and not has_bad_end.any():
        return width
    shape = f"a box and {pose[0]} keypoints" if pose else "four coordinates or a polygon"
    expected = f"expected a class and {shape}" if is_truth else f"expected a class, {shape}, and a confidence"
    problem = f"too many values: {expected}" if is_truth and rest > width else expected
    lines.refuse(rows[has_bad_end.argmax()], problem if is_truth else f"{problem}, {_SAVE_CONF}")


def _pose_shape(folder: Path, tables: list[np.ndarray], is_truth: bool, hints: Hints) -> tuple[int, int] | None:
    """The number of keypoints and of values for each, if the lines are poses."""
    tables = [table for table in tables if table.shape[1] > 5 + (not is_truth)]
    if not tables or hints.task in ("segment", "obb"):
        return None
    values = tables[0]
    rest = values.shape[1] - 4 - (not is_truth)
    if hints.keypoint_count:
        return hints.keypoint_count, 3 if rest >= 3 * hints.keypoint_count else 2
    if hints.task != "pose" and (rest == 4 or tables[-1].shape[1] > values.shape[1] + 1):
        return None
    has_id = rest > 2 and bool(_is_whole(values[:, -1]).all())
    shapes = [(n // size, size) for n in (rest, rest - 1)[: 1 + has_id] for size in (3, 2) if n % size == 0]
    for count, size in shapes:
        if is_truth and size == 3 and np.isin(values[:, 6 : 4 + 3 * count : 3], (0, 1, 2)).all():
            return count, size
    fitting = [(count, size) for count, size in shapes if _are_poses(values[:2000, : 4 + count * size], size)]
    if hints.task == "pose":
        return next(iter(fitting + shapes), None)
    if fitting and len(values) < _ENOUGH_POSES:
        refuse(folder, "its lines may be poses or polygons; give --yolo-task pose or --yolo-task segment")
    return next(iter(fitting), None)


def _are_poses(values: np.ndarray, size: int) -> bool:
    """Whether the first four numbers are a box in the image, and the others points that are spread over it."""
    points = _keypoints(values, size)[..., :2]
    is_given = points.any(2)
    with np.errstate(all="ignore"):
        offsets = np.abs(points - values[:, None, :2]) / values[:, None, 2:4]
    if share_inside(to_xywh(values[:, :4], "cxcywh")) < 0.95 or not is_given.any():
        return False
    return bool((offsets[is_given] < 0.6).all(1).mean() > 0.85 and np.median(offsets[is_given].max(1)) > 0.15)


def _keypoints(values: np.ndarray, size: int) -> np.ndarray:
    """`[n, k, 3]`. Without a visibility, a point is labelled unless it is negative."""
    points = values[:, 4:].reshape(len(values), -1, size)
    return points if size == 3 else np.dstack([points, (points >= 0).all(2)])


def _is_whole(values: np.ndarray) -> np.ndarray:
    is_whole: np.ndarray = values == np.floor(values)
    return is_whole
