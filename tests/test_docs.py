"""The manual's examples run, its links lead somewhere, and it names everything public."""

import re
from unittest import mock

import pytest

import lightning_map
from lightning_map.cli import _parser
from lightning_map.protocols import PROTOCOLS
from tests.support.paths import ROOT
from tests.support.scenes import filled, quietly, tied_scene

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text_of(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    with mock.patch.dict(PROTOCOLS):  # an example adds one
        for block in re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL):
            exec(compile(block, page.name, "exec"), namespace)
    printed = capsys.readouterr().out
    for shown in re.findall(r"```\n\n```text\n(.*?)```", text_of(page), re.DOTALL):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_public_names_and_options_are_documented():
    api, files = text_of(ROOT / "docs" / "api.md"), text_of(ROOT / "docs" / "files.md")
    for name in lightning_map.__all__:
        assert getattr(lightning_map, name)
        assert f"`{name}" in api
    for option in set(re.findall(r"--[a-z-]+", _parser().format_help())) - {"--help", "--version"}:
        assert option in files


def test_every_member_of_the_results_is_documented():
    metric = filled(*tied_scene(0))
    report, code = quietly(metric.report), "".join(map(text_of, PAGES))
    results = report, quietly(metric.diagnose), report.operating_point(), report.bootstrap(2), report.compare(report, 2)
    members = {name for result in results for name in dir(result) if not name.startswith("_")}
    assert not {name for name in members if not re.search(rf"[`.]{name}\b", code)}
