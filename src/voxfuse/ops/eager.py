"""Reads a call in PyTorch's terms and hands it to our operator."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

import voxfuse.ops.autograd  # noqa: F401
from voxfuse import ops
from voxfuse._compat.eager import is_any_autocast_enabled, is_transformed
from voxfuse.config import LaunchSettings, strict_error, switches, unsupported_reason
from voxfuse.ir.region import Convolution, Triple, triple
from voxfuse.ops import call_cache, library


def _is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, (Integral, torch.SymInt))


def _integers(value: Any) -> tuple[int, ...] | str:
    """An argument in a form that can key a cache. Empty if it has the wrong type."""
    if type(value) is int:
        return (value,)
    if type(value) is tuple and len(value) == 3 and type(value[0]) is type(value[1]) is type(value[2]) is int:
        return value
    values = value if isinstance(value, (tuple, list)) else (value,)
    return value if isinstance(value, str) else tuple(int(n) for n in values) if all(map(_is_integer, values)) else ()


def _axes(values: tuple[int, ...] | str, least: int) -> Triple | None:
    return None if isinstance(values, str) or len(values) not in (1, 3) or min(values) < least else triple(values)


def _read_call(
    shape: Sequence[int], weight_shape: Sequence[int], transposed: bool, groups: int, *spatial: Any
) -> tuple[Convolution, Triple] | None:
    """The convolution and its output size. None for a call that PyTorch refuses, or that has nothing to multiply."""
    stride, padding, dilation, output_padding = spatial
    same = padding == "same" and not transposed
    padding = (0,) if same or (padding == "valid" and not transposed) else padding
    stride, dilation = _axes(stride, least=1), _axes(dilation, least=1)
    padding, output_padding = _axes(padding, least=0), _axes(output_padding, least=0)
    if not (stride and padding and dilation and output_padding and groups > 0):
        return None
    if len(shape) not in (4, 5) or len(weight_shape) != 5 or weight_shape[0] % groups or (same and stride != (1, 1, 1)):
        return None
    if same:
        padding = [(taps - 1) * gap // 2 for taps, gap in zip(weight_shape[2:], dilation, strict=True)]
    convolution = Convolution.of_weight(weight_shape, stride, padding, dilation, transposed, groups)
    sizes = zip(convolution.output_size(shape[-3:]), output_padding, strict=True)
    size = triple(shape[-3:] if same else [n + extra for n, extra in sizes])
    fits = all(extra < max(limits) for extra, *limits in zip(output_padding, stride, dilation, strict=True))
    positive = all(n > 0 for n in (*shape[-4:], *weight_shape, *size))
    return (convolution, size) if fits and positive and shape[-4] == convolution.in_channels else None


def _accepted(
    shapes: Sequence[Sequence[int]], kinds: Sequence[tuple[torch.dtype, torch.device]], *arguments: Any
) -> tuple[Convolution, Triple] | None:
    """Of the input, the weight and any bias. None where PyTorch must take the call."""
    call = _read_call(shapes[0], shapes[1], *arguments)
    if call is None or any(kind != kinds[0] for kind in kinds):
        return None
    if any(tuple(bias) != (call[0].out_channels,) for bias in shapes[2:]):
        return None
    dtype, device = kinds[0]
    reason = unsupported_reason(device, dtype, switches.emulate)
    if is_transformed():
        reason = "its operators have no rules for torch.func or forward-mode differentiation"
    if reason and switches.strict:
        raise strict_error(reason)
    return None if reason else call


def _is_forced(device: torch.device) -> bool:
    return switches.strict or device.type == "cpu"


@call_cache.cached_by_layout
def _prepared_call(
    arguments: tuple[Any, ...],
    strict: bool,
    emulate: bool,
    settings: LaunchSettings,
    *tensors: call_cache.Signature,
) -> library.PreparedConvolution | None:
    """The switches are here to key the cache."""
    shapes, _, dtypes, devices, _ = zip(*tensors, strict=True)
    call = _accepted(shapes, list(zip(dtypes, devices, strict=True)), *arguments)
    if call is None:
        return None
    convolution, size = call
    prepared = library.prepare_convolution(convolution.arguments, size, _is_forced(devices[0]), settings, *tensors)
    return prepared if prepared.program else None


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    applies = device in ("cuda", "cpu") and torch.is_autocast_enabled(device)
    if applies and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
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
    tensors = [input, weight] if bias is None else [input, weight, bias]
    compiling = torch.compiler.is_compiling()
    unobserved = not compiling and call_cache.is_unobserved(tensors)
    if not (_is_integer(groups) and (unobserved or all(isinstance(tensor, Tensor) for tensor in tensors))):
        return None
    if compiling or is_any_autocast_enabled():
        tensors = [_autocast(tensor) for tensor in tensors]
    spatial = _integers(stride), _integers(padding), _integers(dilation), _integers(output_padding)
    arguments = (transposed, int(groups), *spatial)

    if unobserved and input.dim() == 5 and input.numel():
        prepared = _prepared_call((arguments, switches.strict, switches.emulate, LaunchSettings.current()), tensors)
        return prepared.run(*tensors) if prepared else None

    call = _accepted([t.shape for t in tensors], [(t.dtype, t.device) for t in tensors], *arguments)
    if call is None:
        return None
    (convolution, size), unbatched = call, input.dim() == 4
    batch, bias = tensors[0][None] if unbatched else tensors[0], None if bias is None else tensors[2]
    output: Tensor = ops.convolve(batch, tensors[1], bias, size, _is_forced(input.device), *convolution.arguments)
    return output[0] if unbatched else output
