"""Inputs of changing sizes share their graphs and their kernels."""

import copy
from concurrent.futures import Future, wait

import pytest
import torch
from networks import CausalConv3d, UNet
from plans import layer_problem
from programs import volume
from support import assert_matches_float64, graphs_traced, relative_error, through_inductor
from torch import nn

import voxfuse
from voxfuse.graph.fusion import fuse as fusion
from voxfuse.graph.match.nodes import value
from voxfuse.ir.region import CHANNELS_LAST
from voxfuse.ops import dispatch
from voxfuse.planner.arch import H100
from voxfuse.runtime import nvrtc
from voxfuse.testing.accuracy import randomise


@pytest.mark.parametrize(
    "upsampling",
    [nn.Upsample(scale_factor=(1, 2, 2)), nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True)],
    ids=repr,
)
def test_dynamic_serves_every_size_with_one_graph(device, launches, full_float32, upsampling):
    layers = nn.Conv3d(2, 8, 1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1), upsampling, nn.Conv3d(8, 2, 2)
    model = voxfuse.optimize(randomise(nn.Sequential(*layers)).to(device), dynamic=True)
    for shape in [(2, 2, 4, 4, 4), (3, 2, 5, 4, 6)]:
        assert_matches_float64(model, [volume(device, *shape)], compiler=lambda same: same, tolerance=3e-5)
    assert graphs_traced() == 1
    if upsampling.mode == "nearest":
        assert sum("Piece<0, 0, 1, 2, 2" in program.source for program in launches) == 4, "forward and wgrad, twice"


@pytest.mark.slow
def test_sizes_that_a_unet_divides_become_multiples(device, launches, full_float32, monkeypatch):
    sizes, fuse = [], fusion.fuse
    monkeypatch.setattr(fusion, "fuse", lambda conv, *rest: sizes.append(str(value(conv.node))) or fuse(conv, *rest))
    model = through_inductor(randomise(UNet(rank=2)).to(device), dynamic=True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        for size in [(6, 8), (10, 4)]:
            assert_matches_float64(model, [volume(device, 2, 1, *size)], compiler=lambda same: same, tolerance=3e-5)
    assert graphs_traced() == 1
    assert len(sizes) == 10
    assert not any("//" in each for each in sizes)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(volume(device, 2, 1, 7, 8))


class Streaming(nn.Module):
    """Keeps its last two input frames in a list, as the decoders of video models do."""

    def __init__(self):
        super().__init__()
        self.first, self.causal = nn.Conv3d(2, 8, 1), CausalConv3d(8, 2, 3)

    def forward(self, x, cache, is_first=False):
        x, before = self.first(x).tanh(), cache[0]
        latest = x.clone() if before is None else torch.cat([before[:, :, -1:], x], 2)
        cache[0] = latest if latest.shape[2] <= 2 else None
        return self.causal(x, before)


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_frame_cache_is_read_in_place(device, launches, full_float32, dynamic):
    model = Streaming().to(device)
    exact, caches = copy.deepcopy(model).double(), ([None], [None])
    voxfuse.optimize(model, dynamic=dynamic)
    for keywords in ({}, {}, {}, {}, {"is_first": False}):
        x = volume(device, 1, 2, 1, 4, 5)
        assert relative_error(model(x, caches[0], **keywords), exact(x.double(), caches[1])) < 1e-5
        assert relative_error(caches[0][0], caches[1][0]) < 1e-5
    assert graphs_traced() == 3
    assert caches[0][0].is_contiguous(memory_format=torch.channels_last_3d)
    assert "Piece<1, 1, " in launches[-1].source


@torch.no_grad()
@pytest.mark.parametrize("use", ["viewed", "returned"])
def test_a_list_that_is_more_than_a_cache_keeps_pytorchs_strides(device, use):
    class Keeping(nn.Conv3d):
        def forward(self, x, cache):
            x, before = super().forward(x), cache[0]
            cache[0] = torch.cat([before[:, :, -1:], x], 2)
            return cache[0] if use == "returned" else before.view(-1).sum()

    model, cache = voxfuse.optimize(Keeping(2, 8, 1).to(device)), [volume(device, 1, 8, 2, 3, 4)]
    model(volume(device, 1, 2, 1, 3, 4), cache)
    assert cache[0].is_contiguous()


@pytest.mark.gpu
def test_at_a_new_size_an_earlier_kernel_runs_while_a_better_one_compiles(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("VOXFUSE_CACHE_DIR", str(tmp_path))
    layer = voxfuse.nn.Conv3d(24, 40, 3, padding=1).cuda()
    exact = nn.Conv3d(24, 40, 3, padding=1).cuda().double()
    exact.load_state_dict(layer.state_dict())
    for size in [(64, 64, 8), (4, 128, 256), (4, 128, 256)]:
        wait(list(nvrtc._running.values()))  # A lone drop-in changes over only once its kernel is ready.
        with voxfuse.strict(), torch.no_grad():
            x = volume("cuda", 2, 24, *size)
            assert relative_error(layer(x), exact(x.double())) < 2e-3
    assert launches[0].source == launches[1].source != launches[2].source


@pytest.fixture
def compilations(monkeypatch):
    """Plans for an H100 without one. A program is then its kernel, and a compilation ends when the test says so."""
    started = []

    def start_compiling(*_):
        started.append(Future())
        return None if started[0].done() else started[0]

    monkeypatch.setattr(dispatch, "gpu_of", lambda _: H100)
    monkeypatch.setattr(dispatch, "LoadedProgram", lambda problem, plan, *_: plan.kernel)
    monkeypatch.setattr(dispatch, "start_compiling", start_compiling)
    dispatch.forget_layers()
    yield started
    dispatch.forget_layers()


def forward_pass(name):
    return dispatch.Dispatch(layer_problem(name, "forward", CHANNELS_LAST), None, torch.device("cuda"), dispatch.FORCED)


@pytest.mark.parametrize("ends_by", ["compiling", "the model's next run"])
def test_a_call_on_an_earlier_kernel_does_not_plan_again(compilations, monkeypatch, ends_by):
    earlier, later = forward_pass("nnunet_64_64").program(), forward_pass("r3d_64_64")
    assert [later.program() for _ in range(3)] == [earlier] * 3
    assert len(compilations) == 1
    if ends_by == "compiling":
        compilations[0].set_result(b"")
    else:
        monkeypatch.setattr(dispatch.ModelCalls, "count", dispatch.ModelCalls.count + 1)
    assert later.program() != earlier


def test_no_kernel_of_a_forgotten_layer_stands_in(compilations):
    earlier = forward_pass("nnunet_64_64").program()
    dispatch.forget_layers()
    assert forward_pass("r3d_64_64").program() != earlier


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_frames_and_tiles_share_the_graph_whose_sizes_are_free(device, launches, full_float32, mode):
    model = nn.Sequential(nn.Tanh(), nn.Conv3d(2, 4, 1)).to(device)
    exact, fast = copy.deepcopy(model).double(), voxfuse.optimize(model)
    with mode():
        frames = [volume(device, 1, 2, 3, *size)[:, :, 1:2] for size in [(4, 5), (6, 7)]]
        for x in [*frames, volume(device, 1, 2, 1, 8, 9)]:
            assert relative_error(fast(x), exact(x.double())) < 1e-5
    assert (graphs_traced(), len(launches)) == (2, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", ["changes", "returns", "returns a view", "keeps"])
def test_a_slice_that_the_model_changes_or_lets_out_is_not_copied(device, launches, mode, use):
    class Model(nn.Conv3d):
        def forward(self, x, kept):
            kept += [x] * (use == "keeps")
            result = super().forward(x.zero_() if use == "changes" else x)
            return {"returns": x, "returns a view": x[:, 1]}.get(use, result), result

    model = voxfuse.optimize(Model(2, 4, 1).to(device))
    with mode():
        for size in [(4, 5), (6, 7), (8, 9)]:
            video, kept = volume(device, 1, 2, 3, *size), []
            result = model(video[:, :, 1:2], kept)[0]
            (kept[0] if kept else result).zero_()
            assert not video[0, 1, 1].any()
    assert len(launches) == 3
