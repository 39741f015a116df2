"""A LightningModule that looks its predictions up, and what is needed to run it and to read its logs."""

import importlib
from typing import ClassVar

import torch
from torch.utils.data import DataLoader

from lightning_map import MeanAveragePrecision
from tests.support.scenes import tied_scene

PACKAGES = ["pytorch_lightning", "lightning.pytorch"]
# What Lightning says of any small run, whatever the metric.
_UNRELATED = ("does not have many workers", "LeafSpec", "GPU available but not used")


def samples(images, seed=0, first_id=None):
    """`(prediction, target)` for each image. Ids descend, so that ties show whether they were used."""
    preds, target = tied_scene(seed, images)
    if first_id is not None:
        target = [truth | {"image_id": first_id - index} for index, truth in enumerate(target)]
    return list(zip(preds, target))


def loader(dataset, **arguments):
    return DataLoader(
        dataset, collate_fn=list, **({} if "batch_sampler" in arguments else {"batch_size": 2}) | arguments
    )


def related(messages):
    return [message for message in messages if not any(text in message for text in _UNRELATED)]


def trainer(package, **arguments):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return importlib.import_module(package).Trainer(**defaults | arguments)


class Detector:
    """Feeds `metrics[dataloader_idx]`, or the only metric, and logs each with its own `log_to` arguments."""

    in_training: ClassVar = False

    def __init__(self, *logs, **arguments):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.logs = logs or [{}]
        self.metrics = torch.nn.ModuleList(MeanAveragePrecision(**arguments) for _ in self.logs)
        self.reports = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, batch_idx):
        if self.in_training:
            self.validation_step(batch, batch_idx)
        return self.layer(self.layer.weight).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        kept = [(pred, truth) for pred, truth in batch if "skipped" not in truth]
        self.metrics[dataloader_idx % len(self.metrics)].update([p for p, _ in kept], [t for _, t in kept])

    def on_validation_epoch_end(self):
        self.reports += [metric.log_to(self, **log) for metric, log in zip(self.metrics, self.logs)]

    def on_train_epoch_end(self):
        if self.in_training:
            self.on_validation_epoch_end()

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end


def detector(package, *logs, overrides=None, **arguments):
    bases = (Detector, importlib.import_module(package).LightningModule)
    return type("Model", bases, overrides or {})(*logs, **arguments)


def events(folder):
    """`{kind: {tag: events}}` from the TensorBoard event files in `folder`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    files = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0, "tensors": 0}).Reload()
    readers = {"scalars": files.Scalars, "images": files.Images, "tensors": files.Tensors}
    return {kind: {tag: read(tag) for tag in files.Tags()[kind]} for kind, read in readers.items()}
