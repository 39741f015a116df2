"""pycocotools, run on the same per-image mappings as the metric."""

import contextlib
import io

import numpy as np
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def encode(mask):
    return mask if isinstance(mask, dict) else coco_mask.encode(np.asfortranarray(mask.numpy().astype(np.uint8)))


def _annotations(images, iou_type, box_format):
    annotations = []
    for image_id, item in enumerate(images):
        for index, label in enumerate(item["labels"].tolist()):
            record = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
            record["iscrowd"] = int(item["iscrowd"][index]) if "iscrowd" in item else 0
            if iou_type == "segm":
                record["segmentation"] = encode(item["masks"][index])
                record["area"] = float(coco_mask.area(record["segmentation"]))
            elif "boxes" in item:
                x, y, w, h = item["boxes"][index].tolist()
                record["bbox"] = [x, y, w - x, h - y] if box_format == "xyxy" else [x, y, w, h]
                record["area"] = record["bbox"][2] * record["bbox"][3]
                if iou_type == "keypoints" and "scores" not in item:
                    record["area"] *= 0.53  # as CrowdPose's evaluator has it
            if iou_type == "keypoints":
                points = item["keypoints"][index].double()
                record |= {"keypoints": points.flatten().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
                record.setdefault("area", float((points.amax(0) - points.amin(0))[:2].prod()))
            if "area" in item and item["area"][index] > 0:
                record["area"] = float(item["area"][index])
            if "scores" in item:
                record["score"] = float(item["scores"][index])
            annotations.append(record)
    return annotations


def run_pycocotools(preds, target, iou_type="bbox", box_format="xyxy", **params):
    labels = sorted({label for item in [*preds, *target] for label in item["labels"].tolist()})
    with contextlib.redirect_stdout(io.StringIO()):
        sides = []
        for images in (target, preds):
            coco = COCO()
            coco.dataset = {
                "images": [{"id": index, "height": 0, "width": 0} for index in range(len(images))],
                "categories": [{"id": label} for label in labels],
                "annotations": _annotations(images, iou_type, box_format),
            }
            coco.createIndex()
            sides.append(coco)
        evaluator = COCOeval(*sides, iou_type)
        for name, value in params.items():
            setattr(evaluator.params, name, value)
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def assert_same_arrays(result, evaluator, prefix=""):
    for key in ("precision", "recall", "scores"):
        expected = torch.from_numpy(evaluator.eval[key])
        torch.testing.assert_close(
            result[prefix + key].cpu(), expected, rtol=0, atol=1e-12, msg=lambda text, key=key: f"{key}: {text}"
        )
    precision = evaluator.eval["precision"][:, :, :, 0, -1]
    expected = precision[precision > -1].mean() if (precision > -1).any() else -1
    assert abs(float(result[prefix + "map"]) - expected) < 1e-7
