"""A protocol as plain data, for a saved report."""

from collections.abc import Mapping
from typing import Any

from lightning_map.protocols.base import AreaRange, Exclusion, Protocol, TruePositiveError
from lightning_map.protocols.interpolation import Interpolation
from lightning_map.protocols.lvis import FederatedLabels


class _Applied(Exclusion):
    """All that a report keeps of an exclusion, whose work is done."""

    def __init__(self, description: str) -> None:
        self.description = description

    def __repr__(self) -> str:
        return self.description


def to_stored(protocol: Protocol) -> dict[str, Any]:
    return vars(protocol) | {
        "interpolation": dict(vars(protocol.interpolation)),
        "area_ranges": list(map(list, protocol.area_ranges)),
        "exclusions": list(map(repr, protocol.exclusions)),
        "errors": list(map(list, protocol.errors)),
    }


def from_stored(stored: Mapping[str, Any]) -> Protocol:
    parts = {
        "interpolation": Interpolation(**stored["interpolation"]),
        "area_ranges": [AreaRange(*area) for area in stored["area_ranges"]],
        "exclusions": list(map(_Applied, stored["exclusions"])),
        "errors": [TruePositiveError(*error) for error in stored["errors"]],
    }
    return Protocol(**{**stored, **parts})


def from_version_1(attributes: Mapping[str, Any]) -> Protocol:
    """From the attributes of a protocol that version 0.1 pickled."""
    rules = dict(attributes)
    is_federated = rules.pop("federated")
    return Protocol(
        max_detections=rules.pop("caps"),
        limit_per="image" if rules.pop("cap_per_image") else "image and class",
        difficult=rules.pop("difficult").replace("excuses", "ignores"),
        exclusions=(FederatedLabels(),) * is_federated,
        by_frequency=is_federated,
        **rules,
    )
