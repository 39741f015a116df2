"""The primitives against NumPy, with each device's kernels and at lengths on both sides of each switch between them."""

import numpy as np
import pytest
import torch

from lightning_map import ops

LENGTHS = [0, 1, 7, 8, 9, 300, 10_000, 40_000]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("bound", [2, 256, 257, 1 << 15, 1 << 16, 1 << 31, 1 << 45, 1 << 62])
def test_argsort_is_stable(length, bound, device):
    keys = np.random.default_rng(length).choice([0, 1, bound // 2, bound - 1], length)
    order = ops.order_by(torch.tensor(keys, device=device), bound)
    assert order.tolist() == keys.argsort(kind="stable").tolist()


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_sort_takes_the_whole_range_of_a_type(length, dtype, device):
    keys = np.random.default_rng(length).choice(
        np.array([np.iinfo(dtype).min, -1, 0, np.iinfo(dtype).max], dtype), length
    )
    sorted_keys, order = ops.sort_keys(torch.tensor(keys, device=device))
    assert (sorted_keys.tolist(), order.tolist()) == (np.sort(keys).tolist(), keys.argsort(kind="stable").tolist())


@pytest.mark.parametrize("length", [0, 1, 300, 10_000])
@pytest.mark.parametrize("bound", [1, 80, 1 << 16, 1 << 22, 1 << 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("values", [[0.5, 0.5000001, 1], [-3.0, -2.0], [-np.inf, -1, -0.0, 0.0, 1e-40, np.inf]])
def test_descending_within_keys(length, bound, dtype, values, device):
    rng = np.random.default_rng(length)
    values, keys = rng.choice(values, length).astype(dtype), rng.choice([0, bound // 2, bound - 1], length)
    arguments = torch.tensor(values, device=device), torch.tensor(keys, device=device), bound
    expected = np.lexsort([-values, keys])
    assert ops.order_by_descending(*arguments).tolist() == expected.tolist()
    names = 3 * torch.arange(length, device=device)
    assert ops.order_by_descending(*arguments, names=names).tolist() == (3 * expected).tolist()


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("share", [0.3, 1])
def test_count_before(length, share, device):
    mask = np.random.default_rng(length).random(length) < share
    counts = ops.count_before(torch.tensor(mask, device=device), torch.arange(length + 1, device=device))
    assert counts.tolist() == [0, *mask.cumsum()]


@pytest.mark.parametrize("bounds", [1, 10, 300])
def test_count_reached(bounds, device):
    values, bounds = np.linspace(-1, 2, 901), np.linspace(0, 1, bounds)
    counts = ops.count_reached(torch.tensor(values, device=device), torch.tensor(bounds, device=device))
    assert counts.tolist() == bounds.searchsorted(values, "right").tolist()
