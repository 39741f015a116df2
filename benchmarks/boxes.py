"""Boxes: against the peers, through each interface, on hard inputs, and as a GPU would count them."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import peers
from benchmarks.harness import Options, against, fed, header, moved, ms, race, row, summary, whole_batches
from lightning_map import MeanAveragePrecision
from lightning_map.functional import mean_average_precision
from tests.support.simulated_device import recording, simulated_device
from tests.support.workloads import WORKLOADS, Images, generate, untrained_detr


def load(name: str, options: Options) -> tuple[Images, Images]:
    preds, target = (
        untrained_detr(seed=options.seed) if name == "untrained" else generate(WORKLOADS[name], options.seed)
    )
    return moved(preds, options.device), moved(target, options.device)


def boxes(options: Options) -> None:
    columns = "Workload", "Layout", "Ours", *peers.BOX_PEERS, "Speed-up", "`compute` alone"
    header("Tensors in, twelve values out (ms)", *columns)
    for name in options.workloads:
        images, limits = load(name, options), WORKLOADS.get(name, WORKLOADS["coco"]).max_detections
        for layout, (preds, target) in {"dicts": images, "batches": map(whole_batches, images)}.items():
            contestants = {"ours": partial(summary, preds, target, max_detection_thresholds=limits)}
            contestants |= {peer: partial(run, preds, target, limits) for peer, run in peers.BOX_PEERS.items()}
            times = race(contestants, options.runs, agree=True)
            alone = race({"compute": fed(preds, target, max_detection_thresholds=limits).compute}, options.runs)
            row(name, layout, *against(times, peers.BOX_PEERS), ms(alone["compute"]))


def interfaces(options: Options) -> None:
    preds, target = load("coco", options)
    metric = fed(preds, target)
    calls: dict[str, Any] = {
        "`compute`": metric.compute,
        "`compute`, `class_metrics=True`": fed(preds, target, class_metrics=True).compute,
        "`report().scalars()`": lambda: metric.report().scalars(),
        "`str(report())`": lambda: str(metric.report()),
        "`diagnose()`": metric.diagnose,
        "every `update`, 16 images each": partial(fed, preds, target),
        "every `update`, whole batches of 16": partial(fed, whole_batches(preds), whole_batches(target)),
        "every `update`, 1 image each": partial(fed, preds, target, 1),
        "`compute` after those": fed(preds, target, 1).compute,
        "one `forward` of 16 images": partial(MeanAveragePrecision().to(options.device), preds[:16], target[:16]),
        "one `forward` of 1 image": partial(MeanAveragePrecision().to(options.device), preds[:1], target[:1]),
        "functional form": partial(mean_average_precision, preds, target),
    }
    header("Interfaces on coco", "Call", "ms", "Against `compute`")
    times = race(calls, 2 * options.runs)
    for name, seconds in times.items():
        row(name, ms(seconds), f"{seconds / times['`compute`']:.2f}")


def scaling(options: Options) -> None:
    header("Ten times the images, in coco's shape", "Images", "ms", "Against the row above")
    sizes = (500, 5_000, 50_000)
    data = {size: generate(replace(WORKLOADS["coco"], images=size), options.seed) for size in sizes}
    runs = {str(size): partial(summary, *(moved(side, options.device) for side in data[size])) for size in sizes}
    times = list(race(runs, options.runs).values())
    for size, (before, seconds) in zip(sizes, itertools.pairwise([None, *times]), strict=True):
        row(f"{size:,}", ms(seconds or 0), f"{seconds / before:.1f}" if before and seconds else "")


def hard_cases(options: Options) -> None:
    side = torch.tensor([0.0, 0, 1, 1])
    chain = torch.arange(3000.0)[:, None] * torch.tensor([10, 0, 10, 0]) + 100 * side
    grid = (20 * torch.cartesian_prod(torch.arange(100.0), torch.arange(100.0))).repeat(1, 2) + 15 * side
    with_giant = torch.cat([2000 * side[None], grid])
    cases = {
        "a chain of 3,000 overlapping objects": (
            torch.cat([chain[-1:], chain.flip(0) + torch.tensor([6, 0, 6, 0])]),
            chain,
        ),
        "500 identical boxes on both sides": (50 * side.expand(500, 4),) * 2,
        "10,000 objects and a giant box": (with_giant + 1, with_giant),
    }
    header("One hard image, with no detection beyond the maximum number", "Case", "ms")
    for name, (found, true) in cases.items():
        preds = [{"boxes": found, "scores": torch.linspace(1, 0, len(found)), "labels": torch.zeros(len(found)).long()}]
        target = [{"boxes": true, "labels": torch.zeros(len(true)).long()}]
        run = partial(
            summary, moved(preds, options.device), moved(target, options.device), max_detection_thresholds=[20_000]
        )
        row(name, ms(race({"ours": run}, options.runs)["ours"]))


def launches(options: Options) -> None:
    device = simulated_device()
    preds, target = (moved(side, device) for side in generate(WORKLOADS["coco"], options.seed))
    metric, batch = fed(preds, target), [whole_batches(side[:16])[0] for side in (preds, target)]
    metric.compute()
    header("On the simulated device", "Call on coco", "Launches", "Waits")
    for name, call in {
        "`compute`": metric.compute,
        "`update` of 16 mappings": partial(metric.update, preds[:16], target[:16]),
        "`update` of a whole batch": partial(metric.update, *batch),
    }.items():
        with recording() as record:
            call()
        row(name, len(record.launches), record.waits.total())


def diagnosis(options: Options) -> None:
    preds, target = load("coco", options)
    other = [image | {"scores": image["scores"].flip(0) + 4 * image["scores"]} for image in preds]
    metric = fed(preds, target)
    ours, our_baseline = metric.report(), fed(other, target).report()
    theirs, their_baseline = (peers.hotcoco_evaluator(side, target) for side in (preds, other))
    header("Diagnosis on coco (ms)", "Job", "Ours", "hotcoco", "Speed-up")

    def analyse(evaluator: Any) -> None:
        evaluator.tide_errors()
        evaluator.confusion_matrix(0.45, None, 0.25)

    def from_tensors() -> None:
        analyse(peers.hotcoco_evaluator(preds, target, steps=("evaluate",)))

    jobs: dict[str, Any] = {"ours": lambda: fed(preds, target).diagnose(), "hotcoco": from_tensors}
    row("error types and confusion matrix, from tensors", *against(race(jobs, options.runs), ["hotcoco"]))
    jobs = {"ours": metric.diagnose, "hotcoco": partial(analyse, theirs)}
    row("the same, after an evaluation", *against(race(jobs, options.runs), ["hotcoco"]))
    jobs = {
        "ours": partial(ours.compare, our_baseline),
        "hotcoco": partial(peers.hotcoco.compare, their_baseline, theirs, 200),
    }
    row("200 paired resamples", *against(race(jobs, 1, warm_up=False), ["hotcoco"]))
