"""Draw one image's hits, false alarms and misses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision.utils import draw_bounding_boxes

from lightning_map.choices import CONFIDENCE
from lightning_map.engine.assignment import Assignment
from lightning_map.geometry import geometry_of
from lightning_map.geometry.corners import corners_of
from lightning_map.geometry.rotated import polygons_of
from lightning_map.inputs.batch import as_state, read_batch
from lightning_map.inputs.instances import Instances
from lightning_map.ops import mask_of
from lightning_map.results.text import shortened
from lightning_map.settings import ClassNames, Settings

HIT, FALSE_ALARM, MISS = (0, 200, 110), (255, 90, 70), (255, 215, 0)
_FARTHEST = 1e6  # pixels; Pillow's integer coordinates overflow on a diverged model's boxes


def draw_mistakes(
    image: Tensor,
    pred: Mapping[str, Any],
    target: Mapping[str, Any],
    *,
    confidence: float = CONFIDENCE,
    iou: float = 0.5,
    box_format: str = "xyxy",
    protocol: str = "coco",
    class_names: ClassNames | None = None,
    font: str | None = None,
) -> Tensor:
    """Return `image` `[3, H, W]` with hits in green, false alarms in red and missed truths in yellow.

    `image` is uint8, or floating in [0, 1]. `pred` and `target` are one image's mappings, with boxes in its pixels.
    `font` is a TrueType file, which names outside the Latin alphabet need.
    """
    settings = Settings(box_format, iou_thresholds=[iou], protocol=protocol, area_ranges={}, class_names=class_names)
    with torch.no_grad():
        instances = Instances(as_state(read_batch([pred], [target], settings)), torch.device("cpu"))
    rules, detections, ground_truth = settings.rules["bbox"], instances.detections, instances.ground_truth
    assignment = Assignment(instances, geometry_of("bbox", settings)(instances, settings, rules), rules)
    matches = assignment.match()
    hit, counted = assignment.records(matches).outcomes(assignment.lanes, 0)
    kept = detections.score >= confidence
    found = mask_of(matches.gt[kept[matches.detection]], len(ground_truth))

    boxes = torch.cat([instances.column(name).double() for name in ("target_boxes", "pred_boxes")])
    if settings.rotated:
        corners = polygons_of(boxes, box_format).permute(2, 1, 0).flatten(1)
    else:
        corners = corners_of(boxes, box_format).unflatten(1, (2, 2)).sort(1).values.flatten(1)
    shown = torch.cat([(assignment.ignored == 0) & ~found, kept & counted]) & corners.isfinite().all(1)
    corners = corners.clamp(-_FARTHEST, _FARTHEST)
    if not shown.any():
        return image.clone()
    labels = [f"missed {shortened(settings.name_of(label))}" for label in ground_truth.label.tolist()]
    scored = zip(detections.label.tolist(), detections.score.tolist(), strict=True)
    labels += [f"{shortened(settings.name_of(label))} {score:.2f}" for label, score in scored]
    colours = [MISS] * len(ground_truth) + [HIT if is_hit else FALSE_ALARM for is_hit in hit.tolist()]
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
