"""A message as one byte tensor: the header's length, the header as JSON, then the tensors. Nothing is pickled.

Wide integers go as *planes*, one for each of their bytes, and the planes that are all zero are left out.
"""

import json
from collections.abc import Iterator
from itertools import accumulate, groupby, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_map.inputs.columns import join
from lightning_map.ops import moved

_LENGTH_BYTES = 8
_WIDE_INTEGERS = (torch.int32, torch.int64)


class _Sent(NamedTuple):
    """One rank's share of one tensor."""

    dtype: torch.dtype
    size: int
    #: Its planes, or else one block of all its bytes.
    blocks: list[Tensor]


def pack(header: dict[str, Any], tensors: list[Tensor], device: torch.device) -> Tensor:
    flat = [tensor.flatten().contiguous() for tensor in tensors]
    ends = [torch.stack(values.aminmax()).long() for values in flat if _is_wide(values)]
    extremes = iter(torch.stack(ends).tolist() if ends else ())
    described, blocks = [], []
    for tensor, values in zip(tensors, flat, strict=True):
        own = [_bytes(values).view(-1)] if values.numel() else []
        if _is_wide(values):
            low, high = next(extremes)
            own = list(_bytes(values).T[: None if low < 0 else -(-high.bit_length() // 8)])
        described.append(
            [str(tensor.dtype).removeprefix("torch."), tensor.shape[1:], values.numel(), list(map(len, own))]
        )
        blocks += own
    text = json.dumps(header | {"tensors": described}).encode()
    head = torch.frombuffer(bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text), dtype=torch.uint8)
    return torch.cat([moved(head, device), *([moved(torch.cat(blocks), device)] if blocks else [])])


class Received:
    """The messages of all ranks, which are unpacked together, so that more ranks cost no more launches or waits."""

    def __init__(self, messages: list[Tensor]) -> None:
        self._messages = messages
        self._lengths = torch.cat([part[:_LENGTH_BYTES] for part in messages]).cpu().view(torch.int64).tolist()
        texts = [part[_LENGTH_BYTES : _LENGTH_BYTES + n] for part, n in zip(messages, self._lengths, strict=True)]
        text = torch.cat(texts).cpu().numpy().tobytes()
        self.headers = [json.loads(text[start:end]) for start, end in pairwise([0, *accumulate(self._lengths)])]

    def tensors(self, device: torch.device) -> list[Tensor]:
        """Each tensor of the message, with the ranks' rows one after another."""
        bodies = [part[_LENGTH_BYTES + length :] for part, length in zip(self._messages, self._lengths, strict=True)]
        described = [header["tensors"] for header in self.headers]
        sizes = [size for tensors in described for *_, blocks in tensors for size in blocks]
        blocks: Iterator[Tensor] = iter(moved(torch.cat(bodies), device).split(sizes) if sizes else ())
        sent = [
            [_Sent(getattr(torch, dtype), size, list(islice(blocks, len(own)))) for dtype, _, size, own in tensors]
            for tensors in described
        ]
        return [
            _joined(shares, device).view(-1, *row_shape)
            for shares, (_, row_shape, _, _) in zip(zip(*sent, strict=True), described[0], strict=True)
        ]


def _joined(shares: tuple[_Sent, ...], device: torch.device) -> Tensor:
    filled = [share for share in shares if share.size]
    # Ranks may differ in dtype, though they seldom do.
    parts = [_decoded(list(alike), device) for _, alike in groupby(filled, lambda share: share.dtype)]
    if not parts:
        return torch.empty(0, dtype=shares[0].dtype, device=device)
    return parts[0] if len(parts) == 1 else join(parts)


def _decoded(shares: list[_Sent], device: torch.device) -> Tensor:
    dtype = shares[0].dtype
    if dtype not in _WIDE_INTEGERS:
        return torch.cat([share.blocks[0] for share in shares]).view(dtype)
    values = torch.zeros(sum(share.size for share in shares), dtype=dtype, device=device)
    zeros = torch.zeros(max(share.size for share in shares), dtype=torch.uint8, device=device)
    for byte in range(max(len(share.blocks) for share in shares)):
        planes = [share.blocks[byte] if byte < len(share.blocks) else zeros[: share.size] for share in shares]
        _bytes(values)[:, byte] = torch.cat(planes)
    return values


def _is_wide(values: Tensor) -> bool:
    return values.dtype in _WIDE_INTEGERS and values.numel() > 0


def _bytes(values: Tensor) -> Tensor:
    """An `[n, bytes per value]` view of `[n]` values, lowest byte first."""
    return values.as_strided(values.shape, (1,)).view(torch.uint8).view(-1, values.element_size())
