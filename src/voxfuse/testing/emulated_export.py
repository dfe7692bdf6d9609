"""Runs an exported file without a GPU: its own Python and C++ launch its own kernels on the emulator."""

import ctypes
import re
from array import array
from collections.abc import Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import TorchDispatchMode
from voxfuse.ir.region import Convolution
from voxfuse.runtime import emulator
from voxfuse.testing.model_file import ModelFile

# The CUDA source of every exported file holds this text.
SIGNATURE = "voxfuse::Queue"
# The emulator does 50 to 150 million operations a second, so this much takes it about ten seconds.
AFFORDABLE_OPERATIONS = 6e8
_OPERATIONS_PER_ELEMENT = 50  # This is about what the emulator spends on loading or storing one.
_NARROWEST_PRODUCT = 8  # Tensor cores multiply at least this many channels, however few a group has.
_STAND_INS = '#include "export/emulated_launch.cuh"\n#include "export/released_names.cuh"\n'
_END_OF_COMMON_HEADER = "}  // namespace voxfuse\n"


def runtime_of(file: ModelFile) -> Any:
    """Returns the object that holds an exported file's CUDA source and its hooks, or None for any other file.

    In a file from voxfuse 0.1.0 that is the module itself. Later files keep their names apart from the user's.
    """
    holders = [*(each for each in vars(file.module).values() if isinstance(each, SimpleNamespace)), file.module]
    return next((each for each in holders if SIGNATURE in str(vars(each).get("_CUDA_SOURCE"))), None)


def dtype_of(file: ModelFile) -> torch.dtype | None:
    """Returns the dtype to which an export for fp16 or bf16 needs the model and its inputs cast, or else None."""
    return getattr(runtime_of(file), "_CAST_TO", None)


def batched_inputs(file: ModelFile) -> set[int]:
    """Returns the positions of the inputs that an exported file takes at any batch size."""
    if set(re.findall(r"_batch_of\(inputs\[\d+\], (\d+),", file.source)) != {"1"}:
        return set()
    return set(map(int, re.findall(r"_dense\(.*, inputs\[(\d+)\], \(batch,", file.source)))


def run_on_emulator(file: ModelFile, hopper: bool = True) -> None:
    """Builds an exported file's kernels for the emulator, and makes its ModelNew launch them there."""
    runtime = runtime_of(file)
    # The emulator brings the whole of common/base.cuh, so the file's shortened copy of it must go.
    source = runtime._CUDA_SOURCE.partition(_END_OF_COMMON_HEADER)[2]
    emulator._machine()
    library = emulator._kernels("#define VF_HOPPER\n" * hopper + _STAND_INS + source)
    dispatch = library[re.findall(r'extern "C" const char\* (\w+)\(', source)[-1]]
    dispatch.restype = ctypes.c_char_p

    def run(routine: int, batch: int, tensors: Sequence[Tensor]) -> None:
        spans = array("Q", chain.from_iterable(map(emulator._span, tensors)))
        library.allow_spans(ctypes.c_void_p(spans.buffer_info()[0]), len(tensors))
        data = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        if fault := dispatch(routine, ctypes.c_longlong(batch), data, None):
            raise RuntimeError(f"voxfuse's emulator stopped a kernel: {fault.decode()}")

    runtime._extension = lambda device: SimpleNamespace(run=run)
    runtime._generator = lambda device: torch.default_generator
    # Autograd suspends the redirection of CUDA devices, which the stock model may need when backward runs it again.
    runtime._Recomputed.backward = staticmethod(file.running()(runtime._Recomputed.backward))


def _convolution_of(function: Any, args: Sequence[Any]) -> Convolution | None:
    if function is not torch.ops.aten.convolution.default:
        return None
    _, weight, _, stride, padding, dilation, transposed, _, groups = args
    return Convolution.of_weight(weight.shape, stride, padding, dilation, transposed, groups)


class WorkEstimate(TorchDispatchMode):
    """Adds up the emulator's work for the convolutions in the block. They are not computed, and give zeros."""

    operations = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (convolution := _convolution_of(function, args)):
            return function(*args, **(kwargs or {}))
        input, weight = args[:2]
        output = function(input.to("meta"), weight.to("meta"), None, *args[3:])
        padding = max(1, _NARROWEST_PRODUCT / max(convolution.group_inputs, convolution.group_outputs)) ** 2
        self.operations += padding * convolution.flops(len(input), input.shape[2:], output.shape[2:])
        self.operations += _OPERATIONS_PER_ELEMENT * (input.numel() + output.numel())
        return input.new_zeros(output.shape)


class Tf32Rounding(TorchDispatchMode):
    """Rounds the operands of float32 convolutions to TF32 on the CPU, where cuDNN may do so on a GPU.

    A result may be twice as far off as PyTorch's. Without this, a deep model would be held to a stricter limit here.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        convolution = _convolution_of(function, args)
        if convolution and convolution.group_inputs > 1 and args[0].dtype == torch.float32:
            # TF32 lacks the lowest 13 bits of a float32.
            rounded = [((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in args[:2]]
            args = (*rounded, *args[2:])
        return function(*args, **(kwargs or {}))
