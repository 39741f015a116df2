"""Inputs on which time or memory could grow faster than the job."""

import contextlib
from functools import partial
from unittest import mock

import torch

from benchmarks.harness import Options, fed, header, moved, ms, race, row, summary
from lightning_map import MeanAveragePrecision
from tests.support.ranks import as_ranks
from tests.support.workloads import WORKLOADS, generate


def map_coordinates(options: Options) -> None:
    generator = torch.Generator().manual_seed(options.seed)
    corner, sides, error = (torch.rand(20_000, size, generator=generator, dtype=torch.float64) for size in (2, 2, 4))
    true = torch.cat([corner, corner], 1) * 10_000 + torch.cat([0 * sides, 20 + 30 * sides], 1)
    found, labels = true + 4 * error, torch.zeros(20_000, dtype=torch.int64)

    def scene(scale: float, offset: float) -> partial[list[float]]:
        preds = [{"boxes": found * scale + offset, "scores": error[:, 0], "labels": labels}]
        sides = (
            moved(preds, options.device),
            moved([{"boxes": true * scale + offset, "labels": labels}], options.device),
        )
        return partial(summary, *sides, max_detection_thresholds=[20_000])

    scenes = {"pixels": scene(1, 0), "offset by 5e6": scene(1, 5e6), "longitude and latitude": scene(1e-6, 47.3)}
    header("One scene of 20,000 float64 boxes", "Coordinates", "ms")
    for name, seconds in race(scenes, options.runs).items():
        row(name, ms(seconds))


def many_ranks(options: Options) -> None:
    preds, target = (moved(side, options.device) for side in generate(WORKLOADS["coco"], options.seed))
    calls = {}
    for world in (8, 512):
        metrics = [fed(preds[rank::world], target[rank::world]) for rank in range(world)]
        as_ranks(MeanAveragePrecision.compute, metrics)  # rank 0 now has every rank's message
        calls[str(world)] = metrics[0].compute
    header("`compute` on coco for one of many simulated ranks, the wire aside", "Ranks", "ms")
    for name, seconds in race(calls, options.runs).items():
        row(name, ms(seconds))


def options_cost(options: Options) -> None:
    header("What an option or a check adds to `compute` (ms)", "Job", "Without", "With")
    preds, target = (moved(side, options.device) for side in generate(WORKLOADS["lvis"], options.seed))
    calls = {str(wanted): fed(preds, target, extended_summary=wanted).compute for wanted in (False, True)}
    row("`extended_summary` on lvis", *map(ms, race(calls, 1).values()))

    sides = [moved(side, options.device) for side in generate(WORKLOADS["coco"], options.seed)]
    metric = fed(*sides)

    def first_compute(checks_wiring: bool) -> None:
        vars(metric).pop("_wiring_memory", None)
        with (
            contextlib.nullcontext()
            if checks_wiring
            else mock.patch("lightning_map.metric.suggest_fix", lambda *_: None)
        ):
            metric.compute()

    calls = {str(wanted): partial(first_compute, wanted) for wanted in (False, True)}
    row("the check for wiring mistakes, on a healthy coco run", *map(ms, race(calls, 5 * options.runs).values()))
