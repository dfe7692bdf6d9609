"""The private APIs of AOTAutograd and Inductor, and the workarounds for what they compile wrongly."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext
from torch._inductor import config, ir
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.fx_passes import joint_graph
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import Identity

from voxfuse._compat import faults
from voxfuse._compat.peak_memory import ordering_on_demand
from voxfuse._compat.realizing import realizing
from voxfuse._compat.scheduling import scheduling
from voxfuse._compat.triton_code import lasting_masks, narrow_sizes

# The settings of Inductor that hold a pass over the joint graph, and one over each graph after partitioning.
JOINT_PASS, POST_GRAD_PASS = "joint_custom_pre_pass", "post_grad_custom_pre_pass"


def compile_module(
    module: GraphModule,
    inputs: Sequence[Any],
    compile_one: Callable[..., Any],
    settings: Mapping[str, Any],
    autograd_settings: Mapping[str, Any],
    decompositions: dict[Any, Callable[..., Any]] | None,
    refresh_views: Callable[[Graph], None],
) -> Callable[..., Any]:
    """Traces Dynamo's graph to ATen, and gives each forward, backward or inference graph to `compile_one`."""
    with (
        autograd_config.patch(dict(autograd_settings)),
        _without_range_warnings(),
        _before_donation(refresh_views),
        _keeping_roundings(),
    ):
        return compile_fx(module, inputs, compile_one, dict(settings), decompositions)  # type: ignore[return-value]


def _keeping_roundings() -> AbstractContextManager[Any]:
    """Lets Inductor merge two casts only if the first is not the narrower, as later releases do."""
    if not faults.ROUNDINGS_DROPPED.is_present:
        return nullcontext()
    (merging,) = joint_graph.patterns["call_function", torch.ops.prims.convert_element_type.default]
    return patch.object(
        merging, "extra_check", lambda match: match.kwargs["dtype1"].itemsize >= match.kwargs["dtype2"].itemsize
    )


def _before_donation(prepare: Callable[[Graph], None]) -> AbstractContextManager[Any]:
    """Runs `prepare` on the forward graph, just before AOTAutograd picks the saved tensors that may be overwritten."""
    collect = graph_compile.collect_bw_donated_buffer_idxs

    def prepare_and_collect(module: GraphModule, *rest: Any) -> Any:
        prepare(module.graph)
        return collect(module, *rest)

    if not faults.RESULT_OVERWRITTEN.is_present:
        return nullcontext()
    return patch.object(graph_compile, "collect_bw_donated_buffer_idxs", prepare_and_collect)


@contextmanager
def _without_range_warnings() -> Iterator[None]:
    """PyTorch logs each failure to bound a symbolic size, though it then goes on without the bound."""
    with patch.object(logging.getLogger("torch.utils._sympy.interp"), "disabled", True):
        yield


def boxed(call: Any) -> Callable[..., Any]:
    """Tells AOTAutograd that the function takes its arguments in one list."""
    call._boxed_call = True
    return call  # type: ignore[no-any-return]


# ---- Passes ----


def _hash_of_sources(extra: str) -> bytes:
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py")))), extra=extra)


class _Pass(CustomGraphPass):
    def __init__(self, ours: Callable[[Graph], None], key: str, users: Sequence[Any]) -> None:
        self._ours, self._key, self._users = ours, key, users

    def __call__(self, graph: Graph) -> None:
        for each in self._users:
            wants_mode = "is_inference" in signature(each).parameters
            each(graph, **({"is_inference": visible_outputs() is None} if wants_mode else {}))
        self._ours(graph)

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users]
        if None in theirs:
            return None  # Inductor does not cache the work of a pass that it cannot identify.
        # Inductor's own key leaves out which saved tensors the code may overwrite.
        return _hash_of_sources(repr((self._key, visible_outputs(), get_donated_idxs()))), theirs


def after_users_pass(name: str, options: Mapping[str, Any], ours: Callable[[Graph], None], key: str) -> Any:
    """Returns a value for Inductor's setting `name`. The user's own passes run first, on the graph that they expect."""
    users = options.get(name, getattr(config, name))
    return _Pass(ours, key, users if isinstance(users, (list, tuple)) else [users] * (users is not None))


def visible_outputs() -> int | None:
    """Returns how many of the forward graph's outputs come before those that it saves for the backward graph."""
    context = TracingContext.try_get()
    return context.fw_metadata.num_forward if context and context.fw_metadata else None


def report_output_strides(strides: Callable[[Any], list[Any]]) -> None:
    """Tells AOTAutograd the strides of the saved tensors. `strides` is given the environment of symbolic sizes."""
    context: Any = TracingContext.try_get()
    if context and context.output_strides is not None:
        context.output_strides[:] = strides(context.fake_mode.shape_env)


def allow_retained_graph() -> None:
    """Tells AOTAutograd that the backward graph, which is compiled now, leaves a retained graph's tensors intact."""
    if faults.RETAINED_GRAPH_REFUSED.is_present:
        (get_donated_idxs() or []).clear()


# ---- Generated code ----


@dataclass(frozen=True)
class GeneratedGraph:
    """What Inductor knows of a graph once it has written its `call` function."""

    is_backward: bool
    visible_outputs: int | None  # None for inference and for a backward graph
    gpu: int | None  # None unless all its tensors are on one GPU
    mutated_inputs: list[int]
    overwritten_inputs: list[int]  # the saved tensors whose memory it uses again
    launches: int
    operators: list[str]  # those that it calls beside its own kernels, other than with `out=`
    has_own_cuda_graphs: bool


def _describe(graph: Any) -> GeneratedGraph:
    operations = [node.node for node in graph.scheduler.nodes]
    external = [
        each for each in operations if isinstance(each, ir.ExternKernel) and not isinstance(each, ir.MultiOutput)
    ]
    on_one_gpu = set(graph.device_types) == {"cuda"} and len(graph.device_idxs) == 1
    return GeneratedGraph(
        graph.is_backward,
        None if graph.is_inference or graph.is_backward else visible_outputs(),
        next(iter(graph.device_idxs)) if on_one_gpu else None,
        sorted(graph.mutated_input_idxs),
        list(get_donated_idxs() or ()) if graph.is_backward else [],
        sum(not isinstance(each, ir.MultiOutput | ir.NopKernel) for each in operations),
        [
            each.op_overload.name() if each.op_overload else type(each).__name__
            for each in external
            if type(each) not in (ir.ExternKernelOut, ir.RandomSeeds)
        ],
        config.triton.cudagraphs,
    )


def call_directly(names: Collection[str], module: str, table: str) -> None:
    """Makes generated code call our operators through a table, since the dispatcher takes as long as a launch."""

    def write_call(call: Any, write_line: Callable[[str], None]) -> None:
        V.graph.wrapper_code.add_import_once(f"import {module}")
        arguments = ", ".join([*call.codegen_args(), *call.codegen_kwargs()])
        write_line(f"{call.get_name()} = {module}.{table}[{call.op_overload._opname!r}]({arguments})")

    for name in names:
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.voxfuse.{name}.default"] = CustomCodegen(write_call)


def generate_code(
    module: GraphModule, inputs: Any, last_lines: Callable[[GeneratedGraph], list[str]], **how: Any
) -> Any:
    """Compiles one ATen graph. The code ends with `last_lines`, so those are in Inductor's cache too."""

    def end(wrapper: Any, code: Any) -> None:
        if type(wrapper) is PythonWrapperCodegen:
            code.writelines(last_lines(_describe(V.graph)))

    if faults.PARAMETERS_ASSUMED_ALIGNED.is_present and not how.get("cudagraphs"):
        how["static_input_idxs"] = []  # Each call then checks them, and copies a misaligned one.
    with (
        patch.object(PythonWrapperCodegen, "generate_end", end),
        _comparing_strides_by_size(),
        comparable_offsets(),
        realizing(),
        scheduling(),
        ordering_on_demand(),
        narrow_sizes(),
        lasting_masks(),
        _without_range_warnings(),
    ):
        compiled: Any = compile_fx_inner(module, inputs, **how)
    if how.get("is_backward"):
        if not (config.cpp_wrapper or config.fx_wrapper):  # These have no last lines.
            allow_retained_graph()
    elif not how.get("is_inference") and faults.SAVED_STRIDES_FIXED.is_present and compiled.output_strides:
        texts = compiled.output_strides
        report_output_strides(lambda shapes: [each and tuple(map(shapes.deserialize_symexpr, each)) for each in texts])
    return compiled


def comparable_offsets() -> AbstractContextManager[Any]:
    """Inductor wraps the offset of each part of a `cat` in Identity, whose value SymPy must be told how to find."""
    if not faults.PADDING_INSIDE_CAT.is_present:
        return nullcontext()
    return patch.object(Identity, "_eval_evalf", lambda self, digits: self.args[0]._eval_evalf(digits))


@contextmanager
def _comparing_strides_by_size() -> Iterator[None]:
    """The remainder that Inductor also tries helps only where sizes depend on the data."""
    if not faults.STRIDE_REMAINDER.is_present:
        yield
        return
    with_remainder = ir.Layout._stride_expr_ge_or_false

    def is_at_least(left: Any, right: Any) -> Any:
        if free_unbacked_symbols((left, right)):
            return with_remainder(left, right)
        return V.graph.sizevars.guard_or_false(sympy.Ge(left, right))

    with patch.object(ir.Layout, "_stride_expr_ge_or_false", staticmethod(is_at_least)):
        yield
