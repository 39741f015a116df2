"""Use every core. Torch spreads few of our ops over its own threads, but it frees the GIL while they run."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


#: What one more thread costs, in detections' worth of work: about 4 ms, most of it in handing the GIL round.
THREAD_COST = 50_000
_FIRST_PROCESS = os.getpid()


def useful_threads(work: int, device: torch.device) -> int:
    """How many threads finish `work`, counted in detections, the soonest."""
    return max(1, min(_thread_count(device), math.isqrt(work // THREAD_COST)))


def _thread_count(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else 1


def in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item], device: torch.device) -> list[_Result]:
    """`function` of each item, in inference mode, which makes every op cheaper.

    The threads end with the call, so that a later `fork` finds none.
    """
    work, threads = torch.inference_mode()(function), min(len(items), _thread_count(device))
    # A forked process inherits OpenMP's pool without its threads, and hangs in it. A new thread has none.
    if threads <= 1 and not (os.getpid() != _FIRST_PROCESS and _thread_count(device) > 1):
        return list(map(work, items))
    with ThreadPoolExecutor(max(threads, 1), initializer=_keep_to_this_thread) as pool:
        return list(pool.map(work, items))


def _keep_to_this_thread() -> None:
    """Stop this thread's ops from starting threads of their own. `torch.set_num_threads` would affect all threads."""
    torch.get_num_threads()  # a thread's first call sets its count, which would undo the limit
    _openmp().limit(limits=1)


@cache
def _openmp() -> Any:
    """The runtimes that keep a count for each thread."""
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])
