"""Real processes in a real process group, started once and given one function after another."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

MOST_RANKS = 4
TIMEOUT = 120
_SLOW_IMPORTS = ["lightning_map.metric", "pytorch_lightning", "lightning.pytorch", "torch._dynamo", "pytest"]
_SLOW_IMPORTS += ["accelerate", "transformers.trainer"]
# NCCL needs a GPU for each rank. Over Gloo they can share one, which still runs the merge there.
SETUPS = {"gloo": ("gloo", "cpu")}
if torch.cuda.is_available():
    SETUPS["gloo-cuda"] = ("gloo", "cuda")
    SETUPS |= {"nccl": ("nccl", "cuda")} if dist.is_nccl_available() else {}
_own_device = torch.device("cpu")


class Ranks:
    """`run(world, function, *args)` calls the function on `world` ranks, and returns each one's result."""

    def __init__(self, backend, device):
        self.backend = backend
        #: Where to compute what the ranks should equal: sums may round differently on another device.
        self.device = torch.device(device)
        self.workers = []
        self.world = self.store = None
        self.folder = tempfile.TemporaryDirectory()
        self.groups = 0

    def run(self, world, function, *args, **kwargs):
        if self.backend == "nccl" and world > torch.cuda.device_count():
            pytest.skip(f"needs {world} GPUs")
        self.workers = self.workers or [self._start(rank) for rank in range(MOST_RANKS)]
        if world != self.world:
            self.groups += 1
            self.world, self.store = world, Path(self.folder.name, str(self.groups)).as_uri()
        pipes = [pipe for _, pipe in self.workers[:world]]
        results = {}
        try:
            for pipe in pipes:
                # Plain pickle, as multiprocessing's would open a shared memory file for each tensor.
                pipe.send_bytes(pickle.dumps((world, self.store, function, args, kwargs)))
            while len(results) < world:
                ready = wait([pipe for pipe in pipes if pipe not in results], TIMEOUT)
                assert ready, "a rank hangs"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers, self.world = [], None

    def _start(self, rank):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, self.backend, self.device, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours


@pytest.fixture(scope="module", params=SETUPS)
def ranks(request):
    pool = Ranks(*SETUPS[request.param])
    yield pool
    pool.stop()
    pool.folder.cleanup()


def own_device():
    """Where the calling process computes."""
    return _own_device


class _Sent(Exception):
    pass


def as_ranks(call, metrics):
    """What `call(metric)` gives on rank 0, if the `metrics` are those of all ranks. It needs no processes."""
    messages = []

    def keep(message, group):
        messages.append(message)
        raise _Sent

    for metric in metrics:
        metric.distributed_available_fn, metric.dist_sync_fn = lambda: True, keep
        with contextlib.suppress(_Sent):
            call(metric)
    metrics[0].dist_sync_fn = lambda message, group: messages
    return call(metrics[0])


def with_warnings(call, *args, **kwargs):
    """`(result, the messages of its warnings)`"""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(*args, **kwargs), [str(warning.message) for warning in caught]


def _serve(rank, backend, device, pipe):
    global _own_device
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    if device.type == "cuda":
        _own_device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(_own_device)
    joined = None
    while True:
        task = pipe.recv_bytes()
        try:
            world, store, function, args, kwargs = pickle.loads(task)
            if store != joined:
                if joined:
                    dist.destroy_process_group()
                dist.init_process_group(backend, store, timedelta(seconds=TIMEOUT), world, rank)
                joined = store
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except Exception:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
