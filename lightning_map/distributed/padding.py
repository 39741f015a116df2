"""Find a sampler's padding from the images alone.

Samplers deal *blocks* of images to the ranks in turn: single images for `DistributedSampler`, batches for Accelerate
and the Hugging Face Trainer, or one block to each rank. They fill the last round by starting over from the first image.
So one pair of *twins*, which are evidently the same image, says where the padding starts, and all that follows in that
round must then repeat as well. Every size of block is tried.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from lightning_map.distributed.seen import CLOSER, NEAR, SAME, SeenImages, interleaved

# Twins are sought for this many images at each end, of which some may be too blank to tell.
_ANCHORS = 32


class _Deal(NamedTuple):
    """One account of how the images were dealt. The greatest is the best."""

    twins_explained: int
    #: Minus the number of supposed copies whose predictions belie it.
    credibility: int
    is_one_loader: bool
    real_count: int


def without_padding(seen: SeenImages, ranks: list[np.ndarray]) -> np.ndarray:
    """The real images of the `ranks`, in the order that they were dealt."""
    dealt, count = interleaved(ranks), len(ranks[0])
    if any(len(images) != count for images in ranks):
        return dealt
    # Where all ground truth is the same, as from a still camera, only predictions can tell.
    is_telling = count > 0 and (seen.is_varied(dealt) or (count == 1 and bool(seen.predictions.any())))
    twins_of = cache(partial(_twins, seen, dealt, is_telling=is_telling))
    anchors = [image for image in (*dealt[:_ANCHORS].tolist(), *dealt[-_ANCHORS:].tolist()) if len(twins_of(image))]
    best, real = _Deal(0, 0, True, len(dealt)), dealt
    # A rank that is left alone holds what was gathered from all, in order.
    blocks = [size for size in range(1, count + 1) if count % size == 0] if anchors and len(ranks) > 1 else [count]
    for block in blocks if anchors else ():
        order = np.stack(ranks).reshape(len(ranks), -1, block).swapaxes(0, 1).ravel()
        deal, is_real = _explain(seen, order, len(ranks) * block, anchors, twins_of)
        if deal > best:
            best, real = deal, order[is_real]
    return real


def _twins(seen: SeenImages, images: np.ndarray, anchor: int, is_telling: bool) -> np.ndarray:
    """The other images that could be copies of the `anchor`, or its original, and that nothing else explains."""
    same: np.ndarray = images[(seen.ground_truth[images] == seen.ground_truth[anchor]) & (images != anchor)]
    distance = np.maximum(seen.distance(same, anchor), SAME / CLOSER)
    if seen.predictions[anchor].any():
        order = np.argsort(distance)
        nearer, further = distance[order][:-1], distance[order][1:]
        for gap in np.flatnonzero((nearer <= NEAR) & (CLOSER * nearer < further))[:1]:
            return same[order[: gap + 1]]
    # No image stands out, so all with this ground truth must be twins. That proves little of an empty one.
    has_objects, agree = seen.ground_truth[anchor] != 0, seen.predictions[anchor].any() and (distance <= NEAR).all()
    return same if is_telling and (has_objects or agree) else same[:0]


def _explain(
    seen: SeenImages, order: np.ndarray, round_size: int, anchors: list[int], twins_of: Callable[[int], np.ndarray]
) -> tuple[_Deal, np.ndarray]:
    """How well padding explains the twins if images were dealt in this `order`, and which of them are then real."""
    position = np.empty(len(seen.rank), dtype=np.int64)
    position[order] = np.arange(len(order))
    is_real = np.ones(len(order), dtype=bool)
    # Each of several loaders pads its own last round. One is believed if it is the last, or follows a known one.
    starts, queue, explained, doubts = {0}, list(anchors), set(), {}
    for anchor in queue:
        places = np.sort(position[[anchor, *twins_of(anchor)]])
        loader = _loader(seen, order, round_size, places) if len(places) > 1 else None
        if loader is None or not (loader.start in starts or loader.end == len(order)):
            continue
        is_real[loader.padding : loader.end] = False
        explained.add(int(places[0]))
        doubts[loader.end] = loader.doubts
        if loader.end not in starts:
            queue += order[loader.end : loader.end + _ANCHORS].tolist()
        starts |= {loader.start, loader.end}
    return _Deal(len(explained), -sum(doubts.values()), starts <= {0, len(order)}, int(is_real.sum())), is_real


class _Loader(NamedTuple):
    """Where a loader's images start, where its padding starts and ends, and how much of that looks unlike copies."""

    start: int
    padding: int
    end: int
    doubts: int


def _loader(seen: SeenImages, order: np.ndarray, round_size: int, places: np.ndarray) -> _Loader | None:
    """The loader whose padding would put twins at the ascending `places` of the `order`, if the images bear it out."""
    first, period, last = int(places[0]), int(places[1] - places[0]), int(places[-1])
    start, end = first - first % round_size, last - last % round_size + round_size
    padding = start + period
    is_alone = start == 0 and end == len(order)
    if period == 1 and end == len(order) and len(places) == end - first:
        padding, is_alone, is_weak = first + 1, True, True  # some samplers repeat the last image instead
    else:
        is_weak = end - padding >= period  # half or more would be padding
    if not end - round_size < padding <= places[1] or ((places - first) % period).any():
        return None
    copies, originals = order[padding:end], order[padding - period : end - period]
    if (seen.ground_truth[copies] != seen.ground_truth[originals]).any() or (period < round_size and not is_alone):
        return None
    distance = seen.distance(copies, originals)
    # Equal ground truth proves nothing where many images have it, so there the predictions must agree as the twins' do.
    is_unlike = distance > max(SAME, CLOSER * seen.distance(order[places[1:]], order[first]).max())
    doubts = int((is_unlike & (seen.sharing[copies] > len(places))).sum())
    if 2 * doubts > len(copies) or (is_weak and np.median(distance) > SAME):
        return None
    return _Loader(start, padding, end, doubts)
