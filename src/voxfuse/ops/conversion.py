"""Casts a filter and changes its layout, for a layer that is left to cuDNN.

PyTorch's copy takes twice as long, and Inductor's kernel for a filter's few taps is slower still.
"""

from array import array
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from voxfuse.codegen.cpp import CPP_TYPES, translation_unit
from voxfuse.config import DTYPE_NAMES
from voxfuse.ir.layout import VECTOR_BYTES
from voxfuse.ops.loader import load_on
from voxfuse.planner.arch import WARPGROUP
from voxfuse.planner.tile import ceil_div
from voxfuse.runtime.launch import Launch, Launcher

_THREAD_CHANNELS = 8  # This is kConvertedChannels of kernels/conv/convert_weight.cuh.


def conversion_source(dense: torch.dtype, strided: torch.dtype, to_dense: bool) -> str:
    types = ", ".join(CPP_TYPES[DTYPE_NAMES[dtype]] for dtype in (dense, strided))
    call = f"convert_weight<{types}, {str(to_dense).lower()}>(arguments);"
    entry = f"VF_KERNEL(weight_convert, {WARPGROUP}, Conversion) {{ {call} }}"
    return translation_unit("conversion", ["conv/convert_weight"], [entry])


@lru_cache(4096)
def _launcher(dense: torch.dtype, strided: torch.dtype, to_dense: bool, weights: int, device: torch.device) -> Launcher:
    launch = Launch("weight_convert", ceil_div(weights // _THREAD_CHANNELS, WARPGROUP), WARPGROUP)
    return load_on(device, conversion_source(dense, strided, to_dense), [launch])


def _suits_kernel(dense: Tensor, strided: Tensor) -> bool:
    """The kernel needs whole vectors on one side, and taps that lie one after another on the other."""
    return (
        dense.dtype in DTYPE_NAMES
        and strided.dtype in DTYPE_NAMES
        and 0 < dense.numel() < 2**31
        and dense.shape[1] % _THREAD_CHANNELS == 0
        and dense.data_ptr() % VECTOR_BYTES == 0
        and dense.is_contiguous(memory_format=torch.channels_last_3d)
        and all(
            size == 1 or stride == prod(strided.shape[axis + 1 :])
            for axis, size, stride in zip((2, 3, 4), strided.shape[2:], strided.stride()[2:], strict=True)
        )
    )


def converted_like(weight: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty_like(weight, dtype=dtype, memory_format=layout)


def convert_weight(weight: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    result = converted_like(weight, dtype, channels_last)
    dense, strided = (result, weight) if channels_last else (weight, result)
    if not _suits_kernel(dense, strided):
        return result.copy_(weight)
    outputs, channels, *taps = weight.shape
    words = array("q", (dense.data_ptr(), strided.data_ptr(), *strided.stride()[:2], outputs, channels, prod(taps)))
    _launcher(dense.dtype, strided.dtype, channels_last, weight.numel(), weight.device)(words, (weight, result))
    return result
