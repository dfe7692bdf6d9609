"""Graphs are traced with Inductor's decompositions, except for GroupNorm and InstanceNorm.

PyTorch's norms merge the channels with another axis, which copies a channels-last tensor. Ours reduce each channel
over its spatial axes in any layout, and then combine the small results into groups.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.fx import select_decomp_table
from voxfuse.graph.match.aten_ops import VOLUME
from voxfuse.graph.match.nodes import aten


def _volumes(tensor: Tensor) -> Tensor:
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    size = tensor.shape[2:] if tensor.dim() <= 5 else (tensor.shape[2:].numel(),)
    return wide if tensor.dim() == 5 else wide.reshape(*tensor.shape[:2], *[1] * (3 - len(size)), *size)


def _by_group(per_channel: Tensor, groups: int) -> Tensor:
    samples, channels = per_channel.shape[:2]
    return per_channel.reshape(samples, groups, channels // groups)


def _by_channel(per_group: Tensor, channels: int) -> Tensor:
    samples, groups = per_group.shape
    return per_group[:, :, None].expand(samples, groups, channels // groups).reshape(samples, channels, 1, 1, 1)


def _scaled(per_channel: Tensor, weight: Tensor | None) -> Tensor:
    return per_channel if weight is None else per_channel * weight.view(-1, 1, 1, 1)


def _merged(variances: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's variance and mean from those of its channels."""
    if means.shape[2] == 1:
        # The sums would change nothing, and Triton 3.6 can fail on a kernel that has them for two norms.
        return variances.squeeze(2), means.squeeze(2)
    mean = means.mean(2)
    return (variances + (means - mean[:, :, None]).square()).mean(2), mean


def _group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, _: int, channels: int, __: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Subtracts the mean before it scales. Folding the mean into the bias would lose digits to cancellation."""
    volumes = _volumes(input)
    variance, mean = _merged(*(_by_group(moment, groups) for moment in torch.var_mean(volumes, VOLUME, correction=0)))
    reciprocal_deviation = torch.rsqrt(variance + eps)
    output = (volumes - _by_channel(mean, channels)) * _scaled(_by_channel(reciprocal_deviation, channels), weight)
    output = output if bias is None else output + bias.view(-1, 1, 1, 1)
    return output.reshape(input.shape).to(input.dtype), mean.to(input.dtype), reciprocal_deviation.to(input.dtype)


def _group_norm_backward(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    reciprocal_deviation: Tensor,
    weight: Tensor | None,
    _: int,
    channels: int,
    positions: int,
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    gradient = _volumes(gradient)
    mean, scale = (_by_channel(tensor.to(gradient.dtype), channels) for tensor in (mean, reciprocal_deviation))
    centred = _volumes(input) - mean
    of_bias, of_weight = gradient.sum(VOLUME, keepdim=True), (gradient * centred).sum(VOLUME, keepdim=True) * scale
    shift, slope = (
        _by_channel(_by_group(_scaled(total, weight), groups).mean(2) / positions, channels) * scale
        for total in (of_bias, of_weight)
    )
    of_input = gradient * _scaled(scale, weight) - centred * (slope * scale) - shift
    dtype = input.dtype if weight is None else weight.dtype
    of_parameters = (total.sum(0).flatten().to(dtype) for total in (of_weight, of_bias))
    results = of_input.reshape(input.shape).to(input.dtype), *of_parameters
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **select_decomp_table(),
        aten.native_group_norm.default: _group_norm,
        aten.native_group_norm_backward.default: _group_norm_backward,
    }
