"""Replaces `interpolate` with forms that stay fast when sizes are free, and whose gradients gather.

PyTorch's decomposition finds the source of each output in floating point, and its gradient scatters with atomics.
The replacements are operators, since AOTAutograd does not cache a graph that calls a Python function. Tracing looks
through them.
"""

from collections.abc import Sequence
from inspect import signature
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from voxfuse._compat.eager import suggest_memory_format
from voxfuse.graph.match.nodes import aten, example, hint, same

_MOST_TAPS = 16
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
_library = torch.library.Library("voxfuse", "FRAGMENT")


def _along(axis: int, like: Tensor, length: int) -> Tensor:
    """Returns the indices up to `length`, shaped to lie along one axis of `like`."""
    return torch.arange(length, device=like.device).view(-1, *[1] * (like.dim() - 1 - axis))


class _Repeat(torch.autograd.Function):
    """Upsamples to the nearest neighbour by whole factors."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, factors: Sequence[int]) -> Tensor:
        ctx.factors, indices = factors, list[Tensor | None]([None, None])
        for axis, factor in enumerate(factors, 2):
            indices.append(_along(axis, input, input.shape[axis] * factor).div(factor, rounding_mode="floor"))
        repeated: Tensor = aten._unsafe_index(input, indices)
        return repeated.contiguous(memory_format=suggest_memory_format(input))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.float()
        for axis, factor in enumerate(ctx.factors, 2):
            first, *others = (aten.slice(total, axis, start, None, factor) for start in range(factor))
            total = sum(others, first)
        return total.to(gradient.dtype), None


def _gathered(gradient: Tensor, axis: int, length: int, pitch: float, taps: int, align_corners: bool) -> Tensor:
    """Computes the gradient of linear upsampling along one axis, by gathering from the outputs that each input reaches.

    Output o lies at (o + shift) * pitch - shift in the input, and blends the two elements beside that position.
    """
    shift, outputs, index = 0.0 if align_corners else 0.5, gradient.shape[axis], _along(axis, gradient, length)
    first, total = torch.floor((index - 1 + shift) / pitch - shift).long() + 1, torch.zeros((), device=gradient.device)
    for tap in range(taps):
        output = first + tap
        weight = 1 - (((output + shift) * pitch - shift).clamp(0, length - 1) - index).abs()
        taken = aten._unsafe_index(gradient, [*[None] * axis, output.clamp(0, outputs - 1).flatten()])
        total = total + torch.where((output >= 0) & (output < outputs) & (weight > 0), weight * taken, 0)
    return total


def _spans(before: Sequence[int], after: Sequence[int], factors: Any, align_corners: bool) -> list[tuple[Any, Any]]:
    """Returns for each axis a distance in the input and the same distance in the output. Their ratio is the pitch."""
    if factors and not align_corners:
        return [(1, factor) for factor in factors]
    return [(a - int(align_corners), b - int(align_corners)) for a, b in zip(before, after, strict=True)]


def _blended(input: Tensor, factors: Sequence[int], indices: Sequence[Tensor] = ()) -> Tensor:
    """Upsamples linearly by whole factors. Indices stay integers, or Triton would not vectorise the loads."""
    if not factors:
        return aten._unsafe_index(input, [None, None, *indices]).float()  # type: ignore[no-any-return]
    axis, (factor, *others) = 2 + len(indices), factors
    output = _along(axis, input, input.shape[axis] * factor)
    output = output.int() if 2 * factor * input.numel() < 2**31 else output  # It saves most of the instructions.
    if factor == 1:
        return _blended(input, others, [*indices, output])
    # Positions count half output elements. Inductor would take seconds to analyse a clamp in place of `where`.
    position = torch.where(2 * output + 1 < factor, 0, 2 * output + 1 - factor)
    lower = position.div(2 * factor, rounding_mode="trunc")
    upper = (lower + 1).clamp(max=input.shape[axis] - 1)
    first, second = (_blended(input, others, [*indices, index]) for index in (lower, upper))
    return first + (second - first) * ((position - 2 * factor * lower).float() / (2 * factor))


class _Linear(torch.autograd.Function):
    """Upsamples linearly, with a gradient that gathers. `taps` holds, per axis, the most outputs of one input."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, size: Any, factors: Any, aligned: bool, recomputed: bool, taps: Any) -> Tensor:
        if factors and not aligned and all(factor.is_integer() for factor in factors):
            output = _blended(input, [int(factor) for factor in factors])
            output = output.to(input.dtype).contiguous(memory_format=suggest_memory_format(input))
        else:
            mode = _LINEAR_MODES[input.dim()]
            output = functional.interpolate(input, size, factors, mode, aligned, recomputed or None)
        ctx.spans = _spans(input.shape[2:], output.shape[2:], None if recomputed else factors, aligned)
        ctx.size, ctx.aligned, ctx.taps = input.shape, aligned, taps
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient
        for axis, ((before, after), taps) in enumerate(zip(ctx.spans, ctx.taps, strict=True), 2):
            total = _gathered(total, axis, ctx.size[axis], before / after, taps, ctx.aligned)
        return total.to(gradient.dtype), *[None] * 5


def _define(schema: str, function: type[torch.autograd.Function]) -> Any:
    name = _library.define(schema)
    _library.impl(name, function.apply, "CompositeImplicitAutograd")
    return getattr(torch.ops.voxfuse, name).default


_repeat = _define("repeat(Tensor input, int[] factors) -> Tensor", _Repeat)
_linear = _define(
    "linear_upsampling(Tensor input, SymInt[]? size, float[]? factors, bool aligned, bool recomputed, int[] taps) "
    "-> Tensor",
    _Linear,
)


def _per_axis(argument: Any, axes: int) -> Any:
    is_single = argument is not None and not isinstance(map_arg(argument, example), (tuple, list))
    return [argument] * axes if is_single else argument


def _whole_factors(before: Sequence[int], after: Sequence[int], factors: Any) -> list[int] | None:
    whole = [hint(b) // max(1, hint(a)) for a, b in zip(before, after, strict=True)]
    repeats = all(factor and same(a * factor, b) for a, b, factor in zip(before, after, whole, strict=True))
    return whole if repeats and max(whole) > 1 and list(factors or whole) == whole else None


def _taps(before: Any, after: Any) -> int | None:
    if not (hint(before) > 0 and (after if isinstance(after, float) else hint(after)) > 0):
        return None
    if not isinstance(before, torch.SymInt) and not isinstance(after, torch.SymInt):
        return ceil(float(2 * after / before))
    taps = ceil(2 * hint(after) / hint(before))
    taps += not same(2 * after, taps * before)  # The spare tap lets the graph serve slightly other ratios.
    return taps if 2 * after <= taps * before else None  # Asking makes Dynamo check this on later calls.


def _replacement(arguments: dict[str, Any], result: Tensor) -> tuple[Any, tuple[Any, ...]] | None:
    before, after = example(arguments["input"]).shape[2:], result.shape[2:]
    size, factors = (_per_axis(arguments[name], len(after)) for name in ("size", "scale_factor"))
    if isinstance(factors, Node) or any(isinstance(factor, Node) for factor in factors or ()):
        return None
    aligned, recomputed = bool(arguments["align_corners"]), bool(arguments["recompute_scale_factor"])
    whole = None if aligned else _whole_factors(before, after, factors)
    if arguments["mode"] in ("nearest", "nearest-exact"):
        return (_repeat, (whole,)) if whole else None
    if arguments["mode"] != _LINEAR_MODES.get(result.dim()) or arguments["antialias"]:
        return None
    if whole:
        size, factors, recomputed = None, whole, False
    elif not result.requires_grad:
        return None
    factors = factors and [float(factor) for factor in factors]
    taps = [_taps(*span) for span in _spans(before, after, None if recomputed else factors, aligned)]
    fits = all(count and count <= _MOST_TAPS for count in taps)
    return (_linear, (size, factors, aligned, recomputed, taps)) if fits else None


def replace_upsampling(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=functional.interpolate):
        call, result = signature(functional.interpolate).bind(*node.args, **node.kwargs), example(node)
        call.apply_defaults()
        if (
            result.dtype.itemsize <= 4
            and result.is_floating_point()
            and (found := _replacement(call.arguments, result))
        ):
            with graph.inserting_before(node):
                # Autocast may widen the result.
                input = graph.call_function(aten.to.dtype, (call.arguments["input"], result.dtype))
            node.target, node.args, node.kwargs = found[0], (input, *found[1]), {}
