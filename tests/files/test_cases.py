"""Small cases after the files that people really have, each with its right figures."""

import json

import pytest

from lightning_map.cli import main

#: The cases that are refused, with the cause that the message must name. All others must give the figures.
REFUSED = {
    "darknet-result-a": "Darknet's result.json, a format that is not read",
    "empty-bbox-a": "bbox",
    "empty-segmentation-a": "the segmentation is empty",
    "kitti-a": "KITTI labels, a format that is not read",
    "negative-side-a": "negative side",
    "text-xywh-unflagged-a": "--prediction-box-format",
    "visdrone-a": "VisDrone",
}


def test_every_case_holds(data, capsys, monkeypatch):
    cases, failures = sorted((data / "file-cases").glob("*/expected.json")), {}
    for path in cases:
        name, case = path.parent.name, json.loads(path.read_text())
        monkeypatch.chdir(path.parent)
        status = main([*case["args"], "--json"])
        output, errors = capsys.readouterr()
        figures = {key: json.loads(output)["summary"][key] for key in case["summary"]} if status == 0 else None
        if name in REFUSED:
            holds = case["or_a_message"] and status == 2 and REFUSED[name] in errors
        else:
            holds = figures == pytest.approx(case["summary"], abs=1e-6)
        if not holds:
            failures[name] = figures, case["summary"], errors
    assert cases
    assert not failures, "\n".join(map(str, failures.items()))
