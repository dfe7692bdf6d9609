"""The figures of docs/benchmarks.md that `voxfuse bench` does not give. A wrong result stops it.

python tools/bench_details.py exports growth host
"""

import copy
import os
import statistics
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

import voxfuse
from voxfuse.api.explain import decide
from voxfuse.bench.layers import LAYERS, LayerPass, on_voxfuse
from voxfuse.config import gpu_of
from voxfuse.export.writer import export_text
from voxfuse.ops.loader import program_of
from voxfuse.runtime.nvrtc import compile_with_report
from voxfuse.testing import timing
from voxfuse.testing.accuracy import randomise, relative_error, tolerance, varied, widened
from voxfuse.testing.inputs import moved_to
from voxfuse.testing.model_file import ModelFile

DEVICE = torch.device("cuda", 0)
EXAMPLES = [ModelFile(path) for path in sorted((Path(__file__).parents[1] / "examples").glob("*.py"))]
GROWING_LAYER = LAYERS["nnunet_32_32"]
SLAB = 32  # planes that are checked at a time, since float64 would not fit


def require_right(result, exact):
    error, limit = relative_error([result], [exact]), tolerance(result.dtype)
    if error > limit:
        raise ArithmeticError(f"the error against float64 is {error:.1e}, and the limit is {limit:.1e}")


def channels_last(module):
    return module.to(DEVICE, torch.bfloat16).to(memory_format=torch.channels_last_3d)


def volume(samples, channels, *size):
    return torch.randn(samples, *size, channels, dtype=torch.bfloat16, device=DEVICE).permute(0, 4, 1, 2, 3)


def exported(file, precision):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model_new.py"
        path.write_text(export_text(file, precision).text, encoding="utf-8")
        return ModelFile(path).model("ModelNew").to(DEVICE)


def exports():
    for file in EXAMPLES:
        stock, inputs = file.model().to(DEVICE), moved_to(DEVICE, file.inputs())
        model, varied_inputs = randomise(copy.deepcopy(stock)), varied(inputs)
        wide_model, wide_inputs = widened(model, varied_inputs)
        exact = wide_model(*wide_inputs)
        for precision in ("tf32", "fp32"):
            export = exported(file, precision)
            export.load_state_dict(stock.state_dict())
            agrees = torch.allclose(export(*inputs), stock(*inputs), atol=1e-4, rtol=1e-4)
            print(f"{file.path.stem}, {precision}: the export {'agrees' if agrees else 'disagrees'} with eager")
            export.load_state_dict(model.state_dict())
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
                for name, each in (("export", export), ("optimize", voxfuse.optimize(copy.deepcopy(model)))):
                    require_right(each(*varied_inputs), exact)
                    print(f"  {name}: {timing.cost_of(partial(each, *inputs)).milliseconds:.3g} ms")


def check_by_slabs(input, gradient, weight, output, weight_gradient):
    padded, padding, exact_gradient = F.pad(input, (0, 0, 0, 0, 1, 1)), (0, 1, 1), 0
    for start in range(0, input.shape[2], SLAB):
        slab, planes = padded[:, :, start : start + SLAB + 2].double(), slice(start, start + SLAB)
        require_right(output[:, :, planes], F.conv3d(slab, weight.double(), padding=padding))
        exact_gradient += torch.nn.grad.conv3d_weight(slab, weight.shape, gradient[:, :, planes].double(), 1, padding)
    require_right(weight_gradient, exact_gradient)


def growth():
    names, (samples, channels, usual_depth, *plane) = ("forward", "weight-gradient"), GROWING_LAYER.shape
    passes = [on_voxfuse(channels_last(LayerPass(GROWING_LAYER.convolution, name))) for name in names]
    for depth in (usual_depth, 10 * usual_depth):
        inputs = [volume(samples, width, depth, *plane) for width in (channels, GROWING_LAYER.out_channels)]
        check_by_slabs(*inputs, passes[0].weight, *(each(*inputs) for each in passes))
        for name, each in zip(names, passes, strict=True):
            cost = timing.cost_of(partial(each, *inputs))
            print(f"depth {depth}, {name}: {cost.milliseconds:.3g} ms, {cost.peak_bytes / 1e6:.0f} MB")


def host_microseconds(call):
    return statistics.median(timeit.repeat(call, torch.cuda.synchronize, repeat=9, number=100)) / 100 * 1e6


def host():
    # The wider layer packs its weights in a launch of their own.
    for channels in (8, 64):
        input, calls = volume(1, channels, 16, 16, 16), {}
        for library, functional in ((voxfuse, voxfuse.functional), (torch, F)):
            layer = channels_last(library.nn.Conv3d(channels, channels, 3, padding=1))
            without_bias = partial(functional.conv3d, input, layer.weight, padding=1)
            exact = F.conv3d(input.double(), layer.weight.double(), padding=1)
            calls[f"{library.__name__}, module"] = partial(layer, input), exact + layer.bias.view(-1, 1, 1, 1)
            calls[f"{library.__name__}, functional"] = without_bias, exact
        with voxfuse.strict():
            for name, (call, exact) in calls.items():
                require_right(call(), exact)
                print(f"{channels} channels, {name}: {host_microseconds(call):.0f} µs")

    for file in EXAMPLES:
        for decision in decide(file.model().to(DEVICE), moved_to(DEVICE, file.inputs())):
            start = time.perf_counter()
            compile_with_report(program_of(decision.problem, decision.plan).source, gpu_of(DEVICE).architecture)
            print(f"{file.path.stem}: its kernel compiles in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (exports, growth, host)}
    if not sys.argv[1:] or not tables.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # Or NVRTC would find the kernels that it is timed on in its own cache.
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        torch.no_grad()(tables[name])()
