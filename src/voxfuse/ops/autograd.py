"""The derivatives of the operators. Each is made of the same operators, so they differentiate to any order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxfuse import ops
from voxfuse.ops import call_cache
from voxfuse.ops.dispatch import FORCED


def _entry(name: str, tensors: list[Tensor]) -> Callable[..., Tensor]:
    direct = (
        not torch.compiler.is_compiling() and call_cache.is_unobserved(tensors) and tensors[0].device.type != "meta"
    )
    return ops.IMPLEMENTATIONS[name] if direct else getattr(ops, name)


def weight_gradient(input: Tensor, gradient: Tensor, weight: Tensor, policy: int, *geometry: Any) -> Tensor:
    return _entry("weight_gradient", [gradient, input, weight])(input, gradient, weight, policy, *geometry)


def input_gradient(gradient: Tensor, weight: Tensor, size: torch.Size, policy: int, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, groups = geometry
    convolve = _entry("convolve", [gradient, weight])
    return convolve(gradient, weight, None, size, policy, stride, padding, dilation, not transposed, groups)


def _save_convolve(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _, _, *ctx.settings = inputs
    ctx.size = input.shape[2:]
    ctx.save_for_backward(input if weight.requires_grad else None, weight)


def _convolve_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight), policy = ctx.saved_tensors, ctx.settings[0]
    gradients: list[Tensor | None] = [None] * (4 + len(ctx.settings))
    if ctx.needs_input_grad[0]:
        gradients[0] = input_gradient(gradient, weight, ctx.size, *ctx.settings)
    if ctx.needs_input_grad[1]:
        gradients[1] = weight_gradient(input, gradient, weight.detach(), *ctx.settings)
    if ctx.needs_input_grad[2]:
        gradients[2] = ops.bias_gradient(gradient) if policy & FORCED else gradient.sum((0, *range(2, gradient.dim())))
    return tuple(gradients)


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, gradient, _, *ctx.settings = inputs
    ctx.save_for_backward(input, gradient)


def _weight_gradient_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    input, gradient = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * (3 + len(ctx.settings))
    if ctx.needs_input_grad[0]:
        gradients[0] = input_gradient(gradient, weight, input.shape[2:], *ctx.settings)
    if ctx.needs_input_grad[1]:
        gradients[1] = ops.convolve(input, weight, None, gradient.shape[2:], *ctx.settings)
    return tuple(gradients)


def _save_bias_gradient(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _bias_gradient_backward(ctx: Any, bias: Tensor) -> Tensor:
    return bias.view(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape)


torch.library.register_autograd(ops.convolve, _convolve_backward, setup_context=_save_convolve)
torch.library.register_autograd(ops.weight_gradient, _weight_gradient_backward, setup_context=_save_weight_gradient)
torch.library.register_autograd(ops.bias_gradient, _bias_gradient_backward, setup_context=_save_bias_gradient)
