"""The outcome of matching, with no shapes in it: all that ranks exchange, and all that curves are made from."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from lightning_map.engine.lanes import Lanes
from lightning_map.segments import Table, argsort, descending, expand, mark, offsets, owners, take, where


@dataclass(frozen=True)
class ImageRows(Table):
    """A table whose rows each belong to an image."""

    image: Tensor


_Rows = TypeVar("_Rows", bound=ImageRows)


@dataclass(frozen=True)
class DetectionRecords(ImageRows):
    """Every detection, by place: by class, then by descending score."""

    score: Tensor
    #: How many detections come before it in the count towards the cap, up to the cap.
    rank: Tensor
    #: Bit `a` is set where the detection, if it matches nothing, is no false positive in area range `a`.
    excused: Tensor


@dataclass(frozen=True)
class MatchRecords(Table):
    """The few detections that match in some lane, by place, with `[M, W]` words of lanes."""

    place: Tensor
    hits: Tensor
    ignored: Tensor


@dataclass(frozen=True)
class TruthRecords(ImageRows):
    class_index: Tensor
    #: Bit `a` is set where the truth does not count in area range `a`.
    ignored: Tensor


@dataclass(frozen=True)
class Records:
    #: `[K]` labels, ascending, and the `[K + 1]` places at which their detections start.
    classes: Tensor
    class_starts: Tensor
    detections: DetectionRecords
    matches: MatchRecords
    truths: TruthRecords

    @property
    def device(self) -> torch.device:
        return self.classes.device

    def class_indices(self) -> Tensor:
        """`[N]`: the class at each place."""
        return owners(self.class_starts.diff().int(), len(self.detections))

    def truth_counts(self, lanes: Lanes) -> Tensor:
        """`[A, K]`: the truths that count."""
        classes, areas = self.classes.shape[0], torch.arange(lanes.areas, dtype=torch.int32, device=self.device)
        ignored = lanes.area_flags(self.truths.ignored).int()
        cells = ignored.add_(areas[:, None], alpha=2).mul_(classes).add_(self.truths.class_index)
        return (
            cells.view(-1)
            .bincount(minlength=2 * lanes.areas * classes)
            .view(lanes.areas, 2, classes)[:, 0]
            .contiguous()
        )

    def outcomes(self, lanes: Lanes, threshold: int) -> tuple[Tensor, Tensor]:
        """`[N]` each, over all sizes at one threshold: true positives, and true or false positives."""
        lane = self.classes.new_tensor([threshold])
        hits, ignored = (
            lanes.flags(lanes.bytes_of(words), lane)[0].bool() for words in (self.matches.hits, self.matches.ignored)
        )
        counted = (self.detections.excused & 1) == 0
        counted.scatter_(0, self.matches.place, hits | (take(counted, self.matches.place) & ~ignored))
        return torch.zeros_like(counted).scatter_(0, self.matches.place, hits), counted

    def capped(self, cap: int, lanes: Lanes) -> "Records":
        """As if matched under a lower cap, which changes nothing for the detections within it."""
        beyond = self.detections.rank >= cap
        detections = replace(self.detections, excused=self.detections.excused.masked_fill(beyond, lanes.all_areas))
        return replace(self, detections=detections, matches=self.matches.filter(~take(beyond, self.matches.place)))

    @staticmethod
    def merge(parts: list["Records"], slots: list[Tensor], images: int) -> "Records":
        """Join several processes' records. `slots[p][i]` is the new position of image `i` of part `p`, or -1."""
        classes = torch.cat([part.classes for part in parts]).unique()
        class_index, detections, matches, truths = [], [], [], []
        before = 0
        for part, slot in zip(parts, slots, strict=True):
            renumbered = torch.searchsorted(classes, part.classes).int()
            class_index.append(take(renumbered, part.class_indices()))
            detections.append(replace(part.detections, image=take(slot, part.detections.image)))
            matches.append(replace(part.matches, place=part.matches.place + before))
            truths.append(replace(part.truths, class_index=take(renumbered, part.truths.class_index)))
            before += len(part.detections)

        joined = DetectionRecords.cat(detections)
        order = _in_image_order(joined.image, images)
        all_truths, index = merge_rows(truths, slots, images), torch.cat(class_index)
        # A class that only a dropped image had goes with it.
        seen = mark(torch.cat([take(index, order), all_truths.class_index]), classes.shape[0])
        renumbered = seen.cumsum(0, dtype=torch.int32) - 1
        all_truths = replace(all_truths, class_index=take(renumbered, all_truths.class_index))
        return Records.ranked(
            take(classes, where(seen)), take(renumbered, index), joined, MatchRecords.cat(matches), all_truths, order
        )

    def repeated(self, times: Tensor) -> "Records":
        """As if image `i` had been seen `times[i]` times."""
        copies = take(times, self.detections.image)
        first_copy = offsets(copies)
        match, place = expand(take(first_copy, self.matches.place), take(copies, self.matches.place).long())
        return Records(
            self.classes,
            take(first_copy, self.class_starts),
            self.detections.select(owners(copies)),
            replace(self.matches.select(match), place=place),
            self.truths.select(owners(take(times, self.truths.image))),
        )

    @staticmethod
    def ranked(
        classes: Tensor,
        class_index: Tensor,
        detections: DetectionRecords,
        matches: MatchRecords,
        truths: TruthRecords,
        order: Tensor,
    ) -> "Records":
        """Rank the detections that `order` lists, with ties in that order. `class_index` `[N]` has their classes."""
        order = take(order, descending(take(detections.score, order), take(class_index, order), classes.shape[0]))
        every_class = torch.arange(classes.shape[0] + 1, dtype=class_index.dtype, device=classes.device)
        starts = torch.searchsorted(take(class_index, order), every_class)
        numbers = torch.arange(1, len(matches) + 1, dtype=torch.int32, device=classes.device)
        match_at = take(numbers.new_zeros(len(detections)).scatter_(0, matches.place, numbers), order)
        place = where(match_at)
        matches = replace(matches.select(take(match_at, place) - 1), place=place)
        return Records(classes, starts, detections.select(order), matches, truths)


def merge_rows(parts: list[_Rows], slots: list[Tensor], images: int) -> _Rows:
    """Join several processes' tables that have an `image` column, in image order. `slots` as for `Records.merge`."""
    moved = [replace(part, image=take(slot, part.image)) for part, slot in zip(parts, slots, strict=True)]
    joined = type(parts[0]).cat(moved)
    return joined.select(_in_image_order(joined.image, images))


def _in_image_order(image: Tensor, images: int) -> Tensor:
    """The stable order of rows by `image`, without those whose image is -1."""
    return argsort(image + 1, images + 1)[int((image < 0).count_nonzero()) :]
