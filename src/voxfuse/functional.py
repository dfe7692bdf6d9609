"""Drop-in replacements for the convolutions of `torch.nn.functional`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxfuse.ops.eager import run_convolution

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]

PerAxis = int | Sequence[int]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv1d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, 0, groups, transposed=False, rank=1)
    return torch.conv1d(input, weight, bias, stride, padding, dilation, groups) if ours is None else ours


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv2d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, 0, groups, transposed=False, rank=2)
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups) if ours is None else ours


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """See `torch.nn.functional.conv3d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, 0, groups, transposed=False, rank=3)
    return torch.conv3d(input, weight, bias, stride, padding, dilation, groups) if ours is None else ours


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose1d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, output_padding, groups, True, rank=1)
    if ours is None:
        return torch.conv_transpose1d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return ours


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose2d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, output_padding, groups, True, rank=2)
    if ours is None:
        return torch.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return ours


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """See `torch.nn.functional.conv_transpose3d`."""
    ours = run_convolution(input, weight, bias, stride, padding, dilation, output_padding, groups, True, rank=3)
    if ours is None:
        return torch.conv_transpose3d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return ours
