"""An evaluation as plain data and tensors: what `Report.save` writes, and what a pickled report holds."""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints
from zipfile import ZipFile

import torch

from lightning_map.engine.pipeline import Checksums, Evaluation, Tables
from lightning_map.engine.records import (
    DetectionRecords,
    GroundTruthRecords,
    MatchRecords,
    Records,
    TruePositiveErrors,
    TruePositives,
)
from lightning_map.inputs.image_ids import as_array
from lightning_map.ops import Table
from lightning_map.protocols import AreaRange, Interpolation
from lightning_map.protocols import stored as protocols
from lightning_map.settings import Scoring

#: It covers the fields of the records too, and which bit each lane has in them.
FORMAT_VERSION = 1
_FORMAT = "lightning_map report"
_ZIP = b"PK\x03\x04"
_SINGLE_TABLES: dict[str, type[Table]] = {
    "checksums": Checksums,
    "true_positives": TruePositives,
    "errors": TruePositiveErrors,
}

#: An evaluation, and the one IoU type that a report is of, if it is not of all.
Stored = tuple[Evaluation, str | None]


def to_stored(evaluation: Evaluation, iou_type: str | None, device: torch.device | None = None) -> dict[str, Any]:
    scoring, tables = evaluation.scoring, evaluation.tables

    def columns(table: Table) -> dict[str, torch.Tensor]:
        return {name: column.to(device) for name, column in vars(table).items()}

    def plain(part: dict[str, Records]) -> dict[str, Any]:
        return {key: {name: columns(table) for name, table in vars(part[key]).items()} for key in part}

    return {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "iou_type": iou_type,
        "scoring": vars(scoring) | {"protocols": {k: protocols.to_stored(p) for k, p in scoring.protocols.items()}},
        "image_ids": evaluation.image_ids.tolist(),
        "by_class": plain(tables.by_class),
        "pooled": plain(tables.pooled),
        **{name: {key: columns(table) for key, table in getattr(tables, name).items()} for name in _SINGLE_TABLES},
        "tags": evaluation.tags,
    }


def from_stored(stored: Mapping[str, Any]) -> Stored:
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(f"The report has format version {stored['format_version']}; upgrade lightning_map to read it")

    def records(part: Mapping[str, Any]) -> dict[str, Records]:
        kinds = get_type_hints(Records)
        return {key: Records(**{name: kind(**part[key][name]) for name, kind in kinds.items()}) for key in part}

    rules = {key: protocols.from_stored(protocol) for key, protocol in stored["scoring"]["protocols"].items()}
    single: dict[str, Any] = {
        name: {key: kind(**columns) for key, columns in stored[name].items()} for name, kind in _SINGLE_TABLES.items()
    }
    tables = Tables(records(stored["by_class"]), records(stored["pooled"]), **single)
    scoring = Scoring(**stored["scoring"] | {"protocols": rules})
    return Evaluation(scoring, as_array(stored["image_ids"]), tables, Counter(), stored["tags"]), stored["iou_type"]


def load(path: str | PathLike[str]) -> Stored:
    """Read a saved or a pickled report onto the CPU, without running any code from the file."""
    data = Path(path).read_bytes()
    try:
        stored = _from_bytes(data) if data.startswith(_ZIP) else vars(_Unpickler(io.BytesIO(data)).load())
        if "_evaluation" in stored:
            return _from_version_0_1(SimpleNamespace(**stored))
        is_report = stored.get("format") == _FORMAT
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is not a saved report, or is damaged: {error}") from error
    if not is_report:
        raise ValueError(f"{path} is not a saved report")
    return from_stored(stored)


class _Attributes:
    """Stands in for any of this package's classes."""


def _from_bytes(data: bytes) -> Any:
    """Before torch 2.6, `weights_only` lets TorchScript through, and a tar archive if it is in a real file."""
    if data.startswith(_ZIP) and any("constants.pkl" in name.lower() for name in ZipFile(io.BytesIO(data)).namelist()):
        raise ValueError("it holds TorchScript")
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed: dict[tuple[str, str], Callable[..., Any]] = {
            ("lightning_map.protocols", "AreaRange"): AreaRange,
            ("lightning_map.protocols", "Interpolation"): Interpolation,
            ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
            ("torch.storage", "_load_from_bytes"): _from_bytes,
            ("torch", "device"): torch.device,
            ("collections", "OrderedDict"): OrderedDict,
        }
        # The arguments that a user gave may be of any type, but only what was made of them is read.
        return allowed.get((module, name), _Attributes if module.startswith("lightning_map.") else _Ignored)


class _Ignored(dict[Any, Any]):
    """Takes the place of any other class or function, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _from_version_0_1(report: Any) -> Stored:
    """From the attributes of a report, when a pickle held them as they were."""
    evaluation, settings = report._evaluation, report._settings

    def records(old: Any) -> Records:
        found, matches, true = old.detections, old.matches, old.truths
        return Records(
            DetectionRecords(found.image, found.label, found.score, found.rank, found.excused),
            MatchRecords(matches.image, matches.hits, matches.false),
            GroundTruthRecords(true.image, true.label, true.ignored),
        )

    rules = {key: protocols.from_version_1(vars(protocol)) for key, protocol in settings.rules.items()}
    by_frequency = settings.class_frequencies is not None or any(rule.by_frequency for rule in rules.values())
    scoring = Scoring(rules, settings.average, settings.names, settings.frequencies if by_frequency else None)
    pooled = evaluation.headline if settings.average == "micro" else {}
    by_class, pooled = ({key: records(old) for key, old in part.items()} for part in (evaluation.by_class, pooled))
    iou_type = None if report._parts or len(rules) == 1 else report.iou_type
    return Evaluation(scoring, as_array(evaluation.image_ids), Tables(by_class, pooled), Counter()), iou_type
