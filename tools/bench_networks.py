"""`voxfuse bench networks`, with every compilation in a process of its own, so that they run side by side.

python tools/bench_networks.py results.json [NAME ...]

Each starts with empty caches and one Inductor thread. They take turns on the GPU, and nothing is timed until three
quarters of the cores are idle. A network is left out of the results if any of its processes fails.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")

import torch
from rich.console import Console
from torch._inductor.output_code import CompiledFxGraph

from voxfuse.bench import measure, present, timing
from voxfuse.bench.accuracy import randomise, varied
from voxfuse.bench.networks import NETWORKS
from voxfuse.bench.workloads import find_workloads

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
            model = randomise(workload.model())
        inputs = varied(measure.inputs_on(DEVICE, workload))
        twins = [each.prepared(model, inputs) for each in contestants]
        torch.cuda.synchronize()
        return model, inputs, twins
    finally:
        built.wait()


def work(name, contestants, built, results):
    """The process that compiles our side also checks it."""
    (workload,), steps, first_calls, accuracy = find_workloads([name]), {}, {}, None
    turns = Turns(workload.trains)
    try:
        model, inputs, twins = build(workload, contestants, built)
        for each, (twin, twin_inputs) in zip(contestants, twins, strict=True):
            steps[each] = measure.step_of(workload, twin, twin_inputs)
            if not each.compiles:
                turns.take()
            start, waited = time.perf_counter(), turns.waited
            each.run(steps[each])
            turns.give_back()
            first_calls[each] = time.perf_counter() - start - (turns.waited - waited)
            print(f"{name}, {each.name}: first call {first_calls[each]:.0f} s", flush=True)
            if each.name == measure.OURS:
                with turns.turn(), measure.cudnn(autotune=False):
                    accuracy = measure.check(workload, model, inputs, [(twin, twin_inputs)])
                    floor = measure.floor_of(workload, model, inputs)
                print(f"{name}: {accuracy}", flush=True)
    finally:
        with COMPILING.get_lock():
            COMPILING.value -= 1
        turns.give_back()
    while COMPILING.value > os.cpu_count() // 4:
        time.sleep(0.2)

    CompiledFxGraph.__call__ = turns.run
    with turns.turn():
        costs = {each: each.run(lambda step=step: timing.cost_of(step)) for each, step in steps.items()}
    costs = {each.name: replace(cost, first_call_seconds=first_calls[each]) for each, cost in costs.items()}
    print(name, costs, flush=True)
    results.put(measure.Result(name, accuracy, floor_milliseconds=floor if accuracy else None, costs=costs))


def in_own_cache(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, VOXFUSE_CACHE_DIR=cache)
        # Or the backward graph would compile while its process has the GPU.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            work(*arguments)


def main(path, *names):
    jobs = []
    for workload in find_workloads(names or list(NETWORKS)):
        contestants = measure.contestants(workload)
        for compiled in (each for each in contestants if each.compiles):
            # Eager shares the process of its layout, and so the autotuning that has been done there.
            eager = [each for each in contestants if not each.compiles and each.layout == compiled.layout]
            # In channels-last it goes first, while the GPU is free. First calls are compared in the default layout.
            goes_first = workload.trains and compiled.layout == torch.channels_last_3d
            rivals = [*eager, compiled] if goes_first else [compiled, *eager]
            jobs.append((workload.name, [compiled] if compiled.name == measure.OURS else rivals))
    COMPILING.value, built, parts = len(jobs), PROCESSES.Barrier(len(jobs)), PROCESSES.Queue()
    processes = [PROCESSES.Process(target=in_own_cache, args=(*job, built, parts)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    found = [parts.get() for process in processes if process.exitcode == 0]
    failed = {name for (name, _), process in zip(jobs, processes, strict=True) if process.exitcode}
    results = [
        replace(ours, costs={k: cost for part in found if part.name == ours.name for k, cost in part.costs.items()})
        for ours in found
        if ours.accuracy and ours.name not in failed
    ]
    Path(path).write_text(present.as_json(results, DEVICE), encoding="utf-8")
    Console(width=200).print(present.table(results))
    sys.exit(bool(failed) or not all(result.accuracy.passed for result in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
