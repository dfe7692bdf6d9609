"""Each rewrite holds for random shapes and weights, and `explain` names it."""

import copy
import re
from operator import attrgetter
from pathlib import Path
from random import Random

import pytest
import torch
from support import assert_matches_float64, random_convolution, seeds, through_inductor
from torch import nn
from torch._inductor.lowering import lowerings

import voxfuse
from voxfuse.bench.problems import Apply
from voxfuse.graph.simplify import pooled_filters
from voxfuse.graph.simplify.driver import RULES
from voxfuse.testing.accuracy import randomise


def small(random, channels):
    return nn.Conv3d(random.randint(1, 4), channels, [random.randint(1, 3) for _ in range(3)], padding=1)


def any_convolution(random):
    c, size, output_size = random_convolution(random, (5, 7, 9))
    arguments = {"stride": c.stride, "padding": c.padding, "dilation": c.dilation, "groups": c.groups}
    if c.transposed:
        arguments["output_padding"] = c.output_padding(size, output_size)
    kind = nn.ConvTranspose3d if c.transposed else nn.Conv3d
    return kind(c.in_channels, c.out_channels, c.kernel, **arguments), size, output_size


def mean_before_convolution(random):
    while True:
        layer, size, output_size = any_convolution(random)
        if output_size[0] > 1:
            axes = random.choice([(2,), (2, 3, 4), (1, 2, 3, 4), *[(3, 4)] * (min(output_size) > 1)])
            return [layer, Apply(lambda t: t.mean(axes))], size  # noqa: B023


def pool_the_filter(random):
    stride, kernel = [random.randint(1, 2) for _ in range(3)], [random.randint(2, 4) for _ in range(3)]
    padding, is_transposed = [random.randint(0, 1) for _ in range(3)], random.random() < 0.6
    extra = {"output_padding": [random.randrange(s) for s in stride]} if is_transposed else {}
    layer = (nn.ConvTranspose3d if is_transposed else nn.Conv3d)(3, 8, kernel, stride, padding, **extra)
    between = [Apply(lambda t, s: 1 - t * s, (8, 1, 1, 1))] * random.randint(0, 1)
    return [layer, *between, nn.AvgPool3d([random.choice([2, 4]), 2, 2])], [random.randint(11, 14) for _ in range(3)]


def pools(random):
    pool = random.choice([nn.MaxPool3d, nn.AvgPool3d])
    return [pool([random.randint(1, 2), 2, random.randint(1, 2)]) for _ in range(2)]


def size(random):
    return [random.randint(5, 9) for _ in range(3)]


def select_before_monotone(random):
    signed, bias = Apply(torch.mul, (6, 1, 1, 1)), Apply(lambda t, b: b - t, (6, 1, 1, 1))
    norm = random.choice([nn.GroupNorm(2, 6), nn.BatchNorm3d(6), nn.BatchNorm3d(6).eval(), nn.InstanceNorm3d(6)])
    others = [signed, bias, norm, nn.LeakyReLU(), nn.ELU(), nn.Sigmoid(), nn.Hardtanh(), Apply(lambda t: t / -3)]
    selection = random.choice([nn.MaxPool3d(2), nn.MaxPool3d((1, 2, 2)), Apply(lambda t: t.amin((2, 3, 4)))])
    return [small(random, 6), *random.sample(others, 3), nn.Tanh(), selection], size(random)


CASES = {
    "skip identities": lambda r: ([small(r, 4), Apply(lambda t: t.flatten(1)[None].view(t.shape).tanh())], size(r)),
    "sink reshape": lambda r: ([small(r, 6), Apply(lambda t, s: (t.flatten(2) * s).tanh(), (6, 1))], size(r)),
    "split reduction": lambda r: (
        [small(r, 6), Apply(r.choice([lambda t: t.flatten(1).var(1), lambda t: t.amax((0, 2, 3, 4))]))],
        size(r),
    ),
    "reduce before slicing": lambda r: (
        [
            small(r, 6),
            nn.Tanh(),
            Apply(r.choice([lambda t: t[:, 2:5].sum((0, 2, 3, 4)), lambda t: t[:, ::2].amax((2, 3, 4))])),
        ],
        size(r),
    ),
    "merge pools": lambda r: ([small(r, 4), nn.Tanh(), *pools(r)], size(r)),
    "average before affine": lambda r: (
        [small(r, 6), nn.BatchNorm3d(6), r.choice([nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(1)])],
        size(r),
    ),
    "select before monotone": select_before_monotone,
    "mean before convolution": mean_before_convolution,
    "pool the filter": pool_the_filter,
    "fold scales": lambda r: ([small(r, 5), nn.BatchNorm3d(5).eval()], size(r)),
    "cancel the bias": lambda r: (
        [small(r, 5), r.choice([nn.InstanceNorm3d(5, affine=r.random() < 0.5), nn.GroupNorm(5, 5)])],
        size(r),
    ),
    "skip unread outputs": lambda r: ([nn.Conv3d(2, 3, 1), nn.MaxPool3d(2)], [2 * n + 1 for n in size(r)]),
    "recompute the convolution": lambda r: ([nn.Conv3d(1, 16, 1), nn.GroupNorm(r.choice([2, 16]), 16)], (8, 32, 32)),
}


def test_every_rule_has_a_case():
    assert {rule.__name__.replace("_", " ") for rule in RULES} <= set(CASES)


@pytest.mark.parametrize("rule", CASES)
@seeds(on_emulator=2, on_gpu=4)
def test_rule(device, seed, launches, full_float32, monkeypatch, rule):
    monkeypatch.setattr(pooled_filters, "_is_faster", lambda *_: True)  # It pays only on larger volumes.
    layers, volume = CASES[rule](Random(6000 + seed))
    model = randomise(nn.Sequential(*layers)).to(device)
    samples = 256 if device.type == "cuda" else 2  # on a GPU, small work is all launches and nothing pays
    input = torch.randn(samples, layers[0].in_channels, *volume, device=device)
    with torch.no_grad():
        assert rule in str(voxfuse.explain(model, input))
    assert_matches_float64(model, [input], backward=False, tolerance=3e-5)
    assert launches


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.BatchNorm3d(16), Apply(lambda t: t - t.mean((2, 3, 4), keepdim=True))],
        lambda: [nn.Tanh(), Apply(lambda t: t.flatten(2).softmax(2).view(t.shape))],
        lambda: [Apply(lambda t: (t + nn.functional.group_norm(t, 4).tanh()).logsumexp(1))],
    ],
    ids=["mean after a norm", "softmax", "residual around a norm"],
)
def test_one_run_for_the_statistics_and_one_for_the_rest(device, launches, full_float32, layers):
    model = randomise(nn.Sequential(nn.Conv3d(1, 16, 1), *layers())).to(device)
    samples = 256 if device.type == "cuda" else 2
    assert_matches_float64(model, [torch.randn(samples, 1, 8, 32, 32, device=device)], backward=False, tolerance=3e-5)
    assert len(launches) == 2


@torch.no_grad()
def test_two_average_pools_after_a_norm_merge_first(device, launches, full_float32):
    model = randomise(nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.AvgPool2d(2), nn.AvgPool2d(2))).to(device)
    input = torch.randn(2, 2, 9, 18, device=device)
    assert "2x4x1x2x4 float32 (pooled)" in str(voxfuse.explain(model, input))
    assert_matches_float64(model, [input], backward=False, tolerance=3e-5)
    assert len(launches) == 1


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 4), lambda: nn.BatchNorm2d(4)], ids=["group", "batch"])
def test_a_max_pool_after_a_norm_with_weights_of_both_signs(device, launches, full_float32, norm):
    model = randomise(nn.Sequential(nn.Conv2d(2, 4, 3), norm(), nn.ReLU(), nn.MaxPool2d(2))).to(device)
    model[1].weight.data = torch.tensor([1.5, -0.5, 0, -2], device=device)
    input = torch.randn(2, 2, 11, 20, device=device)
    with torch.no_grad():
        assert "variance of each volume, 2x4x1x4x9 float32 (pooled)" in str(voxfuse.explain(model, input))
    assert_matches_float64(model, [input], backward=False, tolerance=3e-5)
    assert len(launches) == 1


NOT_MONOTONE = {
    "silu": nn.SiLU(),
    "negative slope": nn.LeakyReLU(-0.5),
    "a step down": Apply(lambda t: torch.where(t > 0, t, t.sigmoid())),
    "not a number": Apply(lambda t: (t + 1).sqrt()),
    "a sign from a statistic": Apply(lambda t: t * t.mean((2, 3), keepdim=True)),
    # Inductor writes a short flat constant into its kernel, and on a GPU its -0.0 then loses the sign.
    "a divisor of either sign": Apply(lambda t: t / t.new_tensor([[[1]], [[-0.0]], [[-2]], [[0]]])),
}


@pytest.mark.parametrize("name", NOT_MONOTONE)
@torch.no_grad()
def test_a_max_pool_stays_behind_what_is_not_monotone(device, launches, full_float32, name):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), NOT_MONOTONE[name], nn.MaxPool2d(2)).to(device)
    input = 3 * torch.randn(2, 2, 6, 18, device=device)
    exact = copy.deepcopy(model).double()(input.double())
    torch.testing.assert_close(voxfuse.optimize(model)(input).double(), exact, equal_nan=True, rtol=1e-3, atol=1e-4)
    assert launches


def test_a_mean_along_the_depth_of_large_planes(device, launches, full_float32):
    model = nn.Sequential(nn.ConvTranspose3d(1, 2, 3, padding=1), Apply(lambda t: t.mean(2))).to(device)
    assert_matches_float64(
        model, [torch.randn(2, 1, 9, 32, 32, device=device)], backward=False, compiler=through_inductor
    )
    assert launches


def test_the_passes_build_only_operators_that_inductor_lowers():
    """They run after the decompositions. On a CPU the graph is interpreted, which would not notice."""
    sources = "".join(file.read_text() for file in Path(voxfuse.graph.__path__[0]).rglob("*.py"))
    names = set(re.findall(r"(?:build|Builder\([\w.]+\))[(,]\s*((?:aten|prims)\.\w+\.\w+)", sources))
    assert len(names) > 20
    assert [name for name in names if attrgetter(name)(torch.ops) not in lowerings] == []


@pytest.mark.parametrize(
    "norm", [nn.InstanceNorm3d(4), nn.InstanceNorm3d(4, affine=True), nn.GroupNorm(4, 4), nn.BatchNorm3d(4)]
)
def test_a_cancelled_bias_keeps_its_gradient_and_its_nan(device, launches, full_float32, norm):
    model = randomise(nn.Sequential(nn.Conv3d(2, 4, 3), copy.deepcopy(norm), nn.Tanh())).to(device)
    input = torch.randn(2, 2, 5, 6, 7, device=device)
    assert_matches_float64(model, [input])
    model(input).sum().backward()
    assert not model[0].bias.grad.any()
    model[0].bias.data[1] = torch.nan
    assert model(input).isnan().flatten(2).all(2).tolist() == [[False, True, False, False]] * 2
    assert launches


class UsedAgain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4)

    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) * y


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_bias_that_a_batch_norm_does_not_cancel(device, launches, full_float32, is_frozen):
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4).eval()) if is_frozen else UsedAgain()
    model, input = randomise(model).to(device), torch.randn(2, 2, 5, 6, 7, device=device)
    assert_matches_float64(model, [input])
    model(input).sum().backward()
    assert next(model.children()).bias.grad.all()
    assert launches
