"""A generated detection data set: coloured shapes of all three COCO sizes."""

import random

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

CLASS_NAMES = ("rectangle", "ellipse", "triangle")
IMAGE_SIDE = 128
# The sides of large, medium and small shapes, and how many of each an image may have. COCO divides at 96 and 32.
SIZES = (((97, 120), (0, 0, 1)), ((33, 72), (1, 2)), ((16, 31), (1, 2)))

Target = dict[str, Tensor]


class Shapes(Dataset[tuple[Tensor, Target]]):
    """Images `[3, 128, 128]` with their `boxes` (`xyxy`) and `labels`. Each is drawn afresh from its own seed."""

    def __init__(self, split: str, length: int) -> None:
        self.split, self.length = split, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        rng = random.Random(f"{self.split} {index}")
        image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), tuple(rng.randint(0, 40) for _ in "rgb"))
        draw = ImageDraw.Draw(image)
        boxes, labels = [], []
        for sides, counts in SIZES:
            for _ in range(rng.choice(counts)):
                width, height = rng.randint(*sides), rng.randint(*sides)
                left, top = rng.randint(0, IMAGE_SIDE - width), rng.randint(0, IMAGE_SIDE - height)
                box = [left, top, left + width, top + height]
                if any(hidden_share(earlier, box) > 0.1 for earlier in boxes):
                    continue
                right, bottom = left + width - 1, top + height - 1
                label = rng.randrange(len(CLASS_NAMES))
                # Each class has its own tint, so that seconds of training are enough.
                fill = tuple(rng.randint(160, 255) if channel == label else rng.randint(0, 90) for channel in range(3))
                if CLASS_NAMES[label] == "triangle":
                    draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill, "white")
                else:
                    getattr(draw, CLASS_NAMES[label])((left, top, right, bottom), fill, "white")
                boxes.append(box)
                labels.append(label)
        return to_tensor(image), {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}


def hidden_share(box: list[int], cover: list[int]) -> float:
    width, height = (max(min(box[i + 2], cover[i + 2]) - max(box[i], cover[i]), 0) for i in (0, 1))
    return width * height / ((box[2] - box[0]) * (box[3] - box[1]))


def collate(samples: list[tuple[Tensor, Target]]) -> tuple[Tensor, list[Target]]:
    images, targets = zip(*samples, strict=True)
    return torch.stack(images), list(targets)
