"""The HTML page."""

import base64
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image

from lightning_map import MeanAveragePrecision
from tests.support import saved_files as saved
from tests.support.scenes import filled, image, quietly

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")

ATTACK = '</td><script>alert("x")</script><img src=//example.invalid onerror=alert(1)>'
NAMES = [ATTACK, "$x$ & y", "class 10", "class 9"]


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, tag, attribute):
        return [attributes.get(attribute) for name, attributes in self.elements if name == tag]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    target = [
        truth | {"image_id": f"{ATTACK}{index}", "tags": {ATTACK: ["day", ATTACK][index % 2], "site": "one"}}
        for index, truth in enumerate(saved.TARGET)
    ]
    folder = tmp_path_factory.mktemp("page")
    worse = [found | {"boxes": found["boxes"] + 9} for found in saved.PREDS]
    quietly(filled(worse, target, class_names=NAMES).report).save(folder / "baseline.pt")
    report = filled(saved.PREDS, target, class_names=NAMES).to_html(
        folder / "page.html",
        title=ATTACK,
        images=lambda _: torch.rand(3, saved.HEIGHT, saved.WIDTH),
        baseline=folder / "baseline.pt",
    )
    return report, (folder / "page.html").read_text(encoding="utf-8")


def test_it_has_every_section_and_the_report_s_figures(whole):
    report, text = whole
    page = Parsed(text)
    sections = page.values("section", "id")
    assert {"summary", "against-the-baseline", "classes", "curves", "errors", "slices", "calibration", "gallery"} <= {
        *sections
    }
    assert page.values("a", "href") == [f"#{name}" for name in sections]
    interval = report.bootstrap()
    assert f"{interval.value:.3f}" in page.texts
    assert f"{interval.low:.3f} to {interval.high:.3f}" in "".join(page.texts)
    assert f"{report.slices(ATTACK)['day'].scalars()['map']:.3f}" in page.texts
    assert "Slices by site" not in text  # one value tells nothing


def test_it_needs_nothing_else_and_names_stay_text(whole):
    page = Parsed(whole[1])
    assert len(page.values("script", "src")) == 1
    assert not [name for _, attributes in page.elements for name in attributes if name.startswith("on")]
    assert {tag for tag, attributes in page.elements if "src" in attributes} == {"img"}
    for source in page.values("img", "src"):
        Image.open(io.BytesIO(base64.b64decode(re.fullmatch(r"data:image/\w+;base64,(.*)", source)[1]))).verify()
    assert {*NAMES, f"{ATTACK}2", f"{ATTACK}5"} <= {*page.texts}


@pytest.mark.parametrize(
    "preds", [[], [image([], scores=[])], [image([[0, 0, 9, 9], [0, 0, 2, 2]], [0, 0], [0.5, 7.5])]], ids=len
)
def test_nothing_to_show_and_scores_that_are_no_probabilities(preds, tmp_path):
    metric = MeanAveragePrecision()
    metric.update(preds, [image([[0, 0, 9, 9]])] * len(preds))
    quietly(lambda: metric.to_html(tmp_path / "page.html"))
    page = Parsed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "summary" in page.values("section", "id")
    assert "calibration" not in page.values("section", "id")
    assert not [text for text in page.texts if re.search(r"\bnan\b", text)]


def test_a_gallery_needs_a_diagnosis(whole):
    with pytest.raises(ValueError, match="needs the `diagnosis`"):
        whole[0].to_html(images="photos")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_sorts_the_classes(whole, tmp_path):
    report, text = whole
    clicks = """<script>
        const table = document.querySelector("#classes table"), orders = [];
        for (const column of [0, 7, 7]) {
            table.rows[0].cells[column].click();
            orders.push([...table.tBodies[0].rows].map((row) => row.cells[column].textContent.slice(0, 8)).join("|"));
        }
        document.body.textContent = orders.join(";");
    </script>"""
    # The page's own policy would refuse the clicks.
    (tmp_path / "page.html").write_text(text.replace("Content-Security-Policy", "x") + clicks, encoding="utf-8")
    options = "--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"
    shown = subprocess.run(
        ["chromium", *options, "--dump-dom", (tmp_path / "page.html").as_uri()], capture_output=True, text=True
    ).stdout
    by_name, descending, ascending = (order.split("|") for order in Parsed(shown).texts[-2].split(";"))
    assert by_name[-2:] == ["class 9", "class 10"]
    assert ascending == descending[::-1] == sorted(f"{ap:.3f}" for ap in report.average_precision.mean(1))
