"""From a number to a decision: slices, calibration, LRP and thresholds."""

from collections.abc import Callable
from typing import Any

from benchmarks import peers
from benchmarks.boxes import load
from benchmarks.harness import Options, against, fed, header, ms, race, row
from lightning_map import Report

SLICES = 10


def decisions(options: Options) -> None:
    preds, target = load("coco", options)
    tagged = [image | {"tags": {"part": index % SLICES}} for index, image in enumerate(target)]
    metric = fed(preds, tagged)

    def every_slice(read: Callable[[Report], Any]) -> list[Any]:
        return [read(part) for part in metric.report().slices("part").values()]

    calls = {
        "`report().scalars()`": lambda: metric.report().scalars(),
        "`report()`, and `scalars()` of ten slices": lambda: every_slice(Report.scalars),
        "`report()`, and the table of ten slices": lambda: str(metric.report().slices("part")),
        "`report().calibration(0)`": lambda: metric.report().calibration(0).to_dict(),
        "`report().lrp()`": lambda: metric.report().lrp(),
        "`report().confidence_for(recall=0.5)`": lambda: metric.report().confidence_for(recall=0.5),
    }
    times = race(calls, options.runs)
    header("Decisions on coco, from a filled metric", "Call", "ms", "Against one report")
    for name, seconds in times.items():
        row(name, ms(seconds), f"{seconds / next(iter(times.values())):.2f}x")

    ids = {str(part): list(range(part, len(target), SLICES)) for part in range(SLICES)}

    def hotcoco() -> Any:
        return peers.hotcoco_evaluator(preds, target, steps=["evaluate"])

    def our_slices() -> list[float]:
        slices = fed(preds, tagged).report().slices("part")
        return [float(part.average_precision.nanmean()) for part in slices.values()]

    def their_slices() -> list[float]:
        slices = hotcoco().slice_by(ids)
        return [slices[name]["AP"] for name in ids]

    jobs = {
        "ten slices": {"ours": our_slices, "hotcoco": their_slices},
        "calibration": {
            "ours": lambda: fed(preds, target).report().calibration(0).ece,
            "hotcoco": lambda: hotcoco().calibration()["ece"],
        },
    }
    header("Tensors in, the answer out (ms)", "Job", "Ours", "hotcoco", "Speed-up")
    for name, contestants in jobs.items():
        # hotcoco's ECE also counts the classes without ground truth, so it need not agree.
        row(name, *against(race(contestants, options.runs, agree=name != "calibration"), ["hotcoco"]))
