"""Alternating runs, medians and Markdown tables."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_map import MeanAveragePrecision
from tests.support.workloads import Images


@dataclass(frozen=True)
class Options:
    device: torch.device
    runs: int
    seed: int
    workloads: list[str]
    with_pycocotools: bool


def race(
    contestants: dict[str, Callable[[], Any]], runs: int, agree: bool = False, warm_up: bool = True
) -> dict[str, float]:
    """Median seconds of alternating runs, after one to warm up. With `agree`, all must return the same figures."""
    results = {name: run() for name, run in contestants.items() if warm_up}
    if agree:
        check_agreement(results)
    del results
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(runs):
        for name, run in contestants.items():
            gc.collect()
            start = time.perf_counter()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def check_agreement(results: dict[str, list[float]]) -> None:
    """Raise unless every contestant's figures are the first one's."""
    ours = np.array(next(iter(results.values())))
    for name, figures in results.items():
        # Without a cap of 100 some peers leave the first figure at -1, as pycocotools does.
        given = np.array(figures) != -1
        np.testing.assert_allclose(ours[given], np.array(figures)[given], atol=1e-6, err_msg=f"{name} disagrees")


def has_peer(module: str) -> bool:
    """Whether it can be imported. If not, this says so."""
    try:
        import_module(module)
    except ImportError as error:
        print(f"\nSkipped the comparison with {module}: {error}. `make benchmark` installs it.")
        return False
    return True


def moved(images: Images, device: torch.device) -> Images:
    return [{key: value.to(device) for key, value in image.items()} for image in images]


def whole_batches(images: Images, batch: int = 16) -> Images:
    """One mapping for each `batch` images, padded to the longest of them, with `valid`."""
    batches = []
    for start in range(0, len(images), batch):
        part = [
            image | {"valid": torch.ones_like(image["labels"], dtype=torch.bool)}
            for image in images[start : start + batch]
        ]
        batches.append({key: pad_sequence([image[key] for image in part], batch_first=True) for key in part[0]})
    return batches


def fed(preds: Images, target: Images, batch: int = 16, **arguments: Any) -> MeanAveragePrecision:
    """After all updates, from per-image mappings or from `whole_batches`."""
    metric = MeanAveragePrecision(**arguments).to(preds[0]["labels"].device)
    if "valid" in preds[0]:
        for sides in zip(preds, target, strict=True):
            metric.update(*sides)
    else:
        for start in range(0, len(preds), batch):
            metric.update(preds[start : start + batch], target[start : start + batch])
    return metric


def summary(preds: Images, target: Images, batch: int = 16, **arguments: Any) -> list[float]:
    """Tensors in, COCO's summary figures out."""
    result = fed(preds, target, batch, **arguments).compute()
    return torch.stack([value for key, value in result.items() if key != "classes" and "per_class" not in key]).tolist()


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f}" if seconds < 0.1 else f"{1000 * seconds:,.0f}"


def against(times: dict[str, float], peers: Iterable[str]) -> list[str]:
    """Our time, each peer's, and how many times faster than the fastest of them we are."""
    theirs = [times[peer] for peer in peers]
    return [ms(times["ours"]), *map(ms, theirs), f"{min(theirs) / times['ours']:.1f}x"]
