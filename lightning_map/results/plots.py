"""Matplotlib figures from plain tensors. They belong to no window, so none needs closing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lightning_map.protocols import Protocol
from lightning_map.results.operating import OperatingPoint
from lightning_map.results.report_table import ap_name
from lightning_map.results.text import number, printable, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart. More classes than these are drawn in grey.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C6D31", "#7F7F7F")
_MOST_BARS, _BARS_PER_PANEL = 120, 40
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Noto Sans CJK KR", "WenQuanYi Zen Hei", "NanumGothic"),
    *("Microsoft YaHei", "Malgun Gothic", "PingFang SC", "Apple SD Gothic Neo", "Arial Unicode MS"),
)


@contextmanager
def canvas(width: float, height: float) -> Iterator["Figure"]:
    """A new figure of that many inches, in the style of all plots."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install it, or the `plot` extra of lightning_map") from error
    style: dict[Any, Any] = {
        "font.family": _fonts(),
        "font.size": 9,
        "text.parse_math": False,  # class names are text, dollar signs and all
        "text.usetex": False,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "grid.color": "0.9",
        "legend.frameon": False,
    }
    with rc_context(style):
        yield Figure(figsize=(width, height), dpi=150, layout="compressed")


def _fonts() -> list[str]:
    from matplotlib.font_manager import fontManager

    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *(font for font in _FALLBACK_FONTS if font in installed)]


def can_draw(text: str) -> bool:
    """Whether the plots' fonts have all of its characters."""
    from matplotlib.font_manager import findfont, get_font

    fonts = [get_font(findfont(name)) for name in _fonts()]
    return all(any(font.get_char_index(ord(character)) for font in fonts) for character in set(printable(text)))


def pr_curves(names: list[str], recall: Tensor, precision: Tensor, ap: Tensor, protocol: Protocol) -> "Figure":
    labels = [f"{number(value)}  {shortened(name, 24)}" for name, value in zip(names, ap.tolist(), strict=True)]
    with canvas(6.2, 3.8) as figure:
        axes = figure.subplots()
        legend = _lines(axes, _array(recall), _array(precision), labels, f"{number(float(ap.nanmean()))}  mean")
        axes.set(
            xlabel="Recall",
            ylabel="Precision",
            xlim=(0, 1),
            title=f"Precision against recall at {_threshold(protocol)}",
        )
        _legend(figure, *legend, title=ap_name(protocol))
    return figure


def confidence_curves(names: list[str], curves: OperatingPoint, best: OperatingPoint, protocol: Protocol) -> "Figure":
    confidence, chosen = _array(curves.confidence), float(best.confidence)
    # A class's line ends with its last detection, rather than dropping to a precision of 0.
    ended = (curves.precision == 0) & (curves.tp + curves.fp == 0)
    panels = {
        "Precision": (np.ma.array(_array(curves.precision), mask=ended.cpu().numpy()), best.macro_precision),
        "Recall": (_array(curves.recall), best.macro_recall),
        "F1": (_array(curves.f1), best.macro_f1),
    }
    with canvas(10, 3.2) as figure:
        for axes, (title, (values, at_best)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
            legend = _lines(axes, confidence, values, [shortened(name, 24) for name in names], "mean")
            axes.axvline(chosen, color="black", linewidth=0.7, linestyle=":")
            axes.plot(
                chosen, float(at_best), "o", color="white", markeredgecolor="black", markeredgewidth=1.5, zorder=4
            )
            axes.set(xlabel="Confidence", xlim=confidence[[0, -1]], title=f"{title} {number(float(at_best))}")
        figure.suptitle(
            f"At {_threshold(protocol)}, with the best F1 marked at confidence {number(chosen)}", fontsize=10
        )
        _legend(figure, *legend)
    return figure


def ap_by_iou(names: list[str], protocol: Protocol, ap: Tensor) -> "Figure":
    thresholds = protocol.iou_thresholds
    order = np.argsort(thresholds)
    with canvas(6.2, 3.8) as figure:
        axes = figure.subplots()
        labels = [shortened(name, 24) for name in names]
        legend = _lines(axes, np.array(thresholds)[order], _array(ap)[:, order], labels, "mean", marker="o")
        axes.set(xlabel=f"{protocol.measure} threshold", ylabel="AP", title=f"AP against {protocol.measure} threshold")
        _legend(figure, *legend)
    return figure


def ap_per_class(names: list[str], ap: Tensor, protocol: Protocol) -> "Figure":
    """Bars from the highest AP down; of very many classes, the best and the worst."""
    values = _array(ap)
    by_ap = [index for index in np.argsort(-values, kind="stable") if not math.isnan(values[index])]
    mean, name = float(ap.nanmean()), ap_name(protocol)
    title = f"{name} by class; the line is the mean, {number(mean)}"
    if len(by_ap) > _MOST_BARS:
        title += f". Best and worst {_BARS_PER_PANEL} of {len(by_ap):,}"
        by_ap = by_ap[:_BARS_PER_PANEL] + by_ap[-_BARS_PER_PANEL:]
    panels = np.array_split(np.array(by_ap, dtype=int), max(1, math.ceil(len(by_ap) / _BARS_PER_PANEL)))
    rows = max(1, len(panels[0]))
    with canvas(1.4 + 3.6 * len(panels), 1.2 + (0.17 if rows > 12 else 0.3) * rows) as figure:
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            _bars(axes, [shortened(names[i], 24) for i in panel], values[panel], [number(values[i]) for i in panel])
            axes.axvline(mean, color="black", linewidth=0.8, linestyle="--", zorder=0.9)
            axes.set(xlabel=name, xlim=(0, 1.12), xticks=np.linspace(0, 1, 6), ylim=(rows - 0.4, -0.6))
        figure.suptitle(title, fontsize=10)
    return figure


def error_costs(costs: dict[str, float], counts: dict[str, int], name: str, baseline: float) -> "Figure":
    values = np.nan_to_num(list(costs.values()))
    with canvas(5.4, 2.8) as figure:
        axes = figure.subplots()
        _bars(axes, list(costs), values, [f"{number(cost)}  ({counts[kind]:,})" for kind, cost in costs.items()])
        axes.set(xlim=(0, 1.35 * max(values.max(), 0.01)), ylim=(len(costs) - 0.4, -0.6))
        axes.set(
            xlabel=f"Gain in {name} if fixed (number of errors)",
            title=f"Cost of errors, from an {name} of {number(baseline)}",
        )
    return figure


def confusion_matrix(names: list[str], counts: Tensor, column_totals: Tensor, title: str) -> "Figure":
    labels = [*(shortened(name, 20) for name in names), "background"]
    cells, shares = _array(counts), _array(counts / column_totals.clamp(min=1))
    is_large = len(labels) > 15
    side = 2.2 + (0.19 if is_large else 0.45) * len(labels)
    with canvas(max(side, 3.6) + 1, max(side, 3.6)) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*cells.nonzero(), strict=True):
            count, colour = cells[row, column], "white" if shares[row, column] > 0.55 else "black"
            text = f"{count / 1000:.0f}k" if is_large and count >= 1000 else f"{count:.0f}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=6 if is_large else 9)
        axes.set_xticks(
            range(len(labels)), labels, rotation=90 if is_large else 40, ha="center" if is_large else "right"
        )
        axes.set_yticks(range(len(labels)), labels)
        edges = np.arange(len(labels) - 1) + 0.5
        axes.hlines(edges, *axes.get_xlim(), color="0.88", linewidth=0.4)
        axes.vlines(edges, *axes.get_ylim(), color="0.88", linewidth=0.4)
        axes.spines[:].set_visible(True)
        axes.set(xlabel="True", ylabel="Predicted", title=title)
        figure.colorbar(image, shrink=0.6, aspect=30, label="Share of the column")
    return figure


def _lines(
    axes: "Axes", x: np.ndarray, curves: np.ndarray, labels: list[str], mean_label: str, marker: str = ""
) -> tuple[list[Any], list[str]]:
    """Draw the defined rows of `curves` `[K, n]` and their mean, and return the legend's entries.

    Masked points are not drawn, but count in the mean.
    """
    values = np.asarray(curves)
    defined = np.flatnonzero(~np.isnan(values).any(1))
    axes.set_ylim(0, 1.02)
    axes.grid(True)
    if not defined.size:
        return axes.plot([], [], color="black"), ["no ground truth"]
    if defined.size <= len(COLOURS):
        pairs = zip(defined, COLOURS, strict=False)
        handles = [axes.plot(x, curves[i], color=colour, linewidth=1.2, marker=marker, ms=3)[0] for i, colour in pairs]
        names = [labels[index] for index in defined]
    else:
        alpha = max(0.03, min(0.5, 2.5 / math.sqrt(defined.size)))
        axes.plot(x, curves[defined].T, color="0.45", linewidth=0.5, alpha=alpha, marker="_" if len(x) == 1 else "")
        handles, names = axes.plot([], [], color="0.6", linewidth=0.8), [f"each of {defined.size:,} classes"]
    if defined.size > 1:
        handles += axes.plot(x, values[defined].mean(0), color="black", linewidth=2, marker=marker, ms=4)
        names.append(mean_label)
    return handles, names


def _legend(figure: "Figure", handles: list[Any], labels: list[str], title: str | None = None) -> None:
    # Named afterwards, as matplotlib before 3.10 drops a label that starts with an underscore.
    legend = figure.legend(handles, ["?"] * len(labels), loc="outside right center", title=title, alignment="left")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _bars(axes: "Axes", labels: list[str], values: np.ndarray, texts: list[str]) -> None:
    bars = axes.barh(range(len(labels)), values, height=0.7, color=COLOURS[0])
    axes.bar_label(bars, texts, padding=2, fontsize=7.5, bbox={"color": "white", "pad": 0.3})
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    axes.grid(True, axis="x")


def _threshold(protocol: Protocol) -> str:
    return f"{protocol.measure} {protocol.main_threshold:.4g}"


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()
