"""Runs our pass inside Inductor, and compiles our kernels while it compiles its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from voxfuse import ops
from voxfuse._compat.patches import comparing_strides_by_size, fix_pool_indices, report_symbolic_strides
from voxfuse.backend.progress import reporting
from voxfuse.config import CompileSettings
from voxfuse.cudagraphs.wrapping import visible_outputs, write_wrapping
from voxfuse.graph.match.nodes import device_of, is_tensor, value
from voxfuse.graph.pipeline import rewrite
from voxfuse.graph.post_grad.channels_last import prefer_channels_last
from voxfuse.graph.post_grad.foreach import batch_small_values
from voxfuse.graph.post_grad.realize import THRESHOLDS, mark_stored_values, unroll_pools
from voxfuse.graph.pre_grad.decompositions import decompositions
from voxfuse.graph.pre_grad.norms import replace_early
from voxfuse.graph.pre_grad.recompute import PARTITIONING, save_pieces_of_inputs
from voxfuse.ops.loader import program_of
from voxfuse.runtime.nvrtc import cubin_of


def _write_direct_call(call: Any, write_line: Callable[[str], None]) -> None:
    """Below autograd the dispatcher has nothing to add, and it takes as long as a launch."""
    V.graph.wrapper_code.add_import_once("import voxfuse.ops")
    # Inductor has no hook at the end of a graph's code. A drop-in also gets here under other backends.
    if isinstance(config.post_grad_custom_pre_pass, _FusionPass):
        V.graph.wrapper_code.generate_end = partial(write_wrapping, V.graph)  # type: ignore[method-assign]
    arguments = ", ".join([*call.codegen_args(), *call.codegen_kwargs()])
    write_line(f"{call.get_name()} = voxfuse.ops.IMPLEMENTATIONS[{call.op_overload._opname!r}]({arguments})")


for _name in ops.IMPLEMENTATIONS:
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.voxfuse.{_name}.default"] = CustomCodegen(_write_direct_call)


def _hash_of_sources(extra: str = "") -> bytes:
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py")))), extra=extra)


class _PartitionPass(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        save_pieces_of_inputs(graph)

    def uuid(self) -> bytes:
        return _hash_of_sources()


class _FusionPass(CustomGraphPass):
    def __init__(self, settings: CompileSettings) -> None:
        self._settings = settings

    def __call__(self, graph: Graph) -> None:
        prefer_channels_last(graph)
        decisions = rewrite(graph, self._settings)
        fix_pool_indices(graph)
        unroll_pools(graph)
        mark_stored_values(graph)
        batch_small_values(graph)
        on_gpu = next((node for node in graph.nodes if is_tensor(node) and value(node).is_cuda), None)
        for decision in decisions:
            if on_gpu and decision.plan and decision.problem:
                source = program_of(decision.problem, decision.plan).source
                _kernels.start(source, self._settings.gpu(device_of(on_gpu)).architecture)

    def uuid(self) -> bytes:
        # Inductor's own key leaves out which saved tensors the code may overwrite, so retained graphs would go wrong.
        return _hash_of_sources(repr((self._settings, visible_outputs(), get_donated_idxs())))


class _Kernels:
    """Those of the graph that is being compiled. Dynamo's lock allows only one at a time."""

    def __init__(self) -> None:
        self._threads: ThreadPoolExecutor | None = None
        self._started: dict[str, Future[bytes]] = {}

    def start(self, source: str, architecture: str) -> None:
        if self._threads and source not in self._started:
            self._started[source] = self._threads.submit(cubin_of, source, architecture)

    def _status(self) -> str:
        started = list(self._started.values())
        return f"compiling a graph, {sum(kernel.done() for kernel in started)} of {len(started)} kernels ready"

    def beside_inductor(self, *args: Any, **kwargs: Any) -> Any:
        """They go into the cache on disk. One that fails raises its error again when the graph runs."""
        self._started = {}
        with reporting(self._status), ThreadPoolExecutor() as self._threads:
            return compile_fx_inner(*args, **kwargs)


_kernels = _Kernels()


def _compile_one_graph(*args: Any, **kwargs: Any) -> Any:
    with comparing_strides_by_size():
        compiled = _kernels.beside_inductor(*args, **kwargs)
    report_symbolic_strides(compiled)
    return compiled


def compile_with_inductor(module: GraphModule, inputs: Sequence[Any], settings: CompileSettings) -> Callable[..., Any]:
    """A graph without a five-dimensional tensor gets Inductor as it comes."""
    values = (
        node.meta.get("example_value")
        for graph in module.modules()
        if isinstance(graph, GraphModule)
        for node in graph.graph.nodes
    )
    if not any(isinstance(tensor, torch.Tensor) and tensor.dim() == 5 for tensor in values):
        return compile_fx(module, inputs)  # type: ignore[return-value]
    replace_early(module)
    patches = {
        "joint_custom_pre_pass": _PartitionPass(),
        "post_grad_custom_pre_pass": _FusionPass(settings),
        **THRESHOLDS,
    }
    with torch._functorch.config.patch(PARTITIONING):
        return compile_fx(module, inputs, _compile_one_graph, patches, decompositions())  # type: ignore[return-value]
