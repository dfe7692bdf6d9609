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
def test_a_pool_and_a_padding_by_zero_leave_no_gradient_to_pytorch(device, launches, full_float32, monkeypatch, size):
    class Level(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.up, self.last = nn.Conv3d(2, 8, 1), nn.ConvTranspose3d(8, 8, 2, 2), nn.Conv3d(16, 2, 1)

        def forward(self, x):
            skip = self.first(x).relu()
            up = self.up(functional.max_pool3d(skip, 2))
            amounts = [amount for axis in (4, 3, 2) for amount in (0, skip.shape[axis] - up.shape[axis])]
            return self.last(torch.cat([skip, functional.pad(up, amounts, "replicate")], 1))

    names, run_passes = set(), inductor.run_passes
    monkeypatch.setattr(
        inductor, "run_passes", lambda g, *a: names.update(str(n.target) for n in g.nodes) or run_passes(g, *a)
    )
    with torch._inductor.config.patch(force_disable_caches=True):
        assert_matches_float64(Level().to(device), [torch.randn(2, 2, *size, device=device)], compiler=through_inductor)
    assert "aten.max_pool3d_with_indices_backward.default" not in names
    assert ("aten.replication_pad3d_backward.default" in names) == (size[0] == 5)
    assert len(launches) >= 9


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
