"""ActivityNet's JSON, which THUMOS and other sets of segments in time use too."""

import re
import warnings
from collections import Counter
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, numbered, refuse
from lightning_map.files.box_tables import number_classes
from lightning_map.files.datasets import spellings_of_split
from lightning_map.files.disk import read_text, steps_of_reading
from lightning_map.files.json_text import decode

_VIDEOS = re.compile(r'"(database|results)"\s*:\s*\{\s*"[^"]*"\s*:\s*[\[{]')


class _Segment(msgspec.Struct, gc=False):
    label: str | int
    segment: tuple[float, float]


class _Detection(_Segment, gc=False):
    score: float


class _Video(msgspec.Struct):
    annotations: list[_Segment] = []


class _File(msgspec.Struct):
    """Videos are decoded one by one, so that an error can name its video."""

    database: dict[str, msgspec.Raw] | None = None
    results: dict[str, msgspec.Raw] | None = None


def is_activitynet(start: str) -> bool:
    """From the start of a JSON text. Videos without annotations may come first."""
    return _VIDEOS.search(start) is not None and any(key in start for key in ('"segment"', '"subset"'))


def read_activitynet(path: Path, is_truth: bool) -> Annotations:
    """Videos stand for images, and `boxes` are `[n, 2]`: the start and the end."""
    with steps_of_reading(path, 2) as step:
        text = read_text(path)
        step()
        content = _File() if re.match(r"\s*\[", text) else decode(path, text, _File)
        had_nan = "NaN" in text or "Infinity" in text
    videos = content.database if is_truth else content.results
    if videos is None and is_truth:
        refuse(path, "has no 'database' of videos, which ActivityNet's ground truth needs. It comes first")
    if videos is None:
        refuse(path, "has no 'results' for each video, which ActivityNet's ground truth needs as predictions")

    def place(name: str, *_: object) -> str:
        return f"{path}, video {name!r}"

    def read_each(expected: Any) -> list[Any]:
        return [
            decode(path, str(raw, "utf-8"), expected, partial(place, name), had_nan) for name, raw in videos.items()
        ]

    images = list(map(ImageInfo, videos))
    if is_truth:
        lists = [video.annotations for video in read_each(_Video)]
        for info, entry in zip(images, read_each(dict[str, Any]), strict=True):
            info.entry = entry
    else:
        lists = read_each(list[_Detection])
    records, names = list(chain.from_iterable(lists)), list(videos)
    video = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64))

    def locate(index: int) -> str:
        return f"{place(names[video[index]])}, segment {index - np.searchsorted(video, video[index]) + 1}"

    label, classes = numbered(list(map(str, map(attrgetter("label"), records))))
    ends = np.fromiter(chain.from_iterable(map(attrgetter("segment"), records)), np.float64, 2 * len(records))
    side = Annotations(path, images, video, label, {}, ends.reshape(-1, 2), locate)
    number_classes(side, list(classes.values()))
    side.protocol = "activitynet"
    if not is_truth:
        side.columns["scores"] = np.fromiter(map(attrgetter("score"), records), np.float64, len(records))
    return side


def keep_subset(ground_truth: Annotations, side: Annotations, split: str | None) -> None:
    """Leave only the videos of the `split`, or by default of the one subset that the predictions are for.

    No name is a safe default: ActivityNet is scored on "validation", which is what THUMOS trains on.
    """
    subset_of = {video.name: str((video.entry or {}).get("subset") or "") for video in ground_truth.images}
    subsets = sorted(set(subset_of.values()))
    predicted = Counter(subset_of[video.name] for video in side.images if video.name in subset_of)
    if split is not None:
        chosen = [name for name in subsets if name == split]
        chosen = chosen or [name for name in subsets if name.casefold() in spellings_of_split(split.casefold())]
        if len(chosen) != 1:
            refuse(ground_truth.path, f"has no subset {split!r}; its subsets are {subsets}")
        if predicted and chosen[0] not in predicted:
            refuse(side.path, f"has no video of the subset {chosen[0]!r}, but of {sorted(predicted)}; see --split")
    else:
        chosen = sorted(predicted) or subsets
        if len(chosen) > 1 and (predicted or not side.images):
            refuse(ground_truth.path, f"the predictions do not tell which of the subsets {chosen} to use; give --split")

    is_kept = np.array([subset in chosen for subset in subset_of.values()], dtype=bool)
    ground_truth.keep(is_kept[ground_truth.image])
    if not len(ground_truth.image):
        refuse(ground_truth.path, f"has no annotations in the subset {next(iter(chosen), '')!r}")
    ground_truth.image = (np.cumsum(is_kept) - 1)[ground_truth.image]
    ground_truth.images = [video for video, is_own in zip(ground_truth.images, is_kept, strict=True) if is_own]
    start, end = ground_truth.boxes.T
    ground_truth.refuse(~np.isfinite(ground_truth.boxes).all(1) | (end < start), "must be a start and a later end")


def warn_of_other_videos(side: Annotations, videos: list[ImageInfo]) -> None:
    """Of the `videos` to evaluate, which the side's `image` indexes, those that the ground truth does not list."""
    others = [videos[index].name for index in np.unique(side.image[side.image >= 0]) if videos[index].entry is None]
    if others:
        warnings.warn(
            f"{len(others):,} video(s) of {side.path}, such as {others[0]!r}, are not in the ground truth's subset. "
            "Their segments are false positives, as in ActivityNet's evaluator. To leave them out, give an image list.",
            stacklevel=2,
        )
