"""The coco workload from JSON, from CSV and from YOLO text files."""

import csv
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import coco, cocoeval

from benchmarks import peers
from benchmarks.harness import Options, against, header, ms, race, row
from lightning_map import evaluate_files
from tests.support.workloads import CANVAS, WORKLOADS, Images, generate


class _Pycocotools:
    COCO, COCOeval = coco.COCO, cocoeval.COCOeval


def files(options: Options) -> None:
    def ours(paths: list[Path]) -> list[float]:
        return list(evaluate_files(*paths, device=options.device).scalars().values())[:12]

    def theirs(library: Any, paths: list[Path]) -> list[float]:
        return list(peers.evaluated(library, peers.silent(library.COCO, str(paths[0])), str(paths[1])).stats)

    with tempfile.TemporaryDirectory() as folder:
        sizes = {images: generate(replace(WORKLOADS["coco"], images=images), options.seed) for images in (500, 5_000)}
        as_json = {images: _save_json(Path(folder, f"json{images}"), *data) for images, data in sizes.items()}
        as_yolo = {images: _save_yolo(Path(folder, f"yolo{images}"), *data) for images, data in sizes.items()}
        as_csv = {images: _save_csv(paths) for images, paths in as_json.items()}
        contestants = {"ours": partial(ours, as_json[5_000])}
        contestants |= {name: partial(theirs, library, as_json[5_000]) for name, library in peers.LIBRARIES.items()}
        header("coco from JSON files, imports aside (ms)", "Ours", *peers.LIBRARIES, "Speed-up")
        row(*against(race(contestants, options.runs, agree=True), peers.LIBRARIES))

        command = [sys.executable, "-c", "from lightning_map.cli import main; main()", *as_json[5_000]]
        jobs = {
            f"{kind}, {images:,} images": partial(ours, paths)
            for kind, saved in (("JSON", as_json), ("CSV", as_csv), ("YOLO text", as_yolo))
            for images, paths in saved.items()
        }
        jobs["the whole command, JSON, 5,000 images"] = partial(
            subprocess.run, command, check=True, capture_output=True
        )
        header("From files", "Job", "ms")
        for name, seconds in race(jobs, options.runs).items():
            row(name, ms(seconds))
        if options.with_pycocotools:
            slow = race({"pycocotools": partial(theirs, _Pycocotools, as_json[5_000])}, 1, warm_up=False)
            row("pycocotools, JSON, 5,000 images", ms(slow["pycocotools"]))


def _save_json(folder: Path, preds: Images, target: Images) -> list[Path]:
    """Rounded as YOLO's `--save-json` rounds."""
    results = peers.records(preds, bbox=peers.xywh(preds).round(3).tolist())
    for record in results:
        record["score"] = round(record["score"], 5)
    folder.mkdir()
    (folder / "truth.json").write_text(json.dumps(peers.dataset(target, **peers.box_fields(target))))
    (folder / "results.json").write_text(json.dumps(results))
    return [folder / "truth.json", folder / "results.json"]


def _save_csv(as_json: list[Path]) -> list[Path]:
    """The same numbers, beside the JSON files."""
    truth, results = (json.loads(path.read_text()) for path in as_json)
    for path, records, last in zip(as_json, (truth["annotations"], results), ("iscrowd", "score"), strict=True):
        with path.with_suffix(".csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image_id", "category_id", "xmin", "ymin", "width", "height", last])
            writer.writerows([own["image_id"], own["category_id"], *own["bbox"], own[last]] for own in records)
    return [path.with_suffix(".csv") for path in as_json]


def _save_yolo(folder: Path, preds: Images, target: Images) -> list[Path]:
    for name, images in (("labels", target), ("predictions", preds)):
        (folder / name).mkdir(parents=True)
        for index, image in enumerate(images):
            near, far = np.hsplit(image["boxes"].numpy(), 2)
            scores = [image["scores"]] if "scores" in image else []
            rows = np.column_stack([image["labels"], (near + far) / 2 / CANVAS, (far - near) / CANVAS, *scores])
            np.savetxt(folder / name / f"{index:012}.txt", rows, fmt="%g")
    return [folder / "labels", folder / "predictions"]
