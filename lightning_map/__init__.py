"""Exact, fast mean average precision for object detection, as a `torchmetrics.Metric`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_map import adapters, functional
    from lightning_map.functional import draw_mistakes
    from lightning_map.geometry import Field, Geometry, Pairs
    from lightning_map.metric import MeanAveragePrecision
    from lightning_map.protocols import Protocol
    from lightning_map.results.diagnosis import Diagnosis
    from lightning_map.results.report import Report
    from lightning_map.saved import diagnose_files, evaluate_files

__version__ = "0.1.0"
__all__ = [
    "Diagnosis",
    "Field",
    "Geometry",
    "MeanAveragePrecision",
    "Pairs",
    "Protocol",
    "Report",
    "adapters",
    "diagnose_files",
    "draw_mistakes",
    "evaluate_files",
    "functional",
]

# Names load on first use, so that the command line pays for neither torchmetrics nor, for its help, torch.
_HOMES = {
    "Diagnosis": "results.diagnosis",
    "Field": "geometry",
    "Geometry": "geometry",
    "MeanAveragePrecision": "metric",
    "Pairs": "geometry",
    "Protocol": "protocols",
    "Report": "results.report",
    "diagnose_files": "saved",
    "draw_mistakes": "functional",
    "evaluate_files": "saved",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module
