"""Replay a trainer's samplers, to find the images that only even out the ranks."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_map.distributed.repeats import Replay
from lightning_map.inputs.columns import on_host


def epoch_loaders(trainer: Any) -> list[tuple[Any, float]]:
    """The loaders of the running stage, each with its number of batches."""
    if trainer.testing:
        loaders, batches = trainer.test_dataloaders, trainer.num_test_batches
    elif trainer.training:
        # `max_steps` can end an epoch early.
        loaders, batches = trainer.train_dataloader, [trainer.fit_loop.epoch_loop.batch_progress.current.ready]
    else:
        loaders, batches = trainer.val_dataloaders, trainer.num_val_batches
    flat = _flatten(loaders)
    return list(zip(flat if len(flat) == len(batches) else [None] * len(batches), batches, strict=True))


def replay_samplers(trainer: Any, dataloader_idx: int | None) -> Replay | None:
    """What this rank was dealt in this epoch, by one loader or by all; `None` if that cannot be known."""
    if trainer.sanity_checking:
        return None
    loaders = epoch_loaders(trainer)
    samples: list[int] = []
    padding: list[bool] = []
    is_guess = False
    for number, (loader, batches) in enumerate(loaders):
        if dataloader_idx not in (None, number):
            continue
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or math.isinf(batches):
            continue
        sampler = _distributed_sampler(loader)
        # A random sampler must draw the same both times, and leave the training run as it would have been.
        with _generators_restored(loader):
            dealt = _dealt(loader, int(batches))
        with _generators_restored(loader):
            extra = dealt[-1:] if sampler is None else _padding_of(sampler, dealt)
        if not all(isinstance(index, Integral) for index in dealt):
            continue
        is_guess |= sampler is None
        flags = [False] * len(dealt)
        if extra:
            flags[len(dealt) - 1 - dealt[::-1].index(extra[0])] = True
        samples += [int(index) * len(loaders) + number for index in dealt]
        padding += flags
    return Replay(on_host(samples), on_host(padding).bool(), is_guess)


def _flatten(loaders: Any) -> list[Any]:
    if isinstance(loaders, (Mapping, list, tuple)):
        return [
            leaf for item in (loaders.values() if isinstance(loaders, Mapping) else loaders) for leaf in _flatten(item)
        ]
    return [loaders]


@contextmanager
def _generators_restored(loader: DataLoader[Any]) -> Iterator[None]:
    samplers = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    samplers += [getattr(getattr(sampler, "dataset", None), "_sampler", None) for sampler in samplers]  # Lightning's
    own = [getattr(sampler, "generator", None) for sampler in samplers]
    generators = [torch.default_generator, *(item for item in own if isinstance(item, torch.Generator))]
    states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _dealt(loader: DataLoader[Any], batches: int) -> list[Any]:
    # With a batch sampler, `loader.sampler` can be a dummy.
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return [index for batch in islice(source, batches) for index in (batch if isinstance(batch, Iterable) else [batch])]


def _distributed_sampler(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    candidates = [loader.sampler, *getattr(loader.batch_sampler, "__dict__", {}).values()]
    return next((candidate for candidate in candidates if isinstance(candidate, DistributedSampler)), None)


def _padding_of(sampler: DistributedSampler[Any], dealt: list[Any]) -> list[Any]:
    """The one index, if any, that the sampler added to this rank's share, provided that the loader got to it."""
    size = len(sampler.dataset) if isinstance(sampler.dataset, Sized) else math.inf
    if (len(sampler) - 1) * sampler.num_replicas + sampler.rank < size:
        return []
    share = list(sampler)
    return share[-1:] if share and dealt.count(share[-1]) == share.count(share[-1]) else []
