"""Train a small detector on generated shapes, and log its mAP and mistakes to TensorBoard. Nothing is downloaded.

python examples/demo.py
tensorboard --logdir lightning_logs
"""

import argparse
import shlex
import warnings

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from shapes import CLASS_NAMES, Shapes, Target, collate
from tiny_detector import TinyDetector
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_map import MeanAveragePrecision

BATCH_SIZE = 8


class Detector(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = TinyDetector(len(CLASS_NAMES))
        self.map = MeanAveragePrecision(class_names=CLASS_NAMES)

    def training_step(self, batch: tuple[Tensor, list[Target]]) -> Tensor:
        loss = self.model.loss(*batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, list[Target]]) -> None:
        images, target = batch
        self.map.update(self.model(images), target)

    def on_validation_epoch_end(self) -> None:
        is_last_epoch = self.current_epoch + 1 == self.trainer.max_epochs
        images = self.trainer.val_dataloaders.dataset  # for the gallery of mistakes
        self.report = self.map.log_to(self, per_class=True, figures=is_last_epoch, images=images)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=1, help="more than one trains with DDP")
    parser.add_argument("--accelerator", default="auto", help="cpu or gpu; by default a GPU if there is one")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--train-images", type=int, default=1600)
    # An odd number, so DDP repeats an image to even out two ranks. `log_to` counts it once.
    parser.add_argument("--val-images", type=int, default=201)
    parser.add_argument("--log-dir", default="lightning_logs")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*does not have many workers")  # drawing shapes needs none
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's use of an API that newer torch deprecates

    torch.manual_seed(0)
    batch_size = max(BATCH_SIZE // args.devices, 1)
    train = DataLoader(Shapes("train", args.train_images), batch_size, shuffle=True, collate_fn=collate)
    val = DataLoader(Shapes("val", args.val_images), batch_size, collate_fn=collate)
    trainer = Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        max_epochs=args.epochs,
        logger=TensorBoardLogger(args.log_dir, name="demo", default_hp_metric=False),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    detector = Detector()
    trainer.fit(detector, train, val)
    if trainer.is_global_zero:
        print(detector.report)
        print(f"\nSee the curves, and the mistakes under Images:\n  tensorboard --logdir {shlex.quote(args.log_dir)}")


if __name__ == "__main__":
    main()
