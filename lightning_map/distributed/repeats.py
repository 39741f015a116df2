"""Decide which images count, and in what order.

Samplers repeat images to even out the ranks, and tensor parallelism gives several ranks the same data. Such copies must
count once. But a still camera gives real frames the same ground truth, and per-batch ids repeat too, and no real image
may be lost to a guess. So an image is dropped only on evidence: its id, the sampler's word, or its place and likeness.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from lightning_map.distributed.padding import without_padding
from lightning_map.distributed.seen import NEAR, SAME, SeenImages, interleaved, relative_distance

_RANKS_CHECKED = 16


class ImageOrder(NamedTuple):
    #: `[images]` each: the seen image at each position, and its id, or the position where ids do not identify images.
    kept: np.ndarray
    ids: np.ndarray


def order_images(seen: SeenImages, findings: Counter[str]) -> ImageOrder:
    """Put all ranks' images in one order, without the copies. Adds to `findings` what the user should know."""
    dealt = interleaved(seen.by_rank)
    all_have_ids = len(seen.ids) == len(dealt)
    if all_have_ids and (kept := _by_id(seen, dealt, findings)) is not None:
        return ImageOrder(kept, seen.ids[kept])
    real = _without_copies(seen, findings) if len(seen.counts) > 1 else dealt
    if all_have_ids and len(real) < len(dealt) and (kept := _by_id(seen, real, findings)) is not None:
        return ImageOrder(kept, seen.ids[kept])
    if len(seen.ids):
        is_rerun = all_have_ids and _ids_come_round_again(seen, real)
        findings["repeats_counted" if is_rerun else "ambiguous_ids"] = 1
    return ImageOrder(real, np.arange(len(real)))


def _by_id(seen: SeenImages, images: np.ndarray, findings: Counter[str]) -> np.ndarray | None:
    """The first of the `images` with each id, by ascending id; `None` if the ids do not identify them."""
    kept, copies, originals = _first_of_each(_sortable(seen.ids[images]), images)
    if not len(copies):
        return kept
    if (seen.ground_truth[copies] != seen.ground_truth[originals]).any():
        return None
    ranks = len(seen.counts)
    again, before = _repeats_within_ranks(seen, images)
    distance = seen.distance(again, before)
    # Accelerate fills a rank's last batch, perhaps with images that the same rank has seen.
    is_filler = (np.cumsum(seen.counts)[seen.rank[again]] - again <= len(copies)) & (ranks > 1)
    if len(copies) < max(ranks, len(kept) / 2):
        is_sure = (is_filler | (distance <= NEAR)).all()
    else:  # so many repeats may as well be a still camera's frames, numbered afresh on each rank or in each batch
        is_sure = (distance <= SAME).all() and (
            seen.is_varied(kept) or (not len(again) and seen.look_alike(copies, originals))
        )
    if not is_sure:
        return None
    is_rerun = ranks == 1 or 2 * len(again) >= len(images)  # padding is seldom half of what a rank has seen
    findings["repeats_dropped"] = len(again) * is_rerun
    return kept


def _without_copies(seen: SeenImages, findings: Counter[str]) -> np.ndarray:
    """The real images in the order that they were dealt, judged without ids."""
    real = _by_sampler(seen)
    if real is None:
        real = without_padding(seen, _distinct_ranks(seen))
        is_announced = any(seen.padding) and len(real) == len(seen.rank)
        findings["unknown_padding"] = int(is_announced or _ends_in_a_likely_copy(seen, real))
    return real


def _by_sampler(seen: SeenImages) -> np.ndarray | None:
    """Without the padding that the samplers announce, if each piece has its original, which is on a lower rank."""
    is_real = np.ones(len(seen.rank), dtype=bool)
    for images, spans in zip(seen.by_rank, seen.padding, strict=True):
        if spans is None:
            return None
        for start, end in spans:
            suspects = images[start:end]
            copies = suspects[np.isin(seen.ground_truth[suspects], seen.ground_truth[: images[0]])]
            if len(copies) != 1:
                return None
            is_real[copies] = False
    dealt = interleaved(seen.by_rank)
    return np.extract(is_real[dealt], dealt)


def _distinct_ranks(seen: SeenImages) -> list[np.ndarray]:
    """The images of each rank that does not hold the same data as a lower one."""
    distinct = []
    alike: defaultdict[bytes, list[int]] = defaultdict(list)
    totals = np.array([seen.predictions[images].sum(0) for images in seen.by_rank])
    for rank, images in enumerate(seen.by_rank):
        lower = alike[seen.ground_truth[images].tobytes()]
        if lower and len(images):
            nearest = lower[relative_distance(totals[lower], totals[rank]).argmin()]
            if seen.look_alike(images, seen.by_rank[nearest]):
                continue
        lower.append(rank)
        distinct.append(images)
    return distinct


def _ends_in_a_likely_copy(seen: SeenImages, real: np.ndarray) -> bool:
    """Whether some rank's last image is still counted, though another rank has what seems to be the same one."""
    lasts = np.intersect1d([images[-1] for images in seen.by_rank if len(images)], real).astype(np.int64)
    for last in lasts[-_RANKS_CHECKED:].tolist():
        same = real[(seen.ground_truth[real] == seen.ground_truth[last]) & (seen.rank[real] != seen.rank[last])]
        if seen.predictions[last].any() and (seen.distance(same, last) <= SAME).any():
            return True
    return False


def _ids_come_round_again(seen: SeenImages, images: np.ndarray) -> bool:
    """Whether ids repeat within ranks, always with the same ground truth, as they do after a missing `reset`."""
    again, before = _repeats_within_ranks(seen, images)
    is_same = len(again) > 0 and (seen.ground_truth[again] == seen.ground_truth[before]).all()
    return bool(is_same and seen.is_varied(images))


def _repeats_within_ranks(seen: SeenImages, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images whose id their own rank has seen before, and the first image with that id there."""
    numbers = np.unique(_sortable(seen.ids[images]), return_inverse=True)[1]
    return _first_of_each(numbers * len(seen.counts) + seen.rank[images], images)[1:]


def _first_of_each(keys: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first image with each key, by ascending key; the others; and the first with the key of each of those."""
    _, first, number = np.unique(keys, return_index=True, return_inverse=True)
    is_later = first[number] != np.arange(len(keys))
    return images[first], images[is_later], images[first[number[is_later]]]


def _sortable(ids: np.ndarray) -> np.ndarray:
    """Integers that sort as the ids do, with strings after numbers."""
    if ids.dtype != object:
        return ids
    distinct = sorted(set(ids), key=lambda value: (isinstance(value, str), value))
    number = {value: index for index, value in enumerate(distinct)}
    return np.fromiter(map(number.__getitem__, ids), np.int64, len(ids))
