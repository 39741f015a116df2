"""Validate a torchvision detector on a COCO-format data set, read by torchvision's own wrapper.

    python examples/validate_torchvision.py coco/val2017 coco/annotations/instances_val2017.json --limit 50

The model's outputs and the wrapper's targets go to the metric as they are. `CocoDetection` needs pycocotools.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import models
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from lightning_map import MeanAveragePrecision

Target = dict[str, Any]
Batch = tuple[list[Tensor], list[Target]]


class Detector(LightningModule):
    def __init__(self, model: nn.Module, class_names: dict[int, str]) -> None:
        super().__init__()
        self.model = model
        self.map = MeanAveragePrecision(class_names=class_names)

    def validation_step(self, batch: Batch) -> None:
        images, target = batch
        # The target of an image without objects is just `{"image_id": ...}`. Its detections are false positives.
        self.map.update(self.model(images), target)

    def on_validation_epoch_end(self) -> None:
        self.report = self.map.log_to(self)


def collate(samples: list[tuple[Tensor, Target]]) -> Batch:
    return [image for image, _ in samples], [target for _, target in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, help="the folder of images")
    parser.add_argument("annotations", type=Path, help="the COCO annotation file")
    parser.add_argument("--model", default="fasterrcnn_mobilenet_v3_large_320_fpn", help="a torchvision detector")
    parser.add_argument("--random-weights", action="store_true", help="download nothing, and expect an mAP of 0")
    parser.add_argument("--limit", type=int, help="use only the first LIMIT images")
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*does not have many workers")
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's use of an API that newer torch deprecates

    to_float = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    coco = CocoDetection(args.images, str(args.annotations), transforms=to_float)
    class_names = {label: category["name"] for label, category in coco.coco.cats.items()}
    # The wrapper leaves out `iscrowd` and `area` unless asked, and COCO's official figures need both.
    dataset = wrap_dataset_for_transforms_v2(coco, target_keys=("image_id", "boxes", "labels", "iscrowd", "area"))
    loader = DataLoader(Subset(dataset, range(len(dataset))[: args.limit]), args.batch_size, collate_fn=collate)

    weights = {"weights": None, "weights_backbone": None} if args.random_weights else {"weights": "DEFAULT"}
    detector = Detector(models.get_model(args.model, **weights), class_names)
    Trainer(devices=1, logger=False, enable_checkpointing=False).validate(detector, loader, verbose=False)
    print(detector.report)


if __name__ == "__main__":
    main()
