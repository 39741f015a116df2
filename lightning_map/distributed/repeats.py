"""Decide which images count, and in what order, when several ranks have seen them.

A sampler pads short ranks with copies, which must count once; but no real image may be lost to a guess. So an image is
dropped only on evidence: unambiguous ids, or a replay of the sampler, and in both cases identical truths.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_map.geometry import Geometry
from lightning_map.inputs.instances import Instances
from lightning_map.ops import indices_of, offsets, rows_at, run_starts, sort_keys, unpermute

_ODD_MULTIPLIER = -0x61C8864680B583EB  # 2**64 over the golden ratio


@dataclass(frozen=True)
class Replay:
    """What a rank's samplers say that it was dealt."""

    #: `[n]`: a number for each image that names its loader and its index in the data set.
    samples: Tensor
    #: `[n]`: which of them pad the rank. For a sampler of an unknown kind, those that might: each loader's last.
    padding: Tensor
    is_guess: bool = False

    @classmethod
    def none(cls) -> "Replay":
        return cls(torch.empty(0, dtype=torch.int64, device="cpu"), torch.empty(0, dtype=torch.bool, device="cpu"))


@dataclass(frozen=True)
class SeenImages:
    """One rank's images. `ids` is shorter than `count` unless every image has one."""

    count: int
    ids: Tensor
    fingerprints: Tensor
    replay: Replay


@dataclass(frozen=True)
class ImageOrder:
    #: For each rank, the int32 position of each of its images in the evaluation, or -1 for a copy.
    slots: list[Tensor]
    #: `[images]`: the id at each position, or the position itself where ids do not identify images.
    ids: Tensor
    #: Whether there is one rank, whose images are in order already.
    is_unchanged: bool


def fingerprints(instances: Instances, geometry: Geometry) -> Tensor:
    """`[images]`: a 32-bit hash of each image's truths."""
    digest = instances.ground_truth.label + 1
    for values in (*geometry.gt_extents.double().unbind(1), geometry.gt_areas):
        digest = (digest ^ (values + 0.0).view(torch.int64)) * _ODD_MULTIPLIER
        digest ^= digest >> 29
    return digest.new_zeros(instances.image_count).index_add_(0, instances.ground_truth.image, digest) & 0xFFFFFFFF


def order_images(ranks: list[SeenImages], findings: Counter[str]) -> ImageOrder:
    """Put all ranks' images in one order, without the copies. Adds to `findings` where it cannot tell."""
    device = ranks[0].ids.device
    counts = [rank.count for rank in ranks]
    if len(ranks) == 1 and not ranks[0].ids.numel():
        positions = torch.arange(counts[0], device=device)
        return ImageOrder([positions.int()], positions, is_unchanged=True)
    # With the ranks interleaved, images are in the order that `DistributedSampler` dealt them.
    order = sort_keys(torch.cat([torch.arange(count, dtype=torch.int32, device=device) for count in counts]))[1]
    prints = torch.cat([rank.fingerprints for rank in ranks])
    ids = torch.cat([rank.ids for rank in ranks])

    all_have_ids = ids.shape[0] == sum(counts)
    kept = _by_id(ranks, ids, prints, order) if all_have_ids else None
    if kept is None:
        order = _by_replay(ranks, prints, order, findings)
        # The ids may have repeated only because several loaders each padded their share.
        kept = _by_id(ranks, ids, prints, order) if all_have_ids and order.shape[0] < sum(counts) else None
    if kept is None:
        findings["ambiguous_ids"] += ids.shape[0] > 0
        kept, ids = order, torch.arange(order.shape[0], device=device)
    else:
        ids = rows_at(ids, kept)
    positions = torch.arange(kept.shape[0], dtype=torch.int32, device=device)
    slots = positions.new_full((sum(counts),), -1).scatter_(0, kept, positions)
    return ImageOrder(list(slots.split(counts)), ids, len(ranks) == 1 and torch.equal(slots, positions))


def _by_id(ranks: list[SeenImages], ids: Tensor, prints: Tensor, order: Tensor) -> Tensor | None:
    """The first copy of each id, by ascending id; `None` unless every repeat looks like a sampler's padding."""
    sorted_ids, by_id = sort_keys(rows_at(ids, order))
    by_id, first = rows_at(order, by_id), run_starts(sorted_ids)
    repeat = indices_of(~first)
    if repeat.numel():
        copy, original = rows_at(by_id, repeat), rows_at(by_id, repeat - 1)
        bounds = offsets(ids.new_tensor([rank.count for rank in ranks]))
        is_last = torch.isin(copy + 1, bounds)
        repeats_in_rank = any(_repeats(rank.ids).any() for rank in ranks)
        if repeats_in_rank or not (is_last & (rows_at(prints, copy) == rows_at(prints, original))).all():
            return None
    return rows_at(by_id, indices_of(first))


def _by_replay(ranks: list[SeenImages], prints: Tensor, order: Tensor, findings: Counter[str]) -> Tensor:
    """`order` without the padding whose original was evaluated too."""
    replays = [rank.replay for rank in ranks]
    samples = torch.cat([replay.samples for replay in replays])
    if not _repeats(samples).any():
        return order
    padding = torch.cat([replay.padding for replay in replays])
    suspect = _copies(samples, padding)
    lengths = [replay.samples.shape[0] for replay in replays]
    trusted = lengths == [rank.count for rank in ranks]
    if any(replay.is_guess for replay in replays):
        if len({tuple(replay.samples[:1].tolist()) for replay in replays}) == 1:
            return order  # the ranks do not share out one data set
        trusted = trusted and len(set(lengths)) == 1 and not _repeats(samples[~padding]).any()
    elif not suspect.any():
        return order
    if not trusted:
        findings["unknown_padding"] += 1
        return order
    is_copy = _copies(samples * _ODD_MULTIPLIER + prints, padding)
    findings["unknown_padding"] += bool((suspect & ~is_copy).any())
    return order[~rows_at(is_copy, order)]


def _copies(keys: Tensor, padding: Tensor) -> Tensor:
    """Where `padding` repeats the key of a real image, or of earlier padding."""
    real_first = sort_keys(padding.int())[1]
    return padding & unpermute(_repeats(rows_at(keys, real_first)), real_first)


def _repeats(keys: Tensor) -> Tensor:
    """Where a key has come before."""
    sorted_keys, order = sort_keys(keys)
    return unpermute(~run_starts(sorted_keys), order)
