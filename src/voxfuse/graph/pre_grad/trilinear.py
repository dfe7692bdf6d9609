"""Gives trilinear interpolation a gradient that gathers. PyTorch's scatters with atomics, and is many times slower."""

from inspect import signature
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.nn import functional

_MOST_TAPS = 16


def _taps(step: float) -> int:
    """The outputs that one input reaches."""
    return ceil(2 / step)


def _gathered(gradient: Tensor, axis: int, length: int, step: float, align_corners: bool) -> Tensor:
    """Output o lies at (o + shift) * step - shift in the input, and takes from the two elements beside that."""
    shift, outputs = 0.0 if align_corners else 0.5, gradient.shape[axis]
    index = torch.arange(length, device=gradient.device).view(-1, *[1] * (4 - axis))
    first, total = torch.floor((index - 1 + shift) / step - shift).long() + 1, torch.zeros((), device=gradient.device)
    for tap in range(_taps(step)):
        output = first + tap
        weight = 1 - (((output + shift) * step - shift).clamp(0, length - 1) - index).abs()
        taken = torch.ops.aten._unsafe_index(gradient, [*[None] * axis, output.clamp(0, outputs - 1).flatten()])
        total = total + torch.where((output >= 0) & (output < outputs) & (weight > 0), weight * taken, 0)
    return total


class _Trilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, steps: list[float], arguments: dict[str, Any]) -> Tensor:
        ctx.size, ctx.dtype, ctx.steps, ctx.aligned = input.shape, input.dtype, steps, bool(arguments["align_corners"])
        return functional.interpolate(input, **arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        for axis, step in enumerate(ctx.steps, 2):
            gradient = _gathered(gradient, axis, ctx.size[axis], step, ctx.aligned)
        return gradient.to(ctx.dtype), None, None


def _trilinear(input: Tensor, steps: list[float], arguments: dict[str, Any]) -> Tensor:
    return _Trilinear.apply(input, steps, arguments)  # type: ignore[no-any-return]


def _steps(input: Tensor, result: Tensor, arguments: dict[str, Any]) -> list[Any]:
    """Along each axis of the input, from one output to the next."""
    factors, sizes = arguments["scale_factor"], zip(input.shape[2:], result.shape[2:], strict=True)
    if arguments["align_corners"]:
        return [(before - 1) / (after - 1) if after > 1 else 0.0 for before, after in sizes]
    if factors is None or arguments["recompute_scale_factor"]:
        return [before / after for before, after in sizes]
    factors = factors if isinstance(factors, (tuple, list)) else [factors] * 3
    return [1 / factor if isinstance(factor, (int, float)) else None for factor in factors]


def gather_trilinear_gradients(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=functional.interpolate):
        call = signature(functional.interpolate).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        arguments, result = dict(call.arguments), node.meta["example_value"]
        input = arguments.pop("input")
        if arguments["mode"] == "trilinear" and result.requires_grad and result.dtype != torch.float64:
            steps = _steps(input.meta["example_value"], result, arguments)
            if all(type(step) is float and step > 0 and _taps(step) <= _MOST_TAPS for step in steps):
                node.target, node.args, node.kwargs = _trilinear, (input, steps, arguments), {}
