"""Whether scores can be read as probabilities."""

import math
from typing import TYPE_CHECKING, Any

import torch

from lightning_map.analysis.calibration import ECE_BINS, Bins
from lightning_map.results import plots
from lightning_map.results.text import FORMAT_VERSION, Tabulated, TextTable, number, strict_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Calibration(Tabulated):
    """How well scores predict precision and IoU, from `Report.calibration`. Print it for a table.

    The calibration errors run from 0, the best, to 1.
    """

    def __init__(self, confidence: float, threshold: str, by_outcome: Bins, by_iou: Bins | str) -> None:
        """`by_iou` is the bins behind `laece`, or else the reason why there are none."""
        #: Only the detections that score this or more are counted.
        self.confidence = confidence
        self._threshold, self._by_iou = threshold, by_iou
        pooled = by_outcome.pooled()
        #: The expected calibration error (D-ECE), which is the mean gap between score and precision. It uses 10 bins,
        #: with all classes together.
        self.ece = float(pooled.errors())
        #: The number of detections that were counted.
        self.detections = int(pooled.detections.sum())
        columns = torch.cat([pooled.detections, pooled.scores / pooled.detections, pooled.targets / pooled.detections])
        #: A dict for each of the 10 bins, with `low`, `high`, `detections`, `mean_score` and `precision`.
        self.bins: list[dict[str, Any]] = [
            {"low": index / ECE_BINS, "high": (index + 1) / ECE_BINS}
            | {"detections": int(count), "mean_score": score, "precision": precision}
            for index, (count, score, precision) in enumerate(columns.T.tolist())
        ]

    @property
    def laece(self) -> float:
        """The localization-aware calibration error (LaECE), which is the mean gap between score and IoU.

        A false positive has IoU 0. The mean is over 25 bins, and then over the classes. It raises `ValueError` if the
        report has no IoUs, as when shapes match by distance.
        """
        if isinstance(self._by_iou, str):
            raise ValueError(f"`laece` needs the IoU of each true positive, but {self._by_iou}")
        return self._by_iou.mean_error()

    def to_dict(self) -> dict[str, Any]:
        """Return `confidence`, `detections`, `ece`, `laece` and `bins`, ready for JSON."""
        data = {"format_version": FORMAT_VERSION, "confidence": self.confidence, "detections": self.detections}
        laece = math.nan if isinstance(self._by_iou, str) else self.laece
        return dict(strict_json(data | {"ece": self.ece, "laece": laece, "bins": self.bins}))

    def plot(self) -> "Figure":
        """Return the reliability plot: a figure of precision against mean score, and each bin's share of detections."""
        bins = [row for row in self.bins if row["detections"]]
        with plots.canvas(4.6, 3.4) as figure:
            axes = figure.subplots()
            lows, shares = [row["low"] for row in bins], [row["detections"] / self.detections for row in bins]
            if bins:
                axes.bar(
                    lows, shares, 1 / ECE_BINS, align="edge", color="0.87", ec="white", label="Share of detections"
                )
            axes.plot([0, 1], [0, 1], color="0.4", linestyle=":", linewidth=1, label="Calibrated")
            points = ([row[key] for row in bins] for key in ("mean_score", "precision"))
            axes.plot(*points, "o-", color=plots.COLOURS[0], linewidth=2, clip_on=False, label="Precision")
            axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="Score", ylabel=f"Precision at {self._threshold}")
            axes.set_title(f"ECE {number(self.ece)} from confidence {number(self.confidence)}")
            figure.legend(loc="outside lower center", ncols=3, columnspacing=1.2)
        return figure

    def _tables(self) -> list[TextTable]:
        rows = [
            [f"{row['low']:.1f} to {row['high']:.1f}", row["detections"], row["mean_score"], row["precision"]]
            for row in self.bins
            if row["detections"]
        ]
        laece = f"no LaECE, as {self._by_iou}" if isinstance(self._by_iou, str) else f"LaECE {number(self.laece)}"
        title = f"Calibration at {self._threshold}, from confidence {number(self.confidence)}"
        header = ["Scores", "Detections", "Mean score", "Precision"]
        return [TextTable(title, header, rows, [f"ECE {number(self.ece)}, {laece}"])]
