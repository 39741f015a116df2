"""A state as plain data, which is what a `state_dict` and a pickled metric hold.

Each column is a list with one entry for each batch, under a name such as `pred_boxes`. `header` has the format version
and the settings that give the columns their meaning. Version 1 had no header. `tags` is there only if
some batch has any.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_map.inputs.batch import LABELS, VALID, Batch, Rows, read_batch
from lightning_map.inputs.columns import EMPTY, Column, Ragged, on_host
from lightning_map.inputs.fields import Field, Layout
from lightning_map.inputs.state import Share, State

FORMAT_VERSION = 2
_PREFIXES = ("pred_", "target_", "")
_VERSION_1_NAMES = {
    f"{prefix}_mask_{old}": f"{prefix}_masks{new}"
    for prefix in ("pred", "target")
    for old, new in (("changes", ""), ("counts", "_counts"))
}


def to_stored(state: State) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {name: [] for name in _column_names(state.layout)}
    for batch in state.batches:
        entries = {"counts": on_host([batch.preds.counts, batch.target.counts]).T.flatten()}
        for prefix, given in zip(_PREFIXES, (batch.preds.columns, batch.target.columns, batch.images), strict=True):
            for key, column in given.items():
                if isinstance(column, Ragged):
                    column, entries[f"{prefix}{key}_counts"] = column
                entries[prefix + key] = column
        for name, parts in columns.items():
            parts.append(batch.image_ids if name == "image_id" else entries.get(name, EMPTY))
    if any(batch.tags for batch in state.batches):
        columns["tags"] = [dict(batch.tags or {}) for batch in state.batches]
    header = {
        "format_version": FORMAT_VERSION,
        "box_format": _box_format(state.layout),
        "columns": list(columns),
        "shares": sorted(map(list, state.shares)),
    }
    return {**columns, "header": header}


def stored_names(stored: Mapping[str, Any], layout: Layout) -> list[str]:
    """The keys of `stored` that belong to a state."""
    known = {*_column_names(layout), *_VERSION_1_NAMES, "listed_counts", "header"}
    return [name for name in stored if name in known or name in stored.get("header", {}).get("columns", ())]


def from_stored(stored: Mapping[str, Any], layout: Layout) -> State:
    """Raises `ValueError` for a state that was kept under other settings."""
    header = stored.get("header", {})
    if header.get("format_version", 1) > FORMAT_VERSION:
        raise ValueError(f"The state has format version {header['format_version']}; upgrade lightning_map to read it")
    columns = stored if header else _from_version_1(stored, layout)
    names = set(_column_names(layout)) | {"tags"}.intersection(header.get("columns", ()))
    if not names <= set(columns) or not names.issuperset(header.get("columns", ())):
        raise ValueError("The state is from another `iou_type` or `protocol`")
    if columns["counts"] and header.get("box_format") not in (None, _box_format(layout)):
        formats = f"{header['box_format']!r}, but this metric's `box_format` is {layout.box_format!r}"
        raise ValueError(f"The state has boxes in the format {formats}")
    batches = [
        _batch({name: columns[name][index] for name in names}, layout) for index in range(len(columns["counts"]))
    ]
    return State(layout, batches, frozenset(Share(*share) for share in header.get("shares", ())))


def _groups(layout: Layout) -> Iterator[tuple[str, list[Field]]]:
    groups = [LABELS, *layout.preds.values(), VALID], [LABELS, *layout.target.values(), VALID], [*layout.image.values()]
    return zip(_PREFIXES, groups, strict=True)


def _column_names(layout: Layout) -> list[str]:
    names, empty = ["counts", "image_id"], read_batch([], [], layout)
    for (prefix, fields), columns in zip(_groups(layout), (empty.preds[1], empty.target[1], empty.images), strict=True):
        names += [prefix + field.key for field in fields]
        names += [f"{prefix}{key}_counts" for key, column in columns.items() if isinstance(column, Ragged)]
    return names


def _box_format(layout: Layout) -> str | None:
    boxes = layout.target.get("boxes")
    return layout.box_format if boxes is not None and boxes.default is None else None


def _batch(entries: dict[str, Any], layout: Layout) -> Batch:
    groups: list[dict[str, Column]] = []
    for prefix, fields in _groups(layout):
        groups.append({})
        for field in fields:
            name = prefix + field.key
            if f"{name}_counts" in entries:
                groups[-1][field.key] = Ragged(entries[name], entries[f"{name}_counts"])
            elif field.default is None or entries[name].numel():
                if entries[name].numel() and entries[name].shape[1:] != field.shape:
                    shapes = f"{tuple(entries[name].shape[1:])}, but this metric needs {field.shape}"
                    raise ValueError(f"The state has {field.key!r} of shape {shapes}")
                groups[-1][field.key] = entries[name]
    found, true = entries["counts"].view(-1, 2).T.tolist()
    return Batch(
        Rows(found, groups[0]), Rows(true, groups[1]), groups[2], entries["image_id"], entries.get("tags") or None
    )


def _keypoint_sizes_of_version_1(columns: dict[str, list[Tensor]], layout: Layout) -> dict[str, list[Tensor]]:
    """There, a person without an `area` had all of their box's, and a predicted box without area stood for none."""

    def areas(boxes: Tensor) -> Tensor:
        near, other = boxes.double().reshape(-1, 2, 2).unbind(1)
        return (other - near if layout.box_format == "xyxy" else other).prod(1)

    given = zip(columns["target_area"], map(areas, columns["target_boxes"]), strict=True)
    sizes = {"target_area": [own.where(area <= 0, area) if area.numel() else own for area, own in given]}
    if layout.preds.get("boxes", VALID).default is not None:
        sizes["pred_boxes"] = [
            part.double().reshape(-1, 4).where(areas(part)[:, None] != 0, torch.nan) for part in columns["pred_boxes"]
        ]
    return sizes


def _from_version_1(stored: Mapping[str, Any], layout: Layout) -> dict[str, list[Tensor]]:
    columns = {_VERSION_1_NAMES.get(name, name): parts for name, parts in stored.items()}
    if "listed_counts" in columns:
        names = "neg_category_ids_counts", "not_exhaustive_category_ids_counts", "lists_negatives"
        columns |= {name: [part[:, at] for part in columns["listed_counts"]] for at, name in enumerate(names)}
    if "pred_keypoints" in columns and "pred_masks" not in columns:
        columns |= _keypoint_sizes_of_version_1(columns, layout)
    optional = [
        prefix + field.key for prefix, fields in _groups(layout) for field in fields if field.default is not None
    ]
    return {name: [EMPTY] * len(columns.get("counts", ())) for name in optional} | columns
