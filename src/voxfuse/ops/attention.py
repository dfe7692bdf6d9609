"""Computes attention over wide heads, as in the middle of an autoencoder, as two matrix products around a softmax.

PyTorch's fast kernels hold a head in registers, and end at 256 channels. Its kernel for wider ones takes longer than
writing the scores out does. They stay in float32 here, as they do there.
"""

import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from voxfuse.codegen.cpp import CPP_TYPES, translation_unit
from voxfuse.config import DTYPE_NAMES
from voxfuse.ir.layout import VECTOR_BYTES
from voxfuse.ops.loader import load_on
from voxfuse.planner.arch import WARP
from voxfuse.planner.tile import ceil_div
from voxfuse.runtime.launch import Launch, Launcher

_THREADS = 512
# So many queries give the second product enough tiles, and their scores take less memory than a decoder's last layers.
_QUERIES_AT_ONCE = 4096


def weights_source(dtype: torch.dtype) -> str:
    call = f"attention_weights<{CPP_TYPES[DTYPE_NAMES[dtype]]}, {_THREADS}>(arguments);"
    entry = f"VF_KERNEL(attention_softmax, {_THREADS}, Scores) {{ {call} }}"
    return translation_unit("attention", ["attention/weights"], [entry])


@lru_cache(4096)
def _launcher(dtype: torch.dtype, rows: int, device: torch.device) -> Launcher:
    two_floats_a_warp = 2 * 4 * _THREADS // WARP
    return load_on(device, weights_source(dtype), [Launch("attention_softmax", rows, _THREADS, two_floats_a_warp)])


@contextmanager
def _summing_in_float32(device: torch.device) -> Iterator[None]:
    """Autocast would narrow the products' results, and PyTorch refuses wide ones while float16 sums are allowed."""
    switches = torch.backends.cuda.matmul
    was_allowed, switches.allow_fp16_accumulation = switches.allow_fp16_accumulation, False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        switches.allow_fp16_accumulation = was_allowed


def _product_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """PyTorch has a float32 result for 16-bit operands only on a GPU."""
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()


def _weights(scores: Tensor, keys: int, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the numerators of each row's softmax, and their total."""
    rows, pitch = scores.shape
    tensors = scores, torch.empty_like(scores, dtype=dtype), scores.new_empty(rows, 1)
    words = array("q", struct.pack("5qd", *(tensor.data_ptr() for tensor in tensors), keys, pitch, scale))
    _launcher(dtype, rows, scores.device)(words, tensors)
    return tensors[1:]


def attended_like(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The heads of a token lie side by side, as in PyTorch's result."""
    samples, heads, queries, _ = query.shape
    return query.new_empty(samples, queries, heads, value.shape[3]).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The tensors are [sample][head][token][channel], in 16 bits, and the scale is positive."""
    output, keys, queries = attended_like(query, key, value, scale), key.shape[2], query.shape[2]
    # cuBLAS is fast only if every row of the scores starts at a whole vector.
    if missing := -keys % (VECTOR_BYTES // query.itemsize):
        key, value = (torch.nn.functional.pad(tensor, (0, 0, 0, missing)) for tensor in (key, value))
    parts = ceil_div(queries, _QUERIES_AT_ONCE)
    with _summing_in_float32(query.device):
        for head in product(*map(range, query.shape[:2])):
            for rows, results in zip(query[head].chunk(parts), output[head].chunk(parts), strict=True):
                weights, totals = _weights(_product_in_float32(rows, key[head].T), keys, scale, query.dtype)
                torch.div(_product_in_float32(weights, value[head]), totals, out=results)
                del weights  # The next part can then use the same memory.
    return output
