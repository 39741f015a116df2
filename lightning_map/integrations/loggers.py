"""Send a report or a diagnosis to a LightningModule's loggers."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_map.integrations.samplers import epoch_loaders
from lightning_map.results.diagnosis import Diagnosis
from lightning_map.results.report import Report
from lightning_map.results.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

# TensorBoard draws one chart for each curve, so only the classes with most truths get one.
_MOST_PR_CURVES = 100
_PR_THRESHOLDS = 127


class EpochLog:
    """The keys and the step of one call of `log_to`."""

    def __init__(self, module: Any, prefix: str | None, dataloader_idx: int | None) -> None:
        self.module = module
        self.trainer = trainer = module.trainer
        loaders = len(epoch_loaders(trainer))
        if dataloader_idx is not None and not 0 <= dataloader_idx < loaders:
            raise ValueError(f"`dataloader_idx` is {dataloader_idx}, but this stage has {loaders} loader(s)")
        stage = "test" if trainer.testing else "train" if trainer.training else "val"
        self.prefix = f"{stage}_" if prefix is None else prefix
        names_loader = prefix is None and dataloader_idx is not None and loaders > 1
        # Lightning's table of results cuts "/dataloader_idx_" off, and would show the last loader's values for all.
        self.suffix = f"_dataloader_idx_{dataloader_idx}" if names_loader else ""
        # The axis of Lightning's own scalars, which is not `global_step` with several optimisers.
        self.step = trainer.fit_loop.epoch_loop._batches_that_stepped - trainer.training
        self.loggers = trainer.loggers if trainer.is_global_zero else []

    def scalars(self, report: Report, prog_bar: bool, is_global: bool) -> None:
        """Through `module.log`, so that callbacks can monitor them. Undefined is -1: NaN would stop training."""
        values = {self._key(name): -1.0 if math.isnan(value) else value for name, value in report.scalars().items()}
        logged = {result.meta.name for result in (self.trainer._results or {}).values() if not result.has_reset}
        for key in sorted(logged & values.keys()):
            raise ValueError(f"{key!r} is logged already in this epoch. Give each `log_to` its own `prefix`.")
        shown = {self._key(part.key_prefix + name) for part in report.parts() for name in ("map", "map_50")}
        tensors = torch.tensor(list(values.values()), dtype=torch.float32, device=self.module.device)
        for key, value in zip(values, tensors, strict=True):
            # The maximum of equal values is exact, and syncing spares the user Lightning's warning.
            reduce_fx = "max" if is_global else "mean"
            self.module.log(key, value, prog_bar=prog_bar and key in shown, sync_dist=True, reduce_fx=reduce_fx)

    def per_class(self, report: Report) -> None:
        for part in report.parts():
            tags = _class_tags(part)
            key = self._key(f"{part.key_prefix}map_per_class")
            self._metrics(
                {f"{key}/{tag}": ap for tag, ap in zip(tags, part.average_precision.mean(1).tolist(), strict=True)}
            )

    def figures(self, report: Report) -> None:
        for part in report.parts():
            name = part.key_prefix
            self._figure(f"{name}pr_curves", part.plot_pr_curves)
            self._figure(f"{name}confidence_curves", part.plot_confidence_curves)
            self._figure(f"{name}ap_per_class", part.plot_ap_per_class)
            self._figure(f"{name}ap_by_iou", part.plot_ap_by_iou)
            for board in self._boards():
                self._pr_curves(board, part)
        self._text("report", str(report))

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        self._metrics({f"{self._key('error_cost')}/{kind}": cost for kind, cost in diagnosis.error_cost.items()})
        self._figure("confusion_matrix", diagnosis.plot_confusion_matrix)
        self._figure("error_costs", diagnosis.plot_error_costs)
        self._text("diagnosis", str(diagnosis))

    def _key(self, name: str) -> str:
        return self.prefix + name + self.suffix

    def _metrics(self, values: dict[str, float]) -> None:
        # Straight to the loggers: `module.log` would cost two collectives for each key.
        for logger in self.loggers:
            logger.log_metrics({key: value for key, value in values.items() if not math.isnan(value)}, step=self.step)

    def _boards(self) -> list[Any]:
        return [logger.experiment for logger in self.loggers if _is_tensorboard(logger)]

    def _text(self, name: str, text: str) -> None:
        for board in self._boards():
            board.add_text(self._key(name), textwrap.indent(text, "    "), self.step)  # as code, not as Markdown

    def _figure(self, name: str, draw: Callable[[], "Figure"]) -> None:
        with_images = [logger for logger in self.loggers if hasattr(logger, "log_image") or _takes_images(logger)]
        if not with_images and not self._boards():
            return
        image, key = _rendered(draw), self._key(name)
        for board in self._boards():
            board.add_image(key, np.asarray(image), self.step, dataformats="HWC")
        for logger in with_images:
            if hasattr(logger, "log_image"):  # Weights & Biases
                logger.log_image(key, [image], step=self.step)
            elif hasattr(logger, "run_id"):  # MLflow
                logger.experiment.log_image(logger.run_id, image, key=key, step=self.step)
            else:  # Comet
                logger.experiment.log_image(image, name=key, step=self.step)

    def _pr_curves(self, board: Any, report: Report) -> None:
        curves = report.confidence_curves(torch.linspace(0, 1, _PR_THRESHOLDS, dtype=torch.float64, device="cpu"))
        tags, key = _class_tags(report), self._key(f"{report.key_prefix}pr")
        counts = torch.stack([curves.tp, curves.fp, torch.zeros_like(curves.tp), curves.fn]).double().cpu()
        largest = report.instances.argsort(descending=True, stable=True)[:_MOST_PR_CURVES].tolist()
        rows = {f"{key}/{tags[index]}": counts[:, index] for index in largest if report.instances[index]}
        for tag, (tp, fp, tn, fn) in {key: counts.sum(1), **rows}.items():
            precision, recall = (tp / (tp + fp)).nan_to_num(0), (tp / (tp + fn)).nan_to_num(0)
            board.add_pr_curve_raw(tag, tp, fp, tn, fn, precision, recall, self.step, _PR_THRESHOLDS)


def _rendered(draw: Callable[[], "Figure"]) -> "Image":
    import PIL.Image

    png = io.BytesIO()
    draw().savefig(png, format="png", dpi=110)
    return PIL.Image.open(png).convert("RGB")


def _is_tensorboard(logger: Any) -> bool:
    return hasattr(getattr(logger, "experiment", None), "add_pr_curve_raw")


def _takes_images(logger: Any) -> bool:
    return hasattr(getattr(logger, "experiment", None), "log_image")


def _class_tags(report: Report) -> list[str]:
    """A distinct tag for each class. A slash would file it under another heading."""
    names = [printable(name).replace("/", "_") for name in report.class_names]
    uses = Counter(names)
    return [
        name if uses[name] == 1 else f"{name} {label}"
        for name, label in zip(names, report.classes.tolist(), strict=True)
    ]
