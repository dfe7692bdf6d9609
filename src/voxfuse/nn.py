"""Drop-in replacements for PyTorch's convolution modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxfuse import functional
from voxfuse._compat.eager import weight_and_bias

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

# The functions are listed by their number of spatial axes.
_PLAIN = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}


class _Plain:
    def forward(self: Any, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        return self._conv_forward(input, weight, bias)  # type: ignore[no-any-return]

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = 0
        return _PLAIN[len(self.kernel_size)](input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _Transposed:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            raise ValueError(f"ConvTranspose{rank}d pads only with zeros, by a number of elements")
        output_padding: Sequence[int] = self.output_padding
        if output_size is not None:
            stride, padding, kernel, dilation = map(list, (self.stride, self.padding, self.kernel_size, self.dilation))
            output_padding = self._output_padding(input, output_size, stride, padding, kernel, rank, dilation)
        weight, bias = weight_and_bias(self)
        return _TRANSPOSED[rank](
            input, weight, bias, self.stride, self.padding, output_padding, self.groups, self.dilation
        )


class Conv1d(_Plain, torch.nn.Conv1d):
    """See `torch.nn.Conv1d`."""


class Conv2d(_Plain, torch.nn.Conv2d):
    """See `torch.nn.Conv2d`."""


class Conv3d(_Plain, torch.nn.Conv3d):
    """See `torch.nn.Conv3d`."""


class ConvTranspose1d(_Transposed, torch.nn.ConvTranspose1d):
    """See `torch.nn.ConvTranspose1d`."""


class ConvTranspose2d(_Transposed, torch.nn.ConvTranspose2d):
    """See `torch.nn.ConvTranspose2d`."""


class ConvTranspose3d(_Transposed, torch.nn.ConvTranspose3d):
    """See `torch.nn.ConvTranspose3d`."""
