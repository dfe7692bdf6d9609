"""Compiles a graph's kernels on other threads while Inductor generates its own."""

from collections.abc import Iterable
from concurrent.futures import Future, wait

from voxfuse.backend import progress
from voxfuse.graph.report import Decision
from voxfuse.ops.loader import program_of
from voxfuse.runtime.nvrtc import start_compiling


def start_kernels(decisions: Iterable[Decision], architecture: str) -> set[Future[bytes]]:
    """The kernels go into the cache on disk. One that fails raises its error again when the graph runs."""
    sources = {program_of(each.problem, each.plan).source for each in decisions if each.plan and each.problem}
    return {running for source in sources if (running := start_compiling(source, architecture))}


def wait_for_kernels(kernels: set[Future[bytes]]) -> None:
    with progress.phase(lambda: f"compiling kernels, {sum(each.done() for each in kernels)} of {len(kernels)} ready"):
        wait(kernels)
