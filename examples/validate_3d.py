"""Validate 3D boxes with yaw under ScanNet's protocol, on generated rooms. Nothing is downloaded.

python examples/validate_3d.py --devices 2
"""

import argparse
import math
import warnings

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_map import MeanAveragePrecision

#: Length, width and height in metres.
FURNITURE = {"bed": (2.0, 1.5, 0.6), "table": (1.4, 0.8, 0.75), "chair": (0.5, 0.5, 0.9)}
SLOTS, POINTS = 6, 48


class Rooms(Dataset):
    """Noisy points `[SLOTS, POINTS, 3]` on each piece of furniture, and the target, padded to `SLOTS` objects."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        generator = torch.Generator().manual_seed(index)
        labels = torch.randint(len(FURNITURE), (SLOTS,), generator=generator)
        sizes = torch.tensor(list(FURNITURE.values()))[labels]
        centres = torch.cat([8 * torch.rand(SLOTS, 2, generator=generator), sizes[:, 2:] / 2], 1)
        yaw = math.pi * torch.rand(SLOTS, 1, generator=generator)
        points = turned((torch.rand(SLOTS, POINTS, 3, generator=generator) - 0.5) * sizes[:, None], yaw)
        points += centres[:, None] + 0.14 * torch.randn(points.shape, generator=generator)
        boxes = torch.cat([centres, sizes, yaw], 1)  # x, y, z, length, width, height, yaw
        return points, {
            "boxes": boxes,
            "labels": labels,
            "valid": torch.arange(SLOTS) <= index % SLOTS,
            "image_id": index,
        }


def turned(points: Tensor, yaw: Tensor) -> Tensor:
    x, y, z = points.unbind(-1)
    return torch.stack([x * yaw.cos() - y * yaw.sin(), x * yaw.sin() + y * yaw.cos(), z], -1)


class BoxFitter(LightningModule):
    """In place of a model: fits a box to each cluster of points, and names it by its size."""

    def __init__(self) -> None:
        super().__init__()
        self.map = MeanAveragePrecision(protocol="scannet", class_names=list(FURNITURE))

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        centres = points.mean(-2)
        offsets = points - centres[..., None, :]
        x, y, _ = offsets.unbind(-1)
        yaw = torch.atan2((2 * x * y).mean(-1), (x * x - y * y).mean(-1))[..., None] / 2
        sizes = turned(offsets, -yaw).std(-2) * math.sqrt(12)
        misfit, labels = (sizes[..., None, :] - sizes.new_tensor(list(FURNITURE.values()))).norm(dim=-1).min(-1)
        return {"boxes": torch.cat([centres, sizes, yaw], -1), "scores": (-misfit).exp(), "labels": labels}

    def validation_step(self, batch: tuple[Tensor, dict[str, Tensor]]) -> None:
        points, target = batch
        # Whole batches: boxes are `[B, SLOTS, 7]`, and `valid` marks the real rows.
        self.map.update(self(points) | {"valid": target["valid"]}, target)

    def on_validation_epoch_end(self) -> None:
        self.print(self.map.log_to(self))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=1, help="more than one validates with DDP")
    parser.add_argument("--accelerator", default="auto", help="cpu or gpu; by default a GPU if there is one")
    parser.add_argument("--rooms", type=int, default=201)
    args = parser.parse_args()
    # Generating rooms needs no workers, and `log_to` counts the rooms that DDP repeats only once.
    for message in ("does not have many workers", "LeafSpec", "Using `DistributedSampler`"):
        warnings.filterwarnings("ignore", f".*{message}")

    trainer = Trainer(accelerator=args.accelerator, devices=args.devices, logger=False, enable_progress_bar=False)
    trainer.validate(BoxFitter(), DataLoader(Rooms(args.rooms), batch_size=8), verbose=False)


if __name__ == "__main__":
    main()
