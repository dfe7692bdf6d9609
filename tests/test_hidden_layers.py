"""A wide layer between two pointwise convolutions stays in registers, forward and backward."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
import torch
from chains import ACTIVATIONS, random_rank
from random_models import Case
from support import (
    DTYPES,
    SCALE,
    SCALED,
    TOLERANCES,
    assert_matches_float64,
    relative_error,
    scattered,
    seeds,
    through_inductor,
)
from test_kernels import layout_of, run_random_plan
from test_random_models import faults
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import voxfuse
from voxfuse.api.explain import decide
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, Convolution, Expr, HiddenLayer, Output, Region, Span
from voxfuse.planner.arch import H100
from voxfuse.testing.accuracy import randomise

TOLERANCE = 3e-3


def hidden_kernels(launches):
    """Names the kernel of each program that computed a hidden layer."""
    return [program.launches[0].kernel for program in launches if "HiddenGeometry" in program.source]


def columns_of(input, span):
    own = input[:, span.first : span.first + span.channels]
    return torch.cat([own, *[torch.ones_like(input[:, :1])] * span.has_ones], 1)


@seeds(on_emulator=6, on_gpu=100)
def test_any_plan_computes_a_hidden_layer(device, seed):
    random, has_products = Random(7000 + seed), seed % 2
    precision, width = random.choice(["float16", "bfloat16"]), random.choice([16, 32, 48, 64, 96])
    first, second = (random.choice([8, 16, 24, 32]) for _ in range(2))
    spans = Span(0, first, random.random() < 0.7), Span(first, second, random.random() < 0.3)
    exprs = Expr("input"), Expr("operand"), Expr("Sigmoid", (0,)), Expr("Multiply", (1, 2))
    products = (spans[1], Span(0, first, False), Span(0, 0, True)) * has_products
    layer = HiddenLayer(width, spans, exprs, (2, 3, 3) if has_products else (3,), products)
    outputs = width if has_products else random.choice([3, 8, 24, 32])
    convolution = replace(Convolution.of_weight((outputs, width, 1, 1, 1), [1], [0], [1], False, 1), hidden=layer)
    largest = (9, 40, 150) if device.type == "cuda" else random.choice([(3, 12, 20), (2, 3, 70)])
    size = tuple(random.randint(1, length) for length in largest)
    input = scattered(random, (random.randint(1, 3), first + second, *size), DTYPES[precision], device)
    weight = scattered(random, convolution.weight_shape, DTYPES[precision], device).mul_(0.3)

    x, matrix = input.cpu().double(), weight.cpu().double().flatten(1)
    parts = matrix.split([*(span.channels + span.has_ones for span in spans), outputs * (not has_products)], 1)
    gate, linear = (
        torch.einsum("hc,nc...->nh...", w, columns_of(x, span)) for w, span in zip(parts, spans, strict=False)
    )
    results = gate.sigmoid(), linear * gate.sigmoid(), linear * gate.sigmoid()
    if has_products:
        pairs = zip(results, products, strict=True)
        exact = torch.cat([torch.einsum("nhdyx,ncdyx->hc", r, columns_of(x, span)) for r, span in pairs], 1)
        output = Output(0, exact.numel(), "float32", reduction="Products")
    else:
        exact = torch.einsum("ho,nh...->no...", parts[2], results[1])
        output = Output(0, outputs, precision, random.choice([DEFAULT_ORDER, CHANNELS_LAST]))
    problem = RegionProblem(Region(convolution, (Expr("convolution"),), (output,)), layout_of(input), (), size, True)
    (found,) = run_random_plan(random, problem, [input], weight, [])
    assert relative_error(found.reshape(exact.shape), exact) < TOLERANCES[precision]


class Block(nn.Module):
    """The norm joins the hidden layer's prologue, and the residual its epilogue."""

    def __init__(self, channels=8, width=32, activation=functional.gelu, rank=3):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.mix, self.norm = conv(channels, channels, 3, padding=1, groups=channels), nn.GroupNorm(2, channels)
        self.expand, self.project = conv(channels, width, 1), conv(width, channels, 1)
        self.activation = activation

    def forward(self, x):
        x = x.contiguous(memory_format=torch.channels_last_3d if x.dim() == 5 else torch.channels_last)
        return self.project(self.activation(self.expand(self.norm(self.mix(x))))) + x


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.linear = nn.Conv3d(8, 32, 1), nn.ConvTranspose3d(8, 32, 1, bias=False)
        self.project = nn.ConvTranspose3d(32, 16, 1)

    def forward(self, x):
        return self.project(functional.silu(self.gate(x)) * self.linear(x))


class Padded(nn.Sequential):
    """The hidden layer is not zero on the padding."""

    def __init__(self):
        super().__init__(nn.ConstantPad3d((0, 1, 1, 0, 2, 1), 0), nn.Conv3d(8, 32, 1), nn.ReLU(), nn.Conv3d(32, 3, 1))


FORWARD, PRODUCTS = "region_convolve", "products_multiply"


@pytest.mark.parametrize(
    ("model", "shape", "kernels"),
    [
        (Block, (2, 8, 3, 5, 9), [FORWARD, PRODUCTS, FORWARD]),
        (lambda: Block(activation=functional.relu, rank=2), (2, 8, 7, 9), [FORWARD, PRODUCTS, FORWARD]),
        (Gated, (1, 8, 2, 5, 9), [FORWARD, PRODUCTS, FORWARD, FORWARD]),
        # Three channels of gradient do not fill a cell, so the backward pass recomputes the layer into memory.
        (Padded, (1, 8, 2, 5, 9), [FORWARD]),
    ],
    ids=["block", "image", "gated", "padded"],
)
def test_a_model_trains_without_its_hidden_layer(device, launches, model, shape, kernels):
    input = torch.randn(shape, device=device, dtype=torch.float16)
    assert_matches_float64(model().to(device).half(), [input], tolerance=TOLERANCE)
    assert sorted(hidden_kernels(launches)) == sorted(kernels)  # Inductor chooses their order.


def test_free_sizes_under_inductor(device, launches):
    model = Block().to(device).bfloat16()
    compiled = through_inductor(model, dynamic=True)
    assert_matches_float64(
        model, [torch.randn(2, 8, 3, 5, 9, device=device).bfloat16()], tolerance=2e-2, compiler=lambda _: compiled
    )
    assert hidden_kernels(launches) == [FORWARD, PRODUCTS, FORWARD]


class RandomBlock(nn.Module):
    def __init__(self, random, rank):
        super().__init__()
        library = random.choice([nn, nn, voxfuse.nn])

        def pointwise(inputs, outputs):
            kind = random.choice(["Conv", "Conv", "ConvTranspose"])
            return getattr(library, f"{kind}{rank}d")(inputs, outputs, 1, bias=random.random() < 0.7)

        def layer(name, *arguments):
            return getattr(nn, f"{name}{rank}d")(*arguments)

        widths = [8, *(random.choice([16, 32, 48]) for _ in range(random.choice([1, 1, 1, 2]))), 8]
        layers = [pointwise(*widths[:2])]
        for pair in pairwise(widths[1:]):
            layers += [random.choice(list(ACTIVATIONS.values()))(), pointwise(*pair)]
        before = [nn.GroupNorm(2, 8), layer("BatchNorm", 8), nn.Upsample(scale_factor=2), nn.ReLU(), nn.Identity()]
        after = [nn.GroupNorm(2, 8), layer("AvgPool", 2), layer("AdaptiveAvgPool", 1), nn.Softmax(1), nn.Identity()]
        self.stem = layer("Conv", 8, 8, 3) if random.random() < 0.7 else nn.Identity()
        self.before, self.layers, self.after = random.choice(before), nn.Sequential(*layers), random.choice(after)
        self.has_residual, self.is_checkpointed = random.random() < 0.5, random.random() < 0.2
        for parameter in self.layers.parameters():
            parameter.requires_grad_(random.random() < 0.85)

    def forward(self, x):
        x = self.before(self.stem(x))
        y = checkpoint(self.layers, x, use_reentrant=False) if self.is_checkpointed else self.layers(x)
        return [self.after(y + x if self.has_residual else y)]


@pytest.mark.parametrize(
    ("device", "seed"),
    [("cpu", seed) for seed in range(SCALE * SCALED)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(10 * SCALE)],
)
def test_random_blocks(device, seed, launches, planner_decides):
    random = Random(7500 + seed)
    rank = random_rank(random)
    network = randomise(RandomBlock(random, rank)).to(device)
    shapes = [(2, 8, *(random.randint(4, 6) for _ in range(rank))) for _ in range(random.choice([1, 1, 2]))]
    autocast = random.choice([torch.float16, torch.bfloat16])
    case = Case(network, shapes, random.random() < 0.5, random.random() < 0.8, autocast, True, random.random() < 0.5)
    print(case, vars(network))
    found = faults(case, network, through_inductor(network), device)
    # A drop-in keeps channels-last as cuDNN does, which PyTorch's 16-bit convolutions on a CPU do not.
    assert not [fault for fault in found if device == "cuda" or "strides" not in fault]
    # PReLU has an operand, and PyTorch keeps LogSigmoid's second result.
    assert hidden_kernels(launches) or any(isinstance(each, nn.PReLU | nn.LogSigmoid) for each in network.layers)


class Leaking(Block):
    def forward(self, x):
        hidden = self.activation(self.expand(x))
        return self.project(hidden), hidden


@pytest.mark.parametrize(
    ("model", "dtype", "is_kept"),
    [
        (lambda: Block(32, 64), torch.float16, True),
        (lambda: Block(32, 64), torch.float32, False),
        (lambda: Block(32, 72), torch.float16, False),
        (lambda: Block(256, 1024), torch.float16, False),
        (lambda: Leaking(32, 64), torch.float16, False),
    ],
    ids=["narrow", "float32", "ragged", "wide", "needed outside"],
)
def test_which_layers_stay_in_registers(model, dtype, is_kept):
    model = model().to(dtype)
    decisions = decide(
        model, [torch.empty(2, model.mix.in_channels, 32, 32, 32, dtype=dtype, requires_grad=True)], H100
    )
    kept = [each for each in decisions if "keep the hidden layer in registers" in each.rules]
    # These are both layers, their four gradients, and the expansion that the backward pass recomputes.
    assert len(kept) == 7 * is_kept
    assert not any(each.fallback for each in kept)


def test_watch_counts_every_convolution(device):
    model = voxfuse.optimize(Gated().to(device).half())
    with torch.no_grad(), voxfuse.watch() as seen:
        model(torch.randn(1, 8, 2, 5, 9, device=device).half())
    assert seen.fused == 3
