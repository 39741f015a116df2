"""Check the ground truth, and leave out what YOLO's own loaders leave out."""

import warnings

import numpy as np

from lightning_map.files.annotations import Annotations, envelopes


def check_ground_truth(ground_truth: Annotations, needs_boxes: bool) -> None:
    boxes = envelopes(ground_truth.boxes)
    is_bad = (~np.isfinite(boxes).all(1) & needs_boxes) | (boxes[:, 2:] < 0).any(1)
    ground_truth.refuse(is_bad, "the box is not finite, or has a negative side")
    if ground_truth.normalised:
        in_pixels = (boxes[:, :2] + boxes[:, 2:] / 2 > 2).any(1)
        ground_truth.refuse(in_pixels, "the box is in pixels, but normalised ones are expected")
    if ground_truth.has_category_ids and ground_truth.names:
        is_unknown = ~np.isin(ground_truth.label, list(ground_truth.names))
        ground_truth.refuse(is_unknown, "its category_id is not among the 'categories'")


def load_as_yolo_does(ground_truth: Annotations, protocol: str) -> None:
    """Drop repeated lines, and skip the images that have a label out of bounds."""
    slack = 0.0 if protocol == "yolov5" else 0.01
    boxes = envelopes(ground_truth.boxes)
    values = np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]).astype(np.float32)
    is_corrupt = ~((values >= -slack - 1e-9) & (values <= 1 + slack)).all(1) | (ground_truth.label < 0)
    if "keypoints" in ground_truth.columns:
        is_corrupt |= (ground_truth.columns["keypoints"][..., :2] > 1 + slack).any((1, 2))
    if ground_truth.names and ground_truth.lists_all_images and protocol != "yolov5":
        is_corrupt |= ground_truth.label > max(ground_truth.names)
    skipped = np.unique(ground_truth.image[is_corrupt])
    if len(skipped):
        if len(skipped) == len(np.unique(ground_truth.image)):
            ground_truth.refuse(is_corrupt, f"is out of bounds, as a label in every image is, so {protocol} skips all")
        first = ground_truth.locate(int(is_corrupt.argmax()))
        warnings.warn(
            f"{len(skipped):,} image(s) with a corrupt label are skipped, as {protocol} skips them: the class or the "
            f"coordinates are out of bounds in {first}.",
            stacklevel=2,
        )
        for index in skipped.tolist():
            ground_truth.images[index].is_skipped = True
        ground_truth.keep(~np.isin(ground_truth.image, skipped))

    poses = [
        points.reshape(len(points), -1)
        for key, points in ground_truth.columns.items()
        if key == "keypoints" and len(points)
    ]
    rows = np.column_stack([ground_truth.image, ground_truth.label, ground_truth.boxes, *poses])
    is_first = np.zeros(len(rows), dtype=bool)
    is_first[np.unique(rows.view(f"V{rows.shape[1] * rows.itemsize}"), return_index=True)[1]] = True
    if not is_first.all():
        first = ground_truth.locate(int(is_first.argmin()))
        message = (
            f"{(~is_first).sum():,} repeated label line(s) are dropped, as {protocol} drops them, such as {first}."
        )
        warnings.warn(message, stacklevel=2)
        ground_truth.keep(is_first)
