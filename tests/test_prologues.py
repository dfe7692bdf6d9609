"""What comes before a convolution: right in any order, and read in place where the docs say so."""

import copy
from functools import partial
from random import Random

import pytest
import torch
from networks import Decoder, UNet
from support import assert_matches_float64, relative_error, seeds, slow, through_inductor
from torch import nn
from torch.nn import functional

import voxfuse
from voxfuse.api.explain import decide
from voxfuse.backend import inductor
from voxfuse.bench.problems import Apply
from voxfuse.graph.fusion import cat_gradients
from voxfuse.graph.fusion import fuse as fusion
from voxfuse.planner.arch import H100
from voxfuse.testing.accuracy import randomise

JOINS = [
    lambda t, other: t,
    lambda t, other: torch.cat([t, other], 1),
    lambda t, other: torch.cat([other[:, :3], t, other[:, 3:]], 1),
    lambda t, other: torch.cat([other[:, :, -2:], t], 2),
    lambda t, other: torch.cat([t[:, :, :1], t[:, :, :1], t], 2),
    lambda t, other: torch.cat([t, other], 4),
    lambda t, other: t + other,
]


def upsampling(random):
    factors = tuple(random.choice([1, 2, 2, 3, 1.5]) for _ in range(3))
    return random.choice(
        [
            nn.Identity(),
            nn.Upsample(scale_factor=factors, mode=random.choice(["nearest", "nearest-exact"])),
            Apply(lambda t: t.flip(3)),
        ]
    )


def padding(random):
    mode = random.choice(["constant", "constant", "replicate", "replicate", "reflect", "circular"])
    amounts = [random.choice([0, 1, 2, -(mode == "constant")]) for _ in range(6)]
    fill = random.choice([0, 0, 0, 0.5]) if mode == "constant" else None
    return Apply(partial(functional.pad, pad=amounts, mode=mode, value=fill))


class TwoBranches(nn.Module):
    """Convolution > norm > activation > upsampling > join > padding > convolution."""

    def __init__(self, random):
        super().__init__()
        norm = random.choice([nn.GroupNorm(2, 8), nn.InstanceNorm3d(8, affine=True), nn.BatchNorm3d(8)])
        activation, resize = random.choice([nn.LeakyReLU(), nn.SiLU(), nn.Sigmoid(), nn.PReLU(8)]), upsampling(random)
        self.main = nn.Sequential(nn.Conv3d(2, 8, 1), norm, activation, resize)
        self.side, self.join = nn.Sequential(nn.Conv3d(2, 8, 1), resize), random.choice(JOINS)
        channels = self.join(*torch.empty(2, 1, 8, 3, 3, 3)).shape[1]
        last = random.choice([nn.Conv3d, nn.Conv3d, nn.Conv3d, nn.ConvTranspose3d])
        paddings = [padding(random) for _ in range(random.choice([0, 1, 1, 2]))]
        self.last = nn.Sequential(*paddings, last(channels, 4, 2, random.choice([1, 2]), random.choice([0, 0, 1])))

    def forward(self, x):
        return self.last(self.join(self.main(x), self.side(x)))


@seeds(on_emulator=4, on_gpu=24)
def test_random_prologues(device, seed, launches, full_float32):
    model = TwoBranches(Random(7000 + seed))
    print(model)
    assert_matches_float64(randomise(model).to(device), [torch.randn(2, 2, 4, 5, 6, device=device)], tolerance=3e-5)
    assert len(launches) >= 4


@pytest.mark.parametrize("size", [slow((4, 6, 6)), (5, 7, 6)], ids=["even", "odd"])
def test_a_pool_and_a_padding_by_zero_leave_no_gradient_to_pytorch(
    device, launches, full_float32, compiled_operators, size
):
    class Level(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.up, self.last = nn.Conv3d(2, 8, 1), nn.ConvTranspose3d(8, 8, 2, 2), nn.Conv3d(16, 2, 1)

        def forward(self, x):
            skip = self.first(x).relu()
            up = self.up(functional.max_pool3d(skip, 2))
            amounts = [amount for axis in (4, 3, 2) for amount in (0, skip.shape[axis] - up.shape[axis])]
            return self.last(torch.cat([skip, functional.pad(up, amounts, "replicate")], 1))

    assert_matches_float64(Level().to(device), [torch.randn(2, 2, *size, device=device)], compiler=through_inductor)
    assert "aten.max_pool3d_with_indices_backward.default" not in compiled_operators
    assert ("aten.replication_pad3d_backward.default" in compiled_operators) == (size[0] == 5)
    assert len(launches) >= 9


@pytest.fixture
def compiled_operators(monkeypatch):
    """The operators of the graphs that Inductor gets."""
    names, run_passes = set(), inductor.run_passes

    def record(graph, *arguments):
        decisions = run_passes(graph, *arguments)
        names.update(str(node.target) for node in graph.nodes)
        return decisions

    monkeypatch.setattr(inductor, "run_passes", record)
    with torch._inductor.config.patch(force_disable_caches=True):
        yield names


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool3d(3, 2, 1),
        slow(nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1))),
        slow(nn.MaxPool3d(2, 1)),
        nn.MaxPool3d((2, 3, 1), (3, 2, 2), (1, 0, 0), ceil_mode=True),
    ],
    ids=["overlapping", "in a plane", "sliding", "with gaps"],
)
def test_the_gradient_of_a_max_pool_is_gathered(device, launches, full_float32, compiled_operators, pool):
    model = nn.Sequential(nn.Conv3d(2, 8, 1), nn.Tanh(), pool, nn.Conv3d(8, 2, 1)).to(device)
    assert_matches_float64(model, [torch.randn(2, 2, 5, 6, 7, device=device)], compiler=through_inductor)
    assert "aten.max_pool3d_with_indices_backward.default" not in compiled_operators
    assert "aten.max_pool3d_with_indices.default" not in compiled_operators
    assert len(launches) >= 6


def test_a_split_max_pool_gives_a_tie_to_the_element_that_pytorch_gives_it_to(device, launches, full_float32):
    """Whole numbers tie in most windows, and the winner decides where the input's gradient goes."""
    pool = Apply(lambda t: functional.max_pool3d(t, (3, 2, 3), stride=(2, 1, 2), padding=1, ceil_mode=True))
    model = nn.Sequential(pool, nn.Conv3d(2, 8, 1)).to(device)
    assert_matches_float64(model, [torch.randint(3, (2, 2, 5, 6, 7), device=device).float()])
    assert len(launches) >= 3


def test_the_gradient_of_a_padding_is_read_in_place(device, launches, full_float32):
    pad = Apply(lambda t: functional.pad(t, (1, 0, 0, 2, 1, 1)))
    model = nn.Sequential(nn.ConvTranspose3d(8, 8, 3, 2, 1, bias=False), pad, nn.Tanh()).to(device)
    input = torch.randn(2, 8, 2, 3, 4, device=device)
    _, *gradients = decide(model, [input.requires_grad_()])
    assert [each.problem.input.is_dense for each in gradients] == [False, False]
    assert_matches_float64(model, [input])
    assert len(launches) == 3


def test_a_large_cat_gets_one_input_gradient_for_each_piece():
    def titles(size):
        with voxfuse.strict():
            decisions = decide(UNet(32).half(), [torch.empty(2, 1, *[size] * 3, dtype=torch.half)], H100)
        return [each.title for each in decisions if each.title.startswith("input gradient")]

    whole, piece = (f"input gradient of Conv3d {n} -> 32, kernel 3x3x3, padding 1x1x1" for n in (64, 32))
    assert [titles(128).count(each) for each in (whole, piece)] == [0, 2]
    assert [titles(32).count(each) for each in (whole, piece)] == [1, 0]


class ThreePieces(nn.Module):
    """Joins an activation, a constant and a plain output, all of different widths."""

    def __init__(self, last):
        super().__init__()
        plain = getattr(nn, f"Conv{last.weight.dim() - 2}d")
        self.wide, self.narrow, self.last = plain(2, 8, 1), plain(2, 3, 1), last

    def forward(self, x):
        return self.last(torch.cat([self.narrow(x), x.detach(), self.wide(x).tanh()], 1))


@pytest.mark.parametrize(
    "last, dynamic",
    [(nn.Conv3d(13, 4, 3, 2, 1), False), (nn.ConvTranspose2d(13, 4, 2, 2), False), (nn.Conv3d(13, 4, 2), True)],
    ids=["strided", "transposed in 2D", "free sizes"],
)
def test_the_input_gradients_of_pieces_are_right(device, launches, full_float32, monkeypatch, last, dynamic):
    monkeypatch.setattr(cat_gradients, "_LARGEST_WHOLE_BYTES", 0)
    monkeypatch.setattr(cat_gradients, "_LARGEST_SLOWDOWN", 10)  # Small pieces would not pay for their launches.
    model = ThreePieces(copy.deepcopy(last)).to(device)
    input = torch.randn(2, 2, *(5, 6, 7)[5 - last.weight.dim() :], device=device)
    with torch._inductor.config.patch(force_disable_caches=True):
        assert_matches_float64(model, [input], compiler=partial(through_inductor, dynamic=dynamic))
    assert len(launches) == 10


def normalised_pair(first, last):
    return randomise(nn.Sequential(first, nn.InstanceNorm3d(16, affine=True), nn.LeakyReLU(inplace=True), last))


@pytest.mark.parametrize("trained", [True, False], ids=["first layer", "frozen layer"])
def test_the_only_reader_of_a_norms_gradient_computes_it(device, launches, full_float32, trained):
    model = normalised_pair(nn.Conv3d(8, 16, 1, bias=False), nn.Conv3d(16, 64, 3)).to(device)
    model[0].requires_grad_(trained)
    input, exact = torch.randn(2, 8, 4, 6, 8, device=device), copy.deepcopy(model).double()
    inputs, found = [input.requires_grad_(not trained), input.detach().double().requires_grad_(not trained)], []
    for module, each in zip((through_inductor(model), exact), inputs, strict=True):
        module(each).square().sum().backward()
        found.append(module[0].weight.grad if trained else each.grad)
    assert relative_error(*found) < 1e-5
    (paired,) = [program for program in launches if "kPaired = true" in program.source]
    assert ("wgrad<G>" in paired.source) == trained


@pytest.mark.usefixtures("few_multiprocessors")
def test_a_cheap_input_gradient_runs_again_to_finish_a_norms_gradient(device, launches, full_float32, monkeypatch):
    model = normalised_pair(nn.Conv3d(8, 16, 1), nn.Conv3d(16, 2, 1))
    large = torch.empty(2, 64, 64, 64, 8).movedim(-1, 1).requires_grad_()
    first, second = [
        each for each in decide(model, [large], H100) if each.title.startswith("input gradient of Conv3d 16")
    ]
    assert all(output.is_statistic for output in first.problem.region.outputs)
    assert all(output.is_store for output in second.problem.region.outputs)
    assert not any("statistic" in stop for stop in second.stops)

    monkeypatch.setattr(fusion, "MARGIN", 0.01)  # A small layer would not pay for the second run.
    assert_matches_float64(model.to(device), [torch.randn(2, 8, 4, 6, 8, device=device)])
    assert len(launches) == 7


def test_a_transposed_layers_weight_gradient_reads_through_a_norm(device, launches, full_float32):
    model = normalised_pair(nn.Conv3d(2, 16, 1), nn.ConvTranspose3d(16, 8, 2, 2)).to(device)
    assert_matches_float64(model, [torch.randn(2, 2, 3, 4, 8, device=device)])
    assert any("wgrad<G>" in program.source and "kHasExprs" in program.source for program in launches)


def test_a_decoder_reads_everything_in_place():
    model = Decoder()
    model.forward = model.decode
    with voxfuse.strict(), torch.no_grad():
        decisions = decide(model, [torch.empty(1, 4, 4, 40, 40)], H100)
    cached, upsampled = ([each for each in decisions if each.layer == layer][-1] for layer in ("first", "rest.3"))
    assert set(cached.read_through) == {"cat", "constant_pad_nd"}
    assert {"group_norm", "silu", "replication_pad3d"} < set(upsampled.read_through)
    assert upsampled.problem.region.prologue.pieces[0].upsampling == (1, 2, 2)
    assert "reads through: cat" in str(cached)


@pytest.mark.parametrize("compiler", [slow(voxfuse.optimize), through_inductor])
def test_a_unet_trains_without_writing_activations(device, launches, monkeypatch, compiler):
    fused, fuse = [], fusion.fuse
    monkeypatch.setattr(fusion, "fuse", lambda *args: fused.append(fuse(*args)) or fused[-1])
    model, input = randomise(UNet()).to(device, torch.float16), torch.randn(2, 1, 4, 8, 8).to(device, torch.float16)
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert_matches_float64(model, [input], compiler=compiler)
    decisions = [decision for _, decision in fused]
    forward, backward = decisions[:5], decisions[5:]
    assert all("leaky_relu" in decision.read_through for decision in (forward[1], forward[3], forward[4]))
    assert "cat" in forward[3].read_through
    assert sum("wgrad<G>" in program.source and "kHasExprs" in program.source for program in launches) >= 3
    with_sums = [d for d in backward if sum(output.reduction == "Sum" for output in d.problem.region.outputs) == 2]
    assert len(with_sums) == 3, "each norm's sums are taken by the input gradient before it"


@pytest.mark.parametrize(
    "arguments",
    [
        {"scale_factor": 2},
        {"size": (4, 15, 24)},
        {"scale_factor": (1, 3, 1.7)},
        {"scale_factor": (0.6, 2.5, 1.3), "recompute_scale_factor": True},
        {"size": (9, 4, 13), "align_corners": True},
        {"size": (1, 11, 6), "align_corners": True},
    ],
    ids=str,
)
def test_the_gradient_of_trilinear_upsampling(device, launches, full_float32, arguments):
    model = nn.Sequential(nn.Conv3d(2, 8, 1), nn.Upsample(mode="trilinear", **arguments)).to(device)
    assert_matches_float64(model, [torch.randn(2, 2, 4, 5, 6, device=device)])
    assert len(launches) == 3


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_prologues_hold_for_changing_sizes(device, launches, full_float32, mode):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv3d(8, 4, 3, padding=(0, 1, 2), padding_mode=mode)

        def forward(self, x, cache):
            if cache == "empty":
                return x
            return self.convolution(torch.cat([cache, functional.interpolate(x, scale_factor=(1, 2, 2))], 2))

    model, graphs = Cached().to(device), torch._dynamo.utils.counters["stats"]
    exact, _ = copy.deepcopy(model).double(), graphs.clear()
    voxfuse.optimize(model)
    for cached, planes, rows, columns in [(2, 3, 4, 5), (3, 4, 5, 7), (5, 2, 3, 9)]:
        x, cache = torch.randn(1, 8, planes, rows, columns), torch.randn(1, 8, cached, 2 * rows, 2 * columns)
        inputs = x.to(device), cache.to(device)
        with torch.no_grad():
            assert relative_error(model(*inputs), exact(*(tensor.double() for tensor in inputs))) < 1e-5
    assert graphs["unique_graphs"] == 2
    assert len(launches) == 3
    assert all(mode.title() in p.source and "Piece<1, 1, " in p.source for p in launches)
