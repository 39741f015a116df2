"""The manual's examples run, its links lead somewhere, and everything public is exported and described."""

import ast
import inspect
import os
import re
import sys
import textwrap
import typing
import warnings
from functools import cached_property
from unittest import mock

import pytest
import torch
import torchmetrics.detection

import lightning_map
from lightning_map.cli import _parser
from lightning_map.protocols import PROTOCOLS
from tests.support.paths import ROOT
from tests.support.scenes import filled, quietly, tied_scene

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
EXPORTS = {name: getattr(lightning_map, name) for name in lightning_map.__all__}
CLASSES = [value for value in EXPORTS.values() if inspect.isclass(value)]
FUNCTIONS = [
    *(value for value in EXPORTS.values() if inspect.isfunction(value)),
    *(getattr(module, name) for module in EXPORTS.values() if inspect.ismodule(module) for name in module.__all__),
]


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


RECIPES = {section.split("\n")[0]: section for section in text_of(DOCS / "recipes.md").split("\n## ")[1:]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs examples in one namespace, and undoes what they and their frameworks change in the process."""

    def run(examples, name):
        namespace = {"__name__": "example"}
        for example in examples:
            exec(compile(example, name, "exec"), namespace)

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(PROTOCOLS), mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield run
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples_in(text_of(page)) and page.stem != "recipes"],
    ids=lambda page: page.name,
)
def test_examples_run(page, run, capsys):
    run(examples_in(text_of(page)), page.name)
    printed = capsys.readouterr().out
    for shown in re.findall(r"```\n\n```text\n(.*?)```", text_of(page), re.DOTALL):
        assert shown in printed


@pytest.mark.parametrize("title", RECIPES)
def test_each_recipe_runs_by_itself(title, run):
    (example,) = examples_in(RECIPES[title])
    for framework in re.findall(r"^from (transformers|accelerate) ", example, re.MULTILINE):
        pytest.importorskip(framework)
    run([example], title)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("contents", [ROOT / "README.md", DOCS / "index.md"], ids=lambda page: page.name)
def test_every_page_is_listed(contents):
    listed = re.findall(r"^\| \[.*?\]\((?:docs/)?([\w-]+)\.md\)", text_of(contents), re.MULTILINE)
    assert set(listed) == {page.stem for page in DOCS.glob("*.md")} - {"index"}


def test_public_names_and_options_are_documented():
    api, files = text_of(DOCS / "api.md"), text_of(DOCS / "files.md")
    assert set(re.findall(r"^\.\. auto\w+:: (?:[\w.]+\.)?(\w+)", api, re.MULTILINE)) == {
        value.__name__ for value in (*CLASSES, *FUNCTIONS)
    }
    listed = re.search(r"MeanAveragePrecision\n +:members:(.*?)```", api, re.DOTALL)[1]
    assert set(methods_of(lightning_map.MeanAveragePrecision)) <= set(re.findall(r"\w+", listed))
    for option in set(re.findall(r"--[a-z-]+", _parser().format_help())) - {"--help", "--version"}:
        assert option in files


def methods_of(cls):
    """The functions behind the public methods and properties that a class defines."""
    methods = {}
    for name in vars(cls):
        member = getattr(cls, name, None)
        member = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
        if not name.startswith("_") and inspect.isroutine(member) and member.__name__ == name:
            methods[name] = member
    return methods


def types_in(annotation):
    """Every class in an annotation. A name in quotes stands for the export of that name, if it is one of ours."""
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        names = {node.id for node in ast.walk(ast.parse(annotation)) if isinstance(node, ast.Name)}
        assert names <= {*EXPORTS, "Figure"}
    elif typing.get_origin(annotation) is not typing.Literal:
        if inspect.isclass(origin := typing.get_origin(annotation) or annotation):
            yield origin
        for argument in typing.get_args(annotation):
            yield from types_in(argument)


def not_exported(classes):
    ours = {cls for cls in classes if cls.__module__.startswith("lightning_map")}
    return {cls.__name__ for cls in ours if EXPORTS.get(cls.__name__) is not cls}


def test_every_returned_type_is_exported():
    functions = [*FUNCTIONS, *(method for cls in CLASSES for method in methods_of(cls).values())]
    annotations = [inspect.get_annotations(function)["return"] for function in functions]
    for cls in CLASSES:
        annotations += [value for name, value in inspect.get_annotations(cls).items() if not name.startswith("_")]
    found = {cls for annotation in annotations for cls in types_in(annotation)}
    assert {lightning_map.Slices, lightning_map.Interval, lightning_map.AreaRange} <= found
    assert not not_exported(found)


@pytest.fixture(scope="module")
def results():
    metric = filled(*tied_scene(0))
    report = quietly(metric.report)
    return [
        *(report, quietly(metric.diagnose), report.operating_point(), report.bootstrap(2), report.compare(report, 2)),
        *(report.pr_curves(), report.froc_curve(), report.lrp(), report.calibration(), report.slices({0: "first"})),
        lightning_map.Gallery({}),
    ]


def attributes_of(result):
    names = getattr(result, "_fields", None) or vars(result)
    return [name for name in names if not name.startswith("_") and name not in methods_of(type(result))]


def test_attributes_without_annotations_have_exported_types(results):
    assert not not_exported(type(getattr(result, name)) for result in results for name in attributes_of(result))


def test_every_member_of_the_metric_and_the_results_is_described(results):
    classes = [lightning_map.MeanAveragePrecision, *map(type, results)]
    assert {cls for cls in CLASSES if ".results." in cls.__module__} <= set(classes)
    described = [*FUNCTIONS, *classes, *(method for cls in classes for method in methods_of(cls).values())]
    assert not [value.__qualname__ for value in described if not value.__doc__]
    for result in results:
        source = textwrap.dedent(inspect.getsource(type(result)))
        commented = re.findall(r"#: .*\n +(?:self\.)?(\w+)", source)
        assert set(attributes_of(result)) <= set(commented)


MANY = [{"boxes": torch.tensor([[0, 0, 60, 40]] * 101), "scores": torch.ones(101), "labels": torch.zeros(101).long()}]
ONE = [{"boxes": torch.tensor([[0, 0, 60, 40]]), "labels": torch.tensor([0])}]
BASES = torchmetrics.detection.MeanAveragePrecision, lightning_map.MeanAveragePrecision


@pytest.mark.parametrize(
    ("ignored", "expected"),
    [
        ({"message": "Encountered more than"}, [False, True]),
        ({"message": ".*beyond the maximum number"}, [True, False]),
        ({"module": "torchmetrics"}, [False, False]),
        ({"module": "lightning_map"}, [True, True]),
    ],
)
def test_filters_work_as_the_migration_page_says(ignored, expected):
    for base, warns in zip(BASES, expected):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.filterwarnings("ignore", **ignored)
            base()(MANY, ONE)
        assert any("detection" in str(warning.message) for warning in caught) == warns


def test_the_states_have_the_names_that_the_migration_page_gives():
    rows = re.findall(r"^\| (`(?:detection|groundtruth)_.*?) \| (.*?) \|", text_of(DOCS / "migration.md"), re.MULTILINE)
    old, new = (set(re.findall(r"\w+", " ".join(column))) for column in zip(*rows))
    theirs, ours = (base(iou_type=("bbox", "segm")) for base in BASES)
    assert len(old) == len(theirs.metric_state)
    assert new <= set(ours.metric_state)
    assert not any(hasattr(ours, name) for name in old)


def test_the_migration_pages_subclass_works_on_torchmetrics_too(run):
    (example,) = [example for example in examples_in(text_of(DOCS / "migration.md")) if "class Counting" in example]
    start = examples_in(text_of(DOCS / "migration.md"))[0]
    run([start, "from torchmetrics.detection import MeanAveragePrecision", example], "migration.md")
