"""Writes the lines that let Inductor's code for a graph be replayed as a CUDA graph."""

import logging
import re

from voxfuse._compat.inductor import GeneratedGraph

_FEWEST_LAUNCHES = 16
# These operators are safe to capture beside Inductor's kernels. They read nothing back and draw no random numbers.
# Our attention is not among them, since it calls cuBLAS, which would keep a workspace in the recording's memory.
_CAPTURED = re.compile(
    r"voxfuse::(?!attend).*"
    r"|aten::_?(convolution|(adaptive_)?(avg|max)_pool|upsample_|(reflection|replication)_pad|empty).*"
)


def _reason_not_to_replay(graph: GeneratedGraph) -> str | None:
    if graph.has_own_cuda_graphs:
        return "Inductor's own CUDA graphs are on"
    if graph.gpu is None:
        return "it is not all on one GPU"
    if graph.launches < _FEWEST_LAUNCHES:
        return "it has few launches"
    return next((f"it calls {name}" for name in graph.operators if not _CAPTURED.fullmatch(name)), None)


def replay_lines(graph: GeneratedGraph) -> list[str]:
    if reason := _reason_not_to_replay(graph):
        logging.getLogger("voxfuse").info("voxfuse: a graph will not be replayed, since %s", reason)
        return []
    arguments = f"call, {graph.gpu}, {graph.mutated_inputs}"
    wrapper = f"Backward({arguments})" if graph.is_backward else f"Forward({arguments}, {graph.visible_outputs})"
    return ["import voxfuse.cudagraphs.policy", f"call = voxfuse.cudagraphs.policy.{wrapper}"]
