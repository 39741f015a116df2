"""Each logger's dialect: the keys that it accepts, and how it takes rows, images, text and curves."""

import inspect
import io
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torchmetrics.utilities.prints import rank_zero_warn

from lightning_map.integrations.keys import Key, Spelling, class_tags
from lightning_map.results.report import Report

if TYPE_CHECKING:
    from PIL.Image import Image

# TensorBoard draws one chart for each curve, so only the classes with the most ground truth get one.
_MOST_PR_CURVES = 100
_PR_THRESHOLDS = 127

_NOT_IN_FILE_NAMES = r'[<>:"/\\|?*\x00-\x1f]'
_FILE_NAME = Spelling(_NOT_IN_FILE_NAMES)
# DVCLive names a column after the key's last part, beside its own column `step`.
_DVCLIVE_METRIC = Spelling(_NOT_IN_FILE_NAMES, reserved=("step",))
_MLFLOW_METRIC = Spelling(r"[^\w. -]")
_MLFLOW_IMAGE = Spelling(r"[^a-zA-Z0-9_. -]")

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric", "wandb", "dvclive")


class Dialect:
    """A logger that takes rows of numbers under any key, and nothing else."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    @property
    def takes_images(self) -> bool:
        return type(self).log_image is not Dialect.log_image

    def spelled(self, key: Key) -> str:
        return "/".join(key)

    def keeps(self, key: Key) -> bool:
        """Whether the logger's own `log_metrics` records this key as it is."""
        return self.spelled(key) == "/".join(key)

    def class_tags(self, report: Report, class_names: Mapping[int, str]) -> dict[int, str]:
        # Classes that this epoch lacks count too, or a tag would change when its namesake turns up.
        return class_tags({**class_names, **_seen_names(report)})

    def log_row(self, values: Mapping[Key, float], step: int, epoch: int | None) -> None:
        row = {self.spelled(key): value for key, value in values.items()}
        self._log_metrics(row if epoch is None else row | {"epoch": epoch}, step)

    def log_image(self, key: Key, image: "Image", step: int) -> None:
        pass

    def log_photo(self, key: Key, image: "Image", step: int) -> None:
        """An image that may be compressed as a photo is."""
        self.log_image(key, image, step)

    def log_text(self, key: Key, text: str, step: int) -> None:
        pass

    def log_pr_curves(self, key: Key, report: Report, step: int) -> None:
        pass

    def _log_metrics(self, row: dict[str, float], step: int) -> None:
        self.logger.log_metrics(row, step=step)
        self.logger.save()  # a Fabric never does, and `CSVLogger` would keep the row in memory


class TensorBoard(Dialect):
    def class_tags(self, report: Report, class_names: Mapping[int, str]) -> dict[int, str]:
        return class_tags(_seen_names(report))

    def log_row(self, values: Mapping[Key, float], step: int, epoch: int | None) -> None:
        super().log_row(values, step, None)  # it has no rows, and Lightning gives `epoch` its point at this step

    def log_image(self, key: Key, image: "Image", step: int) -> None:
        self._add_image(key, image, step, format="PNG", compress_level=1)

    def log_photo(self, key: Key, image: "Image", step: int) -> None:
        self._add_image(key, image, step, format="JPEG", quality=90, subsampling=0)

    def log_text(self, key: Key, text: str, step: int) -> None:
        as_code = textwrap.indent(text, "    ")  # not as Markdown
        self.logger.experiment.add_text(self.spelled(key), as_code, step)

    def log_pr_curves(self, key: Key, report: Report, step: int) -> None:
        curves = report.confidence_curves(torch.linspace(0, 1, _PR_THRESHOLDS, dtype=torch.float64, device="cpu"))
        tags = list(class_tags(_seen_names(report)).values())
        counts = torch.stack([curves.tp, curves.fp, torch.zeros_like(curves.tp), curves.fn]).double().cpu()
        largest = report.instances.argsort(descending=True, stable=True)[:_MOST_PR_CURVES].tolist()
        per_class = {(*key, tags[index]): counts[:, index] for index in largest if report.instances[index]}
        for curve, (tp, fp, tn, fn) in {key: counts.sum(1), **per_class}.items():
            precision, recall = (tp / (tp + fp)).nan_to_num(0), (tp / (tp + fn)).nan_to_num(0)
            tag = self.spelled(curve)
            self.logger.experiment.add_pr_curve_raw(tag, tp, fp, tn, fn, precision, recall, step, _PR_THRESHOLDS)

    def _add_image(self, key: Key, image: "Image", step: int, **encoding: Any) -> None:
        """`add_image` makes a tightly packed PNG of everything, which is slow, and for photos large."""
        writer = self.logger.experiment
        if not type(writer).__module__.startswith("torch.") or writer.file_writer is None:  # tensorboardX, or closed
            writer.add_image(self.spelled(key), np.asarray(image), step, dataformats="HWC")
            return
        summary = import_module("tensorboard.compat.proto.summary_pb2").Summary
        image.save(file := io.BytesIO(), **encoding)
        packed = summary.Image(
            height=image.height, width=image.width, colorspace=3, encoded_image_string=file.getvalue()
        )
        writer.file_writer.add_summary(summary(value=[summary.Value(tag=self.spelled(key), image=packed)]), step)


class WeightsAndBiases(Dialect):
    def log_image(self, key: Key, image: "Image", step: int) -> None:
        self.logger.log_image(_FILE_NAME(key), [image], step=step)


class Comet(Dialect):
    def log_image(self, key: Key, image: "Image", step: int) -> None:
        self.logger.experiment.log_image(image, name=self.spelled(key), step=step)


class _FileForEachKey(Dialect):
    def class_tags(self, report: Report, class_names: Mapping[int, str]) -> dict[int, str]:
        # "Cat" and "cat" are one file on macOS and Windows.
        return class_tags({**class_names, **_seen_names(report)}, compared_as=str.casefold)


class MLflow(_FileForEachKey):
    def spelled(self, key: Key) -> str:
        return _MLFLOW_METRIC(key)

    def keeps(self, key: Key) -> bool:
        return super().keeps(key) and self.spelled(key).isascii()

    def log_image(self, key: Key, image: "Image", step: int) -> None:
        self.logger.experiment.log_image(self.logger.run_id, image, key=_MLFLOW_IMAGE(key), step=step)

    def _log_metrics(self, row: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        logger = self.logger
        super()._log_metrics({key: value for key, value in row.items() if key.isascii()}, step)
        # MLflow takes the letters of any script, but Lightning's logger deletes all except ASCII.
        prefix = logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR
        now = int(time.time() * 1000)
        others = [Metric(prefix + key, value, now, step) for key, value in row.items() if not key.isascii()]
        if others:
            logger.experiment.log_batch(logger.run_id, others)


class DVCLive(_FileForEachKey):
    def spelled(self, key: Key) -> str:
        return _DVCLIVE_METRIC(key)

    def log_image(self, key: Key, image: "Image", step: int) -> None:
        self.logger.experiment.log_image(f"{_FILE_NAME(key)}.png", image)

    def _log_metrics(self, row: dict[str, float], step: int) -> None:
        if step == 0:
            self.logger.experiment.step = -1  # the logger reads step 0 as "one after the last"
        super()._log_metrics(row, step)


class Unknown(Dialect):
    """Any other logger. It gets images if it has a known logger's interface, and its failures are only warnings."""

    @property
    def takes_images(self) -> bool:
        return self._lookalike.takes_images

    def log_row(self, values: Mapping[Key, float], step: int, epoch: int | None) -> None:
        with self._warning_on_failure("some metrics"):
            super().log_row(values, step, epoch)

    def log_image(self, key: Key, image: "Image", step: int) -> None:
        with self._warning_on_failure("the plots"):
            self._lookalike.log_image(key, image, step)

    def log_text(self, key: Key, text: str, step: int) -> None:
        with self._warning_on_failure("the tables"):
            self._lookalike.log_text(key, text, step)

    def log_pr_curves(self, key: Key, report: Report, step: int) -> None:
        with self._warning_on_failure("the PR curves"):
            self._lookalike.log_pr_curves(key, report, step)

    @cached_property
    def _lookalike(self) -> Dialect:
        logger, experiment = self.logger, getattr(self.logger, "experiment", None)
        if hasattr(experiment, "add_pr_curve_raw"):
            return TensorBoard(logger)
        if _accepts(logger, "key", ["image"], step=0):
            return WeightsAndBiases(logger)
        if _accepts(experiment, "run_id", "image", key="key", step=0) and hasattr(logger, "run_id"):
            return MLflow(logger)
        return Comet(logger) if _accepts(experiment, "image", name="key", step=0) else Dialect(logger)

    @contextmanager
    def _warning_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            rank_zero_warn(f"`log_to` could not send {what} to {type(self.logger).__name__}: {error!r}")


_DIALECTS: dict[str, type[Dialect]] = {
    "CSVLogger": Dialect,
    "TensorBoardLogger": TensorBoard,
    "WandbLogger": WeightsAndBiases,
    "CometLogger": Comet,
    "MLFlowLogger": MLflow,
    "DVCLiveLogger": DVCLive,
}


def dialect_of(logger: Any) -> Dialect:
    """By class alone, since to touch `logger.experiment` may start a run."""
    return next((_DIALECTS[name] for name in library_classes(logger) if name in _DIALECTS), Unknown)(logger)


def library_classes(instance: object) -> list[str]:
    """The names of its classes that are Lightning's or a logging library's: `isinstance` without an import."""
    # Unlike `type`, `__class__` sees through the weak proxy by which a LightningModule holds its Fabric.
    return [base.__name__ for base in instance.__class__.__mro__ if base.__module__.partition(".")[0] in _PACKAGES]


def _accepts(owner: Any, *args: Any, **kwargs: Any) -> bool:
    """Whether `owner` has a `log_image` that can be called so."""
    try:
        inspect.signature(owner.log_image).bind(*args, **kwargs)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _seen_names(report: Report) -> dict[int, str]:
    return dict(zip(report.classes.tolist(), report.class_names, strict=True))
