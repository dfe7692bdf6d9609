"""Drop-in replacements for PyTorch's 3D convolution modules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxfuse import functional
from voxfuse._compat.eager import weight_and_bias

__all__ = ["Conv3d", "ConvTranspose3d"]


class Conv3d(torch.nn.Conv3d):
    """See `torch.nn.Conv3d`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        return self._conv_forward(input, weight, bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0, 0, 0)
        return functional.conv3d(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class ConvTranspose3d(torch.nn.ConvTranspose3d):
    """See `torch.nn.ConvTranspose3d`."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            raise ValueError("ConvTranspose3d pads only with zeros, by a number of elements")
        output_padding: Sequence[int] = self.output_padding
        if output_size is not None:
            stride, padding, kernel, dilation = map(list, (self.stride, self.padding, self.kernel_size, self.dilation))
            output_padding = self._output_padding(input, output_size, stride, padding, kernel, 3, dilation)
        weight, bias = weight_and_bias(self)
        return functional.conv_transpose3d(
            input, weight, bias, self.stride, self.padding, output_padding, self.groups, self.dilation
        )
