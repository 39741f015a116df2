"""All of a state's objects as typed flat columns on one device, without padding."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_map.inputs.batch import Rows, join_batches
from lightning_map.inputs.columns import Ragged, column_at, on_host, widen
from lightning_map.inputs.fields import Field
from lightning_map.inputs.padding import may_have_padding, real_rows
from lightning_map.inputs.sides import filled
from lightning_map.inputs.state import State
from lightning_map.ops import Table, moved, offsets, owners, read_numbers, rows_at, run_lengths, run_starts


@dataclass(frozen=True)
class ImageRows(Table):
    """A table whose rows each belong to an image. `image`, its int32 position, ascends."""

    image: Tensor

    def starts(self, images: int) -> Tensor:
        """`[images + 1]`: where each image's rows begin."""
        return offsets(run_lengths(self.image, images))


@dataclass(frozen=True)
class Objects(ImageRows):
    label: Tensor


@dataclass(frozen=True)
class Detections(Objects):
    #: float32 or float64. NaN has become -inf, which sorts last and never matches, and -inf the lowest finite number.
    score: Tensor


@dataclass(frozen=True)
class GroundTruth(Objects):
    crowd: Tensor
    difficult: Tensor
    #: float64; not positive where the user gave none.
    area: Tensor


class Columns(dict[str, Any]):
    """The fields of one side by key. An optional field that no batch had is made when it is asked for."""

    def __init__(self, columns: dict[str, Any], fields: dict[str, Field]) -> None:
        super().__init__(columns)
        self.fields = fields

    def __missing__(self, key: str) -> Tensor:
        field, labels = self.fields[key], self["labels"]
        return filled((labels.shape[0], *field.shape), field.default or 0, labels.device)


class Instances:
    """The joined batches. `findings` counts what the user should be warned of, and `name_of` names an image."""

    def __init__(self, state: State, device: torch.device, name_of: Callable[[int], str] = "image {}".format) -> None:
        # Tags play no part in matching, and joining them could mean a wait.
        batches = [batch._replace(tags=None) if batch.tags else batch for batch in state.batches]
        batch, layout = join_batches(batches, state.layout).to(device), state.layout
        self.device = device
        self.findings: Counter[str] = Counter()
        self._uncounted: dict[str, Tensor] = {}
        self.image_count = batch.image_count
        self.name_of = name_of
        self._shapes = layout.shapes
        #: No image has more.
        self.most_detections = max(batch.preds.counts, default=0)
        self.image_fields: dict[str, Any] = batch.images

        # One wait for all these questions, to which the answer is mostly no.
        doubts = [doubt for side in batch[:2] for doubt in may_have_padding(side.columns, state.may_be_padded)]
        total, *answers = read_numbers(widen(batch.preds.columns["scores"]).sum(), *doubts)  # type: ignore[arg-type]

        self.detection_fields, image, self.detection_starts = self._objects(batch.preds, layout.preds, *answers[:2])
        scores = widen(self.detection_fields["scores"])
        self.has_nan_scores = not math.isfinite(total)
        if self.has_nan_scores:
            scores = scores.nan_to_num(nan=-math.inf, posinf=math.inf)
        self.detections = Detections(image, self.detection_fields["labels"], scores)

        self.gt_fields, image, self.gt_starts = self._objects(batch.target, layout.target, *answers[2:])
        crowd, difficult, area = (self.gt_fields[key] for key in ("iscrowd", "difficult", "area"))
        self.ground_truth = GroundTruth(image, self.gt_fields["labels"], crowd.bool(), difficult.bool(), area.double())

    def repeat_ground_truth(self, rows: Tensor, labels: Tensor) -> None:
        """Put the ground truth at the ascending `rows` in place of all, with other `labels`."""
        columns = {key: column_at(column, rows) for key, column in self.gt_fields.items()}
        self.gt_fields = Columns(columns | {"labels": labels}, self.gt_fields.fields)
        self.ground_truth = replace(self.ground_truth.at(rows), label=labels)
        self.gt_starts = torch.searchsorted(rows, self.gt_starts)
        #: `[G]`: which are a repeat of the one before.
        self.is_repeated_gt = ~run_starts(rows)

    def count_later(self, finding: str, flags: Tensor) -> None:
        """Set a finding to how many of the `flags` hold, without waiting for them now."""
        self._uncounted[finding] = flags.count_nonzero()

    def counted_findings(self) -> Counter[str]:
        return self.findings + Counter(
            dict(zip(self._uncounted, map(int, read_numbers(*self._uncounted.values())), strict=True))
        )

    def listed(self, key: str) -> Objects:
        """The labels in a `LabelList` field, each with its image."""
        column: Ragged = self.image_fields[key]
        return Objects(owners(column.counts.int(), column.values.shape[0]), column.values)

    def refuse_ground_truth(self, bad: Tensor, values: Tensor, problem: str) -> NoReturn:
        """Raise for the first ground truth where `bad` `[G]` holds, showing its row of `values`."""
        first = int(bad.nonzero()[0])
        image = self.name_of(int(self.ground_truth.image[first]))
        raise ValueError(f"In {image}, the target {values[first].tolist()} {problem}")

    def _objects(
        self, rows: Rows, fields: dict[str, Field], has_invalid: float, may_have_blank: float
    ) -> tuple[Columns, Tensor, Tensor]:
        """The real objects' columns, the image `[n]` of each, and where `[images + 1]` each image's start."""
        counts = moved(on_host(rows.counts), self.device)
        image, starts, columns = owners(counts.int(), sum(rows.counts)), offsets(counts), rows.columns
        if has_invalid or may_have_blank:
            real = real_rows(columns, self._shapes if may_have_blank else ())
            image, starts = rows_at(image, real), torch.searchsorted(real, starts)
            columns = {key: column_at(column, real) for key, column in columns.items()}
        return Columns(columns, fields), image, starts


def shown_scores(scores: Tensor) -> Tensor:
    """`Detections.score` as users should see it, with -inf again in place of the lowest finite number."""
    return torch.threshold(scores, torch.finfo(torch.float32).min, -math.inf)
