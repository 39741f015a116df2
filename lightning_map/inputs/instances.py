"""Everything that one process has seen, as typed flat columns on one device."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from lightning_map.inputs.columns import join, widen
from lightning_map.ops import Table, offsets, owners

State = Mapping[str, list[Tensor]]


@dataclass(frozen=True)
class Objects(Table):
    """In input order, so `image`, the int32 position of each object's image, ascends."""

    image: Tensor
    label: Tensor


@dataclass(frozen=True)
class Detections(Objects):
    #: float32 or float64. NaN has become -inf, which ranks last and never matches, and -inf the lowest finite number.
    score: Tensor


@dataclass(frozen=True)
class GroundTruth(Objects):
    crowd: Tensor
    difficult: Tensor
    #: float64; not positive where the user gave none.
    area: Tensor


@dataclass(frozen=True)
class CheckedClasses:
    """What a federated data set says about the classes in each image."""

    negative: Objects
    not_exhaustive: Objects
    #: `[images]`: whether the image lists its negatives. In one that does not, every class counts as checked.
    listed: Tensor


class Instances:
    """The joined batches. `findings` collects what the user should be warned of, as counts."""

    def __init__(self, state: State, device: torch.device) -> None:
        self.state = state
        self.device = device
        self.findings: Counter[str] = Counter()
        counts = join(state["counts"]).view(-1, 2)
        self.most_detections = int(counts[:, 0].max()) if counts.numel() else 0
        counts = counts.to(device)
        self.image_count = counts.shape[0]
        #: `[images + 1]`: where each image's detections start.
        self.detection_starts = offsets(counts[:, 0])
        self.image_ids = self.column("image_id") if any(map(Tensor.numel, state["image_id"])) else counts[:0, 0]

        scores = widen(self.column("pred_scores"))
        self.has_unscored = not math.isfinite(scores.sum())
        if self.has_unscored:
            scores = scores.nan_to_num(nan=-math.inf, posinf=math.inf)
        found = self._objects("pred_labels", counts[:, 0])
        self.detections = Detections(found.image, found.label, scores)
        true = self._objects("target_labels", counts[:, 1])
        self.ground_truth = GroundTruth(
            true.image,
            true.label,
            crowd=self.optional("target_iscrowd").bool(),
            difficult=self.optional("target_difficult").bool(),
            area=self.optional("target_area").double(),
        )
        self.checked = self._checked_classes() if "listed_counts" in state else None

    def column(self, name: str) -> Tensor:
        parts = self.state[name]
        return (parts[0] if len(parts) == 1 else join(parts)).to(self.device)

    def optional(self, name: str, *shape: int) -> Tensor:
        """A column `[n, *shape]` that is zero in the batches that lack it."""
        parts, labels = self.state[name], self.state[name.partition("_")[0] + "_labels"]
        sizes = list(map(Tensor.numel, labels))
        if not any(map(Tensor.numel, parts)):
            return torch.zeros((sum(sizes), *shape), dtype=torch.bool, device=self.device)
        filled = [
            part if part.numel() else torch.zeros((size, *shape), dtype=torch.bool, device="cpu")
            for part, size in zip(parts, sizes, strict=True)
            if size
        ]
        return join(filled).to(self.device)

    def refuse_ground_truth(self, bad: Tensor, values: Tensor, problem: str) -> NoReturn:
        """Raise for the first truth where `bad` holds, showing its row of `values`."""
        first = int(bad.nonzero()[0])
        image = self.describe_image(int(self.ground_truth.image[first]))
        raise ValueError(f"In {image}, the target {values[first].tolist()} {problem}")

    def describe_image(self, position: int) -> str:
        has_ids = self.image_ids.shape[0] == self.image_count
        return f"image {position}" + (f" (image_id {int(self.image_ids[position])})" if has_ids else "")

    def _objects(self, labels: str, counts: Tensor) -> Objects:
        label = self.column(labels)
        return Objects(owners(counts.int(), label.shape[0]), label)

    def _checked_classes(self) -> CheckedClasses:
        negative, partial, listed = self.column("listed_counts").unbind(1)
        self.findings["unlisted"] += self.image_count - int(listed.sum())
        return CheckedClasses(
            self._objects("neg_category_ids", negative),
            self._objects("not_exhaustive_category_ids", partial),
            listed.bool(),
        )


def shown_scores(scores: Tensor) -> Tensor:
    """`Detections.score` as users should see it, with -inf again in place of the lowest finite number."""
    return torch.threshold(scores, torch.finfo(torch.float32).min, -math.inf)


def working_device(state: State, default: torch.device) -> torch.device:
    """Where to evaluate: on the device of the predictions, or on the CPU if that device has no float64."""
    device = next((part.device for part in state["pred_scores"] if part.numel()), default)
    return torch.device("cpu") if device.type == "mps" else device
