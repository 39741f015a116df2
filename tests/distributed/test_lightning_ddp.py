"""`log_to` under Lightning's DDP: padding counts once, and no real image is dropped."""

import importlib
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, Sampler, WeightedRandomSampler

from tests.support.detectors import PACKAGES, detector, events, loader, related, samples, trainer
from tests.support.ranks import own_device, ranks, with_warnings  # noqa: F401
from tests.support.scenes import filled, image, quietly

# ruff: noqa: F811
DATA, OTHER = samples(7), samples(5, seed=1)
NAMED, NAMED_OTHER = samples(7, first_id=100), samples(5, seed=1, first_id=200)
# Without objects, no fingerprint tells these apart.
BLANK = [(image([[0, 0, 9, 9]], scores=[0.9]), image([]))] * 6
OWN_SAMPLER = {"use_distributed_sampler": False}


class Listed(Sampler):
    """A user's sampler, with one list of indices for each rank."""

    def __init__(self, *shares):
        self.shares = shares

    def __iter__(self):
        return iter(self.shares[dist.get_rank() % len(self.shares)])

    def __len__(self):
        return len(list(iter(self)))


class Batched(BatchSampler):
    """Lightning rebuilds this round a distributed sampler, and leaves a dummy in `loader.sampler`."""


class Grouped(BatchSampler):
    """Batches the even and the odd indices apart, as grouping by aspect ratio does."""

    def __iter__(self):
        groups = ([index for index in self.sampler if index % 2 == parity] for parity in (0, 1))
        return filter(None, groups)

    def __len__(self):
        return len(list(iter(self)))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[dist.get_rank() :: dist.get_world_size()])


def with_ids(ids):
    return [(pred, truth | {"image_id": number}) for (pred, truth), number in zip(DATA, ids)]


def skipping(data, index):
    return [(pred, truth | {"skipped": True} if at == index else truth) for at, (pred, truth) in enumerate(data)]


def pick(*indices):
    return [DATA[index] for index in indices]


def case(loaders, counted, warning=None, **arguments):
    return loaders, counted, warning, arguments


ASKS_FOR_IDS, BAD_IDS = "Add a unique `image_id`", "does not identify"
# On three ranks, seven images are dealt as [0, 3, 6], [1, 4, 0] and [2, 5, 1].
CASES = {
    "padding": case(lambda: loader(DATA), DATA),
    "padding with ids": case(lambda: loader(NAMED), NAMED),
    "no padding": case(lambda: loader(DATA[:6]), DATA[:6]),
    "one image": case(lambda: loader(DATA[:1]), DATA[:1]),
    "two images": case(lambda: loader(DATA[:2]), DATA[:2]),
    "images that look alike": case(lambda: loader([*BLANK, DATA[0]]), [*BLANK, DATA[0]]),
    "constant ids": case(lambda: loader(with_ids([1] * 7)), DATA, BAD_IDS),
    "per-batch ids": case(lambda: loader(with_ids([0, 0, 0, 1, 1, 1, 0])), DATA, BAD_IDS),
    "two loaders": case(lambda: [loader(DATA), loader(OTHER)], DATA + OTHER),
    "two loaders with ids": case(lambda: [loader(NAMED), loader(NAMED_OTHER)], NAMED + NAMED_OTHER),
    "one data set twice": case(lambda: [loader(DATA), loader(DATA)], DATA + DATA),
    "one data set twice with ids": case(lambda: [loader(NAMED), loader(NAMED)], NAMED, "`reset()`"),
    "limit before the padding": case(lambda: loader(DATA), DATA[:6], limit_val_batches=1),
    "limit at the padding": case(lambda: loader(DATA, batch_size=1), DATA, limit_val_batches=3),
    "loader drops last": case(lambda: loader(DATA, drop_last=True), DATA[:6]),
    "loader could drop last": case(lambda: loader(DATA, batch_size=3, drop_last=True), DATA),
    "sampler drops last": case(
        lambda: loader(DATA, sampler=DistributedSampler(DATA, shuffle=False, drop_last=True)), DATA[:6]
    ),
    "shuffled": case(lambda: loader(DATA, sampler=DistributedSampler(DATA)), pick(*DistributedSampler(DATA, 1, 0))),
    "wrapped sampler": case(lambda: loader(DATA, sampler=Listed([6, 2, 4, 1])), pick(6, 2, 4, 1)),
    "wrapped sampler that repeats": case(lambda: loader(DATA, sampler=Listed([3, 3, 1, 3])), pick(3, 3, 1, 3)),
    "batch sampler": case(lambda: loader(DATA, batch_sampler=Batched(Listed(range(7)), 2, False)), DATA),
    "reordering batch sampler": case(
        lambda: loader(DATA, batch_sampler=Grouped(DistributedSampler(DATA, shuffle=False), 3, False)),
        pick(0, 4, 2, 6, 5, 3, 1),
        **OWN_SAMPLER,
    ),
    "own uneven sampler": case(lambda: loader(DATA, sampler=Listed([0, 3, 5, 6], [1, 4], [2])), DATA, **OWN_SAMPLER),
    "own sampler that wraps round": case(
        lambda: loader(DATA, sampler=Listed([0, 3, 6], [1, 4, 0], [2, 5, 1])), DATA, **OWN_SAMPLER
    ),
    "own sampler that repeats the last": case(
        lambda: loader(DATA, sampler=Listed([0, 3, 6], [1, 4, 6], [2, 5, 6])), DATA, **OWN_SAMPLER
    ),
    "own sampler that pads one block": case(
        lambda: loader(DATA, sampler=Listed([0, 1, 2], [3, 4, 5], [6, 0, 1])),
        DATA,
        **OWN_SAMPLER,
    ),
    "a data set for each rank": case(lambda: loader(BLANK[:2]), BLANK, ASKS_FOR_IDS, **OWN_SAMPLER),
    "a skipped image": case(lambda: loader(skipping(DATA, 6)), pick(0, 1, 2, 3, 4, 5, 0, 1), ASKS_FOR_IDS),
    "a skipped image with ids": case(lambda: loader(skipping(NAMED, 3)), NAMED[:3] + NAMED[4:]),
    "iterable": case(lambda: loader(Stream()), DATA),
}


def ddp(package, **arguments):
    devices = [own_device()] * dist.get_world_size()  # each rank reads only its own
    strategies = importlib.import_module(package).strategies
    strategy = strategies.DDPStrategy(parallel_devices=devices, process_group_backend=dist.get_backend())
    return trainer(package, accelerator=own_device().type, strategy=strategy, **arguments)


def report_of(data, device="cpu"):
    return quietly(filled(*map(list, zip(*data)), device).report)


def assert_reports(ranks, results, *counted):
    for reports, *_ in results:
        assert reports == [report_of(data, ranks.device).to_dict() for data in counted]


def validated(package, name):
    loaders, _, _, arguments = CASES[name]
    model = detector(package)
    logged, warned = with_warnings(ddp(package, **arguments).validate, model, loaders(), verbose=False)
    (report,) = model.reports
    # Lightning's own advice against padded and shuffled validation.
    warned = [message for message in related(warned) if "devices=1" not in message and "shuffling" not in message]
    return [report.to_dict()], len(report.image_ids), logged[0]["val_map"], warned


@pytest.mark.parametrize(
    ("name", "package"),
    [(name, PACKAGES[0]) for name in CASES]
    + [(name, PACKAGES[1]) for name in ("padding", "two loaders", "wrapped sampler", "batch sampler")],
)
def test_samplers(ranks, package, name):
    _, counted, warning, _ = CASES[name]
    results = ranks.run(3, validated, package, name)
    assert [images for _, images, _, _ in results] == [len(counted)] * 3
    assert_reports(ranks, results, counted)
    assert {value for _, _, value, _ in results} == {
        torch.tensor(report_of(counted).scalars()["map"]).nan_to_num(-1).item()
    }
    warned = results[0][3]
    assert [warning in message for message in warned] == [True] if warning else not warned


def per_loader(package):
    model = detector(package, {"dataloader_idx": 0}, {"dataloader_idx": 1})
    ddp(package).test(model, [loader(DATA), loader(OTHER)], verbose=False)
    return ([report.to_dict() for report in model.reports],)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_metric_for_each_loader(ranks, package):
    assert_reports(ranks, ranks.run(3, per_loader, package), DATA, OTHER)


def trained(package, **arguments):
    model = detector(package, overrides={"in_training": True})
    run = ddp(package, limit_val_batches=0, **arguments)
    warned = with_warnings(run.fit, model, loader(DATA, shuffle=True), loader(DATA))[1]
    return [len(report.image_ids) for report in model.reports], related(warned)


@pytest.mark.parametrize(("arguments", "images"), [({}, [7, 7]), ({"max_steps": 3}, [7, 6])])
def test_shuffled_training_epochs(ranks, arguments, images):
    assert ranks.run(3, trained, PACKAGES[0], **arguments) == [(images, [])] * 3


def logged_in_the_training_hook():
    def on_train_epoch_end(self):
        self.reports.append(self.metrics[0].log_to(self, prefix="val_"))

    hooks = {"on_validation_epoch_end": lambda self: None, "on_train_epoch_end": on_train_epoch_end}
    model = detector(PACKAGES[0], overrides=hooks)
    quietly(ddp(PACKAGES[0], num_sanity_val_steps=0).fit, model, loader(OTHER), loader(DATA))
    return ([report.to_dict() for report in model.reports],)


def test_validation_data_logged_at_the_end_of_the_training_epoch(ranks):
    assert_reports(ranks, ranks.run(3, logged_in_the_training_hook), DATA, DATA)


def computed_in_the_hook():
    hooks = {"on_validation_epoch_end": lambda self: self.reports.append(self.metrics[0].report())}
    model = detector(PACKAGES[0], overrides=hooks)
    quietly(ddp(PACKAGES[0]).validate, model, loader(DATA), verbose=False)
    return ([report.to_dict() for report in model.reports],)


def test_padding_counts_once_without_log_to(ranks):
    assert_reports(ranks, ranks.run(3, computed_in_the_hook), DATA)


class Drawn(Listed):
    def __iter__(self):
        return iter([random.randrange(7), np.random.randint(7), int(torch.randint(7, ())), 0])

    def __len__(self):
        return 4


def next_draws(logs):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    loaders = [loader(DATA, sampler=s) for s in (Drawn(), WeightedRandomSampler([1] * 7, 7, generator=generator))]
    model = detector(PACKAGES[0], overrides={} if logs else {"on_validation_epoch_end": lambda self: None})
    quietly(ddp(PACKAGES[0]).validate, model, loaders, verbose=False)
    return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), generator=generator).item()


def test_log_to_leaves_random_generators_alone(ranks):
    assert ranks.run(3, next_draws, True) == ranks.run(3, next_draws, False)


def fitted(package, folder):
    lightning = importlib.import_module(package)
    best = lightning.callbacks.ModelCheckpoint(folder / "best", monitor="val_map", mode="max")
    run = ddp(
        package,
        logger=lightning.loggers.TensorBoardLogger(folder, "", "board", default_hp_metric=False),
        callbacks=[best, lightning.callbacks.EarlyStopping("val_map", mode="max", patience=1)],
        enable_checkpointing=True,
        max_epochs=5,
    )
    model = detector(package, {"per_class": True}, class_names=["a", "b", "c"])
    warned = with_warnings(run.fit, model, loader(OTHER), loader(DATA))[1]
    return [report.to_dict()["summary"] for report in model.reports[1:]], best.best_model_score.item(), related(warned)


@pytest.mark.parametrize(("world", "package"), [(3, PACKAGES[0]), (4, PACKAGES[1]), (2, PACKAGES[0]), (1, PACKAGES[1])])
def test_a_whole_run_logs_the_figure_of_one_process_once(ranks, world, package, tmp_path):
    result = filled(*map(list, zip(*DATA)), class_metrics=True).compute()
    value = result["map"].item()
    assert (
        ranks.run(world, fitted, package, tmp_path)
        == [([report_of(DATA, ranks.device).to_dict()["summary"]] * 2, value, [])] * world
    )
    scalars = events(tmp_path / "board")["scalars"]
    assert [event.value for event in scalars["val_map"]] == [value] * 2
    assert [event.value for event in scalars["val_map_per_class/b"]] == [result["map_per_class"][1].item()] * 2


def diagnosed(folder):
    board = importlib.import_module(PACKAGES[0]).loggers.TensorBoardLogger(folder, "", "", default_hp_metric=False)
    model = detector(PACKAGES[0], {"diagnose": True})
    return quietly(ddp(PACKAGES[0], logger=board).validate, model, loader(DATA), verbose=False)


def test_the_diagnosis_leaves_out_the_padding_too(ranks, tmp_path):
    ranks.run(2, diagnosed, tmp_path)
    logged = events(tmp_path)
    costs = filled(*map(list, zip(*DATA))).diagnose().error_cost
    assert {kind: logged["scalars"][f"val_error_cost/{kind}"][0].value for kind in costs} == pytest.approx(costs)
    assert len(logged["images"]["val_plots/confusion_matrix"]) == 1


def local_figure():
    model = detector(PACKAGES[0], sync_on_compute=False)
    return quietly(ddp(PACKAGES[0]).validate, model, loader(DATA[:6]), verbose=False)[0]["val_map"]


def test_unsynced_metrics_log_the_mean_over_ranks(ranks):
    mean = sum(report_of(DATA[rank:6:2]).scalars()["map"] for rank in (0, 1)) / 2
    assert ranks.run(2, local_figure) == pytest.approx([mean] * 2)
