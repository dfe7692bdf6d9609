"""Changes to Dynamo's tracer. They affect only the graphs that voxfuse compiles."""

import functools
import sys
import typing
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TensorVariable, UnspecializedNNModuleVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.builtin import BuiltinVariable
from torch._dynamo.variables.functions import SkipFunctionVariable
from torch._dynamo.variables.lists import RangeIteratorVariable
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState
from torch._guards import TracingContext

from voxfuse._compat import faults
from voxfuse._compat.eager import CALL_SLOT, ConvolutionModule, ModeOutsideGraphs, ModuleCall

_LONGEST_UNROLLED_LOOP = 256
_last_node_before_loop = WeakKeyDictionary[Any, Any]()


def mark_backend(backend: Any) -> Any:
    """Says that the patches apply to the graphs of this backend."""
    backend.is_voxfuse = True
    return backend


def _innermost_backend(output: Any) -> Any:
    """Dynamo wraps a backend for debugging, `torch.compile` for its options, and DDP to cut its graphs."""
    backend = output.compiler_fn
    while inner := (
        getattr(backend, "_torchdynamo_orig_backend", None)
        or getattr(backend, "compiler_fn", None)
        or getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
    ):
        backend = inner
    return backend


def _holds_optimised_module(context: Any) -> bool:
    return getattr(context, "holds_optimised_module", False)


def _is_ours(output: Any) -> bool:
    """`output` is the graph that a tracer builds."""
    return _holds_optimised_module(output.tracing_context) or getattr(_innermost_backend(output), "is_voxfuse", False)


def _before(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Runs the decorated function before a method. The method itself runs only if that returns None."""

    def patch(first: Callable[..., Any]) -> None:
        method = getattr(owner, name, lambda *_: None)

        @functools.wraps(method)
        def both(*args: Any, **kwargs: Any) -> Any:
            result = first(*args, **kwargs)
            return method(*args, **kwargs) if result is None else result

        setattr(owner, name, both)

    return patch


if faults.TENSOR_COMPARED_WITH_STRING.is_present:

    @_before(TensorVariable, "method___eq__")
    def _compare_with_string(tensor: Any, tracer: Any, other: Any) -> Any:
        is_text = (
            type(tensor) is TensorVariable and other.is_python_constant() and type(other.as_python_constant()) is str
        )
        applies = is_text and faults.TENSOR_COMPARED_WITH_STRING.is_present and _is_ours(tracer.output)
        return ConstantVariable.create(False) if applies else None


@_before(InliningInstructionTranslator, "get_globals_source_and_value")
def _read_globals_directly(tracer: Any, name: str) -> Any:
    scope = tracer.f_globals
    is_imported = getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope
    if is_imported or not (faults.GLOBALS_IMPORTED_BY_NAME.is_present and _is_ours(tracer.output)):
        return None
    source = GlobalSource(tracer.output.install_global_by_id("___unnamed_scope", scope))
    return scope, VariableBuilder(tracer, source)(scope), DictGetItemSource(source, name)


@_before(SkipFunctionVariable, "call_function")
def _trace_jit_isinstance(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    if function.value is not torch.jit.isinstance or not (faults.JIT_ISINSTANCE.is_present and _is_ours(tracer.output)):
        return None
    # For a type such as List[Tensor] it looks at the elements too, which isinstance does not.
    wanted = args[1].as_python_constant() if len(args) == 2 and args[1].is_python_constant() else None
    is_plain_class = isinstance(wanted, type) and typing.get_origin(wanted) is None
    return BuiltinVariable(isinstance).call_function(tracer, args, {}) if is_plain_class else None


@_before(VariableBuilder, "_wrap")
def _take_numpy_bool_as_constant(builder: Any, value: Any) -> Any:
    if type(value) is not numpy.bool_ or not (faults.BRANCH_ON_NUMPY_BOOL.is_present and _is_ours(builder.tx.output)):
        return None
    builder.install_guards(GuardBuilder.ID_MATCH)  # NumPy has one object for each truth value.
    return ConstantVariable.create(bool(value))


@_before(SymbolicTorchFunctionState, "in_torch_function_mode")
def _overlook_our_modes(state: Any) -> Any:
    are_ours = all(isinstance(mode.value, ModeOutsideGraphs) for mode in state.mode_stack)
    return False if are_ours and faults.NUMPY_UNDER_A_MODE.is_present else None


@_before(RangeIteratorVariable, "tp_iternext_impl" if faults.RELEASE >= (2, 13) else "next_variable")
def _leave_long_loops_to_python(passes: Any, tracer: Any) -> None:
    """Breaks the graph once a pass has added to it, since a loop that only computes constants does no harm."""
    output = tracer.output
    if passes.len < _LONGEST_UNROLLED_LOOP or not (faults.LONG_LOOPS_UNROLLED.is_present and _is_ours(output)):
        return
    last = next(iter(reversed(output.graph.nodes)), None)
    may_break = output.is_root_tracer() and not (output.root_tx.one_graph or output.root_tx.error_on_graph_break)
    if _last_node_before_loop.setdefault(passes, last) is not last and may_break:
        unimplemented(
            gb_type=f"A loop of more than {_LONGEST_UNROLLED_LOOP} passes in {tracer.f_code.co_name} runs in Python",
            context="",
            explanation="voxfuse does not unroll it, because compiling every pass would take minutes.",
            hints=[],
        )


@_before(OutputGraph, "get_graph_sizes_structured")
def _log_no_sizes(output: Any) -> Any:
    """Dynamo prints each size of each node for its metrics, which takes seconds where sizes are free."""
    return {} if _is_ours(output) else None


def around_tracing(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enters the context whenever Dynamo traces a function for voxfuse. Its backend then runs within it too."""
    run = InstructionTranslator.run

    def run_within(tracer: Any) -> None:
        with context() if _is_ours(tracer.output) else nullcontext():
            run(tracer)

    InstructionTranslator.run = run_within  # type: ignore[method-assign, assignment]


def take_over_outer_compile(backend: Callable[..., Any]) -> None:
    """Sends a graph of plain `torch.compile` to `backend` if an optimised module's convolution is traced into it.

    Dynamo inlines a module's `forward` without looking at the call that `optimize` put in its place.
    """

    @_before(UnspecializedNNModuleVariable, "call_function")
    def _note_optimised_module(variable: Any, tracer: Any, *_: Any, **__: Any) -> None:
        module, source = variable.value, variable.source
        is_optimised = isinstance(vars(module).get(CALL_SLOT), ModuleCall)
        if not (source and (is_optimised or isinstance(module, ConvolutionModule))):
            return
        if isinstance(_innermost_backend(tracer.output), torch._TorchCompileInductorWrapper):
            tracer.output.tracing_context.holds_optimised_module = is_optimised or _is_ours(tracer.output)
            # A plain model and an optimised one of the same structure must not share a graph.
            install_guard(AttrSource(source, CALL_SLOT).make_guard(GuardBuilder.TYPE_MATCH))

    @_before(torch._TorchCompileInductorWrapper, "__call__")
    def _compile(inductor: Any, module: Any, inputs: Any, **_: Any) -> Any:
        is_ours = _holds_optimised_module(TracingContext.try_get())
        return backend(module, inputs, options=inductor.config) if is_ours else None
