"""Log a report or a diagnosis through a LightningModule or a Fabric."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torchmetrics.utilities.prints import rank_zero_warn

from lightning_map.integrations.keys import Key, class_tags
from lightning_map.integrations.loggers import Dialect, dialect_of, library_classes
from lightning_map.integrations.samplers import epoch_loaders
from lightning_map.results.diagnosis import Diagnosis
from lightning_map.results.report import Report
from lightning_map.results.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

    from lightning_map.results.photos import PhotoSource

_DOTS_PER_INCH = 110

# The last step of each series, by the Fabric's strategy: a module's proxy of the Fabric itself cannot be a key.
_FABRIC_STEPS: WeakKeyDictionary[Any, dict[Key, int]] = WeakKeyDictionary()


class EpochLog(ABC):
    """The keys, the step and the loggers of one call of `log_to`."""

    prefix: str
    suffix: str
    step: int
    #: The loggers that this rank writes to.
    loggers: list[Dialect]
    epoch: int | None = None
    has_trainer = False
    is_sanity_check = False

    def scalars(self, report: Report, prog_bar: bool, is_global: bool) -> None:
        """Log the mean over ranks, unless all hold the same. Undefined is -1: NaN would stop training."""
        scalars = report.scalars()
        values = torch.tensor(list(scalars.values()), dtype=torch.float32, device="cpu")
        values[values.isnan()] = -1
        if not is_global:
            values = self._mean_over_ranks(values)
        headline = set(map(self._key, _headline(report)))
        keys = map(self._key, scalars)
        self._scalars(dict(zip(keys, values.tolist(), strict=True)), headline if prog_bar else set())

    def per_class(self, report: Report, class_names: Mapping[int, str]) -> None:
        for part in report.parts():
            key = self._key(f"{part.key_prefix}map_per_class")
            values = dict(zip(part.classes.tolist(), part.average_precision.mean(1).tolist(), strict=True))
            for logger in self.loggers:
                tags = logger.class_tags(part, class_names)
                self._row(logger, {(*key, tags[label]): value for label, value in values.items()})

    def slices(self, report: Report, tags: bool | str | Sequence[str]) -> None:
        names = report.tag_names if isinstance(tags, bool) else [tags] if isinstance(tags, str) else tags
        if not report.tag_names:
            rank_zero_warn("`log_to(slices=...)` has nothing to log, since no target has `tags` with a value")
            return
        headline = _headline(report)
        row: dict[Key, float] = {}
        for tag in names:
            slices = report.slices(tag)  # on every rank, so that all refuse a tag that is not there
            if not self.loggers:
                continue
            heading = printable(tag).replace("/", "_")
            # Values that look alike are told apart by a number that is the same in every epoch.
            numbered = {zlib.crc32(ascii(value).encode()): str(value) for value in slices}
            values = class_tags(numbered, compared_as=str.casefold).values()
            for value, sliced in zip(values, slices.values(), strict=True):
                scalars = sliced.scalars()
                row |= {(*self._key(f"{name}_by_{heading}"), value): scalars.get(name, math.nan) for name in headline}
        for logger in self.loggers:
            self._row(logger, row)

    def figures(self, report: Report) -> None:
        for part in report.parts():
            name = part.key_prefix
            self._figure(f"{name}pr_curves", part.plot_pr_curves)
            self._figure(f"{name}confidence_curves", part.plot_confidence_curves)
            self._figure(f"{name}ap_per_class", part.plot_ap_per_class)
            self._figure(f"{name}ap_by_iou", part.plot_ap_by_iou)
            for logger in self.loggers:
                logger.log_pr_curves(self._key(f"{name}pr"), part, self.step)
        self._text("report", str(report))

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        for logger in self.loggers:
            self._row(logger, {(*self._key("error_cost"), kind): cost for kind, cost in diagnosis.error_cost.items()})
        self._figure("confusion_matrix", diagnosis.plot_confusion_matrix)
        self._figure("error_costs", diagnosis.plot_error_costs)
        self._text("diagnosis", str(diagnosis))

    def gallery(self, diagnosis: Diagnosis, images: "PhotoSource") -> None:
        if not any(logger.takes_images for logger in self.loggers):
            return
        try:
            sheets = diagnosis.gallery(images).sheets
        except Exception as error:  # only this rank is here, and the others would wait for it for ever
            rank_zero_warn(f"`log_to` could not draw the gallery. {type(error).__name__}: {error}")
            return
        for title, sheet in sheets.items():
            for logger in self.loggers:
                logger.log_photo((*self._key("mistakes"), title.lower().replace(" ", "_")), sheet, self.step)

    @abstractmethod
    def _mean_over_ranks(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def _scalars(self, values: dict[Key, float], in_progress_bar: set[Key]) -> None: ...

    def _key(self, name: str) -> Key:
        *headings, start = self.prefix.split("/")
        return (*headings, start + name + self.suffix)

    def _row(self, logger: Dialect, values: Mapping[Key, float]) -> None:
        defined = {key: value for key, value in values.items() if not math.isnan(value)}
        if defined:
            logger.log_row(defined, self.step, self.epoch)

    def _text(self, name: str, text: str) -> None:
        for logger in self.loggers:
            logger.log_text(self._key(name), text, self.step)

    def _figure(self, name: str, draw: Callable[[], "Figure"]) -> None:
        if any(logger.takes_images for logger in self.loggers):
            image = _rendered(draw)
            for logger in self.loggers:
                logger.log_image((*self._key("plots"), name), image, self.step)


class TrainerLog(EpochLog):
    has_trainer = True

    def __init__(self, module: Any, prefix: str | None, dataloader_idx: int | None, step: int | None) -> None:
        self.module = module
        self.trainer = trainer = module.trainer
        loaders = len(epoch_loaders(trainer))
        if dataloader_idx is not None and not 0 <= dataloader_idx < loaders:
            raise ValueError(f"`dataloader_idx` is {dataloader_idx}, but this stage has {loaders} loader(s)")
        stage = "test" if trainer.testing else "train" if trainer.training else "val"
        self.prefix = f"{stage}_" if prefix is None else prefix
        self.suffix = _loader_suffix(prefix, dataloader_idx) if loaders > 1 else ""
        # The axis of Lightning's own scalars, which is not `global_step` with several optimisers.
        self.step = trainer.fit_loop.epoch_loop._batches_that_stepped - trainer.training if step is None else step
        self.epoch = trainer.current_epoch
        self.is_sanity_check = trainer.sanity_checking
        self.dialects = [dialect_of(logger) for logger in trainer.loggers]
        self.loggers = self.dialects if trainer.is_global_zero and not self.is_sanity_check else []

    def _mean_over_ranks(self, values: Tensor) -> Tensor:
        strategy = self.trainer.strategy
        mean: Tensor = strategy.reduce(values.to(strategy.root_device), reduce_op="mean")
        return mean

    def _scalars(self, values: dict[Key, float], in_progress_bar: set[Key]) -> None:
        """Through `module.log`, so that callbacks can monitor them."""
        logged = {result.meta.name for result in (self.trainer._results or {}).values() if not result.has_reset}
        for name in sorted(logged.intersection(map("/".join, values))):
            raise ValueError(f"{name!r} is logged already in this epoch. Give each `log_to` its own `prefix`.")
        # Lightning gives all loggers one key, so a key that any of them would spoil goes to each directly.
        direct = {key: value for key, value in values.items() if not all(each.keeps(key) for each in self.dialects)}
        tensors = torch.tensor(list(values.values()), dtype=torch.float32, device=self.module.device)
        for key, value in zip(values, tensors, strict=True):
            self.module.log(
                "/".join(key),
                value,
                prog_bar=key in in_progress_bar,
                logger=False if key in direct else None,
                reduce_fx="sum",  # of one value, and so exact: "mean" multiplies by the batch size and divides again
                # The ranks agree already. This pair skips both Lightning's reduction and its warning about that.
                sync_dist=True,
                rank_zero_only=True,
            )
        for logger in self.loggers:
            self._row(logger, direct)


class FabricLog(EpochLog):
    def __init__(self, fabric: Any, prefix: str | None, dataloader_idx: int | None, step: int | None) -> None:
        self.fabric = fabric
        self.prefix = "val_" if prefix is None else prefix
        self.suffix = _loader_suffix(prefix, dataloader_idx)
        last_steps, series = _FABRIC_STEPS.setdefault(fabric.strategy, {}), self._key("map")
        self.step = last_steps[series] = last_steps.get(series, -1) + 1 if step is None else step
        self.loggers = [dialect_of(logger) for logger in fabric.loggers] if fabric.is_global_zero else []

    def _mean_over_ranks(self, values: Tensor) -> Tensor:
        mean: Tensor = self.fabric.all_reduce(values, reduce_op="mean")
        return mean

    def _scalars(self, values: dict[Key, float], in_progress_bar: set[Key]) -> None:
        for logger in self.loggers:
            self._row(logger, values)


def epoch_log(module: Any, prefix: str | None, dataloader_idx: int | None, step: int | None) -> EpochLog:
    # A LightningModule that a Fabric has set up has only a stand-in for a trainer.
    for fabric in (module, getattr(module, "fabric", None)):
        if "Fabric" in library_classes(fabric):
            return FabricLog(fabric, prefix, dataloader_idx, step)
    if hasattr(module, "log") and hasattr(module, "trainer"):
        return TrainerLog(module, prefix, dataloader_idx, step)
    raise TypeError(
        f"`log_to` takes a LightningModule or a Fabric, got {type(module).__name__}. "
        "In any other loop, give `metric.report().scalars()` to your logger."
    )


def _loader_suffix(prefix: str | None, dataloader_idx: int | None) -> str:
    # Lightning's table of results cuts "/dataloader_idx_" off, and would show the last loader's values for all.
    return f"_dataloader_idx_{dataloader_idx}" if prefix is None and dataloader_idx is not None else ""


def _headline(report: Report) -> list[str]:
    return [part.key_prefix + name for part in report.parts() for name in part._rules.headline_keys]


def _rendered(draw: Callable[[], "Figure"]) -> "Image":
    import PIL.Image

    figure = draw()  # first, as it says what to install
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    # One pass: `savefig` would lay the figure out in one and draw it in another, and then compress it.
    figure.set_dpi(_DOTS_PER_INCH)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return PIL.Image.frombytes("RGBA", size, pixels).convert("RGB")
