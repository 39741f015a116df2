"""Read a hierarchy of classes, in which a dog is an animal too."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from numbers import Integral
from typing import Any

from lightning_map.inputs.image_ids import some_ids

#: Pairs of a label and the label of one of its relatives.
Relatives = tuple[tuple[int, int], ...]


def ancestors_in(hierarchy: object, class_names: Mapping[int, str]) -> Relatives:
    """From Open Images' nested mapping, or from one of each class to its parents. A class is a label or a name."""
    if not isinstance(hierarchy, Mapping):
        raise ValueError(
            "`class_hierarchy` must be Open Images' hierarchy as `json.load` gives it, or map each class to its "
            f"parents, got {type(hierarchy).__name__}"
        )
    exact = {name: label for label, name in class_names.items()}
    in_any_case = {name.casefold(): label for name, label in exact.items()}

    def labelled(node: Any) -> Any:
        return exact.get(node, in_any_case.get(node.casefold(), node)) if isinstance(node, str) else node

    parents: dict[Any, list[Any]] = {}
    for child, parent in links_in(hierarchy):
        parents.setdefault(labelled(child), []).append(labelled(parent))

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
