"""Runs a graph one operator at a time after our passes. On a CPU that starts far sooner than Inductor's code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from voxfuse._compat.fx import (
    OUTPUT_STRIDES,
    REALIZE,
    fake_tensor_prop,
    reorder_for_locality,
    view_to_reshape,
    visible_results,
)
from voxfuse._compat.inductor import allow_retained_graph, boxed, report_output_strides
from voxfuse.config import CompileSettings
from voxfuse.graph.match.aliasing import is_view
from voxfuse.graph.match.nodes import axes_by_stride, is_tensor, results_of, value
from voxfuse.graph.pipeline import Phase, run_passes
from voxfuse.graph.report import Decision, outcomes_of
from voxfuse.ops.graph_call import wrap

# Inductor's random operators ignore their seeds outside its own kernels, and padding a matrix means timing it.
INDUCTOR_SETTINGS = {"fallback_random": True, "shape_padding": False}
# What it compiles cannot be stored.
AUTOGRAD_SETTINGS = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


def _in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    strides = [tensor.stride(axis) for axis in order if tensor.shape[axis] > 1]
    if strides == sorted(strides, reverse=True):
        return tensor.detach()  # Autograd would not let the caller write to a view.
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _restore_strides(graph: Graph, promised: Sequence[Any]) -> None:
    """Gives the caller PyTorch's strides. Rewrites leave fake strides stale, so each result is checked as it runs."""
    for node in [node for node in graph.nodes if node.meta.get(REALIZE) and any(map(is_view, node.users))]:
        with graph.inserting_after(node):
            ordered = graph.call_function(_in_order, (node, axes_by_stride(value(node).stride())))
        node.replace_all_uses_with(ordered, lambda user, ordered=ordered: user is not ordered)
    output, results, visible = graph.output_node(), results_of(graph), visible_results(graph)
    for result, strides in dict(zip(results, promised, strict=True)).items():
        if result in visible and strides and result.op != "placeholder":
            with graph.inserting_before(output):
                output.replace_input_with(result, graph.call_function(_in_order, (result, axes_by_stride(strides))))


def _strides_of_results(graph: Graph) -> list[Any]:
    return [value(result).stride() if is_tensor(result) else None for result in results_of(graph)]


class Interpreter:
    """Stands in for InductorCompiler, and does to a graph what Inductor does before it runs our passes."""

    def __init__(self, settings: CompileSettings) -> None:
        self._settings, self.decisions = settings, list[Decision]()

    def __call__(self, module: GraphModule, inputs: Any, **how: Any) -> Callable[..., Any]:
        graph = module.graph
        view_to_reshape(module)
        with torch.no_grad():
            fake_tensor_prop(module, inputs)  # The saved tensors have the strides that the forward graph gave them.
        if how.get("is_backward"):
            allow_retained_graph()
        elif how.get("is_inference"):
            reorder_for_locality(graph)
        graph.output_node().meta[OUTPUT_STRIDES] = promised = _strides_of_results(graph)
        decisions = run_passes(graph, self._settings, Phase.POST_GRAD)
        self.decisions += decisions
        strides = _strides_of_results(graph)
        report_output_strides(lambda _: strides)
        _restore_strides(graph, promised)
        module.recompile()
        return boxed(wrap(lambda inputs: module.forward(*inputs), outcomes_of(decisions), []))
