"""Which images a user means, as their ascending positions in an evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_map.engine.pipeline import Evaluation
from lightning_map.inputs.image_ids import plain_id, some_ids
from lightning_map.inputs.tags import TagValue, plain_tag


def images_with_ids(evaluation: Evaluation, image_ids: Iterable[Any]) -> np.ndarray:
    known = evaluation.image_ids.tolist()
    position = {image_id: index for index, image_id in enumerate(known)}
    given: Any = image_ids.tolist() if isinstance(image_ids, (Tensor, np.ndarray)) else image_ids
    given = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if any(isinstance(value, (bool, np.bool_)) for value in given):
        raise ValueError("`image_ids` must be ids, not a mask: pass `report.image_ids[mask]`")
    if unknown := [value for value in given if plain_id(value) not in position]:
        raise ValueError(f"The report has no image with the id(s) {some_ids(unknown)}; it has {some_ids(known)}")
    return np.unique(np.array([position[plain_id(value)] for value in given], dtype=np.int64))


def images_by_value(evaluation: Evaluation, tag: str | Mapping[Any, Any]) -> dict[TagValue, np.ndarray]:
    """Numbers come first, then strings, each ascending, and last `None`, for the images without a value."""
    groups: defaultdict[TagValue, list[int]] = defaultdict(list)
    for position, value in enumerate(_values(evaluation, tag)):
        groups[value].append(position)
    ordered = sorted(groups, key=lambda value: (value is None, isinstance(value, str), value))
    return {value: np.array(groups[value], dtype=np.int64) for value in ordered}


def _values(evaluation: Evaluation, tag: str | Mapping[Any, Any]) -> list[TagValue]:
    if isinstance(tag, str):
        if tag not in evaluation.tags:
            known = f"the tags are {sorted(evaluation.tags)}" if evaluation.tags else "no target had `tags`"
            raise ValueError(f"No image has the tag {tag!r}: {known}")
        return evaluation.tags[tag]
    if not isinstance(tag, Mapping):
        raise ValueError(f"`tag` must be a tag's name or a mapping from image id to value, got {type(tag).__name__}")
    by_id, ids = {plain_id(key): value for key, value in tag.items()}, evaluation.image_ids.tolist()
    if ids and by_id.keys().isdisjoint(ids):
        raise ValueError(f"The mapping has no image of the report: it has {some_ids(list(tag))}, not {some_ids(ids)}")
    try:
        return [plain_tag(by_id.get(image_id)) for image_id in ids]
    except ValueError as error:
        raise ValueError(f"The mapping's values {error}") from None
