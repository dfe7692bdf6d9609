"""The `torch.compile` backend. Our pass runs on the forward and backward graphs, and Inductor takes the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import Graph, GraphModule

from voxfuse._compat.patches import trace_tensors_compared_with_strings
from voxfuse.backend.guards import recompile_if_modules_change, recompile_if_switches_change
from voxfuse.backend.inductor import compile_with_inductor
from voxfuse.config import CompileSettings
from voxfuse.graph.match.nodes import hint, results_of, value
from voxfuse.graph.pipeline import rewrite
from voxfuse.graph.post_grad.channels_last import prefer_channels_last
from voxfuse.graph.pre_grad.decompositions import decompositions
from voxfuse.graph.pre_grad.norms import replace_early
from voxfuse.graph.pre_grad.recompute import PARTITIONING, save_pieces_of_inputs
from voxfuse.graph.report import Decision
from voxfuse.ops.call_cache import PLAIN_TYPES

Compiled = Callable[..., Any]

trace_tensors_compared_with_strings(backends=("voxfuse", "compile_graph", "plan_only"))


def _restore_strides(graph: Graph, promised: Sequence[Any]) -> None:
    """Inductor does this for its graphs. The rules leave fake strides stale, so each output is checked as it runs."""
    output = graph.output_node()
    results = results_of(graph)
    for index, (result, fake) in enumerate(zip(results, promised, strict=True)):
        if isinstance(fake, torch.Tensor) and fake.dim() > 1 and result.op != "placeholder":
            order = sorted(range(fake.dim()), key=lambda axis: -hint(fake.stride()[axis]))
            with graph.inserting_before(output):
                results[index] = graph.call_function(_in_order, (result, order))
    output.args = (tuple(results),)


def _in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    strides = [tensor.stride(axis) for axis in order if tensor.shape[axis] > 1]
    if strides == sorted(strides, reverse=True):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def compile_without_inductor(
    module: GraphModule, inputs: Sequence[Any], settings: CompileSettings, decisions: list[Decision] | None = None
) -> Compiled:
    """Runs the rest of each graph one operator at a time, which starts far sooner. Appends to `decisions`."""

    def compile_one(aten_module: GraphModule, _: Sequence[Any]) -> Compiled:
        graph = aten_module.graph
        promised = [result and value(result) for result in results_of(graph)]
        view_to_reshape(aten_module)
        prefer_channels_last(graph)
        ([] if decisions is None else decisions).extend(rewrite(graph, settings))
        _restore_strides(graph, promised)
        aten_module.recompile()
        return make_boxed_func(aten_module.forward)

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        save_pieces_of_inputs(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    compiler = aot_autograd(fw_compiler=compile_one, decompositions=decompositions(), partition_fn=partition)
    replace_early(module)
    with torch._functorch.config.patch(PARTITIONING):
        return compiler(module, inputs)


def _is_thin_subclass(argument: Any) -> bool:
    """Such as MONAI's MetaTensor. Dynamo has already traced its `__torch_function__`, and it has no dispatch."""
    is_subclass = isinstance(argument, torch.Tensor) and type(argument) not in PLAIN_TYPES
    return is_subclass and type(argument).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _on_plain_tensors(compiled: Compiled, inputs: Sequence[Any]) -> Compiled:
    """On a graph's first run AOTAutograd checks each operator, and refuses any that is given a subclass."""
    thin = list(map(_is_thin_subclass, inputs))

    def call(*arguments: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            plain = [x.as_subclass(torch.Tensor) if is_thin else x for x, is_thin in zip(arguments, thin, strict=True)]
        return compiled(*plain)

    return call if any(thin) else compiled


def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Compiled:
    settings = CompileSettings.current()
    recompile_if_switches_change(settings)
    recompile_if_modules_change()
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if any(isinstance(tensor, torch.Tensor) and tensor.device.type != "cpu" for tensor in values):
        return _on_plain_tensors(compile_with_inductor(module, inputs, settings), inputs)
    if settings.emulate or settings.strict:
        return _on_plain_tensors(compile_without_inductor(module, inputs, settings), inputs)
    return module.forward
