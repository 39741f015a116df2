"""Every rank gets the result of one process, bit for bit."""

import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MetricCollection
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_map import MeanAveragePrecision
from lightning_map.distributed import exchange
from lightning_map.engine.assignment import Assignment
from lightning_map.protocols import PROTOCOLS
from tests.support.ranks import own_device, ranks, with_warnings  # noqa: F401
from tests.support.scenes import assert_identical, computed, filled, image, quietly, tied_scene, to_device
from tests.support.workloads import WORKLOADS, generate

# ruff: noqa: F811
WORLDS = [1, 2, 3, 4]
IMAGES = 11


def scene(ids=None, images=IMAGES, seed=0):
    """`(prediction, target)` for each image."""
    preds, target = tied_scene(seed, images)
    if ids is not None:
        target = [truth | {"image_id": number} for truth, number in zip(target, ids)]
    return list(zip(preds, target))


def named_scene(images=IMAGES):
    """Ids that are in no order, so that ties show whether they were used."""
    return scene([(7 * index + 3) % 23 * 1000 for index in range(images)], images)


def sides(pairs):
    return [pred for pred, _ in pairs], [truth for _, truth in pairs]


def strided(pairs, world):
    return [pairs[rank::world] for rank in range(world)]


def blocks(pairs, world):
    return [pairs[rank * len(pairs) // world : (rank + 1) * len(pairs) // world] for rank in range(world)]


def padded(pairs, world, shuffle=False):
    samplers = [torch.utils.data.DistributedSampler(pairs, world, rank, shuffle) for rank in range(world)]
    return [[pairs[index] for index in sampler] for sampler in samplers]


def own_metric(shards, device=None, **arguments):
    return filled(*sides(shards[dist.get_rank() if dist.is_initialized() else 0]), device or own_device(), **arguments)


def outcome(shards, **arguments):
    metric = own_metric(shards, class_metrics=True, **arguments)
    result, warned = with_warnings(metric.compute)
    report, diagnosis = quietly(metric.report), quietly(metric.diagnose)
    plain = {
        "report": report.to_dict(),
        "ids": report.image_ids.tolist(),
        "diagnosis": diagnosis.to_dict(),
        "images": diagnosis.worst_images(None),
    }
    return result, plain, warned


def assert_as_one_process(ranks, shards, pairs, **arguments):
    """Returns the warnings."""
    expected, expected_plain, expected_warnings = outcome([pairs], device=ranks.device, **arguments)
    results = ranks.run(len(shards), outcome, shards, **arguments)
    for result, plain, _ in results:
        assert_identical(result, expected)
        assert plain == expected_plain
    assert len(results[0][2]) == len(expected_warnings), results[0][2]
    return results[0][2]


def uneven(pairs, world):
    return [[pair] for pair in pairs[: world - 1]] + [pairs[world - 1 :]]


def first_rank_idle(pairs, world):
    return [[], *blocks(pairs, world - 1)] if world > 1 else [pairs]


def shuffled_and_padded(pairs, world):
    return padded(pairs, world, shuffle=True)


@pytest.mark.parametrize("world", WORLDS, scope="class")
class TestAnyNumberOfRanks:
    @pytest.mark.parametrize("deal", [strided, blocks, uneven, first_rank_idle, padded, shuffled_and_padded])
    def test_images_with_ids_in_any_shards(self, ranks, world, deal):
        assert not assert_as_one_process(ranks, deal(named_scene(), world), named_scene())

    def test_without_ids_ties_resolve_as_the_sampler_dealt(self, ranks, world):
        assert not assert_as_one_process(ranks, strided(scene(), world), scene())

    def test_without_ids_or_ties_blocks_do_too(self, ranks, world):
        generator = torch.Generator().manual_seed(0)
        pairs = [(p | {"scores": torch.rand(len(p["scores"]), generator=generator)}, t) for p, t in scene()]
        for result, _, _ in ranks.run(world, outcome, blocks(pairs, world)):
            assert_identical(result, outcome([pairs])[0])

    @pytest.mark.parametrize("deal", [strided, padded])
    @pytest.mark.parametrize("images", [1, 2])
    def test_fewer_images_than_ranks(self, ranks, world, deal, images):
        assert not assert_as_one_process(ranks, deal(named_scene(images), world), named_scene(images))

    def test_no_rank_was_updated(self, ranks, world):
        assert_as_one_process(ranks, [[]] * world, [], extended_summary=True)

    def test_a_rank_with_only_empty_images(self, ranks, world):
        pairs = named_scene()
        for index in range(0, IMAGES, max(world, 2)):
            pairs[index] = (image([], scores=[]), {"image_id": pairs[index][1]["image_id"]})
        assert_as_one_process(ranks, strided(pairs, world), pairs)

    def test_classes_that_one_rank_sees(self, ranks, world):
        shifts = [0, -5, 300, 1 << 40]
        pairs = [
            tuple(side | {"labels": side["labels"] + shifts[index % world]} for side in pair)
            for index, pair in enumerate(scene())
        ]
        assert_as_one_process(ranks, strided(pairs, world), pairs)

    def test_each_rank_has_its_own_dtypes(self, ranks, world):
        types = [
            {"boxes": torch.float16, "scores": torch.bfloat16, "labels": torch.int32},
            {"boxes": torch.int64, "scores": torch.float64, "labels": torch.uint8},
            {"boxes": torch.float64, "scores": torch.float16, "labels": torch.int16},
            {},
        ]
        pairs = [
            tuple({key: value.to(types[index % world].get(key)) for key, value in side.items()} for side in pair)
            for index, pair in enumerate(scene())
        ]
        assert_as_one_process(ranks, strided(pairs, world), pairs)

    @pytest.mark.parametrize(
        "ids",
        [lambda place: place % 2, lambda place: 7, lambda place: place],
        ids=["per-batch", "constant", "per-rank"],
    )
    def test_ids_that_repeat_drop_nothing(self, ranks, world, ids):
        pairs = scene([ids(index // world) for index in range(IMAGES)])
        warned = assert_as_one_process(ranks, strided(pairs, world), pairs)
        assert all("does not identify" in message for message in warned)


def test_the_order_of_images_matters_in_the_scenes():
    assert not torch.equal(computed(*sides(scene()))["map"], computed(*sides(named_scene()))["map"])


def test_a_last_image_with_a_repeated_id_but_other_truths_is_kept(ranks):
    pairs = scene([0, 1, 2, 0], images=4)
    (warning,) = assert_as_one_process(ranks, strided(pairs, 2), pairs)
    assert "does not identify" in warning


def test_ids_on_one_rank_only_drop_nothing(ranks):
    pairs = [named if index % 2 else plain for index, (named, plain) in enumerate(zip(named_scene(), scene()))]
    assert len(assert_as_one_process(ranks, strided(pairs, 2), pairs)) == 1


def test_the_earliest_copy_counts_and_a_later_one_leaves_no_trace(ranks):
    shards = padded(named_scene(), 2)
    shards[1][-1] = (image([[0, 0, 9, 9]], labels=[-1], scores=[1.0]), shards[1][-1][1])
    assert_as_one_process(ranks, shards, named_scene())


def with_masks(side):
    x1, y1, x2, y2 = (side["boxes"] / 4).T[..., None, None]
    x, y = torch.arange(37), torch.arange(37)[:, None]
    return side | {"masks": (x >= x1) & (x < x2) & (y >= y1) & (y < y2) & (x + y > x1 + y1)}


def with_keypoints(side):
    points = torch.lerp(side["boxes"][:, None, :2], side["boxes"][:, None, 2:], torch.linspace(0, 1, 17)[:, None])
    return side | {"keypoints": torch.cat([points, torch.full_like(points[..., :1], 2)], 2)}


def rotated(side):
    return side | {"boxes": torch.cat([side["boxes"], 20.0 * side["labels"][:, None]], 1)}


def annotated(side):
    more = {"neg_category_ids": [1], "not_exhaustive_category_ids": [2], "difficult": side["boxes"][:, 0] > 16}
    return side if "scores" in side else side | more


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        # Those for other shapes meet their ranks in `test_every_feature`.
        *(({"protocol": name}, annotated) for name, rules in PROTOCOLS.items() if "xyxy" in (rules.shapes or ["xyxy"])),
        ({"average": "micro"}, dict),
        ({"extended_summary": True}, dict),
        ({"extended_summary": True, "average": "micro"}, dict),
        ({"iou_thresholds": [step / 20 for step in range(20)], "max_detection_thresholds": [1, 2]}, dict),
        ({"iou_type": "segm"}, with_masks),
        ({"iou_type": ("bbox", "segm"), "extended_summary": True}, with_masks),
        ({"iou_type": "keypoints"}, with_keypoints),
        ({"box_format": "cxcywhr"}, rotated),
        ({"box_format": "cxcywhr", "protocol": "ultralytics"}, rotated),
        ({"compute_on_cpu": True}, dict),
    ],
    ids=lambda value: getattr(value, "__name__", None) or " ".join(f"{k}={v}"[:24] for k, v in value.items()),
)
def test_every_kind_of_evaluation_with_padding_and_an_idle_rank(ranks, arguments, change):
    pairs = [tuple(map(change, pair)) for pair in named_scene()]
    assert_as_one_process(ranks, [[], *padded(pairs, 3)], pairs, **arguments)
    assert outcome([pairs], **arguments)[0]["bbox_map" if len(arguments.get("iou_type", "")) == 2 else "map"] > 0


def test_warnings_count_over_all_ranks(ranks):
    pairs = [(image([[0, 0, 9, 9]], scores=[float("nan")]), image([[0, 0, 9, 9]]))] * 3
    (warning,) = assert_as_one_process(ranks, strided(pairs, 3), pairs)
    assert warning.startswith("3 detection(s)")


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)
    return None


def after_bad_truths(method):
    shards = strided(scene(), 3)
    metric = own_metric(shards)
    if dist.get_rank() == 1:
        metric.update([image([], scores=[])], [image([[0, 0, float("nan"), 9]])])
    errors = [error_of(getattr(metric, method)) for _ in range(2)]
    metric.reset()
    metric.update(*sides(shards[dist.get_rank()]))
    return errors, metric.compute()


@pytest.mark.parametrize("method", ["compute", "report", "diagnose", "sync"])
def test_bad_truths_on_one_rank_raise_on_all(ranks, method):
    results = ranks.run(3, after_bad_truths, method)
    ((kind, message),) = {error for errors, _ in results for error in errors}
    assert kind is ValueError
    assert message.startswith("On rank 1: In image 4")
    for _, result in results:
        assert_identical(result, computed(*sides(scene())))


def out_of_memory_on_rank_2():
    metric = own_metric(strided(scene(), 3))
    if dist.get_rank() != 2:
        return error_of(metric.compute)
    with mock.patch("lightning_map.engine.pipeline.Assignment", side_effect=MemoryError("full")):
        return error_of(metric.compute)


def test_any_failure_on_one_rank_raises_on_all(ranks):
    assert ranks.run(3, out_of_memory_on_rank_2) == [(RuntimeError, "On rank 2: MemoryError: full")] * 3


def out_of_step(arguments, method, keywords):
    shards = strided(scene(), 3)
    odd = dist.get_rank() == 1
    metric = own_metric(shards, **arguments if odd else {})
    call = getattr(metric, method) if odd else metric.diagnose if keywords else metric.compute
    return error_of(call, **keywords if odd else {}), own_metric(shards).compute()


@pytest.mark.parametrize(
    ("arguments", "method", "keywords"),
    [
        ({}, "diagnose", {}),
        ({}, "diagnose", {"confidence": 0.5}),
        ({"protocol": "voc12"}, "compute", {}),
        ({"keypoint_sigmas": [0.5]}, "compute", {}),
    ],
)
def test_ranks_out_of_step_all_raise(ranks, arguments, method, keywords):
    for (kind, message), result in ranks.run(3, out_of_step, arguments, method, keywords):
        assert kind is RuntimeError
        assert "out of step" in message
        assert_identical(result, computed(*sides(scene())))


def collectives(call):
    """The names of the collectives that `call` makes, as the dispatcher sees them, and the bytes that it sends."""
    names, sent = [], []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                names.append(func.__name__)
                sent.extend(tensor.nbytes for tensor in (args[1] if "allgather" in func.__name__ else ()))
            return func(*args, **kwargs or {})

    with Count():
        quietly(call)
    return names, sum(sent)


def traffic(workload, all_hits, images):
    """`(collectives, bytes sent, detections)` of this rank's `compute`."""
    preds, target = generate(replace(WORKLOADS[workload], images=images))
    target = [truth | {"image_id": 2 * 116 * index + dist.get_rank()} for index, truth in enumerate(target)]
    if all_hits:
        preds = [truth | {"scores": torch.rand(len(truth["labels"]))} for truth in target]
    names, sent = collectives(filled(preds, target, own_device(), batch=16).compute)
    return len(names), sent, sum(len(pred["labels"]) for pred in preds)


@pytest.mark.parametrize(("workload", "all_hits"), [("coco", False), ("sparse", False), ("sparse", True)])
def test_few_collectives_and_bytes(ranks, workload, all_hits):
    counts, sent, detections = zip(*ranks.run(2, traffic, workload, all_hits, 300))
    assert set(counts) == {2}
    assert 4 < sum(sent) / sum(detections) <= 24


def matched_images():
    with mock.patch("lightning_map.engine.pipeline.Assignment", wraps=Assignment) as spy:
        own_metric(strided(scene(), 2)).compute()
    return [call.args[0].instances.image_count for call in spy.call_args_list]


def test_each_rank_matches_only_its_own_images(ranks):
    assert ranks.run(2, matched_images) == [[6], [5]]


def read_results():
    metric = own_metric(strided(scene(), 2))
    report, diagnosis = metric.report(), metric.diagnose()
    return collectives(lambda: (str(report), report.to_dict(), str(diagnosis), diagnosis.to_dict()))[0]


def test_results_never_communicate(ranks):
    assert ranks.run(2, read_results) == [[], []]


def in_strict_modes():
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode(), torch.autocast(own_device().type, torch.bfloat16):
            return own_metric(padded(named_scene(), 2)).compute()
    finally:
        torch.use_deterministic_algorithms(False)


def test_inference_mode_autocast_and_determinism(ranks):
    for result in ranks.run(2, in_strict_modes):
        assert_identical(result, computed(*sides(named_scene())))


def with_own_gather():
    groups = []

    def gather(tensor, group=None):
        groups.append(group)
        return gather_all_tensors(tensor, group)

    return own_metric(strided(scene(), 2), dist_sync_fn=gather).compute(), groups


def test_dist_sync_fn(ranks):
    for result, groups in ranks.run(2, with_own_gather):
        assert_identical(result, computed(*sides(scene())))
        assert groups == [None]


def unsynced():
    metric = own_metric(strided(scene(), 2), sync_on_compute=False)
    return metric.compute(), collectives(lambda: (metric.compute(), metric.report(), metric.diagnose()))[0]


def test_sync_on_compute_false(ranks):
    for shard, (result, names) in zip(strided(scene(), 2), ranks.run(2, unsynced)):
        assert_identical(result, computed(*sides(shard)))
        assert not names


def stepwise(dist_sync_on_step, bad=None):
    metric = MeanAveragePrecision(dist_sync_on_step=dist_sync_on_step).to(own_device())
    preds, target = (to_device(side, own_device()) for side in sides(strided(scene(), 2)[dist.get_rank()]))
    metric(preds[:2], target[:2])
    error = bad and error_of(metric, preds[:1], [bad] if dist.get_rank() else target[:1])
    return metric(preds[2:], target[2:]), metric.compute(), error


@pytest.mark.parametrize("dist_sync_on_step", [False, True])
def test_forward(ranks, dist_sync_on_step):
    for shard, (step, total, _) in zip(strided(scene(), 2), ranks.run(2, stepwise, dist_sync_on_step)):
        assert_identical(step, computed(*sides(scene()[4:] if dist_sync_on_step else shard[2:])))
        assert_identical(total, computed(*sides(scene())))


@pytest.mark.parametrize("bad", [{"labels": torch.tensor([1])}, image([[9, 9, 0, 0]])], ids=["update", "compute"])
def test_a_bad_batch_in_a_synced_step_raises_on_all_and_none_keeps_it(ranks, bad):
    for _, total, (kind, message) in ranks.run(2, stepwise, True, bad):
        assert kind is ValueError
        assert message.startswith("On rank 1: ")
        assert_identical(total, computed(*sides(scene())))


def sync_and_unsync():
    metric = own_metric(strided(scene(), 2), sync_on_compute=False)
    metric.sync()
    synced, names = metric.compute(), collectives(lambda: (metric.compute(), metric.report()))[0]
    refused = [
        error_of(metric.sync),
        error_of(metric.update, [], []),
        error_of(metric, [], []),
        error_of(metric.merge_state, MeanAveragePrecision()),
    ]
    metric.unsync()
    refused.append(error_of(metric.unsync))
    with metric.sync_context():
        within = metric.compute()
    return synced, within, metric.compute(), names, [error and error[0] for error in refused]


def test_sync_and_unsync(ranks):
    for shard, (synced, within, local, names, refused) in zip(strided(scene(), 2), ranks.run(2, sync_and_unsync)):
        assert_identical(synced, computed(*sides(scene())))
        assert_identical(within, synced)
        assert_identical(local, computed(*sides(shard)))
        assert not names
        assert refused == [TorchMetricsUserError] * 5


def cached_on_one_rank():
    metric = own_metric([scene()[:1], []], compute_with_cache=True)
    metric.compute()
    if dist.get_rank() == 0:
        metric.update(*sides(scene()[1:]))
    return metric.compute()


def test_a_cache_leaves_no_rank_waiting(ranks):
    for result in ranks.run(2, cached_on_one_rank):
        assert_identical(result, computed(*sides(scene())))


def collected():
    members = MetricCollection({name: MeanAveragePrecision(protocol=name) for name in ("coco", "voc07")})
    if dist.get_rank():
        members.update(*sides(scene()[:5]))
        members.update(*sides(scene()[5:]))
    return members.compute()


def test_a_collection_with_an_idle_rank(ranks):
    for result in ranks.run(2, collected):
        for name in ("coco", "voc07"):
            assert result[f"{name}_map"] == computed(*sides(scene()), protocol=name)["map"]


def stored_share(updates=True):
    metric = own_metric(strided(scene(), 2) if updates else [[], []])
    metric.persistent(True)
    return metric.state_dict()


def resumed(states, **arguments):
    metric = MeanAveragePrecision(**arguments)
    metric.load_state_dict(states[dist.get_rank() if dist.is_initialized() else 0])
    return error_of(metric.compute) or metric.compute()


def test_a_state_from_several_ranks_is_scored_only_when_it_is_whole(ranks):
    states = ranks.run(2, stored_share)
    for result in ranks.run(2, resumed, states):
        assert_identical(result, computed(*sides(scene())))
    for kind, message in [*ranks.run(2, resumed, states[:1] * 2), resumed(states)]:
        assert kind is ValueError
        assert "saved on 2 ranks, but only the images of rank(s) [0]" in message
    assert_identical(resumed(states, sync_on_compute=False), computed(*sides(scene()[::2])))

    merged, other = MeanAveragePrecision(), MeanAveragePrecision()
    merged.load_state_dict(states[0])
    other.load_state_dict(states[1])
    merged.merge_state(other)
    assert len(merged.report().image_ids) == IMAGES
    other.reset()
    assert other.compute()["map"] == resumed(ranks.run(2, stored_share, False))["map"] == -1


def cloned():
    return own_metric([scene(), []]).clone().compute()


def test_a_clone_is_whole_even_with_an_idle_rank(ranks):
    for result in ranks.run(2, cloned):
        assert_identical(result, computed(*sides(scene())))


def with_a_late_rank():
    metric, said = own_metric(strided(scene(), 2)), threading.Event()
    signal = dist.new_group(backend="gloo")
    messages = []

    def report(message):
        messages.append(message)
        dist.barrier(signal)
        said.set()

    if dist.get_rank() == 1:
        dist.barrier(signal)  # so it comes only once rank 0 has spoken
        metric.compute()
        return messages
    with mock.patch.object(exchange, "PATIENCE", 0.05), mock.patch.object(exchange._log, "warning", report):
        metric.compute()
    said.wait()
    return messages


def test_a_rank_that_waits_long_says_why(ranks):
    (message,), none = ranks.run(2, with_a_late_rank)
    assert message.startswith("Rank 0 has waited")
    assert "`compute()` called on rank 0 alone" in message
    assert not none


@pytest.mark.parametrize(
    ("config", "devices", "expected"),
    [
        ("cpu:gloo,cuda:nccl", ["cuda:1", "cuda:1"], "cpu"),
        ("cuda:nccl", ["cuda:3", "cpu"], "cuda:3"),
        ("cuda:nccl", ["cpu", "cuda:2"], "cuda:2"),
        ("cuda:nccl", ["cpu", "cpu"], "cuda"),
        ("xpu:xccl", ["xpu:1", "cpu"], "xpu:1"),
    ],
)
def test_messages_go_from_a_device_that_the_backend_serves(config, devices, expected):
    with mock.patch.multiple(dist, is_initialized=lambda: True, get_backend_config=lambda group: config):
        assert exchange.Exchange(list, None, tuple(map(torch.device, devices)))._wire_device() == torch.device(expected)


class WithExtras(MeanAveragePrecision):
    def __init__(self):
        super().__init__()
        self.add_state("seen", torch.tensor(0), "sum")

    def update(self, preds, target):
        super().update(preds, target)
        self.seen += len(preds)

    def compute(self):
        return super().compute() | {"seen": self.seen}


def with_own_states():
    metric = WithExtras().to(own_device())
    step = metric(*sides(strided(scene(), 2)[dist.get_rank()]))
    with metric.sync_context():
        synced = metric.compute()
    return [int(result["seen"]) for result in (step, metric.compute(), synced, vars(metric))], float(synced["map"])


def test_a_subclasss_own_states_are_synced(ranks):
    value = float(computed(*sides(scene()))["map"])
    assert ranks.run(2, with_own_states) == [([6, 11, 11, 6], value), ([5, 11, 11, 5], value)]


def in_pairs():
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    return own_metric(strided(scene(), 4), process_group=groups[dist.get_rank() % 2]).compute()


def test_process_group(ranks):
    for rank, result in enumerate(ranks.run(4, in_pairs)):
        assert_identical(result, computed(*sides(scene()[rank % 2 :: 2])))
