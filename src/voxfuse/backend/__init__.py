"""The `torch.compile` backend. Our passes run on the forward and backward graphs, and Inductor takes the rest."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from voxfuse._compat import ddp, faults, patches
from voxfuse._compat.dynamo import inductor_options, without_profiler_marks
from voxfuse._compat.eager import subclass_overrides_disabled
from voxfuse._compat.inductor import JOINT_PASS, POST_GRAD_PASS, after_users_pass, compile_module
from voxfuse._compat.speed import quick_compilation
from voxfuse.backend import interpreter, progress
from voxfuse.backend.guards import add_guards
from voxfuse.backend.inductor import InductorCompiler
from voxfuse.backend.sizes import factor_sizes, with_quotients
from voxfuse.config import CompileSettings, unsupported_reason
from voxfuse.graph.match.aliasing import refresh_views
from voxfuse.graph.match.nodes import example
from voxfuse.graph.pipeline import Phase, run_passes
from voxfuse.graph.post_grad.foreach import BATCHING
from voxfuse.graph.post_grad.realize import THRESHOLDS
from voxfuse.graph.pre_grad.decompositions import decompositions
from voxfuse.graph.pre_grad.recompute import PARTITIONING
from voxfuse.graph.pre_grad.validation import RefusedByPyTorch
from voxfuse.graph.report import Decision
from voxfuse.ops import convolve, watching
from voxfuse.ops.arguments import FUNCTIONS
from voxfuse.ops.call_cache import PLAIN_TYPES

Compiled = Callable[..., Any]


def _nodes_of(module: GraphModule) -> Iterator[Node]:
    return (node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)


def _tensors_of(module: GraphModule) -> Iterator[torch.Tensor]:
    return (value for value in map(example, _nodes_of(module)) if isinstance(value, torch.Tensor))


def _convolutions_of(module: GraphModule) -> Iterator[Node]:
    return (node for node in _nodes_of(module) if node.target in (*FUNCTIONS, convolve))


def _convolves(module: GraphModule) -> bool:
    return any(_convolutions_of(module))


def _compile(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: CompileSettings,
    compiler: InductorCompiler | interpreter.Interpreter,
    options: Mapping[str, Any],
    autograd_options: Mapping[str, Any],
) -> Compiled:
    def joint_pass(graph: Graph) -> None:
        run_passes(graph, settings, Phase.JOINT)

    passes = {JOINT_PASS: joint_pass}
    if isinstance(compiler, InductorCompiler):
        passes[POST_GRAD_PASS] = compiler.post_grad_pass
    else:
        options, autograd_options = (
            {**options, **interpreter.INDUCTOR_SETTINGS},
            {**autograd_options, **interpreter.AUTOGRAD_SETTINGS},
        )
    options = {
        **options,
        **{k: after_users_pass(k, options, run, repr(settings)) for k, run in passes.items()},
    }
    # What suits volumes and convolutions need not suit the rest, so a graph without any keeps Inductor's own choices.
    has_volumes = _convolves(module) or any(tensor.dim() == 5 for tensor in _tensors_of(module))
    divisors: dict[int, int] = {}
    if has_volumes:
        inputs, divisors = factor_sizes(module, inputs)
        run_passes(module.graph, settings, Phase.PRE_GRAD)
        module.recompile()
        options, autograd_options = {**THRESHOLDS, **BATCHING, **options}, {**PARTITIONING, **autograd_options}
    with progress.phase("tracing the operators and their gradients"):
        table = decompositions() if has_volumes else None
        compiled = compile_module(module, inputs, compiler, options, autograd_options, table, refresh_views)
        return with_quotients(compiled, divisors)


def _as_traced(module: GraphModule) -> Compiled:
    """Leaves a graph on the CPU to PyTorch, and lets `watch()` say so."""
    reason = unsupported_reason(torch.device("cpu"), torch.float32, emulating=False) or ""
    calls = [node for node in module.graph.nodes if node.target in FUNCTIONS]
    outcomes = [(watching.PYTORCH, node.target.__name__, reason) for node in calls]

    def call(*arguments: Any) -> Any:
        watching.count(*outcomes)
        return module.forward(*arguments)

    return call


def _raising(error: BaseException) -> Compiled:
    def call(*_: Any) -> Any:
        raise copy.copy(error)

    return call


def _refusal_of_fp8(module: GraphModule, settings: CompileSettings) -> RuntimeError | None:
    if not settings.precision:
        return None
    emulating = settings.emulate or bool(settings.assumed_gpu)
    for output in map(example, _convolutions_of(module)):
        if output.requires_grad:
            reason: str | None = "it has no gradients. Call the model under torch.no_grad()"
        elif not (reason := unsupported_reason(output.device, output.dtype, emulating)):
            gpu = settings.gpu(output.device)
            reason = None if gpu.has_fp8 else f"it needs a GPU from sm_89 on, and this one is {gpu.architecture}"
        if reason:
            return RuntimeError(f'voxfuse cannot run this call with precision="fp8": {reason}')
    return None


def _is_thin_subclass(argument: Any) -> bool:
    """Dynamo has already traced such a subclass's `__torch_function__`, and it has no `__torch_dispatch__`."""
    is_subclass = isinstance(argument, torch.Tensor) and type(argument) not in PLAIN_TYPES
    return is_subclass and type(argument).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _on_plain_tensors(compiled: Compiled, inputs: Sequence[Any]) -> Compiled:
    """On a graph's first run AOTAutograd checks each operator, and refuses any that is given a subclass."""
    thin = list(map(_is_thin_subclass, inputs))

    def call(*arguments: Any) -> Any:
        with subclass_overrides_disabled():
            plain = [x.as_subclass(torch.Tensor) if is_thin else x for x, is_thin in zip(arguments, thin, strict=True)]
        return compiled(*plain)

    return call if any(thin) else compiled


def _compiler_for(module: GraphModule, settings: CompileSettings) -> InductorCompiler | interpreter.Interpreter:
    on_cpu = all(tensor.device.type == "cpu" for tensor in _tensors_of(module))
    return interpreter.Interpreter(settings) if on_cpu else InductorCompiler(settings)


@patches.mark_backend
def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    tune: bool | None = None,
    precision: str | None = None,
) -> Compiled:
    """`mode` and `options` are those of `torch.compile`, and go to Inductor."""
    faults.warn_if_untested()
    settings, options = CompileSettings.current(tune, precision), inductor_options(mode, options)
    add_guards(settings)
    if error := _refusal_of_fp8(module, settings):
        return _raising(error)
    compiler = _compiler_for(module, settings)
    if isinstance(compiler, interpreter.Interpreter) and not (settings.emulate or settings.strict):
        return _as_traced(module)
    try:
        return _on_plain_tensors(_compile(module, inputs, settings, compiler, options, {}), inputs)
    except RefusedByPyTorch as refusal:
        return _raising(refusal.error)


def plan_graph(module: GraphModule, inputs: Sequence[Any], settings: CompileSettings) -> list[Decision]:
    """Returns what would become of each convolution, in the backward graph too."""
    if error := _refusal_of_fp8(module, settings):
        raise error
    compiler = interpreter.Interpreter(settings)
    _compile(module, inputs, settings, compiler, {}, {"force_non_lazy_backward_lowering": True})
    return compiler.decisions


@contextmanager
def _tracing() -> Iterator[None]:
    with progress.phase("Dynamo is tracing the model"), quick_compilation(), without_profiler_marks():
        yield


patches.around_tracing(_tracing)
patches.take_over_outer_compile(compile_graph)
ddp.keep_graphs_whole(_convolves)
