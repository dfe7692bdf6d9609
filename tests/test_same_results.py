"""Inputs on which a compiler easily gives another result than PyTorch, or a result where PyTorch gives an error."""

import copy
import io
import runpy

import pytest
import torch
from support import assert_matches_float64, relative_error, run_python, through_inductor
from torch import nn
from torch.nn import functional

import voxfuse
from voxfuse.bench.problems import Apply
from voxfuse.testing.accuracy import randomise

VOLUME = (2, 3, 4)
both_compilers = pytest.mark.parametrize("compiler", [voxfuse.optimize, through_inductor])


def after(tail, *layers):
    return randomise(nn.Sequential(*layers, Apply(tail)))


# ---- Whatever is compared sees one value ----


@pytest.mark.parametrize(
    ("extreme", "norm"),
    [
        (lambda y: y.amax(VOLUME), nn.BatchNorm3d(16).eval()),
        (lambda y: (1.7 * y - y.sigmoid()).amin(1), nn.InstanceNorm3d(16, affine=True, track_running_stats=True)),
    ],
)
def test_the_gradient_of_an_extreme_finds_it(device, launches, full_float32, extreme, norm):
    model = after(extreme, nn.Conv3d(8, 16, (3, 1, 1), padding="same"), copy.deepcopy(norm), nn.SiLU()).to(device)
    assert_matches_float64(
        model, [torch.randn(2, 8, 4, 5, 6, device=device)], compiler=through_inductor, tolerance=3e-5
    )
    assert len(launches) == 3


def test_the_gradient_of_an_extreme_finds_it_after_a_global_pool(device, launches, full_float32):
    layers = nn.Conv1d(8, 12, 3, 2), nn.AdaptiveAvgPool1d(1), nn.Hardswish()
    model = after(lambda y: y.amax(1, keepdim=True), *layers).to(device)
    assert_matches_float64(model, [torch.randn(16, 8, 11, device=device)], tolerance=3e-5)
    assert len(launches) == 3


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_map_has_its_peak(device, launches, dtype):
    def peaks(y):
        heat = y.softmax(1)
        pooled = functional.max_pool3d(heat, 2).amax(VOLUME, keepdim=True)
        tops = heat.amax(VOLUME, keepdim=True), pooled, heat.amax(1, keepdim=True)
        counts = [(heat == top).sum(axes) for top, axes in zip(tops, (VOLUME, VOLUME, 1), strict=True)]
        return counts, (tops[0] - heat).sqrt(), y.argmax(1)

    model = through_inductor(after(peaks, nn.Conv3d(4, 4, 3, padding=1)).to(device, dtype))
    counts, distances, _ = model(torch.randn(8, 4, 4, 4, 6).to(device, dtype))
    assert all(count.all() for count in counts)
    assert distances.isfinite().all()
    assert len(launches) == 1


@torch.no_grad()
def test_a_map_that_the_model_computes_twice_has_its_peak(device, launches):
    def peaks(y):
        return (y / 3).sigmoid().exp() == (y / 3).sigmoid().exp().amax(VOLUME, keepdim=True)

    model = after(peaks, nn.Conv3d(4, 8, 3)).to(device)
    assert through_inductor(model)(torch.randn(8, 4, 4, 4, 6, device=device)).sum(VOLUME).all()
    assert len(launches) == 1


@pytest.mark.gpu
def test_the_gradient_of_an_extreme_finds_it_after_the_bias_of_a_fallback():
    model = after(lambda y: y.amax(VOLUME), nn.Conv3d(64, 64, 1)).to("cuda", torch.bfloat16)
    with voxfuse.watch() as seen:
        voxfuse.optimize(model)(torch.randn(2, 64, 2, 3, 3).to("cuda", torch.bfloat16)).sum().backward()
    assert "no clear gain" in str(seen)
    assert model[0].bias.grad.eq(2).all()


# ---- Precision ----


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(1, 1, 3), nn.Conv3d(1, 8, 3), nn.Conv3d(8, 8, 3, groups=8), nn.ConvTranspose3d(1, 4, 2, 2)],
    ids=repr,
)
def test_one_channel_in_a_group_has_float32_accuracy(device, launches, layer):
    assert torch.backends.cudnn.allow_tf32
    layer, x = copy.deepcopy(layer).to(device), torch.randn(2, layer.in_channels, 5, 6, 7, device=device)
    runs = []
    for model, input in ((copy.deepcopy(layer).double(), x.double()), (voxfuse.optimize(layer), x)):
        output = model(input.requires_grad_())
        runs.append([output, *torch.autograd.grad(output.square().sum(), [input, model.weight])])
    assert all(relative_error(ours, exact.detach()) < 1e-5 for exact, ours in zip(*runs, strict=True))
    assert len(launches) == 3


@torch.no_grad()
def test_turning_cudnn_off_turns_tf32_off(device, launches):
    layer, x = voxfuse.nn.Conv3d(8, 8, 3, device=device), torch.randn(1, 8, 4, 5, 6, device=device)
    exact = torch.conv3d(x.double(), layer.weight.double(), layer.bias.double())
    assert relative_error(layer(x), exact) > 1e-5
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert relative_error(layer(x), exact) < 1e-5
    assert len(launches) == 2


def test_nvidias_override_turns_tf32_off():
    program = "import voxfuse; print(voxfuse.config.allows_tf32())"
    assert run_python("-c", program, NVIDIA_TF32_OVERRIDE="0").stdout == "False\n"


@torch.no_grad()
def test_determinism_holds_for_a_call_that_was_seen_before(device, launches, monkeypatch):
    asked, choose = [], voxfuse.ops.plans.LayerPlans.choose
    monkeypatch.setattr(
        voxfuse.ops.plans.LayerPlans, "choose", lambda *given: asked.append(given[-1]) or choose(*given)
    )
    layer, x = voxfuse.nn.Conv3d(3, 5, 2, device=device), torch.randn(1, 3, 3, 7, 4, device=device)
    layer(x)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=True):
        layer(x)
    assert asked == [False, True]
    assert len(launches) == 2


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_a_constant_has_the_value_that_its_dtype_holds(device, launches, full_float32, dtype):
    model = after(lambda y: y * torch.full((), 2.7, dtype=dtype, device=y.device), nn.Conv3d(2, 4, 1)).to(device)
    assert_matches_float64(model, [torch.randn(1, 2, 3, 4, 5, device=device)], backward=False)
    assert len(launches) == 1


def test_two_large_scales_do_not_overflow(device, launches, full_float32):
    scale = torch.full((4, 1, 1, 1), 1e20, device=device)
    model = after(lambda y: y * scale.to(y.dtype) * scale.to(y.dtype), nn.Conv3d(2, 4, 1, bias=False)).to(device)
    assert_matches_float64(model, [1e-20 * torch.randn(1, 2, 3, 4, 5, device=device)], backward=False)
    assert len(launches) == 1


# ---- Padding and memory ----


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_an_even_kernel_pads_with_zeros_after_another_padding(device, launches, full_float32, mode):
    def network(library):
        torch.manual_seed(0)
        pad = Apply(lambda t: functional.pad(t, (1,) * 6, mode))
        return nn.Sequential(pad, library.Conv3d(4, 4, (2, 1, 2), padding="same")).to(device)

    x = torch.randn(1, 4, 4, 4, 4, device=device)
    assert_matches_float64(network(nn), [x], compiler=lambda _: voxfuse.optimize(network(voxfuse.nn)))
    assert len(launches) >= 3


@torch.no_grad()
@both_compilers
def test_equal_outputs_have_their_own_memory(device, launches, compiler):
    def results(y):
        moments = y.mean(VOLUME, keepdim=True), functional.adaptive_avg_pool3d(y, 1), y.var(VOLUME, correction=0)
        return *moments, y.flatten(2), y.clone(), y.tanh(), y.tanh()

    outputs = compiler(after(results, nn.Conv3d(4, 4, 3)).to(device))(torch.randn(2, 4, 4, 4, 4, device=device))
    assert len({output.untyped_storage().data_ptr() for output in outputs}) == len(outputs)
    assert len(launches) == 1


@torch.no_grad()
@both_compilers
def test_a_slice_of_a_returned_mean_shares_its_memory(device, launches, compiler):
    def results(y):
        mean = y.mean((2, 3), keepdim=True)
        return y, mean, mean[:, :1]

    model, x = after(results, nn.Conv2d(3, 8, 1)).to(device), torch.randn(2, 3, 5, 20, device=device)
    theirs, ours = model(x), compiler(model)(x)
    assert ours[2].data_ptr() == ours[1].data_ptr()
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)
    assert len(launches) == 1


@torch.no_grad()
@both_compilers
def test_results_that_are_views_have_pytorchs_strides_and_memory(device, launches, compiler):
    class Viewing(nn.Sequential):
        def forward(self, x):
            between = self[0](x).tanh()
            variance = self[1](between).var(VOLUME, correction=0, keepdim=True)
            small = between.mean(1), between.mean(2), between.mean(3), between.sum(4)
            return between[:, :1], between, between.flatten(2), variance, variance.unsqueeze(1), *small

    model, x = Viewing(nn.Conv3d(2, 8, 1), nn.Conv3d(8, 8, 1)).to(device), torch.randn(2, 2, 2, 3, 4, device=device)
    theirs, ours = model(x), compiler(model)(x)
    assert [t.squeeze().stride() for t in ours] == [t.squeeze().stride() for t in theirs]
    assert [t.data_ptr() for t in ours[:5]] == [ours[1].data_ptr()] * 3 + [ours[3].data_ptr()] * 2
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)
    assert len(launches) == 2


@torch.no_grad()
@both_compilers
def test_a_statistic_of_some_channels_has_no_gaps(device, launches, full_float32, compiler):
    model = after(lambda y: y.tanh()[:, :1].mean(VOLUME, keepdim=True), nn.Conv3d(2, 4, 1)).to(device)
    x = torch.randn(2, 2, 2, 3, 4, device=device)
    assert_matches_float64(model, [x], backward=False, compiler=compiler)
    assert model(x).is_contiguous()
    assert len(launches) == 2


def test_the_backward_pass_leaves_a_returned_view_of_an_image_alone(device, launches, full_float32):
    model = after(lambda y: (y.unsqueeze(1), y.sin(), y.mean(1), y.mean(2), y.sum(3)), nn.Conv2d(3, 3, 3)).to(device)
    assert_matches_float64(model, [torch.randn(2, 3, 6, 7, device=device)], compiler=through_inductor)
    assert len(launches) == 3


def test_parameters_may_lose_their_alignment(device, launches, full_float32):
    blocks = [layer for _ in range(4) for layer in (nn.Conv3d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU())]
    on_gpu = device.type == "cuda"
    model = voxfuse.optimize(randomise(nn.Sequential(*blocks[: 12 if on_gpu else 3])).to(device))
    x, steps = torch.randn(2, 16, *[12 if on_gpu else 2] * 3, device=device), 5 if on_gpu else 1
    for _ in range(steps):
        model(x).sum().backward()
    vector = torch.cat([x.new_zeros(1), nn.utils.parameters_to_vector(model.parameters()).detach()])
    nn.utils.vector_to_parameters(vector[1:], model.parameters())
    for _ in range(steps):
        model(x).sum().backward()
    assert_matches_float64(model, [x], compiler=lambda same: same, tolerance=3e-5)
    assert launches


@both_compilers
def test_a_retained_graph_may_follow_a_plain_step(device, launches, full_float32, compiler):
    model = nn.Sequential(nn.Conv3d(8, 8, 1), nn.Softmax(-1), nn.Conv3d(8, 8, 1), nn.SiLU()).to(device)
    x, exact = torch.randn(2, 8, 2, 4, 4, device=device), copy.deepcopy(model).double()
    (wanted,) = torch.autograd.grad(exact(x.double()).square().sum(), exact[0].weight)
    # After the reset, the code comes from the caches.
    for retains in (False, True, None, True):
        if retains is None:
            torch.compiler.reset()
        loss = (model if retains else compiler(model))(x).square().sum()
        for _ in range(3 if retains else 1):
            (found,) = torch.autograd.grad(loss, model[0].weight, retain_graph=retains)
            assert relative_error(found, wanted) < 1e-5
    assert launches


# ---- Copies ----


class WithState(nn.Sequential):
    def __getstate__(self):
        return dict(self.__dict__)


class WithDeepCopy(nn.Sequential):
    def __deepcopy__(self, memo):
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _modules=copy.deepcopy(self._modules, memo))
        return twin


def parametrised():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv3d(2, 2, 1)))


@torch.no_grad()
@pytest.mark.parametrize(
    "build", [parametrised, lambda: WithState(nn.Conv3d(2, 2, 1)), lambda: WithDeepCopy(nn.Conv3d(2, 2, 1))]
)
def test_a_copy_is_a_plain_model_with_its_own_weights(device, launches, build):
    model, x = voxfuse.optimize(build().to(device)), torch.randn(1, 2, 2, 3, 4, device=device)
    before, twin = model(x), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.add_(1)
    assert relative_error(twin(x), before.double()) < 1e-3
    assert len(launches) == 1
    assert relative_error(model(x), before.double()) > 0.1


def test_a_pickle_of_a_model_with_its_own_state_does_not_name_voxfuse():
    torch.save(voxfuse.optimize(WithState(nn.Conv3d(2, 2, 1))), file := io.BytesIO())
    assert b"voxfuse" not in file.getvalue()
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is WithState


@pytest.mark.parametrize("loader", ["runpy", "exec", "exec as a module that exists"])
def test_a_model_from_code_that_was_not_imported(device, launches, full_float32, tmp_path, loader):
    source = (
        "import torch\nSLOPE = 0.3\nclass Model(torch.nn.Conv3d):\n"
        "    def forward(self, x):\n        return torch.nn.functional.leaky_relu(super().forward(x), SLOPE)\n"
    )
    if loader == "runpy":
        (tmp_path / "model.py").write_text(source)
        scope = runpy.run_path(str(tmp_path / "model.py"))
    else:
        exec(source, scope := {} if loader == "exec" else {"__name__": "__main__"})
    with voxfuse.watch() as seen:
        assert_matches_float64(scope["Model"](2, 4, 1).to(device), [torch.randn(1, 2, 2, 3, 4, device=device)])
    assert seen.fused == len(launches) == 3


# ---- What PyTorch refuses ----


class Call(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.call = nn.Conv3d(4, 4, 1), call

    def forward(self, x, weight):
        return self.call(self.first(x), weight)


REFUSED = {
    "dtype": lambda x, w: torch.conv3d(x.half(), w).relu(),
    "bias of another dtype": lambda x, w: functional.instance_norm(torch.conv3d(x, w, w[:, 0, 0, 0, 0].double())),
    "bias of another size": lambda x, w: functional.instance_norm(torch.conv3d(x, w, w[:1, 0, 0, 0, 0])),
    "output padding": lambda x, w: torch.conv_transpose3d(x, w, stride=2, output_padding=2),
    "dilation": lambda x, w: torch.conv3d(x, w, dilation=0),
    "stride": lambda x, w: torch.conv3d(x, w, stride=0),
    "padding": lambda x, w: torch.conv3d(x, w, padding=-1),
    "channels": lambda x, w: torch.conv3d(x[:, :3], w),
    "groups": lambda x, w: torch.conv3d(x[:, :3], w[:, :1], groups=3),
    "kernel": lambda x, w: torch.conv3d(x[:, :, :2], w),
    "norm of one element": lambda x, w: functional.instance_norm(torch.conv3d(x[..., :3, :3, :3], w)),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_graph_refuses_what_pytorch_refuses(device, launches, fault):
    model, inputs = (
        Call(REFUSED[fault]).to(device),
        [torch.ones(shape, device=device) for shape in [(1, 4, 6, 6, 6), (4, 4, 3, 3, 3)]],
    )
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        model(*inputs)
    for _ in range(2):
        with pytest.raises(theirs.type) as ours:
            voxfuse.optimize(model)(*inputs)
        assert ours.type is theirs.type
        assert str(ours.value)[:20] == str(theirs.value)[:20]
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("forgotten", ["model", "input"])
def test_a_forgotten_move_to_the_gpu_leaves_cuda_working(launches, forgotten):
    model, x = voxfuse.optimize(nn.Sequential(nn.Conv3d(8, 16, 3), nn.ReLU())), torch.randn(2, 8, 32, 32, 32)
    with pytest.raises(RuntimeError, match=r"should be the same|same device"):
        model(x.cuda()) if forgotten == "model" else model.cuda()(x)
    assert not launches
    assert model.cuda()(x.cuda()).isfinite().all()
