"""How often the 95% intervals cover the mean of validation sets of the same size."""

from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.harness import Options, fed, header, moved, row
from lightning_map.results.report import Report
from lightning_map.results.uncertainty import Interval
from tests.analysis.test_uncertainty import simulate
from tests.support.workloads import Images, Workload, generate

POOL_IMAGES = 20_000
RESAMPLES = 50
#: How many validation sets are drawn of each size.
TRIALS = {32: 300, 128: 300, 500: 100, 2_000: 50}


def coverage(options: Options) -> None:
    columns = "Scenes", "Classes", "Images", "Sets", "mAP covered", "Difference covered", "Excess mAP", "Called thin"
    header(f"Coverage of 95% intervals from {RESAMPLES} resamples", *columns)
    for name, scenes in {"even": simulate, "uneven": _uneven_scenes}.items():
        for classes in (3, 80):
            target, worse, better = (moved(side, options.device) for side in scenes(options.seed, POOL_IMAGES, classes))
            pool_map = _report(better, target, range(POOL_IMAGES)).scalars()["map"]
            for images, trials in TRIALS.items():
                maps, differences = [], []
                sets = np.random.default_rng([options.seed, images]).integers(POOL_IMAGES, size=(trials, images))
                for trial, chosen in enumerate(sets.tolist()):
                    report, baseline = _report(better, target, chosen), _report(worse, target, chosen)
                    maps.append(report.bootstrap(RESAMPLES, seed=trial))
                    differences.append(report.compare(baseline, RESAMPLES, seed=trial).difference)
                excess = np.mean([interval.value for interval in maps]) - pool_map
                thin = np.mean([interval.has_thin_classes for interval in maps])
                covered = _covered(maps), _covered(differences)
                row(name, classes, f"{images:,}", trials, *covered, f"{excess:.3f}", f"{thin:.0%}")


def _uneven_scenes(seed: int, images: int, classes: int) -> tuple[Images, Images, Images]:
    """The targets, and a worse and a better detector's predictions. A few images hold far more objects than either
    detector reports, which skews mAP.
    """
    better, target = generate(Workload(images, classes, 7.3, 20), seed)
    generator, worse = torch.Generator().manual_seed(seed), []
    for image in better:
        boxes, scores = image["boxes"], image["scores"]
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        boxes = boxes + 0.02 * sides * torch.randn(boxes.shape, generator=generator)
        scores = scores ** (0.2 * torch.randn(scores.shape, generator=generator)).exp()
        worse.append(image | {"boxes": boxes, "scores": scores})
    return target, worse, better


def _report(preds: Images, target: Images, chosen: Sequence[int]) -> Report:
    return fed([preds[i] for i in chosen], [target[i] for i in chosen], batch=500, area_ranges={}).report()


def _covered(intervals: list[Interval]) -> str:
    mean = np.mean([interval.value for interval in intervals])
    return f"{np.mean([interval.low <= mean <= interval.high for interval in intervals]):.0%}"
