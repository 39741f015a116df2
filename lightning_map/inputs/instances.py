"""All of a state's objects as typed flat columns on one device, without padding."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_map.inputs.batch import Rows, join_batches
from lightning_map.inputs.columns import Ragged, column_at, on_host, widen
from lightning_map.inputs.fields import Field
from lightning_map.inputs.image_ids import as_array
from lightning_map.inputs.padding import real_rows
from lightning_map.inputs.sides import filled
from lightning_map.inputs.state import State
from lightning_map.ops import Table, moved, offsets, owners, rows_at


@dataclass(frozen=True)
class ImageRows(Table):
    """A table whose rows each belong to an image. `image`, its int32 position, ascends."""

    image: Tensor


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
    """The joined batches. `findings` counts what the user should be warned of."""

    def __init__(self, state: State, device: torch.device) -> None:
        batch, layout = join_batches(state.batches, state.layout).to(device), state.layout
        self.device = device
        self.findings: Counter[str] = Counter()
        self.image_count = batch.image_count
        #: Of the images that have one.
        self.image_ids = as_array(batch.image_ids)
        #: No image has more.
        self.most_detections = max(batch.preds.counts, default=0)
        self.image_fields: dict[str, Any] = batch.images

        shapes = layout.shapes if state.may_be_padded else ()
        self.detection_fields, image, self.detection_starts = self._objects(batch.preds, layout.preds, shapes)
        scores = widen(self.detection_fields["scores"])
        self.has_nan_scores = not math.isfinite(scores.sum())
        if self.has_nan_scores:
            scores = scores.nan_to_num(nan=-math.inf, posinf=math.inf)
        self.detections = Detections(image, self.detection_fields["labels"], scores)

        self.gt_fields, image, self.gt_starts = self._objects(batch.target, layout.target, shapes)
        crowd, difficult, area = (self.gt_fields[key] for key in ("iscrowd", "difficult", "area"))
        self.ground_truth = GroundTruth(image, self.gt_fields["labels"], crowd.bool(), difficult.bool(), area.double())

    def listed(self, key: str) -> Objects:
        """The labels in a `LabelList` field, each with its image."""
        column: Ragged = self.image_fields[key]
        return Objects(owners(column.counts.int(), column.values.shape[0]), column.values)

    def refuse_ground_truth(self, bad: Tensor, values: Tensor, problem: str) -> NoReturn:
        """Raise for the first ground truth where `bad` `[G]` holds, showing its row of `values`."""
        first = int(bad.nonzero()[0])
        image = int(self.ground_truth.image[first])
        name = f" (image_id {self.image_ids.tolist()[image]!r})" if len(self.image_ids) == self.image_count else ""
        raise ValueError(f"In image {image}{name}, the target {values[first].tolist()} {problem}")

    def _objects(
        self, rows: Rows, fields: dict[str, Field], shapes: tuple[Field, ...]
    ) -> tuple[Columns, Tensor, Tensor]:
        """The real objects' columns, the image `[n]` of each, and where `[images + 1]` each image's start."""
        counts = moved(on_host(rows.counts), self.device)
        image, starts, columns = owners(counts.int(), sum(rows.counts)), offsets(counts), rows.columns
        real = real_rows(columns, shapes)
        if real is not None:
            image, starts = rows_at(image, real), torch.searchsorted(real, starts)
            columns = {key: column_at(column, real) for key, column in columns.items()}
        return Columns(columns, fields), image, starts


def shown_scores(scores: Tensor) -> Tensor:
    """`Detections.score` as users should see it, with -inf again in place of the lowest finite number."""
    return torch.threshold(scores, torch.finfo(torch.float32).min, -math.inf)
