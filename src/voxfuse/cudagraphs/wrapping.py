"""Ends Inductor's code for a graph with the line that lets it be replayed. So that line is in Inductor's cache too."""

import logging
import re
from typing import Any

from torch._guards import TracingContext
from torch._inductor import config, ir
from torch._inductor.graph import GraphLowering

_FEWEST_LAUNCHES = 16
# Operators outside Inductor's own kernels that only queue work: they read nothing back and draw no random numbers.
_CAPTURED = re.compile(
    r"voxfuse::.*|aten::_?(convolution|(adaptive_)?(avg|max)_pool|upsample_|(reflection|replication)_pad|empty).*"
)


def visible_outputs() -> int | None:
    """How many of the forward graph's outputs come before those that it saves for the backward graph."""
    context = TracingContext.try_get()
    return context.fw_metadata.num_forward if context and context.fw_metadata else None


def _can_be_captured(operation: Any) -> bool:
    if not isinstance(operation, ir.ExternKernel) or isinstance(operation, ir.MultiOutput):
        return True
    if type(operation) in (ir.ExternKernelOut, ir.RandomSeeds):
        return True  # it runs between graphs
    return operation.op_overload is not None and bool(_CAPTURED.fullmatch(operation.op_overload.name()))


def _reason_not_to_replay(graph: GraphLowering) -> str | None:
    if config.triton.cudagraphs:
        return "Inductor's own CUDA graphs are on"
    if set(graph.device_types) != {"cuda"} or len(graph.device_idxs) != 1:
        return "it is not all on one GPU"
    operations = [node.node for node in graph.scheduler.nodes]
    if sum(not isinstance(each, ir.MultiOutput | ir.NopKernel) for each in operations) < _FEWEST_LAUNCHES:
        return "it has few launches"
    blockers = (getattr(each, "op_overload", None) or type(each) for each in operations if not _can_be_captured(each))
    return next((f"it calls {blocker}" for blocker in blockers), None)


def write_wrapping(graph: GraphLowering, code: Any) -> None:
    if reason := _reason_not_to_replay(graph):
        logging.getLogger("voxfuse").info("voxfuse: a graph will not be replayed, since %s", reason)
        return
    arguments = f"call, {next(iter(graph.device_idxs))}, {sorted(graph.mutated_input_idxs)}"
    code.writeline("import voxfuse.cudagraphs.policy")
    if graph.is_backward:
        code.writeline(f"call = voxfuse.cudagraphs.policy.Backward({arguments})")
    else:
        visible = None if graph.is_inference else visible_outputs()
        code.writeline(f"call = voxfuse.cudagraphs.policy.Forward({arguments}, {visible})")
