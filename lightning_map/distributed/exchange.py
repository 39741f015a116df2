"""Send every rank's records to every rank, as one byte tensor each: no pickling, and one gather whatever its size."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

_Message = TypeVar("_Message")
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Exchange:
    """`gather(tensor, group=group)` returns each rank's 1-D tensor, whatever their lengths."""

    gather: Callable[..., list[Tensor]]
    group: Any
    #: Where the metric is; it decides the wire's device only if the backend does not.
    device: torch.device

    def share(self, build: Callable[[], _Message], purpose: int, device: torch.device) -> list[_Message]:
        """Build this rank's message and return every rank's, on `device`.

        A message is a tree of dataclasses and dicts, with tensors and JSON values for leaves. If `build` raises on any
        rank, or the ranks' `purpose`s differ, all of them raise.
        """
        try:
            message = build()
            payload = _pack({"purpose": purpose}, list(_leaves(message)), self._wire_device())
        except Exception as error:
            self.fail(error)
        received = self._gather(payload, device)
        if any(header["purpose"] != purpose for header, _ in received):
            raise RuntimeError("The ranks are out of step: all must call the same method, with the same arguments")
        return [_rebuild(message, leaves) for _, leaves in received]

    def fail(self, error: Exception) -> NoReturn:
        """Take this rank's turn in `share` with an error, which all ranks then raise."""
        is_input = isinstance(error, ValueError)
        header = {"error": str(error) if is_input else f"{type(error).__name__}: {error}", "is_input": is_input}
        self._gather(_pack(header, [], self._wire_device()), torch.device("cpu"))
        raise error

    def _gather(self, payload: Tensor, device: torch.device) -> list[tuple[dict[str, Any], Iterator[Any]]]:
        received = [_unpack(data, device) for data in self.gather(payload, group=self.group)]
        for rank, (header, _) in enumerate(received):
            if "error" in header:
                raise (ValueError if header["is_input"] else RuntimeError)(f"On rank {rank}: {header['error']}")
        return received

    def _wire_device(self) -> torch.device:
        backend = dist.get_backend(self.group) if dist.is_available() and dist.is_initialized() else ""
        if "nccl" in backend and "gloo" not in backend:
            return self.device if self.device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if "gloo" in backend else self.device


def gather_bytes(data: Tensor, group: Any = None) -> list[Tensor]:
    """Every rank's 1-D `data`, in two collectives: the lengths, then the data padded to the longest."""
    lengths = [data.new_zeros(1, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
    dist.all_gather(lengths, data.new_tensor(data.shape, dtype=torch.int64), group)
    sizes = torch.cat(lengths).tolist()
    padded = [data.new_empty(max(sizes)) for _ in sizes]
    dist.all_gather(padded, pad(data, (0, max(sizes) - data.shape[0])), group)
    return [part[:size] for part, size in zip(padded, sizes, strict=True)]


def _children(tree: Any) -> dict[str, Any] | None:
    if is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in fields(tree)}
    return tree if type(tree) is dict else None


def _leaves(tree: Any) -> Iterator[Any]:
    children = _children(tree)
    if children is None:
        yield tree
    else:
        for child in children.values():
            yield from _leaves(child)


def _rebuild(template: Any, leaves: Iterator[Any]) -> Any:
    children = _children(template)
    if children is None:
        return next(leaves)
    rebuilt = {name: _rebuild(child, leaves) for name, child in children.items()}
    return rebuilt if type(template) is dict else replace(template, **rebuilt)


def _pack(header: dict[str, Any], leaves: list[Any], device: torch.device) -> Tensor:
    """The header's length, the header as JSON, then each tensor's bytes: for integers, only as many as they need."""
    described: list[dict[str, Any]] = []
    blocks: list[Tensor] = []
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            described.append({"value": leaf})
            continue
        values, width, are_steps = _narrowed(leaf.flatten().contiguous())
        dtype = str(leaf.dtype).removeprefix("torch.")
        described.append({"dtype": dtype, "shape": leaf.shape, "width": width, "are_steps": are_steps})
        blocks += _bytes(values)[:width].unbind()
    text = json.dumps(header | {"leaves": described}).encode()
    head = torch.frombuffer(bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text), dtype=torch.uint8)
    return torch.cat([block.to(device) for block in (head, *blocks)])


def _unpack(data: Tensor, device: torch.device) -> tuple[dict[str, Any], Iterator[Any]]:
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].cpu().numpy().tobytes(), "little")
    header = json.loads(data[_LENGTH_BYTES:start].cpu().numpy().tobytes())
    data = data.to(device)
    leaves = []
    for leaf in header["leaves"]:
        if "value" in leaf:
            leaves.append(leaf["value"])
            continue
        tensor = torch.zeros(leaf["shape"], dtype=getattr(torch, leaf["dtype"]), device=device)
        for plane in _bytes(tensor.view(-1))[: leaf["width"]]:
            plane.copy_(data[start : start + tensor.numel()])
            start += tensor.numel()
        if leaf["are_steps"]:
            tensor.view(-1).cumsum_(0)
        leaves.append(tensor)
    return header, iter(leaves)


def _narrowed(values: Tensor) -> tuple[Tensor, int, bool]:
    """What to send for `[n]` values, how many bytes each needs, and whether it is the steps between ascending ones."""
    if values.dtype in (torch.int32, torch.int64) and values.numel():
        steps = values.diff(prepend=values.new_zeros(1))
        low, high, low_step, high_step = torch.stack([*values.aminmax(), *steps.aminmax()]).tolist()
        if low >= 0:
            sent, largest = (steps, high_step) if low_step >= 0 else (values, high)
            return sent, -(-largest.bit_length() // 8), low_step >= 0
    return values, values.element_size(), False


def _bytes(values: Tensor) -> Tensor:
    """A `[bytes per value, n]` view of `[n]` values, lowest byte first."""
    return values.as_strided(values.shape, (1,)).view(torch.uint8).view(-1, values.element_size()).T
