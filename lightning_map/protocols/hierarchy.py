"""A hierarchy of classes, in which a dog is an animal too."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_map.inputs.image_ids import some_ids
from lightning_map.inputs.instances import Instances, Objects
from lightning_map.ops import constant, expand_ranges, indices_of, mask_of, number_labels, rows_at

#: Pairs of a label and the label of one of its relatives.
Relatives = tuple[tuple[int, int], ...]


def ancestors_in(hierarchy: object, class_names: Mapping[int, str]) -> Relatives:
    """From Open Images' nested mapping, or from one of each class to its parents. A class is a label or a name."""
    if not isinstance(hierarchy, Mapping):
        raise ValueError(
            "`class_hierarchy` must be Open Images' hierarchy as `json.load` gives it, or map each class to its "
            f"parents, got {type(hierarchy).__name__}"
        )
    labels = {name.casefold(): label for label, name in class_names.items()}
    labels |= {name: label for label, name in class_names.items()}
    parents: dict[Any, list[Any]] = {}
    for link in links_in(hierarchy):
        child, parent = (
            labels.get(node, labels.get(str(node).casefold(), node)) if isinstance(node, str) else node for node in link
        )
        parents.setdefault(child, []).append(parent)

    ancestors: dict[Any, set[Any]] = {}
    try:
        for node in TopologicalSorter(parents).static_order():
            ancestors[node] = {each for parent in parents.get(node, ()) for each in (parent, *ancestors[parent])}
    except CycleError as error:
        cycle = [class_names.get(node, node) for node in error.args[1]]
        raise ValueError(f"In `class_hierarchy`, a class is its own ancestor: {cycle}") from None
    # A name without a label is not evaluated, but links those around it. In a user's own mapping, one that links
    # nothing is a slip, while a model may well have only some classes of the official hierarchy.
    unknown = {node for node in ancestors if not isinstance(node, Integral)}
    loose_ends = unknown - (parents.keys() & set().union(*parents.values()))
    if loose_ends and ("Subcategory" not in hierarchy or len(unknown) == len(ancestors)):
        raise ValueError(f"`class_hierarchy` has {some_ids(sorted(loose_ends))}, which are not among the `class_names`")
    pairs = ((node, each) for node, own in ancestors.items() for each in own)
    return tuple(sorted((int(a), int(b)) for a, b in pairs if isinstance(a, Integral) and isinstance(b, Integral)))


def links_in(hierarchy: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Each class with each of its parents."""
    return _nested_links(hierarchy, None) if "Subcategory" in hierarchy else _listed_links(hierarchy)


def _nested_links(node: Mapping[str, Any], name: str | None) -> Iterator[tuple[str, str]]:
    """The root is no class, and a `Part` is no kind of its whole."""
    for child in node.get("Subcategory", ()):
        if not isinstance(child, Mapping) or not isinstance(child.get("LabelName"), str):
            raise ValueError(f"In `class_hierarchy`, each 'Subcategory' needs a 'LabelName', got {child!r:.200}")
        if name is not None:
            yield child["LabelName"], name
        yield from _nested_links(child, child["LabelName"])


def _listed_links(parents: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for child, given in parents.items():
        for parent in given if isinstance(given, (list, tuple, set)) else () if given is None else [given]:
            if not all(isinstance(node, (str, Integral)) for node in (child, parent)):
                raise ValueError(
                    f"`class_hierarchy` must map labels or names to their parents, got {child!r}: {given!r}"
                )
            yield child, parent


def with_relatives(objects: Objects, relatives: Relatives) -> tuple[Objects, Tensor]:
    """Each object, followed by a copy with the label of each of its relatives; and the row that each came from."""
    label, relative = _table(relatives, objects.label.device)
    distinct, (number,) = number_labels(objects.label)
    start, end = (rows_at(torch.searchsorted(label, distinct, right=right), number) for right in (False, True))
    row, link = expand_ranges(start, end - start + 1)
    is_copy = link > rows_at(start, row)
    labels = torch.where(is_copy, rows_at(relative, link), rows_at(objects.label, row))
    return Objects(rows_at(objects.image, row), labels), row


def add_ancestors(instances: Instances, ancestors: Relatives) -> None:
    """Make each ground truth one of every ancestor of its class too."""
    objects, row = with_relatives(instances.ground_truth, ancestors)
    instances.repeat_ground_truth(row, objects.label)


def are_no_confusion(instances: Instances, ancestors: Relatives, detection: Tensor, gt: Tensor) -> Tensor:
    """`[P]`: pairs of two classes that only the hierarchy brings together, such as "animal" on a dog."""
    found, true = rows_at(instances.detections.label, detection), rows_at(instances.ground_truth.label, gt)
    kinds, pair = with_relatives(Objects(gt, true), ancestors)
    is_ancestor = mask_of(rows_at(pair, indices_of(kinds.label == rows_at(found, pair))), len(gt))
    return (found != true) & (is_ancestor | rows_at(instances.is_repeated_gt, gt))


@lru_cache(maxsize=8)
def _table(relatives: Relatives, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ascending labels `[L]`, and after one spare row, the relative `[1 + L]` of each."""
    labels, others = zip((0, 0), *sorted(relatives), strict=True)
    return constant(labels[1:], torch.int64, device), constant(others, torch.int64, device)
