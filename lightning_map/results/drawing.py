"""Draw one image's true positives, false positives and false negatives."""

import torch
from torch import Tensor
from torchvision.utils import draw_bounding_boxes

from lightning_map.analysis.examination import Examination
from lightning_map.geometry import RotatedBoxes
from lightning_map.geometry.corners import corners_of
from lightning_map.geometry.rotated import polygons_of
from lightning_map.inputs.instances import Instances
from lightning_map.results.text import shortened

TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE = (0, 200, 110), (255, 90, 70), (255, 215, 0)
_FARTHEST = 1e6  # pixels; Pillow's integer coordinates overflow on a diverged model's boxes


def draw(image: Tensor, instances: Instances, examination: Examination, box_format: str, font: str | None) -> Tensor:
    """`image` `[3, H, W]` with the boxes of its `instances`, coloured by what the `examination` made of them."""
    detections, ground_truth = examination.mistakes.detections, examination.mistakes.ground_truth
    boxes = torch.cat([fields["boxes"].double() for fields in (instances.gt_fields, instances.detection_fields)])
    if box_format in RotatedBoxes.widths:
        corners = polygons_of(boxes, box_format).permute(2, 1, 0).flatten(1)
    else:
        corners = corners_of(boxes, box_format).unflatten(1, (2, 2)).sort(1).values.flatten(1)
    is_missed = ground_truth.counted & ~(ground_truth.found_at >= examination.confidence)
    is_kept = detections.counted & (detections.score >= examination.confidence)
    shown = torch.cat([is_missed, is_kept]) & corners.isfinite().all(1)
    corners = corners.clamp(-_FARTHEST, _FARTHEST)
    if not shown.any():
        return image.clone()
    labels = [f"missed {shortened(examination.scoring.name_of(label))}" for label in ground_truth.label.tolist()]
    scored = zip(detections.label.tolist(), detections.score.tolist(), strict=True)
    labels += [f"{shortened(examination.scoring.name_of(label))} {score:.2f}" for label, score in scored]
    colours = [FALSE_NEGATIVE] * len(ground_truth) + [
        TRUE_POSITIVE if is_true else FALSE_POSITIVE for is_true in detections.is_tp.tolist()
    ]
    rows = shown.nonzero()[:, 0].tolist()
    drawn: Tensor = draw_bounding_boxes(
        image.cpu(),
        corners[rows],
        [labels[row] for row in rows],
        [colours[row] for row in rows],
        width=max(2, max(image.shape) // 500),
        font=font,
        label_colors="black",
        fill_labels=True,
    )
    return drawn.to(image.device)
