"""Random problems, and the float64 results to hold them against."""

import copy
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

import voxfuse
from voxfuse import backend
from voxfuse._compat.patches import mark_backend
from voxfuse.api import entry
from voxfuse.api.compilers import compiler_with
from voxfuse.backend.inductor import InductorCompiler
from voxfuse.bench.problems import PROBLEMS
from voxfuse.ir.region import Convolution
from voxfuse.testing.accuracy import gradients, tensors_in, widened

# Relative L2 error of one convolution.
TOLERANCES = {"ieee": 1e-5, "tf32": 1e-3, "float16": 2e-3, "bfloat16": 1e-2}
DTYPES = {"ieee": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
SCALED = "VOXFUSE_TEST_SCALE" in os.environ
SCALE = int(os.environ.get("VOXFUSE_TEST_SCALE", "1"))


def seeds(on_emulator, on_gpu):
    """Parametrises `device` and `seed`. VOXFUSE_TEST_SCALE multiplies the counts, for a longer hunt."""
    cases = [("cpu", seed) for seed in range(on_emulator * SCALE)]
    cases += [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(on_gpu * SCALE)]
    return pytest.mark.parametrize(("device", "seed"), cases, indirect=["device"])


def slow(value):
    """A case of a parametrised test that the CPU takes only when the tests are scaled."""
    return pytest.param(value, marks=pytest.mark.slow)


def problems_sampled_on_emulator():
    """Parametrises `name`. Only a few problems are quick on the emulator."""
    quick = ["L1-54", "L1-58", "L2-6", "L2-23", "L2-27", "L2-50"]
    return pytest.mark.parametrize("name", [name if name in quick else slow(name) for name in PROBLEMS])


def start_python(*arguments, **environment):
    """A new process that imports this copy of voxfuse."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_python(*arguments, **environment):
    process = start_python(*arguments, **environment)
    stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def relative_error(result, exact):
    assert result.shape == exact.shape
    assert exact.norm() > 0, "zeros would pass"
    return ((result.detach().cpu().double() - exact.cpu()).norm() / exact.cpu().norm()).item()


def graphs_traced():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def use_precision(precision):
    torch.backends.cudnn.allow_tf32 = precision != "ieee"


def through_inductor(model, dynamic=None, **options):
    """`optimize`, but with Inductor on a CPU too. There it is left out, since it needs seconds for each graph."""

    @mark_backend
    def with_inductor(module, inputs):
        with patch.object(backend, "_compiler_for", lambda _, settings: InductorCompiler(settings)):
            return backend.compile_graph(module, inputs, **options)

    entry.install(model, compiler_with(with_inductor, dynamic))
    return model


def assert_matches_float64(model, inputs, *, tolerance=1e-5, backward=True, compiler=voxfuse.optimize):
    """Outputs, gradients and buffers, each within `tolerance` or twice PyTorch's own error."""
    inputs = [tensor.detach().requires_grad_(backward) for tensor in inputs]
    runs = []
    for module, arguments in [widened(model, inputs), (copy.deepcopy(model), inputs), (compiler(model), inputs)]:
        with torch.set_grad_enabled(backward):
            outputs = tensors_in(module(*arguments))
        found = gradients([*arguments, *module.parameters()], outputs) if backward else []
        # The gradient of a bias before a norm is zero but for rounding, so gradients are judged in two lumps.
        lumps = [
            torch.cat([g.flatten() for g in part]) for part in (found[: len(inputs)], found[len(inputs) :]) if part
        ]
        runs.append([*outputs, *lumps, *(buffer.double() for buffer in module.buffers())])
    for index, (exact, theirs, ours) in enumerate(zip(*runs, strict=True)):
        assert ours.dtype == theirs.dtype
        if exact.any() or index == 0:
            error, limit = relative_error(ours, exact), max(tolerance, 2 * relative_error(theirs, exact))
            assert error <= limit, f"result {index} is off by {error:.1e}, and the limit is {limit:.1e}"
        else:
            assert ours.abs().max() <= max(tolerance, 2 * theirs.abs().max())


def scattered(random, shape, dtype, device):
    """Random values in a random layout: default, channels-last, permuted, or a slice at an odd offset."""
    kind = random.choice(["default", "default", "channels-last", "channels-last", "permuted", "sliced"])
    axes = range(len(shape))
    order = {"default": axes, "channels-last": (0, *axes[2:], 1)}.get(kind) or random.sample(axes, len(axes))
    margin = kind == "sliced"
    whole = torch.empty_permuted([n + margin for n in shape], tuple(order), dtype=dtype, device=device).normal_()
    return whole[(slice(margin, None),) * len(shape)]


def random_convolution(random, largest=(6, 14, 40), rank=3):
    """Returns a convolution, an input size and an output size. Below rank 3, their first axes have length 1."""
    groups = random.choice([1, 1, 1, 1, 2, 3, 12])
    widths = [1, 1, 2] if groups > 3 else [1, 2, 3, 4, 7, 8, 9, 16, 24]
    inputs, outputs = (groups * random.choice(widths + [45] * (groups == 1)) for _ in range(2))
    kernel = [random.choice([1, 2, 3, 3, 3, 4, 5]) for _ in range(rank)]
    stride, dilation = ([random.choice([1, 1, 1, 2, 2, 3][:reach]) for _ in range(rank)] for reach in (6, 4))
    padding = [random.choice([0, 1, 1, 2, 3]) for _ in range(rank)]
    transposed = random.random() < 0.4
    weight_shape = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    convolution = Convolution.of_weight((*weight_shape, *kernel), stride, padding, dilation, transposed, groups)
    stride, dilation = convolution.stride, convolution.dilation
    while True:
        size = [random.randint(1, max(2, n // s) if transposed else n) for n, s in zip(largest, stride, strict=True)]
        size[: 3 - rank] = [1] * (3 - rank)
        extra = [random.randrange(max(s, d)) * transposed for s, d in zip(stride, dilation, strict=True)]
        output_size = tuple(n + more for n, more in zip(convolution.output_size(size), extra, strict=True))
        if min(output_size) > 0 and reaches_input(convolution, size, output_size):
            return convolution, tuple(size), output_size
        largest = [n + 1 for n in largest]


def reaches_input(convolution, size, output_size):
    ones = torch.ones(1, convolution.in_channels, *size), torch.ones(convolution.weight_shape)
    return exact_convolution(convolution, *ones, output_size).any()


def exact_convolution(convolution, input, weight, output_size):
    stride, padding, dilation, transposed, groups = convolution.arguments
    extra = convolution.output_padding(input.shape[2:], output_size)
    operands = input.cpu().double(), weight.cpu().double(), None
    return torch.convolution(*operands, stride, padding, dilation, transposed, extra, groups)
