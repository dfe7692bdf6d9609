"""Traces a model into one ATen graph whose only free size is the batch, and fuses it for an H100."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from voxfuse._compat.eager import OpOverload
from voxfuse._compat.export import is_composite, is_decided, view_to_reshape
from voxfuse.config import CompileSettings, LaunchSettings
from voxfuse.graph.match.aten_ops import unreshaped
from voxfuse.graph.match.nodes import Builder, aten, is_tensor, named_arguments, shape, value
from voxfuse.graph.pipeline import Phase, Target, run_passes
from voxfuse.graph.pre_grad.decompositions import decompositions
from voxfuse.graph.report import Decision
from voxfuse.planner.arch import H100
from voxfuse.testing.inputs import accepts

# These operators are split into pieces that can fuse. PyTorch runs the others, which is faster than their pieces.
_DECOMPOSED = {
    "_softmax", "_log_softmax", "logsumexp", "native_group_norm", "native_layer_norm", "_fused_rms_norm",
    "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training", "_batch_norm_no_update", "_batch_norm_with_update_functional",
    "linalg_vector_norm", "hardswish", "leaky_relu", "_prelu_kernel", "log_sigmoid_forward", "hardsigmoid", "hardtanh",
    "elu", "gelu", "mish", "softplus", "threshold", "_to_copy", "detach", "t", "transpose", "std", "std_mean",
    "zeros_like", "ones_like", "full_like", "new_full", "new_zeros", "new_ones", "zeros", "ones",
}  # fmt: skip
# These pointwise operators stay whole, because their pieces exist only inside Inductor.
_WHOLE = {"addcmul", "addcdiv", "lerp"}


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    settings: CompileSettings
    decisions: list[Decision]
    batch: sympy.Symbol | None  # It is None if the model takes only one batch size.


def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        op: function
        for op, function in torch.export.default_decompositions().items()
        if is_composite(op) and "upsample" not in op.name()
    }
    for op, function in decompositions().items():
        name = op.overloadpacket.__name__ if isinstance(op, OpOverload) else None
        if name in _DECOMPOSED or (name and name not in _WHOLE and torch.Tag.pointwise in op.tags):
            table[op] = function
    return table


def _exported(model: nn.Module, inputs: Sequence[Any], batched: Sequence[bool]) -> ExportedProgram:
    sizes: Any = torch.export.ShapesCollection()
    for tensor, is_batched in zip(inputs, batched, strict=True):
        if is_batched:
            sizes[tensor] = {0: Dim.AUTO}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns about its own use of pytrees.
        program: ExportedProgram = torch.export.export(model, tuple(inputs), dynamic_shapes=sizes)
        return program.run_decompositions(_decompositions())  # type: ignore[no-any-return]


def _symbolic_sizes(program: ExportedProgram) -> set[sympy.Expr]:
    sizes: Any = (size for node in program.graph.nodes if is_tensor(node) for size in shape(node))
    return {size.node.expr for size in sizes if isinstance(size, torch.SymInt) and size.node.expr.free_symbols}


def _spreads_batch(convolution: Node) -> bool:
    """Returns whether the channels, the volume or the weights depend on the batch size. Kernels have them built in."""
    arguments = named_arguments(convolution)
    sizes: Any = (*shape(arguments["input"])[1:], *shape(arguments["weight"]))
    return any(isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in sizes)


def _with_free_batch(model: nn.Module, inputs: Sequence[Any]) -> tuple[ExportedProgram, sympy.Symbol] | None:
    """Returns None if the first axis is not a batch that may have any size, as in an input without a batch."""
    first = next(x for x in inputs if isinstance(x, Tensor) and x.dim())
    batched = [isinstance(x, Tensor) and x.dim() > 0 and len(x) == len(first) for x in inputs]
    if any(batched) and len(first) == 1:  # Tracing would take a size of 1 for a constant.
        inputs = [torch.cat([x, x]) if is_batched else x for x, is_batched in zip(inputs, batched, strict=True)]
        if not accepts(model, inputs):
            return None
    program = _exported(model, inputs, batched)
    sizes = _symbolic_sizes(program)
    symbols = {symbol for size in sizes for symbol in size.free_symbols}
    # Tracing records a guard where the model branches on the batch size, or needs it to be a multiple of something.
    environment = value(next(filter(is_tensor, program.graph.nodes))).fake_mode.shape_env
    if (
        len(symbols) != 1
        or not all(size.is_polynomial(*symbols) for size in sizes)
        or _is_guarded(environment, *symbols)
        or any(map(_spreads_batch, program.graph.find_nodes(op="call_function", target=aten.convolution.default)))
    ):
        return None
    return program, symbols.pop()


def _is_guarded(environment: Any, batch: sympy.Symbol) -> bool:
    """Returns whether the trace may not hold for some batch size above 1."""
    limits = environment.var_to_range[batch]
    guards = [environment.simplify(guard.expr) for guard in environment.guards]
    undecided = [guard for guard in guards if guard.free_symbols and not is_decided(environment, guard)]
    return bool(undecided) or limits.lower > 2 or limits.upper < 2**31


def _fold_scalar_constants(program: ExportedProgram) -> None:
    """Turns a literal such as torch.tensor(0.5) into a constant, or every call would copy it to the GPU."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and is_literal(spec.target):
            constant = program.constants[spec.target]
            if isinstance(constant, Tensor) and not constant.dim():
                for user in list(placeholders[spec.arg.name].users):
                    if unreshaped(user) is not user:
                        user.replace_all_uses_with(_full(user, constant))


def _full(before: Node, constant: Tensor) -> Node:
    return Builder(before)(aten.full.default, list(shape(before)), constant.item(), dtype=constant.dtype)


def is_literal(target: str | None) -> bool:
    return str(target).split(".")[-1].startswith("lifted_tensor")


def trace(model: nn.Module, inputs: Sequence[Any], allow_tf32: bool) -> Trace:
    program, batch = _with_free_batch(model, inputs) or (_exported(model, inputs, [False] * len(inputs)), None)
    for check in program.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        program.graph.erase_node(check)
    _fold_scalar_constants(program)
    view_to_reshape(program.graph_module)
    program.graph.eliminate_dead_code()
    settings = CompileSettings(
        strict=True, emulate=False, launch=LaunchSettings(allow_tf32, None, False), assumed_gpu=H100
    )
    decisions = run_passes(program.graph, settings, *Phase, target=Target.EXPORT)
    return Trace(program, settings, decisions, batch)
