"""The decompositions that graphs are traced with: Inductor's, but for GroupNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table


def _group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    channels: int,
    positions: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same on every device. On a CPU, PyTorch's folds the mean into the shift, which cancels."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(wide.reshape(samples, groups, channels // groups, positions), (2, 3), correction=0)
    reciprocal_deviation, ones = torch.rsqrt(variance + eps), (1,) * (input.dim() - 2)

    def per_channel(statistic: Tensor) -> Tensor:
        return statistic[:, :, None].expand(samples, groups, channels // groups).reshape(samples, channels, *ones)

    scale = per_channel(reciprocal_deviation)
    output = (wide - per_channel(mean)) * (scale if weight is None else scale * weight.view(channels, *ones))
    output = output if bias is None else output + bias.view(channels, *ones)
    return output.to(input.dtype), mean.to(input.dtype), reciprocal_deviation.to(input.dtype)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {**select_decomp_table(), torch.ops.aten.native_group_norm.default: _group_norm}
