"""Drop-in replacements for `torch.nn.functional.conv3d` and `conv_transpose3d`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxfuse.ops.eager import run_convolution

__all__ = ["conv3d", "conv_transpose3d"]


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv3d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, 0, groups, transposed=False)
    return torch.conv3d(input, weight, bias, stride, padding, dilation, groups) if ours is None else ours


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose3d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, output_padding, groups, transposed=True)
    if ours is None:
        return torch.conv_transpose3d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return ours
