"""Recall against false positives per image, and the confidence threshold that meets a demand."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_map.analysis.confidence import Sweep
from lightning_map.analysis.thresholds import useful_thresholds
from lightning_map.results import plots
from lightning_map.results.text import FORMAT_VERSION, Cell, Tabulated, TextTable, shortened, strict_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RATES_SHOWN = (0.125, 0.25, 0.5, 1, 2, 4, 8)
_COLUMNS = ("confidence", "precision", "recall", "false_positives_per_image")


@dataclass(frozen=True, repr=False, eq=False)
class FROCCurve(Tabulated):
    """Recall against false positives per image, from `Report.froc_curve`. Print it for a table.

    The tensors are float64 `[n]`. There is a point for each confidence threshold that finds more objects than the
    threshold above it.
    """

    #: The confidence thresholds, in descending order.
    confidence: Tensor
    #: The precision at each threshold.
    precision: Tensor
    #: The recall at each threshold.
    recall: Tensor
    #: The mean number of false positives in an image, at each threshold.
    false_positives_per_image: Tensor
    #: What the curve is about, such as `"all classes at IoU 0.5"`.
    subject: str

    @classmethod
    def of(cls, sweep: Sweep, class_index: int | None, images: int, subject: str) -> "FROCCurve":
        """Return the curve of one class, or of all. This is for `Report.froc_curve`.

        :meta private:
        """
        confidence, tp, fp = useful_thresholds(sweep, class_index)
        objects = sweep.ground_truth.sum() if class_index is None else sweep.ground_truth[class_index]
        # By a tensor: a GPU would multiply by a number's reciprocal, and could miss a demand that is met exactly.
        return cls(confidence, tp / (tp + fp), tp / objects, fp / fp.new_full((), images), subject)

    def to_dict(self) -> dict[str, Any]:
        """Return the four tensors as lists, ready for JSON."""
        columns = {name: getattr(self, name).tolist() for name in _COLUMNS}
        return dict(strict_json({"format_version": FORMAT_VERSION, **columns}))

    def plot(self) -> "Figure":
        """Return a figure of recall against false positives per image, on a logarithmic axis."""
        rate, recall = self.false_positives_per_image.cpu().numpy(), self.recall.cpu().numpy()
        low, high = min(0.01, rate[rate > 0].min(initial=1)), max(10, 1.2 * rate.max(initial=0))
        with plots.canvas(4.6, 3.4) as figure:
            axes = figure.subplots()
            corners = [low, *rate.clip(min=low), high], [0, *recall, recall.max(initial=0)]
            axes.step(*corners, where="post", color=plots.COLOURS[0], linewidth=2)
            axes.set(xscale="log", xlim=(low, high), ylim=(0, 1.02), xlabel="False positives per image")
            axes.set(ylabel="Recall", title=f"Recall of {self.subject}")
            # The default labels of a logarithmic axis are mathematical text, which `canvas` turns off.
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
            axes.grid()
        return figure

    def _tables(self) -> list[TextTable]:
        rates = self.false_positives_per_image.cpu()
        within = torch.searchsorted(rates, rates.new_tensor(_RATES_SHOWN), right=True).tolist()
        points = torch.stack([self.recall, self.precision, self.confidence], 1).cpu()
        rows: list[list[Cell]] = [
            [f"{rate:g}", *(points[count - 1].tolist() if count else (0.0, math.nan, math.nan))]
            for rate, count in zip(_RATES_SHOWN, within, strict=True)
        ]
        header = ["FP per image, at most", "Recall", "Precision", "Confidence"]
        return [TextTable(f"Recall against false positives per image, of {self.subject}", header, rows)]


def subject_of(class_name: str | None, threshold: str) -> str:
    return f"{'all classes' if class_name is None else shortened(class_name, 24)} at {threshold}"


def confidence_meeting(curve: FROCCurve, **demands: float | None) -> float:
    """The threshold for the one of the `demands` that is given, each under the name of a column of the curve."""
    given = [(name, value) for name, value in demands.items() if value is not None]
    if len(given) != 1:
        raise ValueError("Give exactly one of `precision`, `recall` and `false_positives_per_image`")
    name, demand = given[0]
    is_limit = name == "false_positives_per_image"
    if not isinstance(demand, (Real, Tensor)) or not 0 <= demand <= (math.inf if is_limit else 1):
        raise ValueError(f"`{name}` must be a number {'of at least 0' if is_limit else 'from 0 to 1'}, got {demand!r}")
    values, confidence = getattr(curve, name).cpu(), curve.confidence.cpu()
    meeting = confidence[values <= float(demand) if is_limit else values >= float(demand)]
    if len(meeting):
        return float(meeting[0 if name == "recall" else -1])
    problem = f"No confidence threshold gives {name}={float(demand):g} for {curve.subject}"
    if not len(values):
        raise ValueError(f"{problem}: no detection is a true positive")
    nearest = int(values.argmin() if is_limit else values.argmax())
    best = "the fewest with which anything is found" if is_limit else "the highest"
    raise ValueError(f"{problem}: {best} is {values[nearest]:.6g}, at confidence {confidence[nearest]:.6g}")
