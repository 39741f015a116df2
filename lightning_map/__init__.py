"""Exact, fast mean average precision for object detection, as a `torchmetrics.Metric`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_map import adapters, functional
    from lightning_map.functional import draw_mistakes
    from lightning_map.geometry import Field, Geometry, Pairs, ShapeOptions
    from lightning_map.inputs.columns import Ragged
    from lightning_map.metric import MeanAveragePrecision
    from lightning_map.protocols import AreaRange, Exclusion, Interpolation, Protocol, TruePositiveError
    from lightning_map.results.calibration import Calibration
    from lightning_map.results.diagnosis import Diagnosis
    from lightning_map.results.froc import FROCCurve
    from lightning_map.results.gallery import Gallery
    from lightning_map.results.lrp import LRP
    from lightning_map.results.operating import OperatingPoint
    from lightning_map.results.report import PRCurve, Report
    from lightning_map.results.slices import Slices
    from lightning_map.results.uncertainty import Comparison, Interval
    from lightning_map.saved import diagnose_files, evaluate_files

__version__ = "0.1.0"
__all__ = [
    "LRP",
    "AreaRange",
    "Calibration",
    "Comparison",
    "Diagnosis",
    "Exclusion",
    "FROCCurve",
    "Field",
    "Gallery",
    "Geometry",
    "Interpolation",
    "Interval",
    "MeanAveragePrecision",
    "OperatingPoint",
    "PRCurve",
    "Pairs",
    "Protocol",
    "Ragged",
    "Report",
    "ShapeOptions",
    "Slices",
    "TruePositiveError",
    "adapters",
    "diagnose_files",
    "draw_mistakes",
    "evaluate_files",
    "functional",
]

# Names load on first use, so that the command line pays for neither torchmetrics nor, for its help, torch.
_HOMES = {
    "AreaRange": "protocols",
    "Calibration": "results.calibration",
    "Comparison": "results.uncertainty",
    "Diagnosis": "results.diagnosis",
    "Exclusion": "protocols",
    "FROCCurve": "results.froc",
    "Field": "geometry",
    "Gallery": "results.gallery",
    "Geometry": "geometry",
    "Interpolation": "protocols",
    "Interval": "results.uncertainty",
    "LRP": "results.lrp",
    "MeanAveragePrecision": "metric",
    "OperatingPoint": "results.operating",
    "PRCurve": "results.report",
    "Pairs": "geometry",
    "Protocol": "protocols",
    "Ragged": "inputs.columns",
    "Report": "results.report",
    "ShapeOptions": "geometry",
    "Slices": "results.slices",
    "TruePositiveError": "protocols",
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
