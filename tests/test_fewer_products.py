"""The rules that drop or sum taps, or make a matrix product, are exact, and `explain` names them."""

from random import Random

import pytest
import torch
from support import assert_matches_float64, graphs_traced, relative_error, seeds
from torch import nn
from torch.nn import functional

import voxfuse
from voxfuse.api.explain import decide
from voxfuse.bench.problems import Apply
from voxfuse.graph.simplify import taps
from voxfuse.ops import eager
from voxfuse.planner.arch import H100
from voxfuse.testing.accuracy import widened

DROP, COPIES, POINTWISE, PHASES = (rule.__name__.replace("_", " ") for rule in taps.RULES)
MATRICES = "multiply patches as matrices"


@pytest.fixture
def whatever_the_cost(monkeypatch):
    """At the sizes of a test, no launch pays for itself."""
    monkeypatch.setattr(taps, "_pays", lambda *_: True)


def causal(mode):
    return Apply(lambda x: functional.pad(x, (1, 1, 1, 1, 2, 0), mode))


def upsample_frames_as_images(x):
    images = x.transpose(1, 2).flatten(0, 1)
    return functional.interpolate(images.float(), scale_factor=2.0, mode="nearest-exact").to(x.dtype)


def upsample_first_frame_apart(x):
    first, others = x.split((1, x.shape[2] - 1), 2)
    first = functional.interpolate(first.squeeze(2), scale_factor=2.0).unsqueeze(2)
    return torch.cat([first, functional.interpolate(others.contiguous(), scale_factor=2.0)], 2)


def after_zeros(x):
    return torch.cat([torch.zeros_like(x), torch.zeros_like(x), x], 2)


def after_repeats(x):
    return torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2)


def rules_and_kernels(model, input, gpu=None):
    with torch.no_grad():
        (decision,) = decide(model, [input], gpu)
    rules = [rule for rule in decision.rules if rule in (DROP, COPIES, POINTWISE, PHASES, MATRICES)]
    return rules, decision.problem and decision.problem.convolution.kernel


def conv(kernel=3, **options):
    return nn.Conv3d(8, 4, kernel, **options)


# Each case holds the layers, the depth of the input, the rules that must fire, and the filter that is left.
CASES = {
    "causal zeros": lambda: ([causal("constant"), conv()], 1, [DROP], (1, 3, 3)),
    "own padding": lambda: ([conv(padding=1)], 1, [DROP], (1, 3, 3)),
    "joined zeros": lambda: ([Apply(after_zeros), conv(padding=(0, 1, 1))], 1, [DROP], (1, 3, 3)),
    "causal copies": lambda: ([causal("replicate"), conv()], 1, [COPIES], (1, 3, 3)),
    "joined copies": lambda: ([Apply(after_repeats), conv(padding=(0, 1, 1))], 2, [COPIES], (2, 3, 3)),
    "pointwise": lambda: ([nn.Upsample(scale_factor=2), conv(1)], 2, [POINTWISE], (1, 1, 1)),
    "pointwise, first frame": lambda: ([Apply(upsample_first_frame_apart), conv(1)], 3, [POINTWISE], (1, 1, 1)),
    "images": lambda: ([Apply(upsample_frames_as_images), nn.Conv2d(8, 4, 3, padding=1)], 2, [PHASES], (1, 4, 4)),
    "first frame": lambda: ([Apply(upsample_first_frame_apart), causal("replicate"), conv()], 3, [PHASES], (4, 4, 4)),
    "one image": lambda: (
        [nn.Upsample(scale_factor=(1, 2, 2)), causal("replicate"), conv()],
        1,
        [COPIES, PHASES],
        (1, 4, 4),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(device, launches, whatever_the_cost, case):
    layers, depth, rules, kernel = CASES[case]()
    model, input = nn.Sequential(*layers).to(device, torch.float16), torch.randn(2, 8, depth, 4, 5).to(device).half()
    assert rules_and_kernels(model, input) == (rules, kernel)
    assert_matches_float64(model, [input], tolerance=1e-3, backward=case in ("causal zeros", "images"))
    assert launches


def test_free_sizes(device, launches, full_float32, whatever_the_cost):
    model = nn.Sequential(Apply(upsample_first_frame_apart), causal("replicate"), conv()).to(device)
    exact, _ = widened(model, [])
    voxfuse.optimize(model, dynamic=True)
    for size in [(4, 5, 6), (5, 3, 7)]:
        input = torch.randn(2, 8, *size, device=device)
        with torch.no_grad(), voxfuse.watch() as seen:
            assert relative_error(model(input), exact(input.double())) < 1e-5
        assert "ConvTranspose3d" in str(seen)
    assert graphs_traced() == 1
    assert launches


def random_movement(random):
    """Returns a function that repeats, pads, crops or joins along random axes."""
    axis, count, amounts = random.randint(2, 4), random.randint(1, 2), [random.choice([0, 1, 2]) for _ in range(6)]
    factors = [float(random.randint(1, 3)) for _ in range(3)]

    def joined(x, extra):
        return torch.cat([extra] * count + [x] + [extra] * (amounts[0] == 1), axis)

    return random.choice(
        [
            lambda x: functional.interpolate(x, scale_factor=factors),
            lambda x: functional.interpolate(x, scale_factor=factors),
            lambda x: functional.pad(x, amounts),
            lambda x: functional.pad(x, amounts, "replicate"),
            lambda x: joined(x, x.narrow(axis, 0, 1)),
            lambda x: joined(x, torch.zeros_like(x.narrow(axis, 0, 1))),
            lambda x: x.narrow(axis, x.shape[axis] // 3, (x.shape[axis] + 1) // 2),
        ]
    )


def random_layer(random):
    """Returns a model and an input size on which some rule fires."""
    while True:
        movements = [Apply(random_movement(random)) for _ in range(random.randint(1, 3))]
        kernel, stride, padding, dilation = (
            [random.choice(choices) for _ in range(3)]
            for choices in (random.choice([(1,), *[(1, 2, 3, 3, 4)] * 4]), (*[1] * 8, 2), (0, 0, 1, 2), (*[1] * 8, 2))
        )
        layer = nn.Conv3d(4, 6, kernel, stride, padding, dilation, random.choice([1, 1, 2]), random.random() < 0.7)
        model, size = nn.Sequential(*movements, layer), [random.randint(1, 3) for _ in range(3)]
        moved = model[:-1](torch.empty(1, 4, *size)).shape[2:]
        if all(n + 2 * p > (k - 1) * d for n, k, p, d in zip(moved, kernel, padding, dilation, strict=True)):
            torch.compiler.reset()
            if rules_and_kernels(model, torch.empty(2, 4, *size), H100)[0]:
                return model, size


@seeds(on_emulator=4, on_gpu=24)
def test_random_layers(device, seed, launches, full_float32, whatever_the_cost):
    model, size = random_layer(Random(7000 + seed))
    assert_matches_float64(model.to(device), [torch.randn(2, 4, *size, device=device)], backward=False)
    assert launches


@pytest.mark.parametrize(("side", "rules"), [(4, []), (128, [PHASES])])
def test_weights_are_summed_only_where_that_pays(side, rules):
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(128, 128, 3, padding=1)).bfloat16()
    assert rules_and_kernels(model, torch.empty(2, 128, side, side, dtype=torch.bfloat16), H100)[0] == rules


@torch.no_grad()
def test_maps_that_modulate_a_norm_are_computed_small():
    class Modulating(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.scale, self.shift = nn.GroupNorm(8, 128), nn.Conv3d(16, 128, 1), nn.Conv3d(16, 128, 1)

        def forward(self, x, latents):
            latents = upsample_first_frame_apart(latents)
            return self.norm(x) * self.scale(latents) + self.shift(latents)

    inputs = [torch.empty(1, *size, dtype=torch.bfloat16) for size in [(128, 5, 128, 128), (16, 3, 64, 64)]]
    assert [POINTWISE in each.rules for each in decide(Modulating().bfloat16(), inputs, H100)] == [True, True]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_whole_patch_is_a_matrix_product(lenient_device, launches, monkeypatch, layout, compiled):
    monkeypatch.setattr(eager, "_is_forced", lambda _: False)
    model = nn.Conv3d(3, 16, (2, 4, 5), (2, 4, 5), bias=compiled).to(lenient_device, torch.float16)
    input = torch.randn(7, 3, 2, 4, 5).to(lenient_device, torch.float16, memory_format=layout)
    assert rules_and_kernels(model, input) == ([MATRICES], None)
    with voxfuse.watch() as seen:
        assert_matches_float64(model, [input], tolerance=1e-3, compiler=lambda m: voxfuse.optimize(m, compile=compiled))
    assert "matrix product" in str(seen)
    assert not launches


def test_a_drop_in_traces_its_matrix_product(lenient_device, launches, monkeypatch):
    monkeypatch.setattr(eager, "_is_forced", lambda _: False)
    model = voxfuse.nn.Conv2d(3, 16, 4, 4).to(lenient_device, torch.float16)
    input = torch.randn(7, 3, 4, 4).to(lenient_device, torch.float16)
    assert_matches_float64(
        model, [input], tolerance=1e-3, compiler=lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)
    )
    assert not launches


def test_strict_keeps_a_whole_patch_on_our_kernel(device, launches):
    model, input = nn.Conv3d(3, 8, 2, 2).to(device), torch.randn(7, 3, 2, 2, 2, device=device)
    assert_matches_float64(model, [input], tolerance=1e-3, backward=False)
    assert launches


@torch.no_grad()
def test_a_wide_layer_gives_up_its_statistics_for_winograds_sum():
    def explained(channels, dtype):
        model = nn.Sequential(nn.Conv3d(channels, channels, 3), nn.GroupNorm(8, channels)).to(dtype)
        x = torch.empty(1, channels, 10, 130, 130, dtype=dtype, memory_format=torch.channels_last_3d)
        return str(voxfuse.explain(model, x, gpu="H100"))

    wide, narrow, float32 = explained(256, torch.bfloat16), explained(32, torch.bfloat16), explained(256, torch.float32)
    assert ["Winograd" in text for text in (wide, narrow, float32)] == [True, False, False]
    assert ["mean and variance" in text for text in (wide, narrow)] == [False, True]
