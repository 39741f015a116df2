"""Matplotlib figures from plain tensors. They belong to no window, so none needs closing.

They are small, with few and large words, so that they can be read as TensorBoard's thumbnails. Their margins are set
here, since a layout engine would draw each of them twice.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lightning_map.protocols import Protocol
from lightning_map.results.operating import OperatingPoint
from lightning_map.results.report_table import ap_name
from lightning_map.results.text import display_width, number, printable, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart. The classes that are not picked out are grey.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C6D31", "#7F7F7F")
_MOST_BARS, _BARS_PER_PANEL = 20, 40
# In inches.
_WIDTH, _CHARACTER, _LEGEND_ROW = 4.6, 0.078, 0.18
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Noto Sans CJK KR", "WenQuanYi Zen Hei", "NanumGothic"),
    *("Microsoft YaHei", "Malgun Gothic", "PingFang SC", "Apple SD Gothic Neo", "Arial Unicode MS"),
)


@contextmanager
def canvas(width: float, height: float, is_laid_out: bool = False) -> Iterator["Figure"]:
    """A new figure of that many inches, in the style of all plots. Unless it `is_laid_out`, matplotlib fits it."""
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
        "axes.titley": 1.0,  # or every tick would be measured to place it
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "grid.color": "0.9",
        "legend.frameon": False,
    }
    with rc_context(style):
        yield Figure(figsize=(width, height), dpi=150, layout="none" if is_laid_out else "compressed")  # type: ignore[arg-type]


def _fonts() -> list[str]:
    from matplotlib.font_manager import fontManager

    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *(font for font in _FALLBACK_FONTS if font in installed)]


def can_draw(text: str) -> bool:
    """Whether the plots' fonts have all of its characters."""
    from matplotlib.font_manager import findfont, get_font

    fonts = [get_font(findfont(name)) for name in _fonts()]
    return all(any(font.get_char_index(ord(character)) for font in fonts) for character in set(printable(text)))


def pr_curves(named: dict[int, str], recall: Tensor, precision: Tensor, ap: Tensor, protocol: Protocol) -> "Figure":
    """Here and below, `named` has the classes to pick out, by their row."""
    labels = {row: f"{number(float(ap[row]))}  {shortened(name, 20)}" for row, name in named.items()}
    with _line_panels(1, 2.3, len(named)) as (figure, (axes,)):
        legend = _lines(axes, _array(recall), _array(precision), labels, f"{number(float(ap.nanmean()))}  mean")
        title = f"Precision against recall at {_threshold(protocol)}"
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), title=title)
        _legend(figure, *legend)
    return figure


def confidence_curves(
    named: dict[int, str], curves: OperatingPoint, best: OperatingPoint, protocol: Protocol
) -> "Figure":
    confidence, chosen = _array(curves.confidence), float(best.confidence)
    # A class's line ends with its last detection, rather than dropping to a precision of 0.
    ended = (curves.precision == 0) & (curves.tp + curves.fp == 0)
    panels = {
        "Precision": (np.ma.array(_array(curves.precision), mask=ended.cpu().numpy()), best.macro_precision),
        "Recall": (_array(curves.recall), best.macro_recall),
        "F1": (_array(curves.f1), best.macro_f1),
    }
    labels = {row: shortened(name, 26) for row, name in named.items()}
    with _line_panels(3, 0.95, len(named)) as (figure, all_axes):
        for axes, (title, (values, at_best)) in zip(all_axes, panels.items(), strict=True):
            legend = _lines(axes, confidence, values, labels, "mean")
            axes.axvline(chosen, color="black", linewidth=0.7, linestyle=":")
            axes.plot(chosen, float(at_best), "o", color="white", mec="black", markeredgewidth=1.5, zorder=4)
            axes.set(xlim=confidence[[0, -1]], yticks=[0, 0.5, 1], ylabel=f"{title}\n{number(float(at_best))}")
        all_axes[0].set_title(f"At {_threshold(protocol)}, F1 is best at confidence {number(chosen)}")
        all_axes[-1].set_xlabel("Confidence")
        _legend(figure, *legend)
    return figure


def ap_by_iou(named: dict[int, str], protocol: Protocol, ap: Tensor) -> "Figure":
    order, labels = np.argsort(protocol.iou_thresholds), {row: shortened(name, 26) for row, name in named.items()}
    with _line_panels(1, 2.3, len(named)) as (figure, (axes,)):
        legend = _lines(axes, np.sort(protocol.iou_thresholds), _array(ap)[:, order], labels, "mean", marker="o")
        axes.set(xlabel=f"{protocol.measure} threshold", ylabel="AP", title=f"AP against {protocol.measure} threshold")
        _legend(figure, *legend)
    return figure


def ap_per_class(
    names: list[str], ap: Tensor, instances: list[int], shown: list[int] | None, protocol: Protocol
) -> "Figure":
    """Bars from the highest AP down: for the rows that are to be `shown`, or else for the best and the worst."""
    values = _array(ap)
    rows = [row for row in (range(len(names)) if shown is None else shown) if not math.isnan(values[row])]
    rows.sort(key=lambda row: -values[row])
    mean, name, half = float(ap.nanmean()), ap_name(protocol), _MOST_BARS // 2
    title = f"{name} by class"
    if shown is None and len(rows) > _MOST_BARS:
        title, rows = f"{name}: the best and the worst {half} of {len(rows):,} classes", rows[:half] + rows[-half:]
    panels = np.array_split(np.array(rows, dtype=int), max(1, math.ceil(len(rows) / _BARS_PER_PANEL)))
    bars, left = max(1, len(panels[0])), _room_for([shortened(names[row], 20) for row in rows])
    with canvas(_WIDTH * len(panels), 0.85 + (0.17 if bars > 12 else 0.28) * bars, is_laid_out=True) as figure:
        for index, panel in enumerate(panels):
            axes = _axes(figure, _WIDTH * index + left, 0.5, _WIDTH - left - 0.1, figure.get_figheight() - 0.85)
            texts = [f"{number(values[row])} ({instances[row]:,})" for row in panel]
            _bars(axes, [shortened(names[row], 20) for row in panel], values[panel], texts)
            axes.axvline(mean, color="black", linewidth=0.8, linestyle="--", zorder=0.9)
            axes.set(xlim=(0, 1.42), xticks=[0, 0.5, 1], ylim=(bars - 0.4, -0.6))
            axes.set_xlabel(f"{name} (objects); mean {number(mean)}")
        _title(figure, title)
    return figure


def error_costs(costs: dict[str, float], counts: dict[str, int], name: str, baseline: float) -> "Figure":
    values = np.nan_to_num(list(costs.values()))
    with canvas(_WIDTH, 2.6, is_laid_out=True) as figure:
        axes = _axes(figure, 1.0, 0.5, _WIDTH - 1.15, 1.75)
        _bars(axes, list(costs), values, [f"{number(cost)} ({counts[kind]:,})" for kind, cost in costs.items()])
        axes.locator_params("x", nbins=4)
        axes.set(xlim=(0, 1.5 * max(values.max(), 0.01)), ylim=(len(costs) - 0.4, -0.6))
        axes.set_xlabel(f"Gain in {name} if fixed (number of errors)")
        _title(figure, f"Cost of errors, from an {name} of {number(baseline)}")
    return figure


def confusion_matrix(names: list[str], counts: Tensor, column_totals: Tensor, title: str) -> "Figure":
    """Shaded by the share of each column."""
    labels = [*(shortened(name, 14) for name in names), "background"]
    cells, shares = _array(counts), _array(counts / column_totals.clamp(min=1))
    margin = _room_for(labels) + 0.2
    side = max(_WIDTH - margin - 0.1, 0.24 * len(labels))
    with canvas(margin + side + 0.1, margin + side + 0.5, is_laid_out=True) as figure:
        axes = _axes(figure, margin, margin, side, side)
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="0.88", linewidth=0.4)
        for row, column in zip(*cells.nonzero(), strict=True):
            count, colour = cells[row, column], "white" if shares[row, column] > 0.55 else "black"
            text = f"{count / 1000:.0f}k" if len(labels) > 7 and count >= 1000 else f"{count:.0f}"
            size = 7 if len(labels) > 7 else 10
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=size)
        middles = np.arange(len(labels)) + 0.5
        axes.set_xticks(middles, labels, rotation=90)
        axes.set_yticks(middles, labels)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.set(xlabel="True", ylabel="Predicted", ylim=(len(labels), 0))
        _title(figure, title.replace("; ", "\n"))
    return figure


@contextmanager
def _line_panels(count: int, height: float, named: int) -> Iterator[tuple["Figure", list["Axes"]]]:
    """Panels of that `height`, one under another, above the room for a legend."""
    bottom, step = 0.58 + _LEGEND_ROW * math.ceil((named + 2) / 2), height + 0.12
    with canvas(_WIDTH, bottom + count * step + 0.2, is_laid_out=True) as figure:
        panels = [_axes(figure, 0.75, bottom + step * level, _WIDTH - 0.95, height) for level in reversed(range(count))]
        for axes in panels[:-1]:
            axes.tick_params(labelbottom=False)
        yield figure, panels


def _axes(figure: "Figure", left: float, bottom: float, width: float, height: float) -> "Axes":
    """Placed in inches."""
    across, up = figure.get_size_inches()
    return figure.add_axes((left / across, bottom / up, width / across, height / up))


def _title(figure: "Figure", text: str) -> None:
    figure.suptitle(text, y=1 - 0.08 / figure.get_figheight(), fontsize=10)


def _room_for(labels: list[str]) -> float:
    return 0.15 + _CHARACTER * max(map(display_width, labels), default=0)


def _lines(
    axes: "Axes", x: np.ndarray, curves: np.ndarray, labels: dict[int, str], mean_label: str, marker: str = ""
) -> tuple[list[Any], list[str]]:
    """Draw the defined rows of `curves` `[K, n]` and their mean, and return the legend's entries.

    Masked points are not drawn, but count in the mean.
    """
    from matplotlib.collections import LineCollection

    values = np.asarray(curves)
    defined = np.flatnonzero(~np.isnan(values).any(1))
    axes.set_ylim(0, 1.02)
    axes.grid(True)
    if not defined.size:
        return axes.plot([], [], color="black"), ["no ground truth"]
    picked, others = [row for row in labels if row in defined], np.setdiff1d(defined, list(labels))
    styles = zip(picked, cycle(product(("-", "--", ":"), COLOURS)))
    handles = [axes.plot(x, curves[row], dash, color=c, lw=1.3, marker=marker, ms=3)[0] for row, (dash, c) in styles]
    names = [labels[row] for row in picked]
    if defined.size > 1:
        handles += axes.plot(x, values[defined].mean(0), color="black", linewidth=2.2, marker=marker, ms=4)
        names.append(mean_label)
    if others.size:
        every = max(1, len(x) // 200)  # more points than that cannot be seen, and are slow to draw
        points = np.stack(np.broadcast_arrays(x, np.ma.filled(curves[others], np.nan)), -1)[:, ::every]
        alpha = max(0.02, min(0.4, 1.5 / math.sqrt(others.size)))
        axes.add_collection(LineCollection(list(points), color="0.45", linewidth=0.5, alpha=alpha, zorder=1.8))
        handles += axes.plot([], [], color="0.7", linewidth=0.8)
        names.append(f"{others.size:,} other class{'es' * (others.size > 1)}")
    return handles, names


def _legend(figure: "Figure", handles: list[Any], labels: list[str]) -> None:
    # Named afterwards, as matplotlib before 3.10 drops a label that starts with an underscore.
    legend = figure.legend(
        handles, ["?"] * len(labels), loc="lower center", ncols=2, labelspacing=0.35, handlelength=1.3
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _bars(axes: "Axes", labels: list[str], values: np.ndarray, texts: list[str]) -> None:
    bars = axes.barh(range(len(labels)), values, height=0.7, color=COLOURS[0])
    axes.bar_label(bars, texts, padding=2, fontsize=8, bbox={"color": "white", "pad": 0.3})
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    axes.grid(True, axis="x")


def _threshold(protocol: Protocol) -> str:
    return f"{protocol.measure} {protocol.main_threshold:.4g}"


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()
