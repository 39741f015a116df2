"""Each image counts once, and no real image is dropped, whoever dealt them. The ranks are simulated here."""

from functools import cache

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_map import MeanAveragePrecision
from tests.support.ranks import as_ranks, with_warnings
from tests.support.scenes import filled

IDS = {"no ids": None, "integers": lambda index: 1000 - 7 * index, "strings": lambda index: f"{index % 7}/{index}.jpg"}


def photo(rng, objects):
    corner = rng.uniform(0, 400, (objects, 2))
    boxes = torch.tensor(np.hstack([corner, corner + rng.uniform(20, 150, (objects, 2))]))
    return {"boxes": boxes, "labels": torch.tensor(rng.integers(0, 3, objects))}


def detected(rng, truth, clutter=2):
    stray = photo(rng, clutter)
    boxes = torch.cat([truth["boxes"] + torch.tensor(rng.normal(0, 3, truth["boxes"].shape)), stray["boxes"]])
    labels = torch.cat([truth["labels"], stray["labels"]])
    return {"boxes": boxes, "labels": labels, "scores": torch.tensor(rng.uniform(0.1, 1, len(labels)))}


def data_set(kind, images, seed=0):
    """`(prediction, target)` for each image."""
    rng = np.random.default_rng(seed)
    if kind == "still camera":
        target = [photo(rng, 3)] * images
    elif kind == "video":  # labelled at every second frame
        target = [truth for truth in (photo(rng, 2) for _ in range(images)) for _ in range(2)][:images]
    else:
        blank = {"photos": 0, "backgrounds": 0.6, "only backgrounds": 1}[kind]
        target = [photo(rng, 0 if rng.random() < blank else rng.integers(1, 5)) for _ in range(images)]
    return [(detected(rng, truth), truth) for truth in target]


def named(pairs, name):
    return [(pred, truth | ({"image_id": name(index)} if name else {})) for index, (pred, truth) in enumerate(pairs)]


def by_sampler(images, world, shuffle=False):
    return [list(DistributedSampler(range(images), world, rank, shuffle)) for rank in range(world)]


def shuffled(images, world):
    return by_sampler(images, world, shuffle=True)


def by_accelerate(images, world, batch=4, split=False):
    batches = BatchSampler(range(images), batch, drop_last=False)
    return [
        [index for part in BatchSamplerShard(batches, world, rank, split) for index in part] for rank in range(world)
    ]


def by_split_batches(images, world):
    return by_accelerate(images, world, 3 * world, split=True)


def in_blocks(images, world):
    share = -(-images // world)
    return (np.arange(share * world) % images).reshape(world, share).tolist()


def all_alike(images, world):
    return [list(range(images))] * world


def in_parallel_pairs(images, world):
    return [share for share in by_sampler(images, world) for _ in range(2)]


def loaders(*sizes):
    def deal(images, world):
        ends = np.cumsum([*sizes, images - sum(sizes)]).tolist()
        parts = [
            [np.add(share, start).tolist() for share in by_sampler(end - start, world)]
            for start, end in zip([0, *ends], ends)
        ]
        return [[index for part in parts for index in part[rank]] for rank in range(world)]

    deal.__name__ = f"loaders_{len(sizes) + 1}"
    return deal


DEALS = [by_sampler, shuffled, by_accelerate, by_split_batches, in_blocks, all_alike, in_parallel_pairs]
DEALS += [loaders(17), loaders(24), loaders(13, 17)]


def dealt(pairs, shares, noise=1e-4):
    """Each rank's images. Every pass of the model gives slightly other predictions."""
    generator = torch.Generator().manual_seed(0)

    def again(pred):
        return pred | {
            key: pred[key] * (1 + noise * torch.randn(pred[key].shape, generator=generator))
            for key in ("boxes", "scores")
        }

    return [[(again(pairs[index][0]), pairs[index][1]) for index in share] for share in shares]


def outcome(shards, call=MeanAveragePrecision.report):
    metrics = [filled([pred for pred, _ in shard], [truth for _, truth in shard], batch=8) for shard in shards]
    return with_warnings(as_ranks, call, metrics) if len(shards) > 1 else with_warnings(call, metrics[0])


def assert_each_once(shards, pairs, expected=None):
    """Returns the warnings."""
    (report, warned), expected = outcome(shards), outcome([pairs])[0] if expected is None else expected
    assert len(report.image_ids) == len(pairs)
    assert report.instances.tolist() == expected.instances.tolist()
    assert report.scalars()["map"] == pytest.approx(expected.scalars()["map"], abs=0.01, nan_ok=True)
    return warned


@cache
def with_its_report(kind, images, seed, ids):
    pairs = named(data_set(kind, images, seed), IDS[ids])
    return pairs, outcome([pairs])[0]


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("kind", ["photos", "backgrounds", "only backgrounds", "still camera", "video"])
@pytest.mark.parametrize("deal", DEALS, ids=lambda deal: deal.__name__)
def test_copies_count_once(deal, kind, ids):
    for seed, (images, world) in enumerate([(49, 4), (47, 2), (48, 3)]):
        pairs, expected = with_its_report(kind, images, seed, ids)
        assert not assert_each_once(dealt(pairs, deal(images, world)), pairs, expected)


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("images", [2, 3, 5, 9])
@pytest.mark.parametrize("deal", [by_sampler, by_accelerate, all_alike], ids=lambda deal: deal.__name__)
def test_more_copies_than_images(deal, images, ids):
    pairs = named(data_set("photos", images), IDS[ids])
    assert_each_once(dealt(pairs, deal(images, 6)), pairs)


@pytest.mark.parametrize("ids", IDS)
def test_copies_whose_predictions_differ_widely(ids):
    pairs = named(data_set("photos", 21), IDS[ids])
    assert len(outcome(dealt(pairs, by_accelerate(21, 2), noise=0.2))[0].image_ids) == 21


def test_blank_copies_go_with_those_that_can_be_told():
    pairs = data_set("photos", 41)
    nothing = photo(np.random.default_rng(0), 0)
    for index in (0, 1, 4, 20):
        pairs[index] = (nothing | {"scores": torch.zeros(0)}, nothing)
    assert not assert_each_once(dealt(pairs, by_accelerate(41, 4)), pairs)


@pytest.mark.parametrize("kind", ["photos", "only backgrounds", "still camera", "video"])
@pytest.mark.parametrize(
    "name",
    [None, lambda place: 7, lambda place: place % 4, lambda place: place, lambda place: f"scene {place // 3}"],
    ids=["no ids", "constant", "per-batch", "per-rank", "tiles"],
)
@pytest.mark.parametrize("world", [1, 2, 4])
def test_no_real_image_is_dropped(world, name, kind):
    if kind == "video" and world == 2 and name and name(5) == 5:
        pytest.skip("ids and ground truth both say that the second rank repeats the first")
    pairs = data_set(kind, 24)
    for shards in ([pairs[rank::world] for rank in range(world)], np.array_split(np.array(pairs, object), world)):
        report, warned = outcome([named(shard, name) for shard in shards])
        assert len(report.image_ids) == 24
        assert all("does not identify" in message for message in warned)


@pytest.mark.parametrize("world", [2, 3, 4])
def test_a_file_that_is_in_the_data_set_twice_counts_twice(world):
    for first, second in [(4, 5), (6, 15), (9, 20), (0, 1)]:
        pairs = data_set("photos", 24)
        pairs[second] = pairs[first]
        assert len(outcome(dealt(pairs, by_sampler(24, world)))[0].image_ids) == 24


def test_padding_that_cannot_be_told_gets_a_warning():
    pairs = data_set("photos", 7)
    (warning,) = outcome(dealt(pairs, [[0, 2, 4, 6, 5], [1, 3, 0]]))[1]
    assert "Add a unique `image_id`" in warning


@pytest.mark.parametrize("world", [1, 2])
def test_a_missing_reset_is_named(world):
    pairs, shares = named(data_set("photos", 12), IDS["strings"]), [share * 2 for share in by_sampler(12, world)]
    (warning,) = assert_each_once(dealt(pairs, shares), pairs)
    assert "count once. Was `reset()` called" in warning
    report, (*_, warning) = outcome(dealt(pairs, shares, noise=0.2))
    assert len(report.image_ids) == 24
    assert "count each time. Was `reset()` called" in warning


def test_string_ids_appear_in_results():
    names = ["b.jpg", 3, "a.jpg", "고양이.png", 10]
    pairs = named(data_set("photos", 5), names.__getitem__)
    shards, expected = dealt(pairs, by_sampler(5, 3)), [3, 10, "a.jpg", "b.jpg", "고양이.png"]
    assert outcome(shards)[0].image_ids.tolist() == expected
    diagnosis = outcome(shards, MeanAveragePrecision.diagnose)[0]
    assert diagnosis.image_ids.tolist() == expected
    assert diagnosis.worst_images(None) == outcome([pairs], MeanAveragePrecision.diagnose)[0].worst_images(None)
    assert {row["image_id"] for row in diagnosis.to_dict()["worst_images"]} == set(names)
