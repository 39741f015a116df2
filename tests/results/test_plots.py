"""Plots draw the report's own figures, whatever the input and the names."""

import io
import sys

import numpy as np
import pytest
import torch

from lightning_map import MeanAveragePrecision
from tests.support.scenes import filled, image, quietly, row_of_boxes, tied_scene

matplotlib = pytest.importorskip("matplotlib")


def every_plot(metric):
    results = quietly(metric.report), quietly(metric.diagnose)
    return {name: getattr(result, name)() for result in results for name in dir(result) if name.startswith("plot_")}


def rendered_texts(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def one_box_for_each(names):
    boxes, labels = row_of_boxes(len(names)), list(range(len(names)))
    return filled([image(boxes, labels, [0.5] * len(names))], [image(boxes, labels)], class_names=names)


def test_plots_show_the_reports_figures(device):
    metric = filled(*tied_scene(0), device)
    report, diagnosis, style = (
        metric.report(),
        metric.diagnose(),
        dict(matplotlib.rcParams.copy().find_all("font|text")),
    )
    plots = every_plot(metric)
    assert dict(matplotlib.rcParams.find_all("font|text")) == style

    def assert_lines(axes, expected):
        drawn = [np.asarray(line.get_ydata()) for line in axes.lines[:4]]
        np.testing.assert_allclose(drawn, torch.cat([expected, expected.mean(0, keepdim=True)]).cpu())

    assert_lines(plots["plot_pr_curves"].axes[0], report.pr_curves().precision)
    assert_lines(plots["plot_ap_by_iou"].axes[0], report.average_precision)
    for axes, name in zip(plots["plot_confidence_curves"].axes, ("precision", "recall", "f1"), strict=True):
        assert_lines(axes, getattr(report.confidence_curves(), name))
        assert axes.lines[-1].get_xydata().tolist() == [[report.best_confidence, report.scalars()[name]]]
    ranked = sorted(report.average_precision.mean(1).tolist(), reverse=True)
    assert [bar.get_width() for bar in plots["plot_ap_per_class"].axes[0].patches] == ranked
    assert [bar.get_width() for bar in plots["plot_error_costs"].axes[0].patches] == list(diagnosis.error_cost.values())
    counts = [int(text.get_text()) for text in plots["plot_confusion_matrix"].axes[0].texts]
    assert counts == [count for count in diagnosis.confusion_matrix.flatten().tolist() if count]


@pytest.mark.filterwarnings("error", "ignore:Glyph", "ignore::DeprecationWarning")
def test_names_are_plain_text():
    names = ["$x^$", "_a", "<b>", "two\nlines", "고양이", "自行车"]
    plots = every_plot(one_box_for_each(names))
    del plots["plot_error_costs"]
    for figure in plots.values():
        texts = rendered_texts(figure)
        assert all(any(text.endswith(name.replace("\n", r"\n")) for text in texts) for name in names)


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
@pytest.mark.parametrize("case", ["no images", "no truths", "no detections"])
def test_empty_sides_still_draw(case):
    metric, box = MeanAveragePrecision(protocol="voc07"), [[0, 0, 9, 9]]
    if case == "no truths":
        metric.update([image(box, scores=[0.5])], [image([])])
    if case == "no detections":
        metric.update([image([], scores=[])], [image(box)])
    plots = every_plot(metric)
    assert len(plots) == 6
    for figure in plots.values():
        assert not any("nan" in text for text in rendered_texts(figure))


def test_many_classes_fit_on_a_page():
    metric = one_box_for_each([f"class {label}" for label in range(1203)])
    report = metric.report()

    def legend(**arguments):
        return [text.get_text() for text in report.plot_pr_curves(**arguments).legends[0].texts]

    assert legend()[-3:] == ["1.000  class 7", "1.000  mean", "1,195 other classes"]
    assert legend(classes=["class 900", 3])[:2] == ["1.000  class 900", "1.000  class 3"]
    bars = report.plot_ap_per_class(classes=range(50))
    assert [text.get_text() for axes in bars.axes for text in axes.texts] == ["1.000 (1)"] * 50
    with pytest.raises(ValueError, match="No object has the name 'unicorn'"):
        report.plot_ap_by_iou(classes="unicorn")
    for figure in (report.plot_ap_per_class(), metric.diagnose().plot_confusion_matrix()):
        assert figure.get_size_inches().max() < 12
        assert "of 1,203" in figure.get_suptitle() + figure.axes[0].get_title()


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    report = one_box_for_each(["cat"]).report()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        report.plot_pr_curves()
