"""Values and sizes that break careless kernels."""

import copy
from math import inf, nan

import pytest
import torch
from support import assert_matches_float64, relative_error
from torch import nn

import voxfuse
from voxfuse.bench.problems import Apply


def identity(channels):
    convolution = nn.Conv3d(channels, channels, 1, bias=False)
    nn.init.dirac_(convolution.weight)
    return convolution


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.InstanceNorm3d(4), nn.BatchNorm3d(4)], ids=repr)
def test_norms_do_not_cancel(device, launches, full_float32, norm):
    model = voxfuse.optimize(nn.Sequential(identity(4), copy.deepcopy(norm)).to(device))
    x = 100 + 0.01 * torch.randn(2, 4, 6, 9, 21, device=device)
    with torch.no_grad():
        assert relative_error(model(x), copy.deepcopy(model).double()(x.double())) < 2e-3
        assert model(torch.full_like(x, 1e10)).abs().max() < 1e-3
    assert launches


@pytest.mark.parametrize(
    "after",
    [nn.ReLU(), nn.Hardtanh(), nn.MaxPool3d(2), nn.AdaptiveMaxPool3d(1), Apply(lambda t: t.amin(1)), nn.Softmax(1)],
    ids=repr,
)
def test_nan_and_infinity_pass_through_stages(device, launches, after):
    model = nn.Sequential(nn.Conv3d(2, 4, 1), Apply(torch.add, (2, 4, 4, 4, 6)), after).to(device)
    added, x = model[1].learnt[0].data, torch.randn(2, 2, 4, 4, 6, device=device)
    added[0, 1, 1, 1, 1], added[0, 2, 2:, 2:, 2:4], added[1, 0, 0, 0, 5] = nan, -inf, inf
    with torch.no_grad():
        theirs = copy.deepcopy(model).double()(x.double())
        ours = voxfuse.optimize(model)(x)
    assert theirs.isnan().any()
    torch.testing.assert_close(ours.double(), theirs, equal_nan=True, rtol=0, atol=3e-3)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("activation", "operation"),
    [(nn.GELU(), "OnePlusErf"), (nn.GELU("tanh"), "OnePlusTanh"), (nn.Mish(), "TanhOfSoftplus")],
    ids=["gelu", "gelu-tanh", "mish"],
)
def test_an_activation_that_is_one_operation_keeps_float32_accuracy(device, launches, activation, operation):
    extremes = torch.tensor([0, 1e-30, 1e-8, 19.9, 20.1, 45, 89, 1e4, 1e12, nan])
    x = torch.cat([torch.linspace(-12, 12, 4075), extremes, -extremes, torch.tensor([inf])]).view(1, 1, 4, 32, 32)
    with torch.no_grad():
        ours = voxfuse.optimize(nn.Sequential(identity(1), activation).to(device))(x.to(device)).cpu()
    exact, is_finite = activation(x.double()), x.isfinite()
    assert ((ours - exact).abs() <= 3e-7 * x.abs())[is_finite].all()
    assert not ours[~is_finite].isfinite().any()
    assert [operation in program.source for program in launches] == [True]


def test_elu_keeps_its_digits_near_zero(device, launches):
    x = -torch.cat([torch.logspace(-30, 2, 1024), torch.linspace(0, 1, 1024)]).view(1, 1, 2, 32, 32)
    with torch.no_grad():
        ours = voxfuse.optimize(nn.Sequential(identity(1), nn.ELU()).to(device))(x.to(device)).cpu()
    torch.testing.assert_close(ours.double(), x.double().expm1(), rtol=1e-6, atol=0)
    assert ["Expm1" in program.source for program in launches] == [True]


def test_the_first_of_tied_maxima_gets_the_gradient(device, launches, full_float32):
    model = nn.Sequential(identity(2), nn.MaxPool3d(2)).to(device)
    assert_matches_float64(model, [torch.randint(2, (2, 2, 4, 4, 6), device=device).float()])
    assert launches


@pytest.mark.parametrize("poison", [inf, nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_bad_sample_stays_bad_and_alone(device, launches, full_float32, poison, dtype):
    layer = voxfuse.nn.Conv3d(3, 5, 3, padding=1).to(device, dtype)
    x, gradient = (torch.randn(3, channels, 3, 5, 7).to(device, dtype) for channels in (3, 5))
    x[1, 2, 2, 4, 6] = gradient[1, 0, 0, 1, 0] = poison
    exact_layer, results = copy.deepcopy(layer).double(), []
    for input, weight, run in ((x.clone(), layer.weight, layer), (x.double(), exact_layer.weight, None)):
        input.requires_grad_()
        output = run(input) if run else torch.conv3d(input, weight, exact_layer.bias, padding=1)
        results.append([output, *torch.autograd.grad(output, [input, weight], gradient.to(input.dtype))])
    for ours, exact in zip(*results, strict=True):
        assert not ours[~exact.isfinite()].isfinite().any()
    for ours, exact in zip(results[0][:2], results[1], strict=False):
        assert relative_error(ours[::2], exact[::2].detach()) < 2e-3
    assert len(launches) == 4


@pytest.mark.parametrize("row", [0, 4])
def test_an_overflow_at_the_edge_reaches_every_tap_that_reads_it(device, launches, row):
    """Taps that meet only padding there may stay finite."""
    x, gradient = (torch.randn(1, 8, 3, 5, 7).to(device, torch.float16) for _ in range(2))
    layer, gradient[0, 2, 1, row, 3] = voxfuse.nn.Conv3d(8, 8, 3, padding=1, bias=False).to(device, torch.float16), inf
    layer(x).backward(gradient)
    assert not layer.weight.grad[2, :, :, slice(1, 3) if row == 0 else slice(0, 2)].isfinite().any()
    assert len(launches) == 2


@pytest.mark.parametrize(("channels", "size"), [(7, (1, 2, 127)), (54, (2, 1, 1)), (9, (127, 1, 2))])
def test_awkward_sizes(device, launches, full_float32, channels, size):
    model = nn.Sequential(nn.Conv3d(channels, 45, 3, padding=1), nn.ReLU()).to(device)
    assert_matches_float64(model, [torch.randn(1, channels, *size, device=device)])
    assert len(launches) == 3


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_each_axis_is_padded_by_its_own_amount(device, launches, full_float32, mode):
    ours, exact = (kind.Conv3d(2, 4, 3, padding=(0, 1, 2), padding_mode=mode) for kind in (voxfuse.nn, nn))
    exact.load_state_dict(ours.state_dict())
    x = torch.randn(1, 2, 5, 6, 7)
    assert relative_error(ours.to(device)(x.to(device)), exact.double()(x.double()).detach()) < 1e-5
    assert launches


def test_an_axis_past_the_limit_is_refused_by_name(device):
    x = torch.zeros((), device=device).expand(1, 1, 1, 1, 2**31)
    with pytest.raises(ValueError, match="elements along an axis"):
        voxfuse.functional.conv3d(x, torch.ones(1, 1, 1, 1, 1, device=device), stride=2**20)


def test_strides_past_32_bits(device, launches):
    """On a CPU the pages that are not touched cost nothing."""
    far = 2**31 + 8
    memory = torch.empty(far + 1024, dtype=torch.bfloat16, device=device)
    weight = torch.randn(4, 2, 2, 2, 2).to(device, torch.bfloat16).requires_grad_()
    for axis in range(5):
        strides = [far if index == axis else 2 ** (4 - index) for index in range(5)]
        x = memory.as_strided((2,) * 5, strides).normal_()
        exact_weight = weight.detach().double().requires_grad_()
        ours, exact = voxfuse.functional.conv3d(x, weight), torch.conv3d(x.double(), exact_weight)
        assert relative_error(ours, exact.detach()) < 1e-2
        gradients = (torch.autograd.grad(y.sum(), w)[0] for y, w in ((ours, weight), (exact, exact_weight)))
        assert relative_error(*gradients) < 1e-2
    assert len(launches) == 10


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "shape", "outputs", "kernel"),
    [
        (torch.bfloat16, (1, 16, 124, 1282, 722), 16, (1, 3, 3)),
        (torch.float16, (1, 8, 1025, 512, 512), 8, (3, 3, 3)),
        (torch.bfloat16, (1, 1, 259, 258, 258), 128, (3, 3, 3)),
        (torch.bfloat16, (522240, 3, 2, 14, 14), 32, (2, 14, 14)),
    ],
)
def test_huge_tensors_are_right_to_the_end(launches, dtype, shape, outputs, kernel):
    x, weight = (torch.randn(s, dtype=dtype, device="cuda") for s in (shape, (outputs, shape[1], *kernel)))
    with voxfuse.strict():
        result = voxfuse.functional.conv3d(x, weight)
    exact = torch.conv3d(x[-2:, :, -kernel[0] :].double(), weight.double())
    assert relative_error(result[-2:, :, -1:], exact) < 1e-2
    assert launches[0].workspace_bytes <= x.nbytes


@pytest.mark.parametrize("slope", [0.01, 0, -0.5])
@pytest.mark.parametrize("compare", [torch.gt, torch.le])
def test_comparing_a_rectified_value_with_zero(device, launches, slope, compare):
    """A negative slope changes the answer, so only the others may compare the value before the rectifier."""
    rectify = nn.LeakyReLU(slope) if slope else nn.ReLU()
    model = nn.Sequential(identity(1), Apply(lambda t: torch.where(compare(rectify(t), 0), 2 * t, t))).to(device)
    x = torch.tensor([-inf, -2, -1e-30, 0, 1e-30, 2, inf, nan], device=device).view(8, 1, 1, 1, 1)
    with torch.no_grad():
        exact, ours = copy.deepcopy(model).double()(x.double()), voxfuse.optimize(model)(x)
    assert torch.equal(ours.isfinite(), exact.isfinite())
    torch.testing.assert_close(ours[1:6].double(), exact[1:6], rtol=1e-6, atol=0)
    (program,) = launches
    assert program.source.count("each<Where>") + program.source.count("each<Relu>") == 1 + (slope < 0)
