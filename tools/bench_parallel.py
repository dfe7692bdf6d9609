"""`voxfuse bench`, with its compilations side by side in many processes.

python tools/bench_parallel.py results.json NAME ...

Each process starts with empty caches and one Inductor thread. They take turns on the GPU, and nothing is timed while
another compiles, unless it is one of the last few networks. A workload is left out if any of its processes fails.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")

import torch
from rich.console import Console
from torch._inductor.output_code import CompiledFxGraph

from voxfuse.bench import measure, present
from voxfuse.bench.networks import FURTHER_NETWORKS, NETWORKS
from voxfuse.bench.workloads import find_workloads
from voxfuse.testing.accuracy import randomise, varied

ALL_NETWORKS = NETWORKS | FURTHER_NETWORKS
DEVICE = torch.device("cuda", 0)
PROCESSES = multiprocessing.get_context("fork")
GPU = PROCESSES.Lock()
COMPILING = PROCESSES.Value("i")


class Turns:
    """A compiled graph waits for the GPU. A training step keeps it to its end, since it holds its activations."""

    def __init__(self, trains):
        self.waited, self.holds, run = 0.0, False, CompiledFxGraph.__call__

        def run_in_turn(graph, inputs):
            with nullcontext(self.take()) if trains or self.holds else self.turn():
                return run(graph, inputs)

        self.run, CompiledFxGraph.__call__ = run, run_in_turn

    def take(self):
        if not self.holds:
            start = time.perf_counter()
            GPU.acquire()
            self.waited, self.holds = self.waited + time.perf_counter() - start, True

    def give_back(self):
        if self.holds:
            self.holds = False
            try:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            finally:
                GPU.release()

    @contextmanager
    def turn(self):
        self.take()
        try:
            yield
        finally:
            self.give_back()


def build(workload, contestants, built):
    """Waits for every other process to build or fail, since building uses the GPU out of turn."""
    try:
        torch.manual_seed(0)
        with DEVICE:
            # A network's check shares the timed model, to spare a compilation.
            checked = randomise((workload.checked_model or workload.model)())
            model = workload.model() if workload.checked_model else checked
        inputs = varied(measure.inputs_on(DEVICE, workload))
        twins = {each: each.prepared(model, inputs) for each in contestants}
        ours = {each: twin for each, twin in twins.items() if each.name.startswith(measure.OURS)}
        if workload.is_layer:
            for twin in ours.values():
                compile_layer(*twin)
        if model is not checked:
            ours = {each: each.prepared(checked, inputs) for each in ours}
        torch.cuda.synchronize()
        return checked, inputs, twins, ours
    finally:
        built.wait()


def compile_layer(layer, inputs):
    """On a thread that is then dropped, and with it whatever cuDNN chose while the GPU was busy."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.no_grad()(layer), *inputs).result()


def first_call(turns, contestant, step):
    """In seconds, less the wait for the GPU."""
    if not contestant.compiles:
        turns.take()
    start, waited = time.perf_counter(), turns.waited
    contestant.run(step)
    turns.give_back()
    return time.perf_counter() - start - (turns.waited - waited)


def work(name, contestants, built, results):
    """The process that compiles our side also checks it."""
    (workload,), accuracy, floor = find_workloads([name]), None, None
    turns = Turns(workload.trains)
    # The other workloads have all their contestants in one process, where the second must not free its strides.
    torch._dynamo.config.automatic_dynamic_shapes = name in ALL_NETWORKS
    try:
        checked, inputs, twins, ours = build(workload, contestants, built)
        steps, first_calls = {each: measure.step_of(workload, *twin) for each, twin in twins.items()}, {}
        for each, step in steps.items():
            first_calls[each] = first_call(turns, each, step)
            print(f"{name}, {each.name}: first call {first_calls[each]:.0f} s", flush=True)
        for each, twin in ours.items():
            if twin is not twins[each]:
                first_call(turns, each, measure.step_of(workload, *twin))
        if ours:
            with turns.turn(), measure.cudnn(autotune=False):
                accuracy = measure.check(workload, checked, inputs, ours.values())
                floor = measure.floor_of(workload, checked, inputs)
            print(f"{name}: {accuracy}", flush=True)
    finally:
        with COMPILING.get_lock():
            COMPILING.value -= 1
        turns.give_back()
    while COMPILING.value > (os.cpu_count() // 4 if name in ALL_NETWORKS else 0):
        time.sleep(0.2)

    CompiledFxGraph.__call__ = turns.run
    with turns.turn():
        costs = {
            label: replace(cost, first_call_seconds=first_calls[each])
            for each, step in steps.items()
            for label, cost in measure.costs_of(workload, each, step, print).items()
        }
    print(name, costs, flush=True)
    results.put(measure.Result(name, accuracy, floor_milliseconds=floor, costs=costs))


def in_own_cache(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, VOXFUSE_CACHE_DIR=cache)
        # Or the backward graph would compile while its process has the GPU.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            work(*arguments)


def jobs_of(workload):
    """The contestants of each process. A network has one for each compilation."""
    contestants = measure.contestants(workload)
    if workload.name not in ALL_NETWORKS:
        yield contestants
        return
    for compiled in (each for each in contestants if each.compiles):
        # Eager shares the process of its layout, and so the autotuning that has been done there.
        eager = [each for each in contestants if not each.compiles and each.layout == compiled.layout]
        # In channels-last it goes first, while the GPU is free. First calls are compared in the default layout.
        goes_first = workload.trains and compiled.layout == torch.channels_last_3d
        rivals = [*eager, compiled] if goes_first else [compiled, *eager]
        yield [compiled] if compiled.name == measure.OURS else rivals


def side_by_side(workloads):
    jobs = [(workload.name, contestants) for workload in workloads for contestants in jobs_of(workload)]
    COMPILING.value, built, parts = len(jobs), PROCESSES.Barrier(len(jobs)), PROCESSES.Queue()
    processes = [PROCESSES.Process(target=in_own_cache, args=(*job, built, parts)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    found = [parts.get() for process in processes if process.exitcode == 0]
    failed = {name for (name, _), process in zip(jobs, processes, strict=True) if process.exitcode}
    return [
        replace(ours, costs={k: cost for part in found if part.name == ours.name for k, cost in part.costs.items()})
        for workload in workloads
        for ours in found
        if ours.name == workload.name and ours.accuracy and ours.name not in failed
    ]


def main(path, *names):
    workloads, results = find_workloads(names), []
    for start in range(0, len(workloads), os.cpu_count()):
        results += side_by_side(workloads[start : start + os.cpu_count()])
    Path(path).write_text(present.as_json(results, DEVICE), encoding="utf-8")
    Console(width=200).print(present.table(results))
    sys.exit(len(results) < len(workloads) or not all(result.accuracy.passed for result in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
