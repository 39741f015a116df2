"""Stable sorts. Floats and pairs of keys become integers first, which every device sorts fastest."""

import numpy as np
import torch
from torch import Tensor

from lightning_map.ops import kernels
from lightning_map.ops.kernels import rows_at

_PACKED_BITS = 62


def sort_keys(keys: Tensor, bound: int | None = None) -> tuple[Tensor, Tensor]:
    """Ascending sort of 1-D integers: `(sorted keys, order)`. It is faster if all are known to lie within ±`bound`."""
    for_key, for_position = 8 * keys.element_size() if bound is None else bound.bit_length(), len(keys).bit_length()
    if kernels.on_cpu(keys) and for_key + for_position <= _PACKED_BITS:
        packed = _sort_packed(None, (keys, for_position))
        return (packed >> for_position).to(keys.dtype), _low_bits(packed, for_position)
    return keys.sort(stable=True)


def order_by(keys: Tensor, bound: int) -> Tensor:
    """Ascending order of keys from `[0, bound)`."""
    return sort_keys(keys, bound)[1]


def order_by_descending(
    values: Tensor, keys: Tensor | None = None, bound: int = 1, names: Tensor | None = None, last_first: bool = False
) -> Tensor:
    """Order of floats from the largest to the smallest, within ascending `keys` from `[0, bound)` if given.

    With `names`, non-negative integers that ascend among equal keys, the result is `names[order]`. Small names leave
    enough bits for a single sort where there are very many keys. Equal values keep their order, or with
    `last_first`, reverse it.
    """
    if last_first:
        order = len(values) - 1 - order_by_descending(values.flip(0), None if keys is None else keys.flip(0), bound)
        return order if names is None else rows_at(names, order)
    bits = ordered_bits(values).bitwise_not_()
    if keys is None or bound <= 1 or not bits.numel():
        order = sort_keys(bits)[1]
    elif bits.element_size() == 4 and bound < 1 << 31:
        if kernels.on_cpu(bits):
            low, high = map(int, bits.aminmax())
            for_name = (len(bits) if names is None else int(names.max())).bit_length()
            below_key = for_name + (high - low).bit_length()
            if below_key + (bound - 1).bit_length() <= _PACKED_BITS:
                return _low_bits(_sort_packed(names, (bits, for_name), (keys, below_key)), for_name)
        order = sort_keys(bits.add(keys.long(), alpha=1 << 32))[1]
    else:
        order = sort_keys(bits)[1]
        order = rows_at(order, order_by(rows_at(keys, order), bound))
    return order if names is None else rows_at(names, order)


def ordered_bits(values: Tensor) -> Tensor:
    """Integers that sort as the float32 or float64 `values` do, with -0.0 equal to 0.0."""
    bits = (values + 0.0).view(torch.int32 if values.dtype == torch.float32 else torch.int64)
    sign = bits >> (8 * bits.element_size() - 1)
    return bits.bitwise_xor_(sign.bitwise_and_(torch.iinfo(bits.dtype).max))


def _sort_packed(names: Tensor | None, *fields: tuple[Tensor, int]) -> Tensor:
    """The sorted sums of each name, by default the position, and its `(values, shift)` fields.

    NumPy sorts these several times as fast as anything sorts with an index: up to 19% of `compute`.
    """
    packed = np.arange(len(fields[0][0]), dtype=np.int64) if names is None else names.numpy().astype(np.int64)
    for values, shift in fields:
        for start in range(0, len(packed), kernels.CPU_CHUNK):
            part = slice(start, start + kernels.CPU_CHUNK)
            packed[part] += np.left_shift(values.numpy()[part], shift, dtype=np.int64)
    packed.sort()  # the sums are unique, so any sort is stable
    return torch.from_numpy(packed)


def _low_bits(packed: Tensor, count: int) -> Tensor:
    return packed.bitwise_and_((1 << count) - 1)
