"""Compare results with those of a plain loop or of a reference evaluator."""

import numpy as np

from tests.support.naive_nuscenes import ERRORS
from tests.support.scenes import filled, quietly


def assert_values(values, expected, tolerance=1e-9, note=""):
    """Mappings to numbers, lists or such mappings. `None` is NaN."""
    assert set(values) == set(expected), note
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_values(values[key], value, tolerance, f"{note} {key}")
        else:
            ours, theirs = np.array(values[key], float), np.array(value, float)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=f"{note} {key}")


def assert_ap(report, expected, tolerance=1e-9, note=""):
    """`expected` is `{label: [AP at each threshold]}`. Either side may leave out a class whose AP is undefined."""

    def defined(aps):
        return {label: own for label, own in aps.items() if not np.isnan(np.array(own, float)).all()}

    ours = dict(zip(report.classes.tolist(), report.average_precision.tolist()))
    assert_values(defined(ours), defined(expected), tolerance, note)


def assert_nuscenes(metric, expected, tolerance=1e-9, note=""):
    aps, errors, overall = expected
    report, result = quietly(metric.report), quietly(metric.compute)
    assert_ap(report, aps, tolerance, note)
    rows = {row["label"]: {name: row[name] for name in ERRORS} for row in report.to_dict()["classes"]}
    assert_values(rows, errors, tolerance, note)
    assert_values({key: report.scalars()[key] for key in overall}, overall, tolerance, note)
    assert_values({key: float(result[key]) for key in overall}, overall, 1e-6, note)


def report_of(preds, target, device="cpu", **arguments):
    return quietly(filled(preds, target, device, **arguments).report)


def assert_task(task, seeds, device="cpu"):
    for seed in seeds:
        sides = task.scene(seed)
        assert_ap(report_of(*sides, device, **task.arguments), task.plain_loop(*sides), note=f"seed {seed}")
