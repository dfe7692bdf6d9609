"""Measures what a program meets beyond one steady call: the wait for its first result, and its later sizes.

Each measurement runs in a new process. The first of a workload starts with empty caches.
"""

import copy
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from voxfuse._compat.eager import graphs_traced
from voxfuse.api import optimize
from voxfuse.bench import measure
from voxfuse.bench.workloads import find_workloads
from voxfuse.testing import timing
from voxfuse.testing.accuracy import Accuracy, randomise

_COMPILERS: dict[str, Callable[[Any], Any]] = {
    "optimize": optimize,
    "optimize, each size alone": partial(optimize, dynamic=False),
    "optimize, compile=False": partial(optimize, compile=False),
    "torch.compile": lambda model: (model.decoder if hasattr(model, "decode") else model).compile(),
    "eager": lambda model: model,
}


@dataclass(frozen=True)
class Call:
    shape: tuple[int, ...] = ()  # If it is empty, the network's usual one is taken.
    is_tiled: bool = False


@dataclass(frozen=True)
class Process:
    """What one process does: it compiles a network in one way, and calls it at some sizes."""

    network: str
    compiler: str
    calls: tuple[Call, ...] = (Call(),)
    is_warm: bool = False  # If set, it finds the caches that the process before it left.
    mode: str = ""  # This is "predict" for a network that is otherwise trained.


@dataclass(frozen=True)
class Timed:
    workload: str
    how: str
    input: str
    wait_seconds: float  # The first call at this size took so long.
    milliseconds: float
    graphs: int  # Dynamo had traced so many by then.
    accuracy: Accuracy


def _first_calls(network: str) -> list[Process]:
    cold = [Process(network, compiler) for compiler in ("optimize", "optimize, compile=False", "torch.compile")]
    return [
        *(each for process in cold for each in (process, replace(process, is_warm=True))),
        Process(network, "eager"),
    ]


def _sizes(network: str, calls: tuple[Call, ...], mode: str = "") -> list[Process]:
    untiled = tuple(call for call in calls if not call.is_tiled)
    ways = {"optimize": calls, "optimize, each size alone": untiled[1:], "eager": calls}
    return [Process(network, compiler, each, mode=mode) for compiler, each in ways.items()]


_VOLUMES = (224, 224, 144), (216, 232, 152), (192, 208, 160), (160, 176, 136), (224, 224, 136)
_LATENTS = (21, 60, 104), (9, 90, 160), (13, 64, 64)
_DECODES = (*(Call((1, 16, *size)) for size in _LATENTS), *(Call((1, 16, *size), True) for size in _LATENTS[:2]))
PROGRAMS = {
    **{f"first-call:{name}": _first_calls(name) for name in ("nnunet_plain", "nnunet_predict", "wan_vae_decode")},
    "sizes:segresnet": _sizes("segresnet", tuple(Call((1, 4, *size)) for size in _VOLUMES), "predict"),
    "sizes:wan_vae_decode": _sizes("wan_vae_decode", _DECODES),
}


def programs_named(name: str) -> list[str]:
    """`sizes` and `first-call` each name a group."""
    return [each for each in PROGRAMS if name in (each, each.partition(":")[0])]


def run_process(name: str, process: Process, caches: str) -> list[Timed]:
    """This is the body of a new process."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches, VOXFUSE_CACHE_DIR=caches)
    os.environ["CUDA_CACHE_PATH"] = caches  # NVRTC keeps what it compiles there.
    (workload,), device, rows = find_workloads([process.network]), torch.device("cuda"), []
    workload = replace(workload, trains=False) if process.mode == "predict" else workload
    torch.manual_seed(0)
    plain = randomise(workload.model().to(device))
    model, (usual,) = copy.deepcopy(plain), measure.inputs_on(device, workload)
    start = time.perf_counter()
    # Users of an autoencoder compile it, or its decoder, and leave the loop over the frames to Python.
    _COMPILERS[process.compiler](getattr(model, "autoencoder", model))
    setting_up = time.perf_counter() - start
    for call in process.calls:
        for each in (plain, model) if call.is_tiled else ():
            each.get_submodule("autoencoder").enable_tiling()  # type: ignore[operator]
        inputs = [torch.randn(call.shape or usual.shape, dtype=usual.dtype, device=device)]
        with torch.no_grad():
            cost = timing.cost_of(measure.step_of(workload, model, inputs))
            accuracy = measure.check(workload, plain, inputs, [(model, inputs)])
        how, size = process.compiler + ", warm" * process.is_warm, "x".join(map(str, inputs[0].shape))
        wait, setting_up = setting_up + cost.first_call_seconds, 0
        rows.append(
            Timed(name, how, size + ", tiled" * call.is_tiled, wait, cost.milliseconds, graphs_traced(), accuracy)
        )
    return rows


def run_program(name: str, report: Callable[[str], None]) -> Iterator[Timed]:
    with tempfile.TemporaryDirectory() as folder:
        caches = folder
        for process in PROGRAMS[name]:
            report(process.compiler)
            caches = caches if process.is_warm else tempfile.mkdtemp(dir=folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                yield from child.submit(run_process, name, process, caches).result()
