"""`MeanAveragePrecision`: it collects batches, and leaves the work to the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torchmetrics.utilities.prints import rank_zero_warn

from lightning_map.analysis.examination import Examination, examine
from lightning_map.analysis.wiring import suggest_fix
from lightning_map.choices import CONFIDENCE
from lightning_map.distributed.exchange import Exchange
from lightning_map.distributed.seen import Spans
from lightning_map.distributed.shards import Job
from lightning_map.engine.pipeline import Evaluation, evaluate
from lightning_map.inputs.batch import read_batch
from lightning_map.inputs.fields import Layout
from lightning_map.inputs.sides import Images
from lightning_map.integrations.lightning import epoch_log
from lightning_map.integrations.samplers import announced_padding
from lightning_map.integrations.torchmetrics import StateMetric
from lightning_map.ops import working_device
from lightning_map.protocols import Protocol
from lightning_map.results.diagnosis import Diagnosis, confidence_to_diagnose
from lightning_map.results.findings import describe
from lightning_map.results.report import Report
from lightning_map.results.summary import Summary
from lightning_map.settings import AreaRanges, ClassHierarchy, ClassNames, IouTypes, Settings, as_tuple

if TYPE_CHECKING:
    from lightning_map.results.photos import PhotoSource

_Result = TypeVar("_Result", Evaluation, Examination)
_Values = TypeVar("_Values", Summary, Report)
_ARGUMENTS = [field.name for field in fields(Settings) if field.init]


def _argument(name: str, resolved: Callable[[Protocol], Sequence[Any]] | None = None) -> Any:
    """A constructor argument as an attribute that can be set later, as torchmetrics' can, or earlier, by a subclass."""

    def get(metric: "MeanAveragePrecision") -> Any:
        if "_settings" not in vars(metric) and name in vars(metric):
            return vars(metric)[name]
        settings = metric._settings
        if resolved:
            return list(resolved(settings.scoring.first_protocol))
        return getattr(settings.layout if name == "box_format" else settings, name)

    def assign(metric: "MeanAveragePrecision", value: Any) -> None:
        if "_settings" not in vars(metric):
            vars(metric)[name] = value
            return
        settings = replace(metric._settings, **{name: value})
        if metric._state.image_count and not metric._state.layout.covers(settings.layout):
            raise ValueError(f"`{name}={value!r}` needs what the metric has not kept, so set it before any `update`")
        metric._settings = settings
        metric._settings_changed()

    return property(get, assign)


class MeanAveragePrecision(StateMetric):
    """Mean average precision (mAP) and recall for object detection, equal to each protocol's reference evaluator.

    Call `update` for each batch. Then call `compute` for a dict of tensors, `report` for a table and curves, or
    `log_to` to log the epoch. Under DDP, every rank must call `compute`, `report`, `diagnose`, `log_to` and `to_html`.
    Each rank gets the result that a single process would.

    Example:
        >>> import torch
        >>> metric = MeanAveragePrecision()
        >>> pred = {"boxes": torch.tensor([[0, 0, 9, 10]]), "scores": torch.tensor([0.8]), "labels": torch.tensor([3])}
        >>> metric.update([pred], [{"boxes": torch.tensor([[0, 0, 10, 10]]), "labels": torch.tensor([3])}])
        >>> metric.compute()["map"]
        tensor(0.9000)

    An argument that is `None` takes the protocol's own value. A wrong argument raises `ValueError`.

    Each argument is also an attribute, which you can set later. After the first `update`, a value that needs data that
    the metric did not keep raises `ValueError`. Examples are another `iou_type`, a change to `"lvis"`, boxes of another
    width, and another number of keypoints.

    Args:
        box_format: `"xyxy"`, `"xywh"` or `"cxcywh"`; for rotated boxes `"xywhr"`, `"cxcywhr"` or `"xyxyxyxy"`; for 3D
            boxes `"xyzxyz"` or `"xyzlwh_yaw"`; for segments in time `"start_end"`. The default is `"xyxy"`, unless the
            protocol is for 3D boxes or segments.
        iou_type: `"bbox"`, `"segm"`, `"boundary"`, `"keypoints"`, or a subclass of `Geometry`. With a tuple of several,
            each result key starts with its type, as in `segm_map`.
        iou_thresholds: Any number of thresholds in [0, 1]. COCO's are 0.5, 0.55, ..., 0.95. Where shapes match by
            distance, as under `"nuscenes"`, they are distances.
        rec_thresholds: The recalls at which to sample precision, in place of an `interpolation`. COCO's are 0, 0.01,
            ..., 1.
        max_detection_thresholds: The maximum numbers of detections (`maxDets`). AP uses the largest. COCO's are 1, 10
            and 100 for each image and class.
        class_metrics: Whether `compute` gives AP and AR for each class.
        extended_summary: Whether `compute` adds pycocotools' `ious`, `precision`, `recall` and `scores`.
        average: `"macro"` for the mean over classes, or `"micro"` to ignore the labels.
        backend: Has no effect. It is accepted so that code written for torchmetrics runs.
        protocol: The rules of matching, and the defaults of the other arguments: `"coco"`, `"voc07"`, `"voc12"`,
            `"yolov5"`, `"ultralytics"`, `"lvis"`, `"lvis-fixed"`, `"openimages"`, `"dota"`, `"nuscenes"`, `"scannet"`,
            `"activitynet"` or a `Protocol`.
        interpolation: How a precision-recall curve becomes an AP: `"101-point"`, `"11-point"`, `"all-point"`,
            `"trapezoid"`, `"yolov5"`, `"ultralytics"` or `"nuscenes"`.
        area_ranges: Your own size ranges in place of small, medium and large, such as `{"tiny": (0, 256)}`. Both ends
            are included.
        class_names: A sequence indexed by label, or a mapping from labels to names or from names to labels.
        class_frequencies: LVIS's `"r"`, `"c"` or `"f"` by label, for `map_rare`, `map_common` and `map_frequent`.
        keypoint_sigmas: One for each keypoint. The default is COCO's 17.
        class_hierarchy: For Open Images: its nested hierarchy as `json.load` gives it, or a mapping from each class to
            its parent or parents. A class is a label, or one of the `class_names`.
        warn_on_many_detections: Whether to warn when detections beyond the maximum number are left out.
        kwargs: The options of `torchmetrics.Metric`, such as `process_group`.
    """

    is_differentiable = False
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    __jit_unused_properties__ = [*StateMetric.__jit_unused_properties__, *_ARGUMENTS]  # noqa: RUF012

    iou_thresholds = _argument("iou_thresholds", lambda protocol: protocol.iou_thresholds)
    rec_thresholds = _argument("rec_thresholds", lambda protocol: protocol.interpolation.points)
    max_detection_thresholds = _argument("max_detection_thresholds", lambda protocol: protocol.max_detections)
    box_format = _argument("box_format")
    iou_type = _argument("iou_type")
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
    class_hierarchy = _argument("class_hierarchy")
    warn_on_many_detections = _argument("warn_on_many_detections")

    def __init__(
        self,
        box_format: str | None = None,
        iou_type: IouTypes = "bbox",
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: str = "macro",
        backend: str = "pycocotools",
        *,
        protocol: str | Protocol = "coco",
        interpolation: str | None = None,
        area_ranges: AreaRanges | None = None,
        class_names: ClassNames | None = None,
        class_frequencies: Mapping[int, str] | None = None,
        keypoint_sigmas: Sequence[float] | None = None,
        class_hierarchy: ClassHierarchy | None = None,
        warn_on_many_detections: bool = True,
        **kwargs: Any,
    ) -> None:
        given = locals() | {"iou_type": as_tuple(iou_type)}
        early = {name: vars(self).pop(name) for name in _ARGUMENTS if name in vars(self)}
        arguments: Any = {name: early.get(name) if given[name] is None else given[name] for name in _ARGUMENTS}
        arguments["warn_on_many_detections"] = warn_on_many_detections and early.get("warn_on_many_detections", True)
        self._settings = Settings(**arguments)
        super().__init__(**kwargs)

    def update(self, preds: Images, target: Images) -> None:
        """Store a copy of one batch. Each side is a list with a dict for each image, or one dict for the whole batch.

        For an image, both sides have integer `labels` `[n]` and, by IoU type, `boxes` `[n, 4]`, `masks` `[n, H, W]` or
        `keypoints` `[n, K, 3]`. Predictions have `scores` `[n]`. Targets may add `iscrowd`, `area` and `difficult`
        `[n]`, an `image_id` and `tags`. LVIS, Open Images and nuScenes have more fields, which the manual lists.

        For a whole batch, each field has the images as its first axis, such as `boxes` `[B, N, 4]` and `image_id`
        `[B]`. An optional `valid` `[B, N]` marks the real rows.

        Raises:
            ValueError: If a key is missing or has the wrong shape. The batch is then not stored.
        """
        self._check_unsynced("update")
        self._append(read_batch(preds, target, self._settings.layout))

    def compute(self) -> dict[str, Any]:
        """Return a dict with `map`, `map_50`, `mar_100` and the other result keys, for all batches since `reset`.

        The values are float32 tensors on the metric's device, and -1 where undefined. `classes` has the integer labels.

        `extended_summary=True` adds the keys below. There are `T` IoU thresholds, `R` recall points, `K` classes, `A`
        area ranges (the first is all sizes) and `M` maximum numbers of detections.

        - `precision` and `scores`: float64 `[T, R, K, A, M]`.
        - `recall`: float64 `[T, K, A, M]`.
        - `ious`: a read-only mapping from `(image position, label)` to a float32 matrix. Its rows are the detections by
          descending score, and its columns are the ground truth. It is `[]` where either side has no objects.

        Example:
            >>> image = {"boxes": [[0, 0, 50, 50]], "labels": [7], "scores": [0.9]}
            >>> metric = MeanAveragePrecision(extended_summary=True)
            >>> metric.update([image], [image])
            >>> result = metric.compute()
            >>> result["precision"].shape
            torch.Size([10, 101, 1, 4, 3])
            >>> result["ious"][0, 7]
            tensor([[1.]])
        """
        evaluation = self._evaluation(for_report=False)
        return self._hinted(Summary(evaluation, self._settings), evaluation).result(self.device)

    def report(self) -> Report:
        """Return a `Report`: AP, precision, recall and F1 for each class, curves and plots. Print it for a table."""
        return self._report()

    def diagnose(
        self, confidence: float = CONFIDENCE, iou: float | None = None, iou_type: str | None = None
    ) -> Diagnosis:
        """Return a `Diagnosis`: the error types and their cost in mAP, the confusion matrix, and the worst images.

        Args:
            confidence: The confidence threshold of the confusion matrix and of the counts for each image.
            iou: The overlap above which the confusion matrix matches two shapes. The default is 0.45. Shapes that match
                by distance use 2 m under nuScenes, and otherwise the first threshold.
            iou_type: Which of several IoU types to diagnose. The default is the first.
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
        confidence: float | None = None,
        images: "PhotoSource | None" = None,
        slices: bool | str | Sequence[str] = False,
        prog_bar: bool = True,
        reset: bool = True,
        step: int | None = None,
    ) -> Report:
        """Log the epoch's results, reset the metric, and return the `Report`.

        Call it on every rank: from a hook such as `on_validation_epoch_end`, or after a Fabric's validation loop.

        Args:
            module: The LightningModule or the Fabric.
            prefix: What the keys start with; by default `val_`, `test_` or `train_`, and `val_` for a Fabric.
            dataloader_idx: The loader that fed this metric, if it was one of several. Without a `prefix`, the keys then
                end with `_dataloader_idx_0` or the like.
            per_class: Whether to log each class's AP too.
            figures: Whether to log the plots, the table and TensorBoard's PR curves too.
            diagnose: Whether to log the error costs and the confusion matrix too.
            confidence: The threshold of the diagnosis; by default the report's best confidence.
            images: The photos, as `Diagnosis.gallery` takes them, to log the diagnosis with its gallery. Only rank 0
                reads them, but every rank must pass something other than `None`.
            slices: The tags for whose slices to log `map` and `map_50` too, or `True` for all.
            prog_bar: Whether to show `map` and `map_50` in the progress bar.
            reset: Whether to reset the metric afterwards. Lightning's sanity check always resets it.
            step: Where to log on the step axis. A Fabric's default is 0, and then one after these keys' last step.
                Under a Trainer the default is Lightning's step, which `val_map` and the like always take.
        """
        log = epoch_log(module, prefix, dataloader_idx, step)
        is_exchanged = self._exchange(self.sync_on_compute) is not None
        is_sampled = log.has_trainer and is_exchanged
        padding = announced_padding(module.trainer, dataloader_idx, self._state.image_count) if is_sampled else None
        report = self._report(padding)
        log.scalars(report, prog_bar, is_global=is_exchanged and self.process_group is None)
        if not log.is_sanity_check:
            if per_class:
                log.per_class(report, self._settings.scoring.class_names)
            if slices:
                log.slices(report, slices)
            if figures:
                log.figures(report)
            if diagnose or images is not None:
                diagnosis = self._diagnosis(
                    padding, confidence_to_diagnose(report) if confidence is None else confidence
                )
                log.diagnosis(diagnosis)
                if images is not None:
                    log.gallery(diagnosis, images)
        if reset or log.is_sanity_check:
            self.reset()
        return report

    def to_html(self, path: str | PathLike[str], **options: Any) -> Report:
        """Write the report and its diagnosis as one HTML page, and return the `Report`.

        Call it on every rank; rank 0 writes the file. The `options` are those of `Report.to_html`, such as `images`.
        The diagnosis uses the report's best confidence.
        """
        report = self._report()
        if "diagnosis" not in options:
            options["diagnosis"] = self._diagnosis(None, confidence_to_diagnose(report))
        if self._is_rank_zero:
            report.to_html(path, **options)
        return report

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Plot one result of `compute`, or a sequence of them, and return matplotlib's `(figure, axes)`.

        Without `val`, it calls `compute`. Pass `ax` to draw on your own axes.
        """
        results = self.compute() if val is None else val
        if isinstance(results, Mapping):
            return self._draw(_scalars_of(results), ax)
        return self._draw([_scalars_of(result) for result in results], ax)

    def tm_to_coco(self, name: str | PathLike[str] = "tm_map_input") -> None:
        """Write this process's images in COCO's format, to `{name}_preds.json` and `{name}_target.json`."""
        from lightning_map.files.interop import write_coco

        write_coco(self._state, self._settings, name)

    @staticmethod
    def coco_to_tm(
        coco_preds: str | PathLike[str],
        coco_target: str | PathLike[str],
        iou_type: str | Sequence[str] = ("bbox",),
        backend: str = "pycocotools",
    ) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
        """Read a COCO results file and its annotations, and return `(preds, target)` with `xywh` boxes."""
        from lightning_map.files.interop import as_mappings
        from lightning_map.saved import load_coco

        return as_mappings(load_coco(coco_target, coco_preds, Settings("xywh", iou_type, backend=backend)))

    def _layout(self) -> Layout:
        return self._settings.layout

    def _share(self, exchange: Exchange) -> Evaluation:
        return self._warned(evaluate(self._job(exchange)))

    def _squeezed(self, result: Any) -> Any:
        """As torchmetrics squeezes, but what has a value for each class keeps that axis, even for one class."""
        if not isinstance(result, dict):
            return result.squeeze() if isinstance(result, Tensor) and result.numel() == 1 else result
        with_axes = (
            "classes",
            *["per_class"] * self.class_metrics,
            *("precision", "recall", "scores") * self.extended_summary,
        )
        for key, value in result.items():
            if isinstance(value, Tensor) and value.ndim and value.numel() == 1 and not str(key).endswith(with_axes):
                result[key] = value.squeeze()
        return result

    def _job(self, exchange: Exchange | None, padding: Spans | None = None) -> Job:
        # Without an exchange, this rank's own images are what was asked for.
        state = self._state if self.sync_on_compute or exchange else replace(self._state, shares=frozenset())
        return Job(state, self._settings, working_device(state.device(self._home)), exchange, padding)

    def _evaluation(self, padding: Spans | None = None, for_report: bool = True) -> Evaluation:
        return self._synced or self._warned(evaluate(self._job(self._exchange(self._syncs), padding), for_report))

    def _report(self, padding: Spans | None = None) -> Report:
        evaluation = self._evaluation(padding)
        return self._hinted(Report(evaluation), evaluation)

    def _diagnosis(
        self,
        padding: Spans | None,
        confidence: float = CONFIDENCE,
        iou: float | None = None,
        iou_type: str | None = None,
    ) -> Diagnosis:
        job = self._job(self._exchange(self._syncs or self._synced is not None), padding)
        return Diagnosis(self._warned(examine(job, iou_type, confidence, iou)))

    def _warned(self, result: _Result) -> _Result:
        # The attribute decides, since a subclass may set it in its body, as torchmetrics does.
        findings = result.findings if self.warn_on_many_detections else {**result.findings, "beyond_limit": 0}
        for message in describe(findings, self._settings):
            rank_zero_warn(message)
        return result

    def _hinted(self, values: _Values, evaluation: Evaluation) -> _Values:
        if not self._is_for_one_batch and self._is_rank_zero:
            memory = vars(self).setdefault("_wiring_memory", {})  # older pickles have none
            if hint := suggest_fix(self._state, self._settings, values, evaluation.findings, memory):
                rank_zero_warn(hint)
        return values


def _scalars_of(result: Any) -> Any:
    if not isinstance(result, Mapping):
        return result
    return {
        key: value
        for key, value in result.items()
        if isinstance(value, Tensor) and not value.ndim and "per_class" not in key
    }
