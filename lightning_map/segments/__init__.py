"""Primitives on flat tensors, which know nothing of detection. No other code picks a kernel by device.

Names such as `take`, `where` and `repeat` mean what they mean in NumPy, not in torch.
"""

from lightning_map.segments.kernels import allocate, chunk_size, compare, count_reached, mark, put, repeat, take, where
from lightning_map.segments.runs import (
    chunks,
    count_before,
    earlier_bits,
    expand,
    find_runs,
    in_each_row,
    offsets,
    owners,
    ranges,
    run_bounds,
    run_positions,
    run_starts,
    run_sums,
)
from lightning_map.segments.sorting import argsort, descending, narrow, ordered_bits, sort
from lightning_map.segments.table import Table

__all__ = [
    "Table",
    "allocate",
    "argsort",
    "chunk_size",
    "chunks",
    "compare",
    "count_before",
    "count_reached",
    "descending",
    "earlier_bits",
    "expand",
    "find_runs",
    "in_each_row",
    "mark",
    "narrow",
    "offsets",
    "ordered_bits",
    "owners",
    "put",
    "ranges",
    "repeat",
    "run_bounds",
    "run_positions",
    "run_starts",
    "run_sums",
    "sort",
    "take",
    "where",
]
