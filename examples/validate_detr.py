"""Validate a pretrained Hugging Face DETR on a COCO-format data set.

    python examples/validate_detr.py coco/val2017 coco/annotations/instances_val2017.json --limit 50

The model's labels must be the file's category ids, as those of facebook/detr-resnet-50 are COCO's.
"""

import argparse
import json
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from PIL import Image
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from lightning_map import MeanAveragePrecision
from lightning_map.adapters import from_detr

Sample = tuple[Tensor, dict[str, Tensor]]


class CocoForDetr(Dataset[Sample]):
    """Each image's pixel values, and its labels in DETR's layout.

    The labels come straight from the file. The image processor's own are meant for training: they lack the crowd
    regions, in which COCO forgives detections, so they give a lower figure than the official one.
    """

    def __init__(self, folder: Path, annotations: Path, model: str, limit: int | None) -> None:
        coco = json.loads(annotations.read_text(encoding="utf-8"))
        self.folder = folder
        self.processor = AutoImageProcessor.from_pretrained(model)
        self.images = coco["images"][:limit]
        self.class_names = {category["id"]: category["name"] for category in coco["categories"]}
        self.objects = defaultdict(list)
        for annotation in coco["annotations"]:
            self.objects[annotation["image_id"]].append(annotation)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        record = self.images[index]
        objects = self.objects[record["id"]]
        image = Image.open(self.folder / record["file_name"]).convert("RGB")
        boxes = torch.tensor([item["bbox"] for item in objects], dtype=torch.float64).reshape(-1, 4)
        labels = {
            "image_id": torch.tensor([record["id"]]),
            "orig_size": torch.tensor([image.height, image.width]),
            "class_labels": torch.tensor([item["category_id"] for item in objects], dtype=torch.int64),
            "boxes": (box_convert(boxes, "xywh", "cxcywh") / torch.tensor(image.size * 2)).float(),
            "area": torch.tensor([item["area"] for item in objects]),
            "iscrowd": torch.tensor([item.get("iscrowd", 0) for item in objects]),
        }
        return self.processor(images=image, return_tensors="pt")["pixel_values"], labels


class Detr(LightningModule):
    def __init__(self, model: str, class_names: dict[int, str]) -> None:
        super().__init__()
        self.model = AutoModelForObjectDetection.from_pretrained(model)
        self.map = MeanAveragePrecision(class_names=class_names)

    def validation_step(self, batch: Sample) -> None:
        pixel_values, labels = batch
        outputs = self.model(pixel_values=pixel_values)
        # DETR has a "no object" class after the real ones; Deformable DETR and RT-DETR score each class by itself.
        sigmoid = outputs.logits.shape[-1] == self.model.config.num_labels
        self.map.update(*from_detr(outputs, [labels], sigmoid=sigmoid))

    def on_validation_epoch_end(self) -> None:
        self.report = self.map.log_to(self)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, help="the folder of images")
    parser.add_argument("annotations", type=Path, help="the COCO annotation file")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a Hugging Face name, or a folder")
    parser.add_argument("--limit", type=int, help="use only the first LIMIT images")
    parser.add_argument("--devices", type=int, default=1, help="more than one validates with DDP")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*does not have many workers")
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's use of an API that newer torch deprecates

    dataset = CocoForDetr(args.images, args.annotations, args.model, args.limit)
    detr = Detr(args.model, dataset.class_names)
    # One image at a time: padding images to a common size changes what DETR detects.
    trainer = Trainer(devices=args.devices, logger=False, enable_checkpointing=False)
    trainer.validate(detr, DataLoader(dataset, batch_size=None), verbose=False)
    if trainer.is_global_zero:
        print(detr.report)


if __name__ == "__main__":
    main()
