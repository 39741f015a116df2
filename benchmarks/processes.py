"""What needs fresh processes: peak memory, and ranks."""

import socket
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.harness import Options, fed, header, ms, row, summary
from lightning_map.distributed.exchange import gather_bytes
from tests.support.workloads import WORKLOADS, Workload, generate


def memory(options: Options) -> None:
    """Linux only."""
    header("Peak extra host memory on coco, in a fresh process", "Evaluator", "MB")
    for name in ("ours", *peers.BOX_PEERS):
        row(name, f"{_in_processes(_peak_megabytes, [(name, options.seed)])[0]:.0f}")
    header("Peak extra host memory of one call, in a fresh process (MB)", "Workload", "`compute`", "`diagnose`")
    for title, workload in {
        "4,300 dense images": replace(WORKLOADS["dense"], images=4_300),
        "coco with 20,000 classes": replace(WORKLOADS["coco"], classes=20_000),
    }.items():
        peaks = [_in_processes(_peak_of_call, [(workload, call, options.seed)])[0] for call in ("compute", "diagnose")]
        row(title, *(f"{peak:.0f}" for peak in peaks))


def ranks(options: Options) -> None:
    header("`compute` on coco over Gloo, one thread a rank", "Ranks", "ms", "Bytes sent for each detection")
    for world in (1, 2):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        seconds, sent = _in_processes(_rank, [(rank, world, port, options) for rank in range(world)])[0]
        row(world, ms(seconds), f"{sent:.1f}" if sent else "")


def _in_processes(work: Callable[..., Any], arguments: list[tuple[Any, ...]]) -> list[Any]:
    with ProcessPoolExecutor(len(arguments), get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(work, *own) for own in arguments]]


def _peak_megabytes(name: str, seed: int) -> float:
    run = summary if name == "ours" else lambda *data: peers.BOX_PEERS[name](*data, [1, 10, 100])
    run(*generate(Workload(400, 5, 6, 100), seed))  # so that the code is paged in
    return _peak(partial(run, *generate(WORKLOADS["coco"], seed)))


def _peak_of_call(workload: Workload, call: str, seed: int) -> float:
    warnings.simplefilter("ignore")
    getattr(fed(*generate(Workload(400, 5, 6, 100), seed)), call)()
    metric = fed(*generate(workload, seed), max_detection_thresholds=workload.max_detections)
    return _peak(lambda: str(getattr(metric, call)()))


def _peak(run: Callable[[], Any]) -> float:
    def status(field: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status("VmRSS")
    run()
    return status("VmHWM") - before


def _rank(rank: int, world: int, port: int, options: Options) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if world > 1:
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=world, rank=rank)
    preds, target = (side[rank::world] for side in generate(WORKLOADS["coco"], options.seed))
    sent = [0]

    def gather(tensor: torch.Tensor, group: Any) -> list[torch.Tensor]:
        sent.append(tensor.nbytes)
        return gather_bytes(tensor, group)

    metric, times = fed(preds, target, dist_sync_fn=gather), []
    for _ in range(1 + 2 * options.runs):
        start = time.perf_counter()
        metric.compute()
        times.append(time.perf_counter() - start)
    if world > 1:
        dist.destroy_process_group()
    return statistics.median(times[1:]), sent[-1] / sum(len(image["scores"]) for image in preds)
