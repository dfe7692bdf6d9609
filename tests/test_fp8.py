"""`precision="fp8"`. The exact result is that of float64 on operands that are rounded as the documentation says."""

import copy
import re
from dataclasses import replace
from random import Random
from unittest.mock import patch

import pytest
import torch
from chains import random_rank
from support import exact_convolution, random_convolution, relative_error, seeds, through_inductor
from test_kernels import run_random_plan
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import voxfuse
from voxfuse import config
from voxfuse.api.explain import decide
from voxfuse.graph.fusion import fp8
from voxfuse.ir.dtypes import FP8
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, Region
from voxfuse.planner.arch import describe_gpu

# Hopper's tensor cores keep about 14 bits of an FP8 sum.
TOLERANCE = 2e-3


@pytest.fixture
def device(device):
    if not config.gpu_of(device).has_fp8:
        pytest.skip("this GPU has no FP8")
    return device


@pytest.fixture
def narrow_layers(monkeypatch):
    """Layers as wide as those that really get FP8 would take the emulator minutes."""
    monkeypatch.setattr(fp8, "_FEWEST_CHANNELS", 16)


def rounded(tensor, kept_axis):
    peak = tensor.abs().amax([axis for axis in range(tensor.dim()) if axis != kept_axis], keepdim=True)
    scale = (peak.clamp_min(1e-15) / 448).log2().ceil().exp2()
    return (tensor / scale).to(torch.float8_e4m3fn).to(tensor.dtype) * scale


def with_rounded_operands(model, *names):
    twin = copy.deepcopy(model).double()
    for layer in map(twin.get_submodule, names):
        layer.weight.data = rounded(layer.weight.data, int(layer.transposed))
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 0))
    return twin


@seeds(on_emulator=3, on_gpu=30)
def test_any_plan_multiplies_in_fp8(device, seed):
    random = Random(5000 + seed)
    convolution, size, output_size = random_convolution(random, (5, 12, 20), random_rank(random))
    convolution = replace(convolution, groups=1, in_channels=random.choice([16, 48, 64]))
    input = torch.randn(2, *size, convolution.in_channels).to(torch.float8_e4m3fn).movedim(-1, 1).to(device)
    weight = torch.randn(convolution.weight_shape).to(torch.float8_e4m3fn).to(device)
    region = Region.plain(convolution, "float16", random.choice([DEFAULT_ORDER, CHANNELS_LAST]))
    problem = RegionProblem(region, Layout.strided(input.shape, input.stride(), FP8), (), output_size, True)
    (output,) = run_random_plan(random, problem, [input], weight, [])
    assert relative_error(output, exact_convolution(convolution, input, weight, output_size)) < TOLERANCE


class Causal(nn.Module):
    """The wide layer reads through a `cat` and a padding, and its epilogue has a residual."""

    def __init__(self):
        super().__init__()
        self.wide, self.head = nn.Conv3d(16, 16, 3), nn.Conv3d(16, 3, 3, padding=1)

    def forward(self, x, cache):
        padded = functional.pad(torch.cat([cache, x.relu()], 2), (1, 1, 1, 1, 0, 0), "replicate")
        return self.head(self.wide(padded) + x)


@torch.no_grad()
def test_wide_layers_get_fp8_with_a_scale_for_each_sample_and_channel(device, launches, narrow_layers, full_float32):
    model = Causal().to(device)
    model.wide.weight.mul_(torch.logspace(-4, 0, 16, device=device).view(-1, 1, 1, 1, 1))
    sizes = torch.tensor([1e-3, 0, 1e4], device=device).view(-1, 1, 1, 1, 1)
    x, cache = (torch.randn(3, 16, planes, 4, 5, device=device) * sizes for planes in (3, 2))
    exact = with_rounded_operands(model, "wide")(x.double(), 3 * cache.double())
    with voxfuse.watch() as seen:
        output = voxfuse.optimize(model, precision="fp8")(x, 3 * cache)
    assert all(relative_error(*pair) < TOLERANCE for pair in zip(output, exact, strict=True))
    assert ["Float8" in program.source for program in launches] == [True, False]
    assert str(seen).count("in FP8") == 1
    explanation = str(voxfuse.explain(model, x, cache))
    assert "1 of these calls have FP8 operands" in explanation
    assert "reads through: cat, replication_pad3d" in explanation


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_images_of_any_size_and_a_nan_in_one_sample(device, launches, narrow_layers, dtype):
    model = nn.Sequential(nn.ConvTranspose2d(16, 32, 4, 2, 1), nn.SiLU()).to(device, dtype)
    exact = with_rounded_operands(model, "0")
    voxfuse.optimize(model, precision="fp8", dynamic=True)
    for size in (5, 7):
        x = torch.randn(2, 16, 4, size, device=device).to(dtype)
        x[1, 0, 0, 0] = torch.nan
        output = model(x)
        assert output.dtype == dtype
        assert relative_error(output[0], exact(x.double())[0]) < 2 * torch.finfo(dtype).eps + TOLERANCE
        assert output[1, :, 0, 0].isnan().all()
    assert ["Float8" in program.source for program in launches] == [True, True]


@torch.no_grad()
def test_the_input_is_stored_in_fp8_alone(device, launches, narrow_layers):
    """The pass that finds the peak and the one that rounds both compute the norm, which takes less than a copy does."""
    convolution = nn.Conv3d(16, 32, 3, padding=1, padding_mode="replicate")
    model = nn.Sequential(nn.GroupNorm(4, 16), nn.ReLU(), convolution).to(device, torch.bfloat16)
    x = torch.randn(2, 16, 4, 6, 8, device=device).to(torch.bfloat16, memory_format=torch.channels_last_3d)
    exact = with_rounded_operands(model, "2")(x.double())
    output, (code,) = run_and_get_code(through_inductor(model, precision="fp8"), x)
    assert re.findall(r"empty_strided_\w+\(\(2, 16, 4, 6, 8\).*torch\.(\w+)", code) == ["float8_e4m3fn"]
    assert relative_error(output, exact) < torch.finfo(torch.bfloat16).eps
    assert ["Float8" in program.source for program in launches] == [True]


def rms(x, of):
    return x * torch.rsqrt(of.square().mean(1, keepdim=True) + 1e-6)


@torch.no_grad()
@pytest.mark.parametrize(
    ("before", "measured"),
    [
        (lambda x, gain: functional.silu(functional.normalize(x, dim=1) * 4 * gain - 0.5), 1),
        (
            lambda x, gain: functional.gelu(
                functional.rms_norm(x.movedim(1, -1), (16,), gain.flatten()).movedim(-1, 1)
            ),
            1,
        ),
        (lambda x, gain: (x / ((x * x).mean(1, keepdim=True) + 1e-8).sqrt() + gain).relu(), 1),
        (lambda x, gain: rms(x, x * 1e-3), 2),
        (lambda x, gain: rms(x, x) * (x - 12).sigmoid(), 2),
    ],
)
def test_a_norm_over_the_channels_saves_the_search_for_the_peak(
    device, launches, narrow_layers, full_float32, before, measured
):
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.wide = nn.Parameter(-30 * torch.randn(16, 1, 1, 1)), nn.Conv3d(16, 16, 3, bias=False)

        def forward(self, x, cache):
            return self.wide(functional.pad(torch.cat([cache, before(x, self.gain)], 2), (1, 1, 1, 1, 0, 0)))

    model = Normed().to(device)
    x, cache = (torch.randn(2, 16, planes, 4, 8, device=device) for planes in (3, 2))
    x[:, :, 0, :2] = 5 * torch.eye(16).view(16, 2, 8)  # Each channel reaches its bound.
    cache[1] *= 1e4
    exact = with_rounded_operands(model, "wide")(x.double(), cache.double())
    with patch.object(fp8, "_peak_of_each_sample", wraps=fp8._peak_of_each_sample) as search:
        output = voxfuse.optimize(model, precision="fp8")(x, cache)
    assert all(relative_error(*pair) < TOLERANCE for pair in zip(output, exact, strict=True))
    assert search.call_count == measured
    assert ["Float8" in program.source for program in launches] == [True]


class Chunked(nn.Module):
    """Two causal layers with a norm between them run on one chunk after another, and the second caches its frames."""

    def __init__(self, channels, returns_cache):
        super().__init__()
        self.first, self.wide = nn.Conv3d(4, channels, 1), nn.Conv3d(channels, 16, 3, padding=(0, 1, 1))
        self.gain, self.returns_cache = nn.Parameter(torch.randn(channels, 1, 1, 1)), returns_cache

    def forward(self, x):
        results, cache = [], None
        for chunk in x.chunk(2, 2):
            y = functional.silu(functional.normalize(self.first(chunk), dim=1) * self.gain)
            results.append(self.wide(y if cache is None else torch.cat([cache, y], 2)))
            cache = y[:, :, -2:].clone()
        return (*results, *[cache] * self.returns_cache)


@torch.no_grad()
@pytest.mark.parametrize(("channels", "returns_cache"), [(16, False), (48, True)])
def test_a_kernel_writes_fp8_for_the_next_layer(device, launches, narrow_layers, full_float32, channels, returns_cache):
    model, x = Chunked(channels, returns_cache).to(device), torch.randn(2, 4, 6, 4, 8, device=device)
    exact = with_rounded_operands(model, "wide")(x.double())
    voxfuse.optimize(model, precision="fp8")
    written = [[output.dtype for output in each.problem.region.outputs] for each in decide(model, [x])]
    assert written == [[FP8], ["float32"], ["float32"] * returns_cache + [FP8], ["float32"]]
    with patch.object(fp8, "_rounded", wraps=fp8._rounded) as rounding:
        outputs = model(x)
    assert rounding.call_count == 4, "the weight and the new frames of each chunk, but not the cached frames"
    assert all(relative_error(*pair) < TOLERANCE for pair in zip(outputs, exact, strict=True))
    assert ["Float8" in program.source for program in launches] == [True] * 4


@torch.no_grad()
def test_the_planner_gives_fp8_only_to_layers_that_gain():
    model = nn.Sequential(nn.Conv3d(32, 128, 3), nn.Conv3d(128, 128, 3), nn.Conv3d(128, 128, 1)).bfloat16()
    voxfuse.optimize(model, precision="fp8")
    explanation = str(voxfuse.explain(model, torch.empty(1, 32, 10, 128, 128, dtype=torch.bfloat16), gpu="H100"))
    assert ["precision: FP8" in entry for entry in explanation.split(": Conv3d")[1:]] == [False, True, False]


def test_what_fp8_cannot_do_raises(monkeypatch):
    model, x = voxfuse.optimize(nn.Conv3d(2, 2, 1), precision="fp8"), torch.ones(1, 2, 1, 1, 1)
    with voxfuse.emulate(), pytest.raises(RuntimeError, match="no gradients"):
        model(x)
    with torch.no_grad(), pytest.raises(RuntimeError, match="on the CPU"):
        model(x)
    monkeypatch.setattr(config, "_detected_gpu", lambda _: describe_gpu(86, 82))
    with voxfuse.emulate(), torch.no_grad(), pytest.raises(RuntimeError, match="this one is sm_86"):
        model(x)
    with pytest.raises(ValueError, match="compile=True"):
        voxfuse.optimize(model, precision="fp8", compile=False)
    with pytest.raises(ValueError, match="'fp4'"):
        voxfuse.optimize(model, precision="fp4")
