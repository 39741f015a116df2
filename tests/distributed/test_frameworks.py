"""Fabric, Accelerate and the Hugging Face Trainer, in real processes, with their own samplers."""

import contextlib
import importlib
import os
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from lightning_map import MeanAveragePrecision
from tests.support.ranks import ranks, with_warnings  # noqa: F401
from tests.support.scenes import filled
from tests.support.workloads import Workload, generate

# ruff: noqa: F811
IMAGES, WORLD, BATCH = 49, 4, 8
PREDS, TARGET = generate(Workload(IMAGES, 5, 6, 20))
IDS = {"no ids": None, "integers": lambda index: 900 - index, "strings": lambda index: f"{index}.jpg"}


def update(metric, indices, ids):
    name = IDS[ids]
    indices = indices.tolist()
    metric.update([PREDS[i] for i in indices], [TARGET[i] | ({"image_id": name(i)} if name else {}) for i in indices])


def results(metric):
    calls = metric.compute, metric.report, metric.diagnose
    (result, report, diagnosis), warned = with_warnings(lambda: [call() for call in calls])
    return result["map"].item(), len(report.image_ids), report.scalars()["map"], len(diagnosis.image_ids), warned


@contextlib.contextmanager
def as_launched():
    """With what a launcher would have put in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    size = str(dist.get_world_size())
    variables = {"RANK": str(dist.get_rank()), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()


def with_a_distributed_sampler(ids):
    metric = MeanAveragePrecision()
    for indices in DataLoader(range(IMAGES), BATCH, sampler=DistributedSampler(range(IMAGES))):
        update(metric, indices, ids)
    return results(metric)


def with_fabric(ids):
    fabric = importlib.import_module("lightning.fabric")
    strategy = fabric.strategies.DDPStrategy(parallel_devices=[torch.device("cpu")] * WORLD)
    metric = MeanAveragePrecision()
    with as_launched():
        run = fabric.Fabric(accelerator="cpu", strategy=strategy)
        run.launch()
        for indices in run.setup_dataloaders(DataLoader(range(IMAGES), BATCH)):
            update(metric, indices, ids)
        assert len(metric.log_to(run, reset=False).image_ids) == IMAGES
    return results(metric)


def with_accelerate(ids, gathers=False):
    from accelerate import Accelerator

    metric, seen = MeanAveragePrecision(), 0
    with as_launched():
        accelerator = Accelerator(cpu=True)
        for indices in accelerator.prepare(DataLoader(range(IMAGES), BATCH)):
            update(metric, accelerator.gather_for_metrics(indices) if gathers else indices, ids)
            seen += len(indices)
    assert seen == 2 * BATCH
    return results(metric)


def with_gather_for_metrics(ids):
    return with_accelerate(ids, gathers=True)


def with_the_trainer(ids, in_the_model=False):
    from transformers import Trainer, TrainingArguments

    metric = MeanAveragePrecision()

    class Model(torch.nn.Linear):
        def forward(self, index, labels):
            if in_the_model:
                update(metric, index, ids)
            return {"loss": self.weight.sum(), "index": index}

    def compute_metrics(evaluated):
        if not in_the_model:  # every rank is given all images
            update(metric, evaluated.predictions, ids)
        return {"map": metric.compute()["map"].item()}

    with as_launched(), tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, use_cpu=True, per_device_eval_batch_size=BATCH, report_to=[])
        rows = [{"index": index, "labels": 0} for index in range(IMAGES)]
        logged = Trainer(Model(1, 1), arguments, compute_metrics=compute_metrics).evaluate(rows)
    assert logged["eval_map"] == results(metric)[0]
    return results(metric)


def within_the_trainers_model(ids):
    return with_the_trainer(ids, in_the_model=True)


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize(
    "loop",
    [
        with_a_distributed_sampler,
        with_fabric,
        with_accelerate,
        with_gather_for_metrics,
        with_the_trainer,
        within_the_trainers_model,
    ],
)
def test_each_image_counts_once(ranks, loop, ids):
    if ranks.device.type != "cpu":
        pytest.skip("the loops are set up for the CPU")
    assert ranks.run(WORLD, loop, ids) == [results(filled(PREDS, TARGET))] * WORLD
