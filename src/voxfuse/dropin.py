"""Reads a call in PyTorch's terms and hands it to our operator."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import voxfuse.autograd  # noqa: F401
from voxfuse import ops
from voxfuse.modes import obstacle, strict_error, switches
from voxfuse.region import Convolution, Triple, triple


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _axes(value: Any, least: int) -> Triple | None:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, 3) or not all(
        isinstance(n, (Integral, torch.SymInt)) and int(n) >= least for n in values
    ):
        return None
    return triple([int(n) for n in values])


def _read_call(
    shape: Sequence[int], weight_shape: Sequence[int], transposed: bool, groups: Any, *spatial: Any
) -> tuple[Convolution, Triple] | None:
    """The convolution and its output size. None for a call that PyTorch refuses, or that has nothing to multiply."""
    stride, padding, dilation, output_padding = spatial
    same = padding == "same" and not transposed
    padding = 0 if same or (padding == "valid" and not transposed) else padding
    stride, padding, dilation, output_padding = (
        _axes(stride, 1),
        _axes(padding, 0),
        _axes(dilation, 1),
        _axes(output_padding, 0),
    )
    if not (stride and padding and dilation and output_padding and isinstance(groups, Integral) and int(groups) > 0):
        return None
    if len(shape) not in (4, 5) or len(weight_shape) != 5 or weight_shape[0] % groups or (same and stride != (1, 1, 1)):
        return None
    if same:
        padding = [(taps - 1) * gap // 2 for taps, gap in zip(weight_shape[2:], dilation, strict=True)]
    convolution = Convolution.of_weight(weight_shape, stride, padding, dilation, transposed, int(groups))
    sizes = zip(convolution.output_size(shape[-3:]), output_padding, strict=True)
    size = triple(shape[-3:] if same else [n + extra for n, extra in sizes])
    fits = all(extra < max(limits) for extra, *limits in zip(output_padding, stride, dilation, strict=True))
    positive = all(n > 0 for n in (*shape[-4:], *weight_shape, *size))
    return (convolution, size) if fits and positive and shape[-4] == convolution.in_channels else None


_read_eager_call = lru_cache(4096, typed=True)(_read_call)
_eager_obstacle = lru_cache(obstacle)


def _autocast(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def run_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    output_padding: Any,
    groups: int,
    transposed: bool,
) -> Tensor | None:
    """None where PyTorch must take the call: to run it, or to refuse it with its own error."""
    compiling, device = torch.compiler.is_compiling(), input.device
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if device.type in ("cuda", "cpu") and torch.is_autocast_enabled(device.type):
        tensors = [_autocast(tensor) for tensor in tensors]
    # Traced sizes can be symbolic, and those do not hash.
    read = _read_eager_call if not compiling and type(input) is Tensor else _read_call
    spatial = map(_hashable, (stride, padding, dilation, output_padding))
    call, dtype = read(input.shape, weight.shape, transposed, groups, *spatial), tensors[0].dtype
    if call is None or any(tensor.dtype != dtype or tensor.device != device for tensor in tensors):
        return None
    convolution, size = call
    if bias is not None and bias.shape != (convolution.out_channels,):
        return None

    reason = (obstacle if compiling else _eager_obstacle)(device, dtype, switches.emulate)
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        reason = "its operators have no rules for torch.func or forward-mode differentiation"
    if reason and switches.strict:
        raise strict_error(reason)
    if reason:
        return None

    unbatched, forced = input.dim() == 4, switches.strict or device.type == "cpu"
    batch, weight, bias = (
        tensors[0][None] if unbatched else tensors[0],
        tensors[1],
        None if bias is None else tensors[2],
    )
    if compiling or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        output: Tensor = ops.convolve(batch, weight, bias, size, forced, *convolution.arguments)
    else:
        with torch._C._AutoDispatchBelowAutograd():  # which would cost more than the rest of the call
            output = ops.convolve(batch, weight, bias, size, forced, *convolution.arguments)
    return output[0] if unbatched else output
