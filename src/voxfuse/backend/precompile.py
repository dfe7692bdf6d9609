"""Compiles a graph's kernels on other threads while Inductor generates its own."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from voxfuse.backend import progress
from voxfuse.graph.report import Decision
from voxfuse.ops.loader import program_of
from voxfuse.runtime.nvrtc import cubin_of


class Precompiler:
    """The kernels go into the cache on disk. One that fails raises its error again when the graph runs."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads, self._started = threads, dict[str, Future[bytes]]()

    def start(self, decision: Decision, architecture: str) -> None:
        if decision.plan and decision.problem:
            source = program_of(decision.problem, decision.plan).source
            if source not in self._started:
                self._started[source] = self._threads.submit(cubin_of, source, architecture)

    def finish(self) -> None:
        kernels = list(self._started.values())
        with progress.phase(lambda: f"compiling kernels, {sum(k.done() for k in kernels)} of {len(kernels)} ready"):
            wait(kernels)


@contextmanager
def precompiling() -> Iterator[Precompiler]:
    with ThreadPoolExecutor() as threads:
        yield (precompiler := Precompiler(threads))
        precompiler.finish()
