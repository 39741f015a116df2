"""`MeanAveragePrecision`: it collects batches, and leaves the work to `evaluation` and `results`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.utilities.prints import rank_zero_warn

from lightning_map.choices import CONFIDENCE, CONFUSION_IOU
from lightning_map.distributed.exchange import Exchange
from lightning_map.distributed.repeats import Replay
from lightning_map.engine.pipeline import Evaluation, Examination, Job, evaluate, examine
from lightning_map.inputs.batch import as_state, read_batch, state_layout
from lightning_map.inputs.fields import Images
from lightning_map.inputs.instances import Instances, State, working_device
from lightning_map.integrations.lightning import epoch_log
from lightning_map.integrations.samplers import replay_samplers
from lightning_map.integrations.torchmetrics import BatchListMetric
from lightning_map.protocols import Protocol
from lightning_map.results.diagnosis import Diagnosis
from lightning_map.results.report import Report
from lightning_map.results.summary import summarise
from lightning_map.settings import AreaRanges, ClassNames, Settings

_Result = TypeVar("_Result", Evaluation, Examination)


def _argument(name: str, resolved: Callable[[Protocol], Sequence[Any]] | None = None) -> Any:
    """A constructor argument as an attribute that can be set later, as torchmetrics' can."""

    def get(metric: "MeanAveragePrecision") -> Any:
        settings = metric._settings
        return list(resolved(next(iter(settings.rules.values())))) if resolved else getattr(settings, name)

    def assign(metric: "MeanAveragePrecision", value: Any) -> None:
        settings = replace(metric._settings, **{name: value})
        if state_layout(settings) != state_layout(metric._settings):
            raise ValueError(f"`{name}={value!r}` changes what the metric keeps, so pass it to the constructor")
        metric._settings, metric._computed = settings, None

    return property(get, assign)


class MeanAveragePrecision(BatchListMetric):
    """Mean average precision and recall for object detection, equal to each protocol's reference evaluator.

    `compute`, `report`, `diagnose` and `log_to` are collective: under DDP every rank calls them, and all get the result
    that one process would.

    Args:
        box_format: `"xyxy"`, `"xywh"` or `"cxcywh"`; for rotated boxes `"xywhr"`, `"cxcywhr"` or `"xyxyxyxy"`.
        iou_type: `"bbox"`, `"segm"`, `"keypoints"`, or a tuple of them, which prefixes the result keys.
        iou_thresholds: Any number of thresholds in [0, 1]. COCO's are 0.5, 0.55, ..., 0.95.
        rec_thresholds: The recalls at which to sample precision. COCO's are 0, 0.01, ..., 1.
        max_detection_thresholds: Any number of caps on detections. COCO's are 1, 10 and 100 for each image and class.
        class_metrics: Whether `compute` gives AP and AR for each class.
        extended_summary: Whether `compute` adds pycocotools' `ious`, `precision`, `recall` and `scores`.
        average: `"macro"` for the mean over classes, `"micro"` to disregard the labels.
        backend: Accepted for torchmetrics' sake; it has no effect.
        protocol: `"coco"`, `"voc07"`, `"voc12"`, `"yolov5"`, `"ultralytics"`, `"lvis"` or `"dota"`. It sets the
            defaults of the other arguments.
        interpolation: `"101-point"`, `"11-point"`, `"all-point"`, `"trapezoid"`, `"yolov5"` or `"ultralytics"`.
        area_ranges: Names and `(low, high)` areas in place of small, medium and large.
        class_names: A sequence indexed by label, or a mapping from labels.
        class_frequencies: LVIS's `"r"`, `"c"` or `"f"` by label, for `map_rare`, `map_common` and `map_frequent`.
        keypoint_sigmas: One for each keypoint. The default is COCO's 17.
        kwargs: The options of `torchmetrics.Metric`, such as `process_group`.

    Example:
        >>> metric = MeanAveragePrecision()
        >>> pred = {"boxes": torch.tensor([[0, 0, 9, 10]]), "scores": torch.tensor([0.8]), "labels": torch.tensor([3])}
        >>> metric.update([pred], [{"boxes": torch.tensor([[0, 0, 10, 10]]), "labels": torch.tensor([3])}])
        >>> metric.compute()["map"]
        tensor(0.9000)
    """

    is_differentiable = False
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    iou_thresholds = _argument("iou_thresholds", lambda protocol: protocol.iou_thresholds)
    rec_thresholds = _argument("rec_thresholds", lambda protocol: protocol.interpolation.points)
    max_detection_thresholds = _argument("max_detection_thresholds", lambda protocol: protocol.max_detections)
    box_format = _argument("box_format")
    class_metrics = _argument("class_metrics")
    extended_summary = _argument("extended_summary")
    average = _argument("average")
    backend = _argument("backend")
    protocol = _argument("protocol")
    interpolation = _argument("interpolation")
    area_ranges = _argument("area_ranges")
    class_names = _argument("class_names")
    class_frequencies = _argument("class_frequencies")
    keypoint_sigmas = _argument("keypoint_sigmas")
    warn_on_many_detections = _argument("warn_on_many_detections")

    def __init__(
        self,
        box_format: str = "xyxy",
        iou_type: str | Sequence[str] = "bbox",
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: str = "macro",
        backend: str = "pycocotools",
        *,
        protocol: str = "coco",
        interpolation: str | None = None,
        area_ranges: AreaRanges | None = None,
        class_names: ClassNames | None = None,
        class_frequencies: Mapping[int, str] | None = None,
        keypoint_sigmas: Sequence[float] | None = None,
        warn_on_many_detections: bool = True,
        **kwargs: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "kwargs", "__class__")}
        settings = Settings(**arguments)
        super().__init__(columns=state_layout(settings), **kwargs)
        self._settings = settings
        self._synced: Evaluation | None = None

    @property
    def iou_type(self) -> tuple[str, ...]:
        return tuple(self._settings.rules)

    def update(self, preds: Images, target: Images) -> None:
        """Keep a copy of one batch, given as one mapping for each image.

        Both sides have integer `labels` `[n]` and, by IoU type, `boxes` `[n, 4]`, `masks` `[n, H, W]` or `keypoints`
        `[n, K, 3]`. Predictions have `scores` `[n]`. Targets may add `iscrowd`, `area` and `difficult` `[n]`, an
        integer `image_id`, and for LVIS `neg_category_ids` and `not_exhaustive_category_ids`.
        """
        self._check_unsynced("update")
        self._append(read_batch(preds, target, self._settings))

    def forward(self, preds: Images, target: Images) -> dict[str, Any]:
        """`update`, and return what `compute` gives for this batch alone."""
        self._check_unsynced("forward")
        exchange, before = self._exchange(self.dist_sync_on_step), self._batch_count
        try:
            self.update(preds, target)
        except ValueError as error:
            if exchange is not None:
                exchange.fail(error)
            raise
        batch = {name: parts[before:] for name, parts in self._state().items()}
        try:
            evaluation = _warned(evaluate(self._job(batch, exchange)))
        except ValueError:
            # Kept, a bad batch would make every later `compute` fail too.
            self._set_columns({name: parts[:before] for name, parts in self._state().items()})
            raise
        self._forward_cache = summarise(evaluation, self.device)  # type: ignore[assignment]
        return self._forward_cache  # type: ignore[return-value]

    def compute(self) -> dict[str, Any]:
        """`map`, `map_50`, `mar_100` and the other figures as tensors on the metric's device; -1 where undefined."""
        return summarise(self._evaluation(), self.device)

    def report(self) -> Report:
        """The figures for each class, with precision, recall, F1, curves and plots. Print it for a table."""
        return Report(self._evaluation())

    def diagnose(
        self, confidence: float = CONFIDENCE, iou: float = CONFUSION_IOU, iou_type: str | None = None
    ) -> Diagnosis:
        """Why the mAP is what it is: error types and their cost, the confusion matrix, and the worst images.

        The confusion matrix is of the detections above `confidence`, matched at an overlap above `iou`.
        """
        return self._diagnosis(None, confidence, iou, iou_type)

    def log_to(
        self,
        module: Any,
        *,
        prefix: str | None = None,
        dataloader_idx: int | None = None,
        per_class: bool = False,
        figures: bool = False,
        diagnose: bool = False,
        prog_bar: bool = True,
        reset: bool = True,
        step: int | None = None,
    ) -> Report:
        """Log the epoch through a LightningModule, from its `on_validation_epoch_end` or the like, or a Fabric.

        Args:
            module: The LightningModule or the Fabric.
            prefix: What the keys start with; by default `val_`, `test_` or `train_`, and `val_` for a Fabric.
            dataloader_idx: The loader that fed this metric, if it was one of several. Without a `prefix`, the keys then
                end with `_dataloader_idx_0` or the like.
            per_class: Whether to log each class's AP too.
            figures: Whether to log the plots, the table and TensorBoard's PR curves too.
            diagnose: Whether to log the error costs and the confusion matrix too.
            prog_bar: Whether to show `map` and `map_50` in the progress bar.
            reset: Whether to start afresh afterwards. The sanity check always does.
            step: Where to log on the step axis. A Fabric's default is 0, and then one after these keys' last step.
                Under a Trainer the default is Lightning's step, which `val_map` and the like always take.
        """
        log = epoch_log(module, prefix, dataloader_idx, step)
        is_exchanged = self._exchange(self.sync_on_compute) is not None
        replay = replay_samplers(module.trainer, dataloader_idx) if log.has_trainer and is_exchanged else None
        report = Report(self._evaluation(replay))
        log.scalars(report, prog_bar, is_global=is_exchanged and self.process_group is None)
        if not log.is_sanity_check:
            if per_class:
                log.per_class(report, self._settings.names)
            if figures:
                log.figures(report)
            if diagnose:
                log.diagnosis(self._diagnosis(replay))
        if reset or log.is_sanity_check:
            self.reset()
        return report

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw one result of `compute` or a sequence of them, by default the current one: `(figure, axes)`."""
        results = self.compute() if val is None else val
        if isinstance(results, Mapping):
            return self._plot(_scalars_of(results), ax)
        return self._plot([_scalars_of(result) for result in results], ax)

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        """Exchange the records now, so that until `unsync`, `compute` and `report` need no other rank."""
        if should_sync:
            self._check_unsynced("sync")
        exchange = self._exchange(should_sync, dist_sync_fn, process_group, distributed_available)
        if exchange is not None:
            self._synced = _warned(evaluate(self._job(self._state(), exchange)))
            self._is_synced = True

    def unsync(self, should_unsync: bool = True) -> None:
        if should_unsync:
            if not self._is_synced:
                raise TorchMetricsUserError("The Metric has already been un-synced.")
            self._is_synced, self._synced = False, None

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the batches of another metric, or of its `metric_state`, after this one's."""
        self._check_unsynced("merge_state")
        box_format = getattr(incoming_state, "box_format", self.box_format)
        if box_format != self.box_format:
            raise ValueError(f"`merge_state` needs one `box_format`, got {self.box_format!r} and {box_format!r}")
        super().merge_state(incoming_state)

    def reset(self) -> None:
        super().reset()
        self._synced = None

    def tm_to_coco(self, name: str | PathLike[str] = "tm_map_input") -> None:
        """Write this process's images to `{name}_preds.json` and `{name}_target.json`."""
        from lightning_map.files.interop import write_coco

        job = self._job(self._state(), None)
        write_coco(Instances(job.state, torch.device("cpu")), self._settings, name)

    @staticmethod
    def coco_to_tm(
        coco_preds: str | PathLike[str],
        coco_target: str | PathLike[str],
        iou_type: str | Sequence[str] = ("bbox",),
        backend: str = "pycocotools",
    ) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
        """Read a COCO results file and its annotations as `(preds, target)`, with `xywh` boxes."""
        from lightning_map.files.interop import read_coco

        return read_coco(coco_preds, coco_target, Settings("xywh", iou_type, backend=backend))

    def _job(self, state: State, exchange: Exchange | None, replay: Replay | None = None) -> Job:
        state = state if state["counts"] else as_state(read_batch([], [], self._settings))
        idle_device = torch.device("cpu") if self.compute_on_cpu else self.device
        return Job(state, self._settings, working_device(state, idle_device), exchange, replay)

    def _evaluation(self, replay: Replay | None = None) -> Evaluation:
        return self._synced or _warned(evaluate(self._job(self._state(), self._exchange(self.sync_on_compute), replay)))

    def _diagnosis(
        self,
        replay: Replay | None,
        confidence: float = CONFIDENCE,
        iou: float = CONFUSION_IOU,
        iou_type: str | None = None,
    ) -> Diagnosis:
        job = self._job(self._state(), self._exchange(self.sync_on_compute or self._is_synced), replay)
        return Diagnosis(_warned(examine(job, iou_type, confidence, iou)))

    def _check_unsynced(self, action: str) -> None:
        if self._is_synced:
            raise TorchMetricsUserError(f"The Metric has already been synced: call `unsync` before `{action}`.")


def _warned(result: _Result) -> _Result:
    for message in result.warnings:
        rank_zero_warn(message)
    return result


def _scalars_of(result: Any) -> Any:
    if not isinstance(result, Mapping):
        return result
    return {
        key: value
        for key, value in result.items()
        if isinstance(value, Tensor) and not value.ndim and "per_class" not in key
    }
