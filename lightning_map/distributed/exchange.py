"""Send every rank's message to every rank, in one gather whatever its size."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from lightning_map.distributed.wire import Received, pack
from lightning_map.ops import CPU, constant

#: Seconds, after which a rank says that it is still waiting.
PATIENCE = 60.0
_log = logging.getLogger("lightning_map")


@dataclass(frozen=True)
class Exchange:
    """`gather(tensor, group=group)` returns each rank's 1-D tensor, whatever their lengths."""

    gather: Callable[..., list[Tensor]]
    group: Any
    #: Where the data and the metric are. The first that the backend can send from is used.
    devices: tuple[torch.device, ...]

    def share(
        self, build: Callable[[], tuple[Any, list[Tensor]]], purpose: int, device: torch.device
    ) -> tuple[list[Any], list[Tensor]]:
        """Build this rank's message of JSON data and tensors. Returns each rank's data, and their tensors joined.

        If `build` raises on any rank, or the ranks' `purpose`s differ, all of them raise.
        """
        try:
            data, tensors = build()
            payload = pack({"purpose": purpose, "data": data}, tensors, self._wire_device())
        except Exception as error:
            self.fail(error)
        received = self._gather(payload)
        if any(header["purpose"] != purpose for header in received.headers):
            raise RuntimeError("The ranks are out of step: all must call the same method, with the same arguments")
        return [header["data"] for header in received.headers], received.tensors(device)

    def fail(self, error: Exception) -> NoReturn:
        """Take this rank's turn in `share` with an error, which all ranks then raise."""
        is_input = isinstance(error, ValueError)
        header = {"error": str(error) if is_input else f"{type(error).__name__}: {error}", "is_input": is_input}
        self._gather(pack(header, [], self._wire_device()))
        raise error

    def _gather(self, payload: Tensor) -> Received:
        with _reporting_a_long_wait():
            received = Received(self.gather(payload, group=self.group))
        for rank, header in enumerate(received.headers):
            if "error" in header:
                raise (ValueError if header["is_input"] else RuntimeError)(f"On rank {rank}: {header['error']}")
        return received

    def _wire_device(self) -> torch.device:
        if not in_process_group():
            return self.devices[-1]
        # Such as "cpu:gloo,cuda:nccl". `get_backend` is "undefined" where the user named none.
        kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(self.group).split(",")]
        return next((device for device in (CPU, *self.devices) if device.type in kinds), torch.device(kinds[0]))


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@torch.inference_mode(False)  # Gloo fills the buffers from its own thread, which older torch leaves outside that mode
def gather_bytes(data: Tensor, group: Any = None) -> list[Tensor]:
    """Every rank's 1-D `data`, in two collectives: the lengths, then the data padded to the longest."""
    lengths = data.new_empty(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather(list(lengths.split(1)), constant(data.shape, torch.int64, data.device), group)
    sizes = lengths.tolist()
    padded = list(data.new_empty(len(sizes), max(sizes)))
    dist.all_gather(padded, pad(data, (0, max(sizes) - data.shape[0])), group)
    return [part[:size] for part, size in zip(padded, sizes, strict=True)]


@contextmanager
def _reporting_a_long_wait() -> Iterator[None]:
    message = (
        f"Rank {dist.get_rank() if in_process_group() else 0} has waited {PATIENCE:g} s for the other ranks in "
        "MeanAveragePrecision. The likely cause is `compute()` called on rank 0 alone: every rank must call `compute`, "
        "`report`, `diagnose` and `log_to`. To evaluate on one rank, pass `sync_on_compute=False`."
    )
    timer = threading.Timer(PATIENCE, _log.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
