"""The ways in which a precision-recall curve becomes one number."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Interpolation:
    """`kind` is one of:

    - `sampled`: the mean of the precision envelope at `points`.
    - `area`: the area under the envelope.
    - `trapezoid`: the area under the raw curve, drawn from (0, 1).
    - `yolo`: the trapezoid rule over the envelope just past each of `points`. With `triangle`, the curve runs
      straight from its last point to (1, 0), where otherwise it drops to 0.
    - `linear`: the raw curve, straight from each detection to the next, at those `points` that are past `floor`. AP is
      the mean share by which it rises from `floor` towards 1.
    """

    name: str
    kind: Literal["sampled", "area", "trapezoid", "yolo", "linear"]
    # Results depend on the last bit of these: NumPy's 0.7000000000000001 is not reached by a recall of 7/10.
    points: tuple[float, ...] = tuple(np.linspace(0, 1, 101).tolist())
    triangle: bool = False
    floor: float = 0.0

    @property
    def reads_envelope(self) -> bool:
        return self.kind not in ("trapezoid", "linear")


_MATLAB_TENTHS = (0.0, 0.1, 0.2, 3 * 0.1, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
INTERPOLATIONS = {
    interpolation.name: interpolation
    for interpolation in (
        Interpolation("101-point", "sampled"),
        Interpolation("11-point", "sampled", _MATLAB_TENTHS),
        Interpolation("all-point", "area"),
        Interpolation("trapezoid", "trapezoid"),
        Interpolation("yolov5", "yolo", triangle=True),
        Interpolation("ultralytics", "yolo"),
        Interpolation("nuscenes", "linear", floor=0.1),
    )
}
