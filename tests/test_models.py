"""An optimised model behaves as the model did."""

import copy
import io
import pickle

import pytest
import torch
from networks import Decoder, UNet
from support import assert_matches_float64, relative_error, slow, through_inductor, use_precision
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxfuse
from voxfuse.bench.problems import Apply
from voxfuse.config import CompileSettings
from voxfuse.ops.timers import CostModel
from voxfuse.testing.accuracy import randomise


def small(device):
    return randomise(nn.Sequential(nn.Conv3d(2, 8, 3), nn.BatchNorm3d(8), nn.ReLU())).to(device)


def volume(device, *shape):
    return torch.randn(shape or (2, 2, 4, 6, 7), device=device)


def assert_follows(model, *inputs):
    exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    assert relative_error(model(*inputs), exact) < 1e-5


@pytest.mark.parametrize("compiler", [voxfuse.optimize, slow(through_inductor)])
def test_unet(device, launches, full_float32, compiler):
    model = randomise(UNet()).to(device)
    assert_matches_float64(model, [volume(device, 2, 1, 4, 8, 8)], compiler=compiler, tolerance=3e-5)
    assert len(launches) == 3 * 5


def test_tensors_between_convolutions_are_channels_last(launches, full_float32):
    model, input = UNet(), torch.randn(2, 1, 4, 8, 8)
    with voxfuse.emulate():
        output = through_inductor(model)(input)
        found = torch.autograd.grad(output.square().sum(), list(model.parameters()), materialize_grads=True)
    assert all(tensor.is_contiguous() for tensor in (output, *found))
    channel_strides = [program.tensors[0].strides[1] for program in launches]
    assert len(channel_strides) == 14
    # The image has one channel, and the gradient of the output comes in the default layout.
    assert sorted(stride for stride in channel_strides if stride != 1) == [0, 0, 4 * 8 * 8]


def test_decoder_without_a_forward(device, launches, full_float32):
    model, latents = randomise(Decoder()).to(device), volume(device, 1, 4, 4, 4, 5)
    with torch.no_grad():
        exact = copy.deepcopy(model).double().decode(latents.double())
        assert relative_error(voxfuse.optimize(model).decode(latents), exact) < 1e-5
    assert len(launches) == 4


def test_training_under_autocast_follows_pytorchs_loss(device, launches):
    steps, size = (200, 32) if device.type == "cuda" else (6, 4)
    x = volume(device, 2, 1, size, size, 2 * size)
    labels, initial, curves = (x[:, 0] > 0).long() + (x[:, 0] > 1), UNet().to(device), []
    for model in (copy.deepcopy(initial), voxfuse.optimize(initial)):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)
        for _ in range(steps):
            with torch.autocast(device.type, torch.float16):
                loss = nn.functional.cross_entropy(model(x), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
        assert scaler.get_scale() < 2.0**20, "the first steps overflow"
    assert launches
    assert curves[1][-1] < curves[1][0]
    torch.testing.assert_close(curves[1], curves[0], rtol=0.02, atol=0.01)


def test_new_weights_are_used(device, launches, full_float32):
    model, x = voxfuse.optimize(small(device)), volume(device)
    model(x).square().sum().backward()
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    changes = optimizer.step, model[0].weight.data.normal_, lambda: model.load_state_dict(small(device).state_dict())
    for change in changes:
        change()
        launches.clear()
        assert_follows(model, x)
        assert len(launches) == 1


def test_state_and_copies_are_as_before(device, launches, full_float32):
    model, x = small(device), volume(device)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert voxfuse.optimize(model) is model
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    result = model(x)
    assert all(a is b and a.is_contiguous() for a, b in zip(parameters, model.parameters(), strict=True))
    torch.save(model, file := io.BytesIO())
    assert b"voxfuse" not in file.getvalue()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert relative_error(twin(x), result.detach().double()) < 1e-5
        twin[1].bias.data += 1
        assert not torch.allclose(twin(x), model(x))
    assert launches


@pytest.mark.parametrize("compiler", [voxfuse.optimize, through_inductor])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_outputs_have_pytorchs_strides(device, launches, compiler, layout):
    model = nn.Sequential(nn.Conv3d(8, 8, 1), nn.ReLU(), nn.Conv3d(8, 8, 3), nn.MaxPool3d(2)).to(device)
    x = volume(device, 2, 8, 6, 6, 8).to(memory_format=layout).requires_grad_()
    theirs = model(x)
    ours = compiler(model)(x)
    assert ours.stride() == theirs.stride()
    ours.sum().backward()
    assert all(parameter.grad.stride() == parameter.stride() for parameter in model.parameters())
    assert launches


def test_modes_and_flags_are_followed(device, launches, full_float32):
    model, x = voxfuse.optimize(small(device)), volume(device)
    exact = copy.deepcopy(model).double()
    for training in (True, False, True):
        assert relative_error(model.train(training)(x), exact.train(training)(x.double())) < 1e-5
        torch.testing.assert_close(model.state_dict(), exact.state_dict(), check_dtype=False)
    assert len(launches) == 3

    unet, x = voxfuse.optimize(UNet(4).to(device)), volume(device, 1, 1, 4, 4, 4)
    with torch.no_grad():
        alone, unet.deep_supervision = unet(x), True
        torch.testing.assert_close(unet(x)[0], alone)
    assert len(launches) == 3 + 5 + 6


@torch.no_grad()
def test_hooks_are_followed_on_the_live_model(device, launches, full_float32):
    model, x = voxfuse.optimize(small(device)), volume(device)
    assert_follows(model, x)
    with model[1].register_forward_hook(lambda module, inputs, output: output + 1):
        assert_follows(model, x)
    with model.register_forward_pre_hook(lambda module, inputs: inputs[0].abs()):
        assert_follows(model, x)
    with nn.modules.module.register_module_forward_hook(
        lambda module, inputs, y: y * 2 if type(module) is nn.ReLU else y
    ):
        assert_follows(model, x)
    assert_follows(model, x)
    assert len(launches) >= 5


def test_parameters_are_followed_on_the_live_model(device, launches, full_float32):
    model, x = voxfuse.optimize(nn.Sequential(nn.Conv3d(2, 8, 1), nn.Conv3d(8, 2, 1)).to(device)), volume(device)
    model[0].requires_grad_(False)
    for _ in range(2):
        assert_follows(model, x)
    model[0].requires_grad_()
    model(x).sum().backward()
    assert model[0].weight.grad.any()
    model.zero_grad()
    model[1].weight.data, model[1].bias.data = model[1].weight.data.repeat(2, 1, 1, 1, 1), model[1].bias.data.repeat(2)
    assert_follows(model, x)
    assert launches


def test_the_precision_switch_is_followed(device, launches):
    model, x = voxfuse.optimize(nn.Conv3d(8, 8, 3).to(device)), volume(device, 1, 8, 4, 6, 7)
    with torch.no_grad():
        assert 1e-5 < relative_error(model(x), copy.deepcopy(model).double()(x.double())) < 1e-3
        use_precision("ieee")
        assert_follows(model, x)
    assert len(launches) == 2


class Tagged(torch.Tensor):
    """Keeps its type through every operation."""


def test_a_tensor_subclass_and_a_graph_break(device, launches, full_float32):
    interruption = Apply(lambda t: t * 2 if t.sum().item() > 0 else t)
    model = voxfuse.optimize(nn.Sequential(small(device), interruption, nn.Conv3d(8, 2, 1).to(device)))
    x = volume(device).as_subclass(Tagged)
    with torch.no_grad():
        assert_follows(model, x)
        assert type(model(x)) is Tagged
    assert len(launches) == 4


def test_inference_mode_and_checkpointing(device, launches, full_float32):
    model = nn.Sequential(nn.Conv3d(2, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()).to(device)
    with torch.inference_mode():
        assert_follows(voxfuse.optimize(model), volume(device))
    assert len(launches) >= 1

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    launches.clear()
    assert_matches_float64(Checkpointed(*copy.deepcopy(model)), [volume(device)])
    assert len(launches) >= 3


def test_a_checkpoint_around_the_model_runs_the_same_graph_again(launches):
    model = voxfuse.optimize(nn.Sequential(nn.Conv3d(2, 4, 1), nn.SiLU()))
    with voxfuse.emulate():
        loss = checkpoint(model, volume("cpu"), use_reentrant=False).sum()
    launches.clear()
    loss.backward()
    assert "region_convolve" in [launch.kernel for launch in launches[0].launches]


@pytest.mark.parametrize("compiler", [slow(voxfuse.optimize), through_inductor])
def test_changing_sizes_share_graphs(device, launches, full_float32, compiler):
    layers = nn.Conv3d(2, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv3d(8, 4, 1), nn.Softmax(1), nn.MaxPool3d(2)
    model = randomise(nn.Sequential(*layers)).to(device)
    exact, compiled, graphs = copy.deepcopy(model).double(), compiler(model), torch._dynamo.utils.counters["stats"]
    graphs.clear()
    # All odd after the first: PyTorch 2.11 traces a max pool again for each remainder.
    for shape in [(2, 2, 6, 8, 10), (3, 2, 7, 9, 11), (4, 2, 11, 11, 9), (2, 2, 9, 7, 13)]:
        x = volume(device, *shape)
        with torch.no_grad():
            assert relative_error(compiled(x), exact(x.double())) < 1e-5
    assert graphs["unique_graphs"] == 2
    assert len(launches) >= 8


def test_training_at_changing_sizes_shares_graphs(device, launches, full_float32):
    model = randomise(nn.Sequential(nn.Conv3d(2, 8, 2, 2), nn.Conv3d(8, 8, 2), nn.SiLU(), nn.Conv3d(8, 2, 1))).to(
        device
    )
    compiled, graphs = through_inductor(model), torch._dynamo.utils.counters["stats"]
    graphs.clear()
    for size in [(6, 6, 8), (6, 8, 10), (6, 10, 14)]:
        assert_matches_float64(model, [volume(device, 2, 2, *size)], compiler=lambda _: compiled)
    assert graphs["unique_graphs"] == 2
    assert len(launches) == 3 * 9


def test_the_backend_is_found_by_name_and_follows_the_switches(launches):
    model, x = torch.compile(nn.Conv3d(2, 4, 1), backend="voxfuse"), volume("cpu")
    with torch.no_grad():
        theirs = model(x)
        assert not launches
        with voxfuse.emulate():
            assert relative_error(model(x), theirs.double()) < 1e-3
        assert len(launches) == 1
        with voxfuse.strict(), pytest.raises(RuntimeError, match="on the CPU"):
            model(x)


@pytest.mark.parametrize("autocast", [slow(False), True])
def test_layers_left_to_pytorch_beside_ours(device, launches, full_float32, monkeypatch, autocast):
    def wide_layers_lose(timer, problem, seconds):
        return "too wide" if 16 in getattr(problem, "region", problem).convolution.weight_shape[:2] else None

    monkeypatch.setattr(CompileSettings, "forces", lambda *_: False)
    monkeypatch.setattr(CostModel, "fallback_reason", wide_layers_lose)
    model, input = randomise(UNet()).to(device), volume(device, 2, 1, 4, 8, 8)
    with torch._inductor.config.patch(fx_graph_cache=False), torch.autocast(device.type, torch.float16, autocast):
        assert_matches_float64(model, [input], compiler=through_inductor, tolerance=3e-5)
    assert len(launches) == 3 * 2
