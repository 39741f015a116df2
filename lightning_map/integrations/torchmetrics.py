"""A `torchmetrics.Metric` that keeps a `State`, with the base class's contract made to hold for it.

The base class is built for small tensors. Long lists it would copy in every `forward` and `sync`, gather one element at
a time, and cast along with a parent module. So the batches stay out of its hands, while any states that a subclass
adds with `add_state` stay in them.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_map.distributed.exchange import Exchange, gather_bytes, in_process_group
from lightning_map.inputs.batch import Batch
from lightning_map.inputs.fields import Layout
from lightning_map.inputs.state import Share, State
from lightning_map.inputs.stored import from_stored, stored_names, to_stored
from lightning_map.ops import CPU

_MARKER = "ungrouped"
#: The lists of torchmetrics' own mAP, which some projects empty by hand.
_THEIR_STATES = frozenset(
    [f"detection_{name}" for name in ("box", "mask", "scores", "labels")]
    + [f"groundtruth_{name}" for name in ("box", "mask", "labels", "crowds", "area")]
)


class StateMetric(Metric):
    full_state_update = False
    __jit_unused_properties__ = [  # noqa: RUF012
        *Metric.__jit_unused_properties__,
        *("_home", "_own_states", "_syncs", "_is_for_one_batch", "_is_rank_zero"),
    ]

    #: What `sync` found, until `unsync`.
    _synced: Any = None
    _is_in_forward = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._state = State(self._layout())
        # A `MetricCollection` shares one state among members whose states are close. NaN is close to nothing.
        self.add_state(_MARKER, default=torch.tensor(torch.nan), dist_reduce_fx="max")

    def __setattr__(self, name: str, value: Any) -> None:
        is_emptying = name in _THEIR_STATES and isinstance(value, list) and not value
        if is_emptying and not hasattr(self, name) and vars(self).get("_update_count"):
            raise AttributeError(f"This metric has no `{name}`, so setting it would clear nothing. Call `reset()`.")
        super().__setattr__(name, value)

    @abstractmethod
    def _layout(self) -> Layout:
        """What the state keeps."""

    @abstractmethod
    def _share(self, exchange: Exchange) -> Any:
        """What `sync` keeps of all ranks' states."""

    @abstractmethod
    def _squeezed(self, result: Any) -> Any:
        """A result of `compute` as its caller gets it, rather than a subclass that calls `super().compute()`."""

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`update`, and return what `compute` gives for this batch alone. A batch that raises is not kept."""
        return self._forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._check_unsynced("forward")
        with self._starting_afresh():
            try:
                self.update(*args, **kwargs)
            except ValueError as error:
                # The other ranks are waiting for this one's own states first, if there are any.
                with self._own_states_synced():
                    if (exchange := self._exchange(self._syncs)) is not None:
                        exchange.fail(error)
                raise
            result, batches = self.compute(), self._state.batches
        if self._own_states:
            self.update(*args, **kwargs)  # as torchmetrics does, since only `update` knows how they add up
        else:
            for batch in batches:
                self._state.append(batch)
            self._update_count += 1
        self._forward_cache = result
        return result

    def reset(self) -> None:
        super().reset()
        self._state, self._synced = State(self._layout()), None

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        """Exchange the records now, so that until `unsync`, `compute` and `report` need no other rank."""
        if should_sync:
            self._check_unsynced("sync")
        exchange = self._exchange(should_sync, dist_sync_fn, process_group, distributed_available)
        if exchange is not None:
            self._synced = self._share(exchange)
            self._cache = {}
            if self._own_states:
                super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
            self._is_synced = True

    def unsync(self, should_unsync: bool = True) -> None:
        super().unsync(should_unsync)
        if should_unsync:
            self._synced = None

    @property
    def metric_state(self) -> dict[str, Any]:
        return super().metric_state | self._stored()

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the images of another metric, or of its `metric_state`, after this one's."""
        self._check_unsynced("merge_state")
        incoming: Any = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        try:
            other = from_stored(incoming if isinstance(incoming, Mapping) else {}, self._layout())
        except ValueError as error:
            raise ValueError(f"`merge_state` needs a metric like this one, or the state of one. {error}") from None
        if self._own_states:
            self._reduce_states(incoming)
        shares = self._shares() | other.shares if other.shares else self._state.shares
        self._restore(State(other.layout, self._state.batches + other.batches, shares))

    def state_dict(  # type: ignore[override]
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        destination = super().state_dict(destination, prefix, keep_vars)
        if self._persistent[_MARKER]:
            destination.update({prefix + name: deepcopy(value) for name, value in self._stored().items()})
        return destination

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_state": self._stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_columns" in state:  # version 0.1 kept each column as a state of the base class
            names = state.pop("_columns")
            state["_state"] = {name: state.pop(name) for name in names}
            for registry in ("_defaults", "_persistent", "_reductions"):
                state[registry] = {name: value for name, value in state[registry].items() if name not in names}
        super().__setstate__(state)
        self._state = from_stored(state["_state"], self._layout())

    def __hash__(self) -> int:
        return id(self)

    @property
    def _home(self) -> torch.device:
        """Where a state that is loaded or empty belongs."""
        return CPU if self.compute_on_cpu else self.device

    @property
    def _own_states(self) -> list[str]:
        """Those that a subclass has added."""
        return [name for name in self._defaults if name != _MARKER]

    @property
    def _syncs(self) -> bool:
        """Whether a result that is asked for now covers all ranks."""
        return bool(self.dist_sync_on_step if self._is_in_forward else self.sync_on_compute)

    @property
    def _is_for_one_batch(self) -> bool:
        """Whether it is `forward` that asks for a result now."""
        return self._is_in_forward

    @property
    def _is_rank_zero(self) -> bool:
        return not in_process_group() or dist.get_rank() == 0

    def _append(self, batch: Batch) -> None:
        self._state.append(batch.to(CPU) if self.compute_on_cpu else batch)

    def _settings_changed(self) -> None:
        self._state.layout, self._computed = self._layout(), None

    def _check_unsynced(self, action: str) -> None:
        if self._is_synced:
            raise TorchMetricsUserError(f"The Metric has already been synced: call `unsync` before `{action}`.")

    def _exchange(
        self, wanted: bool, gather: Any = None, group: Any = None, available: Callable[[], bool] | None = None
    ) -> Exchange | None:
        """How to reach the other ranks, if that is `wanted` and there are any."""
        if not (wanted and (available or self.distributed_available_fn)()):
            return None
        devices = self._state.device(self.device), self.device
        return Exchange(gather or self.dist_sync_fn or gather_bytes, group or self.process_group, devices)

    def _draw(self, values: Any, ax: Any) -> tuple[Any, Any]:
        return self._plot(values, ax)

    def _shares(self) -> frozenset[Share]:
        """Which ranks' images the state has, if it is only part of what `compute` would cover."""
        world_size = dist.get_world_size(self.process_group) if self.sync_on_compute and in_process_group() else 1
        has_images = self._state.image_count > 0
        loaded = frozenset(share for share in self._state.shares if share.has_images)
        if world_size == 1 or loaded:
            return self._state.shares
        return frozenset({Share(dist.get_rank(self.process_group), world_size, has_images)})

    def _stored(self) -> dict[str, Any]:
        return to_stored(replace(self._state, shares=self._shares()))

    def _restore(self, state: State) -> None:
        self._state, self._update_count, self._computed = state, len(state.batches), None

    @contextmanager
    def _starting_afresh(self) -> Iterator[None]:
        kept = {name: getattr(self, name) for name in ("_state", "_update_count", *self._own_states)}
        fresh = {name: deepcopy(self._defaults[name]) for name in self._own_states}
        vars(self).update(fresh, _state=State(self._layout()), _is_in_forward=True, _computed=None)
        try:
            yield
        finally:
            vars(self).update(kept, _is_in_forward=False, _computed=None)

    @contextmanager
    def _own_states_synced(self) -> Iterator[None]:
        should_sync = bool(self._own_states) and self._syncs and not self._is_synced
        if should_sync:
            Metric.sync(self, self.dist_sync_fn)
        try:
            yield
        finally:
            Metric.unsync(self, should_sync and self._is_synced)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        # The base wrapper counts calls that fail, and its `Module.__setattr__` calls cost more than a small batch.
        @functools.wraps(update)
        def counted(*args: Any, **kwargs: Any) -> None:
            with torch.set_grad_enabled(False) if torch.is_grad_enabled() else nullcontext():
                update(*args, **kwargs)
            vars(self).update(_update_count=self._update_count + 1, _computed=None)
            if self.compute_on_cpu:
                self._move_list_states_to_cpu()

        return torch.compiler.disable(counted)  # type: ignore[no-any-return]

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # The base wrapper squeezes the results for one class, and stays synced after an error.
        @functools.wraps(compute)
        def cached(*args: Any, **kwargs: Any) -> Any:
            # A rank that answered from its cache would leave the others waiting.
            may_cache = self.compute_with_cache and not self.distributed_available_fn()
            if may_cache and self._computed is not None:
                return self._computed
            with self._own_states_synced():
                result = self._squeezed(compute(*args, **kwargs))
            if may_cache:
                self._computed = result
            return result

        return torch.compiler.disable(cached)  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Module:
        # Follow a move to another device, but never a cast.
        before, self._computed = self.device, None
        super()._apply(fn, exclude_state)
        if self.device != before and not self.compute_on_cpu:
            self._state.move_to(self.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        names = [name for name in stored_names(own, self._layout()) if name not in self._defaults]
        if names:
            state = from_stored({name: state_dict.pop(prefix + name) for name in names}, self._layout())
            state.move_to(self._home)
            self._restore(state)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
