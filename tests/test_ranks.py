"""1D and 2D convolutions get what 3D ones get. The random tests draw all three ranks too."""

import pytest
import torch
from networks import UNet
from support import assert_matches_float64, slow, through_inductor
from torch import nn

import voxfuse
from voxfuse.api.explain import decide
from voxfuse.bench.problems import Apply
from voxfuse.config import CompileSettings
from voxfuse.ops.timers import CostModel
from voxfuse.planner.arch import H100
from voxfuse.testing.accuracy import randomise


@pytest.mark.parametrize("rank", [slow(1), 2])
def test_a_unet_fuses_as_in_three_dimensions(rank):
    def fusions(rank):
        with voxfuse.strict():
            decisions = decide(UNet(rank=rank).half(), [torch.empty(2, 1, *[16] * rank).half()], H100)
        assert all(f"{rank}d" in decision.title for decision in decisions)
        regions = [getattr(decision.problem, "region", None) for decision in decisions]
        last_orders = [region and [o.order[-1] for o in region.outputs if o.is_store] for region in regions]
        return ["cat" in d.read_through for d in decisions], [r and len(r.outputs) for r in regions], last_orders

    assert fusions(rank) == fusions(3)


@pytest.mark.parametrize("compiler", [slow(through_inductor), lambda model: voxfuse.optimize(model, compile=False)])
def test_a_unet_trains(device, launches, full_float32, compiler):
    model, input = randomise(UNet(rank=2)).to(device), torch.randn(2, 1, 6, 8, device=device)
    assert_matches_float64(model, [input], compiler=compiler, tolerance=3e-5)
    assert len(launches) >= 3 * 5


@torch.no_grad()
@pytest.mark.parametrize("rank", [1, 2])
def test_pads_upsampling_and_pools_fuse(device, launches, full_float32, rank):
    convolution = getattr(nn, f"Conv{rank}d")(8, 4, 3, padding=1, padding_mode="reflect")
    layers = nn.Upsample(scale_factor=2), convolution, nn.GELU(), getattr(nn, f"MaxPool{rank}d")(2)
    model, input = nn.Sequential(*layers).to(device), torch.randn(2, 8, *[5] * rank, device=device)
    text = str(voxfuse.explain(model, input))
    assert "reflection_pad" in text
    assert "(pooled)" in text
    assert "ends before" not in text
    assert_matches_float64(model, [input], backward=False)
    assert len(launches) == 1


@pytest.mark.parametrize("compile", [True, False])
def test_a_transposed_signal_gives_pytorchs_strides_and_may_be_written(device, launches, compile):
    model = nn.Sequential(Apply(lambda t: t.transpose(1, 2)), nn.Conv1d(8, 8, 3)).to(device)
    input = torch.randn(2, 9, 8, device=device)
    theirs, ours = model(input), voxfuse.optimize(model, compile=compile)(input)
    assert ours.stride() == theirs.stride()
    ours.relu_().sum().backward()
    assert model[1].weight.grad.is_contiguous()
    assert len(launches) >= 2


@pytest.mark.parametrize("rank", [slow(1), 2])
def test_pytorch_gets_images_for_the_layers_that_it_keeps(device, launches, full_float32, monkeypatch, rank):
    monkeypatch.setattr(CompileSettings, "forces", lambda *_: False)
    monkeypatch.setattr(CostModel, "fallback_reason", lambda _, p, __: "wide" * (16 in p.convolution.weight_shape[:2]))
    model, input = randomise(UNet(rank=rank)).to(device), torch.randn(2, 1, *[8] * rank, device=device)
    with torch._inductor.config.patch(fx_graph_cache=False), torch.profiler.profile(record_shapes=True) as profile:
        assert_matches_float64(model, [input], compiler=through_inductor, tolerance=3e-5)
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_convolution"]
    assert max(map(len, shapes)) <= 4
    assert len(launches) == 3 * 2


@pytest.mark.parametrize("compile", [True, False])
def test_strict_leaves_to_pytorch_what_it_cannot_run(compile):
    model, input = voxfuse.optimize(nn.Conv2d(2, 2, 1).double(), compile=compile), torch.randn(1, 2, 3, 3).double()
    with voxfuse.strict(), voxfuse.watch() as seen:
        assert torch.equal(model(input), torch.conv2d(input, model.weight, model.bias))
    assert "Conv2d 2 -> 2, kernel 1x1: there are no kernels for torch.float64" in str(seen)


@pytest.mark.usefixtures("few_multiprocessors")
@torch.no_grad()
def test_a_stage_may_fit_only_with_rows_as_the_depth(device, launches):
    """Upright, a thread would hold the sums of 128 channels for each of four output phases."""
    model = nn.Sequential(nn.ConvTranspose2d(32, 128, 3, 2, 1, 1), Apply(lambda y: y.amin(1, keepdim=True)))
    model, input = model.to(device, torch.float16), torch.randn(2, 32, 5, 6).to(device, torch.float16)
    (decision,) = decide(model, [input])
    assert decision.problem.region.reduces_channels
    assert_matches_float64(model, [input], backward=False, tolerance=1e-3)
    assert len(launches) == 1


@torch.no_grad()
def test_a_layer_is_left_to_cudnn_only_where_no_transposition_follows():
    pointwise, input = nn.Conv2d(64, 128, 1, bias=False), torch.empty(16, 64, 256, 256)
    separable = nn.Sequential(nn.Conv2d(64, 64, 3, groups=64, bias=False), pointwise)
    assert [bool(decide(model, [input], H100)[-1].fallback) for model in (pointwise, separable)] == [True, False]
