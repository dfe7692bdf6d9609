"""Reads a call in PyTorch's terms and hands it to our operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

import voxfuse.ops.autograd  # noqa: F401
from voxfuse import ops
from voxfuse._compat.eager import is_any_autocast_enabled, is_transformed
from voxfuse.config import LaunchSettings, strict_error, switches, unsupported_reason
from voxfuse.ir.region import Convolution
from voxfuse.ops import call_cache, library, watching
from voxfuse.ops.arguments import MATRIX_PRODUCT, read_call, suits_matrix_product
from voxfuse.ops.dispatch import FORCED


def _is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, (Integral, torch.SymInt))


def _integers(value: Any) -> tuple[int, ...] | str:
    """Returns an argument in a form that can key a cache, which is empty if it has the wrong type."""
    if type(value) is int:
        return (value,)
    if type(value) is tuple:
        # Every call of a module comes here three times, and this loop is far quicker than `all`.
        for n in value:
            if type(n) is not int:
                break
        else:
            return value
    values = value if isinstance(value, (tuple, list)) else (value,)
    return value if isinstance(value, str) else tuple(int(n) for n in values) if all(map(_is_integer, values)) else ()


def _unsupported_reason(dtype: torch.dtype, device: torch.device, rank: int) -> str | None:
    """Returns why our kernels cannot take the call, if they cannot. Under strict() a 3D call raises instead."""
    reason = unsupported_reason(device, dtype, switches.emulate)
    if is_transformed():
        reason = "its operators have no rules for torch.func or forward-mode differentiation"
    if reason and switches.strict and rank == 3:
        raise strict_error(reason)
    return reason


def _is_forced(device: torch.device) -> bool:
    return switches.strict or device.type == "cpu"


def policy_on(device: torch.device) -> int:
    return switches.policy | (FORCED if _is_forced(device) else 0)


def _is_matrix_product(
    convolution: Convolution, shape: Sequence[int], size: Sequence[int], dtype: torch.dtype, device: torch.device
) -> bool:
    # Dynamo cannot trace the reading of PyTorch's switch for TF32.
    allow_tf32 = not torch.compiler.is_compiling() and LaunchSettings.current().allow_tf32
    if _is_forced(device) or not suits_matrix_product(convolution, dtype, allow_tf32):
        return False
    return tuple(shape[-convolution.rank :]) == convolution.kernel[-convolution.rank :] and max(size) == 1


@dataclass(frozen=True)
class _MatrixProduct:
    convolution: Convolution

    def run(self, batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The weight is put in the order of the input, which is the larger of the two."""
        if not torch.compiler.is_compiling() and watching.watches:
            watching.count_eager_call(str(self.convolution), MATRIX_PRODUCT)
        if batch.stride(1) == 1:
            batch, weight = batch.movedim(1, -1), weight.movedim(1, -1)
        rows = torch.nn.functional.linear(batch.flatten(1), weight.flatten(1), bias)
        return rows.view(*rows.shape, *[1] * (batch.dim() - 2))


@call_cache.cached_by_layout
def _prepared_call(
    arguments: tuple[Any, ...],
    strict: bool,
    emulate: bool,
    policy: int,
    settings: LaunchSettings,
    *tensors: call_cache.Signature,
) -> library.PreparedConvolution | _MatrixProduct | None:
    """Returns None where PyTorch must take the call. The switches are here only to key the cache."""
    shapes, _, dtypes, devices, _ = zip(*tensors, strict=True)
    call = read_call(shapes, list(zip(dtypes, devices, strict=True)), *arguments)
    if call is None or _unsupported_reason(dtypes[0], devices[0], call[0].rank):
        return None
    if _is_matrix_product(call[0], shapes[0], call[1], dtypes[0], devices[0]):
        return _MatrixProduct(call[0])
    geometry, size = call[0].own_arguments, call[1][-call[0].rank :]
    return library.prepare_convolution(geometry, size, policy_on(devices[0]), settings, *tensors)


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
    rank: int,
) -> Tensor | None:
    """Returns None where PyTorch must take the call: to run it, or to refuse it with its own error."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    compiling = torch.compiler.is_compiling()
    unobserved = not compiling and call_cache.is_unobserved(tensors)
    if not (_is_integer(groups) and (unobserved or all(isinstance(tensor, Tensor) for tensor in tensors))):
        return None
    if compiling or is_any_autocast_enabled():
        tensors = [_autocast(tensor) for tensor in tensors]
    spatial = _integers(stride), _integers(padding), _integers(dilation), _integers(output_padding)
    arguments = (rank, transposed, int(groups), *spatial)

    if unobserved and input.dim() == rank + 2 and input.numel():
        key = arguments, switches.strict, switches.emulate, switches.policy, LaunchSettings.current(tensors[0].dtype)
        if prepared := _prepared_call(key, tensors):
            return prepared.run(*tensors)

    if (call := read_call([t.shape for t in tensors], [(t.dtype, t.device) for t in tensors], *arguments)) is None:
        return None
    if reason := _unsupported_reason(tensors[0].dtype, input.device, rank):
        if not compiling:
            watching.count_eager_call(str(call[0]), reason)
        return None
    (convolution, size), unbatched = call, input.dim() == rank + 1
    batch, bias = tensors[0][None] if unbatched else tensors[0], None if bias is None else tensors[2]
    if _is_matrix_product(convolution, batch.shape, size, batch.dtype, input.device):
        output = _MatrixProduct(convolution).run(batch, tensors[1], bias)
    else:
        policy = policy_on(input.device)
        output = ops.convolve(batch, tensors[1], bias, size[-rank:], policy, *convolution.own_arguments)
    return output[0] if unbatched else output
