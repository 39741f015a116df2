"""Evaluate on several processes without Lightning: NCCL if each has a GPU, and Gloo otherwise.

    torchrun --standalone --nproc-per-node 2 examples/plain_torchrun.py

The table is the same for any number of processes.
"""

import argparse
import os

import torch
import torch.distributed as dist
from shapes import CLASS_NAMES, Shapes, Target, collate
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from lightning_map import MeanAveragePrecision


class ShapesWithIds(Shapes):
    """An `image_id` names each image in the results, and here it also seeds the stand-in for a model."""

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        image, target = super().__getitem__(index)
        return image, target | {"image_id": torch.tensor(index)}


def detect(target: Target) -> dict[str, Tensor]:
    """In place of a model: the true boxes, a few pixels off, with random scores."""
    generator = torch.Generator().manual_seed(int(target["image_id"]))
    boxes = target["boxes"] + 2 * torch.randn(target["boxes"].shape, generator=generator)
    return {"boxes": boxes, "scores": torch.rand(len(boxes), generator=generator), "labels": target["labels"]}


def moved(images: list[dict[str, Tensor]], device: torch.device) -> list[dict[str, Tensor]]:
    return [{key: value.to(device) for key, value in image.items()} for image in images]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=201)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun; --help shows how")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    dataset = ShapesWithIds("val", args.images)
    loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, shuffle=False), collate_fn=collate)
    metric = MeanAveragePrecision(class_names=CLASS_NAMES).to(device)
    for _images, target in loader:
        preds = [detect(truth) for truth in target]
        metric.update(moved(preds, device), moved(target, device))

    report = metric.report()  # every rank must call this, and all get the same result
    if dist.get_rank() == 0:
        print(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
