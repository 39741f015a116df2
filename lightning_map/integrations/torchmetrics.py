"""A `torchmetrics.Metric` whose state is lists of input batches, with the base class's contract made to hold for them.

The base class is built for small tensors. With long lists it copies them all in every `forward` and `sync`, casts them
along with a parent module, and groups differently configured metrics in a `MetricCollection`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning_map.distributed.exchange import Exchange, gather_bytes
from lightning_map.inputs.batch import HOST_COLUMNS, Batch


class BatchListMetric(Metric):
    """Keeps one list for each of `columns`, with one tensor for each batch."""

    full_state_update = False

    def __init__(self, columns: Iterable[str], **kwargs: Any) -> None:
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._columns = tuple(columns)
        for name in self._columns:
            self.add_state(name, default=[], dist_reduce_fx=None)
        # A `MetricCollection` shares one state among members whose first states are close. NaN is close to nothing.
        self.add_state("ungrouped", default=torch.tensor(torch.nan), dist_reduce_fx="max")

    def reset(self) -> None:
        """Forget every batch. Lists that were handed out, or merged into another metric, keep theirs."""
        self._set_columns({name: [] for name in self._columns})
        super().reset()

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the batches of another metric, or of its `metric_state`, after this one's."""
        incoming = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        if not isinstance(incoming, Mapping) or set(incoming) - {"ungrouped"} != set(self._columns):
            raise ValueError("`merge_state` needs a metric, or the state of one, that keeps the same kinds of objects")
        self._set_columns({name: [*getattr(self, name), *incoming[name]] for name in self._columns})

    def __hash__(self) -> int:
        return id(self)

    @property
    def _batch_count(self) -> int:
        return len(getattr(self, self._columns[0]))

    def _append(self, batch: Batch) -> None:
        lists, to_cpu = vars(self), self.compute_on_cpu
        for name, column in batch.items():
            lists[name].append(column.cpu() if to_cpu else column)

    def _state(self) -> dict[str, list[Tensor]]:
        return {name: getattr(self, name) for name in self._columns}

    def _set_columns(self, state: dict[str, list[Tensor]]) -> None:
        for name, parts in state.items():
            setattr(self, name, parts)
        self._update_count = self._batch_count
        self._computed = None

    def _exchange(
        self, wanted: bool, gather: Any = None, group: Any = None, available: Callable[[], bool] | None = None
    ) -> Exchange | None:
        """How to reach the other ranks, if that is `wanted` and there are any."""
        if not (wanted and (available or self.distributed_available_fn)()):
            return None
        return Exchange(gather or self.dist_sync_fn or gather_bytes, group or self.process_group, self.device)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        # The base wrapper counts calls that fail, and its `Module.__setattr__` calls cost more than a small batch.
        @functools.wraps(update)
        def counted(*args: Any, **kwargs: Any) -> None:
            with torch.set_grad_enabled(False) if torch.is_grad_enabled() else nullcontext():
                update(*args, **kwargs)
            vars(self).update(_update_count=self._update_count + 1, _computed=None)

        return counted

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # The base wrapper squeezes one-class results, and stays synced after an error.
        @functools.wraps(compute)
        def cached(*args: Any, **kwargs: Any) -> Any:
            # A rank that answered from its cache would leave the others waiting.
            if not self.compute_with_cache or self.distributed_available_fn():
                return compute(*args, **kwargs)
            if self._computed is None:
                self._computed = compute(*args, **kwargs)
            return self._computed

        return cached

    def _apply(self, fn: Callable[..., Any], exclude_state: Any = "") -> Module:
        # Follow a move to another device, but never a cast.
        before, self._computed = self.device, None
        super()._apply(fn, exclude_state=self._columns)
        if self.device != before and not self.compute_on_cpu:
            for name in set(self._columns).difference(HOST_COLUMNS):
                setattr(self, name, [_moved(part, self.device) for part in getattr(self, name)])
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        stored = {name: state_dict[prefix + name] for name in self._columns if prefix + name in state_dict}
        if stored and len(stored) < len(self._columns):
            raise ValueError(f"The stored state of {prefix or 'the metric'} is from another `iou_type` or `protocol`")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        device = torch.device("cpu") if self.compute_on_cpu else self.device
        self._set_columns({name: [_moved(part, device) for part in parts] for name, parts in stored.items()})


def _moved(part: Tensor, device: torch.device) -> Tensor:
    return part if device.type == "mps" and part.dtype == torch.float64 else part.to(device)
