"""Putting results before a reader: TensorBoard and the HTML page."""

import tempfile
from functools import partial
from pathlib import Path

from lightning_fabric import Fabric
from lightning_fabric.loggers import TensorBoardLogger
from PIL import Image

from benchmarks.boxes import load
from benchmarks.decisions import SLICES
from benchmarks.harness import Options, fed, header, ms, race, row


def showing(options: Options) -> None:
    preds, target = load("coco", options)
    metric = fed(preds, [image | {"tags": {"part": index % SLICES}} for index, image in enumerate(target)])
    photo = Image.merge("RGB", [Image.effect_noise((64, 48), 50) for _ in range(3)]).resize((640, 480))
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(accelerator="cpu", loggers=TensorBoardLogger(folder))
        log = partial(metric.log_to, fabric, reset=False)
        log_all = partial(log, per_class=True, figures=True, diagnose=True)
        calls = {
            "`log_to`": log,
            "with `per_class`, `figures` and `diagnose`": log_all,
            "and with `slices` and `images`": partial(log_all, slices=True, images=lambda _: photo),
            "`to_html` with `images`": partial(metric.to_html, Path(folder, "page.html"), images=lambda _: photo),
        }
        header("Logging to TensorBoard, and the page, on coco", "Call", "ms")
        for name, seconds in race(calls, options.runs).items():
            row(name, ms(seconds))
        fabric.logger.finalize("success")
