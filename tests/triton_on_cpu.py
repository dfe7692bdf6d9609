"""A pytest plugin with which Inductor writes Triton for CPU tensors, as it does for a GPU's, and Triton interprets it.

Inductor schedules and fuses differently for Triton than for C++, so most of its faults on a GPU show here too. It needs
a CUDA build of PyTorch, which brings Triton, but no GPU:

    PYTHONPATH=tests python -m pytest -p triton_on_cpu tests/test_random_models.py

PyTorch's own operators still run as on a CPU. So a failed check of the strides of `replication_pad2d_backward`, which
keeps channels-last only there, is no fault on a GPU.
"""

import inspect
import math
import os
import random
import tempfile

os.environ.update(TRITON_INTERPRET="1", TORCHINDUCTOR_CACHE_DIR=tempfile.mkdtemp(), TORCHINDUCTOR_COMPILE_THREADS="1")

import numpy
import torch
import triton.language as tl
from torch._inductor import config, decomposition, ir, lowering, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.cuda_combined_scheduling import CUDACombinedScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils import _triton
from triton.runtime import interpreter

_BLOCKS = {
    "XBLOCK": 256,
    "YBLOCK": 32,
    "ZBLOCK": 16,
    "R0_BLOCK": 64,
    "R1_BLOCK": 16,
    "RSPLIT_SIZE": 16,
    "NUM_STAGES": 1,
}


class Kernel:
    """Stands in for Inductor's autotuner. Blocks run in a random order, which shows a race between them."""

    def __init__(self, function, inductor_meta, size_hints=None, **_):
        self.function, self.meta = function, inductor_meta
        # Inductor leaves out the mask of an axis that is known to have one element, since its blocks then have one too.
        self.blocks = _BLOCKS | {f"{axis.upper()}BLOCK": 1 for axis, hint in (size_hints or {}).items() if hint == 1}

    def run(self, *arguments, stream=None):
        names = list(inspect.signature(self.function.fn).parameters)
        blocks = self.blocks | {"XBLOCK": 1} if "RSPLIT_SIZE" in names else self.blocks
        blocks = blocks | ((self.meta.get("combo_grid_meta") or {}).get("default_config") or {})
        sizes = dict(zip(names, arguments, strict=False))
        sizes |= dict(zip(self.meta.get("extra_launcher_args", ()), arguments[len(sizes) :], strict=False))
        grid = triton_heuristics.GridExpr.from_meta(self.meta, blocks).eval_slow(sizes | blocks)
        order = random.Random(0).sample(range(grid[0]), grid[0])
        builder = interpreter.interpreter_builder
        builder.set_grid_idx = lambda x, y, z: type(builder).set_grid_idx(builder, order[x], y, z)
        with numpy.errstate(all="ignore"):
            self.function[grid](**{name: sizes[name] if name in sizes else blocks[name] for name in names})


class Libdevice:
    """The interpreter has no libdevice, so PyTorch computes its functions."""

    def __getattr__(self, name):
        names = {"nearbyint": "round", "llrint": "round", "finitef": "isfinite", "div_rn": "div"}
        function = getattr(torch, names.get(name, name))

        def call(*operands):
            arrays = [each.handle.data if isinstance(each, tl.tensor) else numpy.float32(each) for each in operands]
            result = function(*(torch.from_numpy(numpy.array(each)) for each in arrays))
            like = max((each for each in operands if isinstance(each, tl.tensor)), key=lambda t: math.prod(t.shape))
            dtype = tl.int1 if result.dtype == torch.bool else like.dtype
            handle = interpreter.TensorHandle(result.numpy(), dtype)
            return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if like.shape else dtype)

        return call


def _convert(values, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own conversions to bfloat16 and FP8 do not round to the nearest."""
    narrow = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}
    if source != tl.float32 or target not in narrow:
        return convert(values, source, target, rounding)
    dtype, bits = narrow[target]
    return torch.from_numpy(numpy.array(values)).to(dtype).view(bits).numpy()


def _reduce_by_halves(self, operands):
    """The interpreter's own reduction combines one element at a time, which takes minutes."""
    operands, axis = self.unravel(operands, self.axis)
    while operands[0].handle.data.shape[axis] > 1:
        halves = [[self.to_tensor(half, t.dtype) for half in numpy.split(t.handle.data, 2, axis)] for t in operands]
        combined = self.combine_fn.fn(*(pair[0] for pair in halves), *(pair[1] for pair in halves))
        operands = combined if isinstance(combined, tuple) else (combined,)
    return [self.to_tensor(t.handle.data if self.keep_dims else t.handle.data.squeeze(axis), t.dtype) for t in operands]


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """NumPy 2.4 no longer takes an array of one element as the bound of a loop."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _as_on_a_gpu(module, name):
    """Compiles a function again, with its tests for a CPU turned off."""
    function = inspect.unwrap(getattr(module, name))
    source = inspect.getsource(function).replace('.type == "cpu"', ".type == None")
    scope = dict(vars(module))
    exec("from __future__ import annotations\n" + source[source.index("def ") :], scope)
    function.__code__ = scope[name].__code__


config.cpu_backend = "triton"
config.disable_padding_cpu = config.layout_optimization = config.cpp.weight_prepack = False
interpreter._convert_float, interpreter.ReduceOps.generic_reduce = _convert, _reduce_by_halves
interpreter._patch_lang_tensor = _patch_tensor
triton_helpers.libdevice = Libdevice()
triton_helpers.set_driver_to_cpu = lambda: None
_triton.triton_hash_with_backend = lambda: "interpreter"
for _name in "pointwise", "reduction", "persistent_reduction", "foreach", "split_scan", "cooperative_reduction":
    setattr(triton_heuristics, _name, lambda **keywords: lambda function: Kernel(function, **keywords))
AsyncCompile.triton = lambda self, name, source, **_: getattr(PyCodeCache.load(source), name)
for _module in scheduler, ir, lowering, decomposition:
    _module.is_gpu = lambda device: device is not None
ir.is_cpu = lambda _: False  # On a CPU, Inductor stores every exponential that has two users.
GraphLowering.is_unspec_arg = lambda self, name: False
scheduler.BaseSchedulerNode.is_cpu = lambda self: False
scheduler.Scheduler.create_backend = lambda self, device: (
    scheduler.V.graph.add_device_info(device),
    CUDACombinedScheduling(self),
)[1]
_as_on_a_gpu(lowering, "cat")
