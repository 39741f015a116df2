"""Ask a trainer's samplers which of a rank's images only even out the ranks."""

from collections.abc import Mapping, Sized
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_map.distributed.seen import Spans


def epoch_loaders(trainer: Any) -> list[Any]:
    """The loaders of the running stage. In training, all count as one, since their batches come together."""
    if trainer.training:
        return [trainer.train_dataloader]
    return _flatten(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)


def announced_padding(trainer: Any, dataloader_idx: int | None, images: int) -> Spans | None:
    """Where the padding is among this rank's `images`, if they are just what one loader, or all, dealt to it."""
    loaders = epoch_loaders(trainer)
    sources = [loaders if dataloader_idx is None else loaders[dataloader_idx : dataloader_idx + 1]]
    if trainer.training and trainer.val_dataloaders is not None:  # a training hook may log what validation collected
        sources.append(_flatten(trainer.val_dataloaders))
    fitting = [spans for source in sources if (spans := _padding(source, images, trainer.world_size)) is not None]
    return fitting[0] if len(fitting) == 1 else None


def _padding(loaders: list[Any], images: int, world_size: int) -> Spans | None:
    spans, start = [], 0
    for loader in loaders:
        batches = getattr(loader, "batch_sampler", None)
        samplers = [getattr(loader, "sampler", None), *getattr(batches, "__dict__", {}).values()]
        sampler = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
        if sampler is None or sampler.num_replicas != world_size or not isinstance(sampler.dataset, Sized):
            return None
        end = start + len(sampler)
        if (len(sampler) - 1) * world_size + sampler.rank >= len(sampler.dataset):
            keeps_order = batches is None or type(batches).__iter__ is BatchSampler.__iter__
            spans.append((end - 1 if keeps_order else start, end))
        start = end
    return spans if start == images else None


def _flatten(loaders: Any) -> list[Any]:
    if isinstance(loaders, (Mapping, list, tuple)):
        items = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [leaf for item in items for leaf in _flatten(item)]
    return [loaders]
