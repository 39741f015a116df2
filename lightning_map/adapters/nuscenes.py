"""nuScenes' records, as its submissions and its devkit have them, as the per-image mappings of `update`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import itemgetter, methodcaller
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from lightning_map.protocols.nuscenes import CLASSES
from lightning_map.settings import ClassNames, Settings, labels_by_name

#: An attribute's integer is its position here.
ATTRIBUTES = (
    "pedestrian.moving",
    "pedestrian.sitting_lying_down",
    "pedestrian.standing",
    "cycle.with_rider",
    "cycle.without_rider",
    "vehicle.moving",
    "vehicle.parked",
    "vehicle.stopped",
)
_ATTRIBUTE_NUMBERS: dict[str, int] = {"": -1} | {name: number for number, name in enumerate(ATTRIBUTES)}

_Records = Sequence[Mapping[str, Any]]
#: Something for each sample: by its token, or in a list.
_BySample = Mapping[str, Any] | Sequence[Any]
_Images = list[dict[str, Any]]


@overload
def from_nuscenes(results: _BySample, *, class_names: ClassNames = CLASSES) -> _Images: ...


@overload
def from_nuscenes(
    results: _BySample,
    annotations: _BySample,
    *,
    ego_translation: _BySample | None = None,
    bicycle_racks: _BySample | None = None,
    class_names: ClassNames = CLASSES,
) -> tuple[_Images, _Images]: ...


def from_nuscenes(
    results: _BySample,
    annotations: _BySample | None = None,
    *,
    ego_translation: _BySample | None = None,
    bicycle_racks: _BySample | None = None,
    class_names: ClassNames = CLASSES,
) -> _Images | tuple[_Images, _Images]:
    """Convert nuScenes' records, and return `(preds, target)` for `update`. Without `annotations`, return `preds`.

    Boxes become float64 `xyzlwh_yaw` `[n, 7]`. Samples keep the order of the `results`, and a sample's token is its
    `image_id`. Every argument has an entry for each sample, either by token or in a list of that order.

    Args:
        results: A whole submission, or its `results`: records with `translation`, `size` (width, length, height),
            `rotation` (w, x, y, z), `detection_name`, `detection_score`, and perhaps `velocity` and `attribute_name`.
        annotations: The true records, of the same samples: without a score, and perhaps with `num_pts`.
        ego_translation: The vehicle's position (x, y, z), from which ranges are measured. By default, the origin.
        bicycle_racks: Records with `translation`, `size` and `rotation`. A mapping may leave out samples with none.
        class_names: The metric's, which give each `detection_name` its label. By default, in the devkit's order.
    """
    if isinstance(results, Mapping) and isinstance(results.get("results"), Mapping):
        results = results["results"]
    labels = labels_by_name(Settings(class_names=class_names).scoring.class_names)
    samples = _Samples(results)
    preds = samples.convert("results", results, partial(_detections, labels=labels))
    if annotations is None:
        if ego_translation is not None or bicycle_racks is not None:
            raise ValueError("`ego_translation` and `bicycle_racks` belong to the targets: give the `annotations` too")
        return preds

    target = samples.convert("annotations", annotations, partial(_ground_truth, labels=labels))
    if isinstance(annotations, Mapping) and annotations.keys() - samples.tokens:
        extra = min(annotations.keys() - samples.tokens)
        raise ValueError(f"`results` lacks the sample {extra!r}; a sample without detections needs an empty list")
    described: dict[str, Iterable[Any]] = {} if None in samples.tokens else {"image_id": samples.tokens}
    if bicycle_racks is not None:
        described["bicycle_racks"] = samples.convert("bicycle_racks", bicycle_racks, _boxes, default=())
    if ego_translation is not None:
        described["ego_position"] = samples.positions(ego_translation)
    for key, values in described.items():
        for image, value in zip(target, values, strict=True):
            image[key] = value
    return preds, target


class _Samples:
    """The samples of the results, which the other arguments are lined up with."""

    def __init__(self, results: _BySample) -> None:
        _check_kind("results", results)
        #: `None` where a list of results does not tell.
        self.tokens: list[str | None] = list(results if isinstance(results, Mapping) else map(_token_of, results))

    def convert(self, name: str, given: _BySample, read: Callable[[_Records], Any], default: Any = None) -> list[Any]:
        """What `read` makes of each sample's records."""
        converted = []
        for (key, records), token in zip(self._entries(name, given, default), self.tokens, strict=True):
            where = f"{name}[{key!r}]"
            if not isinstance(records, (list, tuple)):
                raise ValueError(f"{where} must be the list of one sample's records, got {type(records).__name__}")
            if token is not None and (own := _token_of(records)) not in (None, token):
                raise ValueError(f"{where} is of the sample {own!r}, but stands in the place of {token!r}")
            try:
                converted.append(read(records))
            except ValueError:
                for index, record in enumerate(records):
                    _check_record(f"{where}[{index}]", record, read)
                raise
        return converted

    def positions(self, given: _BySample) -> list[Tensor]:
        """`[3]` for each sample."""
        positions = []
        for key, position in self._entries("ego_translation", given, None):
            try:
                positions.append(torch.from_numpy(_vectors([position], 3, f"ego_translation[{key!r}]")[0]))
            except ValueError as error:
                raise ValueError(f"{error}, got {position!r}") from None
        return positions

    def _entries(self, name: str, given: _BySample, default: Any) -> list[tuple[Any, Any]]:
        """Each sample's key in `given`, and its entry."""
        _check_kind(name, given)
        if not isinstance(given, Mapping):
            if len(given) != len(self.tokens):
                raise ValueError(f"`{name}` has {len(given)} samples, but `results` has {len(self.tokens)}")
            return list(enumerate(given))
        if None in self.tokens:
            problem = f"results[{self.tokens.index(None)}] has no record with a 'sample_token'"
            raise ValueError(f"`{name}` is by token, but {problem}; give both by token, or both as lists")
        if default is None and (absent := [token for token in self.tokens if token not in given]):
            raise ValueError(f"`{name}` lacks {len(absent):,} sample(s) of the `results`, such as {absent[0]!r}")
        return [(token, given.get(token, default)) for token in self.tokens if token is not None]


def _check_kind(name: str, given: object) -> None:
    if isinstance(given, (str, bytes)) or not isinstance(given, (Mapping, Sequence, np.ndarray, Tensor)):
        raise ValueError(f"`{name}` must be a mapping from sample tokens, or a list, got {type(given).__name__}")


def _check_record(where: str, record: Any, read: Callable[[_Records], Any]) -> None:
    if not isinstance(record, Mapping):
        raise ValueError(f"{where} must be a mapping, as `box.serialize()` gives, got {type(record).__name__}")
    try:
        read([record])
    except ValueError as error:
        raise ValueError(f"{where}: {error}; the record is {str(record)[:500]}") from None


def _token_of(records: Any) -> str | None:
    is_filled = isinstance(records, (list, tuple)) and records and isinstance(records[0], Mapping)
    return records[0].get("sample_token") or None if is_filled else None


def _detections(records: _Records, labels: dict[str, int]) -> dict[str, Tensor]:
    return _objects(records, labels) | {"scores": _numbers(_required(records, "detection_score"), "detection_score")}


def _ground_truth(records: _Records, labels: dict[str, int]) -> dict[str, Tensor]:
    objects = _objects(records, labels)
    # The devkit writes -1 for an unknown count. Only a count of 0 has an effect.
    counts = _numbers(_optional(records, "num_pts"), "num_pts").nan_to_num(-1).long()
    return objects | {"num_points": counts.where(counts >= 0, 1)}


def _objects(records: _Records, labels: dict[str, int]) -> dict[str, Tensor]:
    """The fields that both sides have."""
    boxes, unknown = _boxes(records), (math.nan, math.nan)
    velocities = [unknown if velocity is None else velocity for velocity in _optional(records, "velocity")]
    attributes = [name or "" for name in _optional(records, "attribute_name")]
    return {
        "boxes": boxes,
        "labels": _looked_up(_required(records, "detection_name"), labels, "detection_name"),
        "velocities": torch.from_numpy(_vectors(velocities, 2, "'velocity'")),
        "attributes": _looked_up(attributes, _ATTRIBUTE_NUMBERS, "attribute_name"),
    }


def _boxes(records: _Records) -> Tensor:
    """`[n, 7]` `xyzlwh_yaw`."""
    centre, size, rotation = (
        _vectors(_required(records, key), width, repr(key))
        for key, width in (("translation", 3), ("size", 3), ("rotation", 4))
    )
    w, x, y, z = rotation.T
    # The heading of the turned x axis. In this form, the quaternion need not have length 1.
    yaw = np.arctan2(2 * (x * y + w * z), w * w + x * x - y * y - z * z)
    return torch.from_numpy(np.column_stack([centre, size[:, [1, 0, 2]], yaw]))


def _required(records: _Records, key: str) -> list[Any]:
    try:
        return list(map(itemgetter(key), records))
    except (LookupError, TypeError):
        raise ValueError(f"{key!r} is missing") from None


def _optional(records: _Records, key: str) -> list[Any]:
    return list(map(methodcaller("get", key), records))


def _vectors(values: list[Any], width: int, name: str) -> np.ndarray:
    """`[n, width]` float64, with NaN for `None`."""
    try:
        if set(map(len, values)) <= {width}:
            return np.fromiter(chain.from_iterable(values), np.float64, width * len(values)).reshape(-1, width)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be {width} numbers")


def _numbers(values: list[Any], key: str) -> Tensor:
    try:
        return torch.from_numpy(np.fromiter(values, np.float64, len(values)))
    except (TypeError, ValueError):
        raise ValueError(f"{key!r} must be a number") from None


def _looked_up(names: list[Any], numbers: dict[str, int], key: str) -> Tensor:
    try:
        return torch.from_numpy(np.fromiter(map(numbers.__getitem__, names), np.int64, len(names)))
    except (KeyError, TypeError):
        raise ValueError(f"{key!r} must be one of {list(numbers)}") from None
