"""`voxfuse.nn` and `voxfuse.functional` against PyTorch's own."""

from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest
import torch
from chains import random_rank
from networks import UNet
from support import (
    DTYPES,
    TOLERANCES,
    assert_matches_float64,
    random_convolution,
    relative_error,
    run_python,
    scattered,
    seeds,
    slow,
    through_inductor,
    use_precision,
)
from torch.utils._pytree import tree_map_only

import voxfuse
from voxfuse import functional, ops
from voxfuse.backend import compile_graph
from voxfuse.ops.dispatch import FORCED
from voxfuse.testing.accuracy import randomise


def random_module_arguments(random):
    rank = random_rank(random)
    c, size, output_size = random_convolution(random, [(1, 1, 90), (1, 14, 20), (5, 9, 12)][rank - 1], rank)
    extra, size, output_size = c.output_padding(size, output_size)[-rank:], size[-rank:], output_size[-rank:]
    kernel, stride, padding, dilation = (values[-rank:] for values in (c.kernel, c.stride, c.padding, c.dilation))
    arguments = {
        "in_channels": c.in_channels,
        "out_channels": c.out_channels,
        "kernel_size": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": c.groups,
        "bias": random.random() < 0.6,
    }
    if c.transposed:
        by_size = random.random() < 0.5 and all(map(int.__lt__, extra, stride))
        call = {"output_size": output_size} if by_size else {}
        return f"ConvTranspose{rank}d", arguments | ({} if by_size else {"output_padding": extra}), size, call
    if random.random() < 0.3:
        arguments |= {"stride": 1, "padding": random.choice(["same", "valid"])}
    arguments["padding_mode"] = random.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    if arguments["padding_mode"] != "zeros" or arguments["padding"] == "valid":
        size = [max(n, 4, k * d) for n, k, d in zip(size, kernel, dilation, strict=True)]
    return f"Conv{rank}d", arguments, size, {}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@seeds(on_emulator=12, on_gpu=320)
def test_any_arguments(device, seed, launches, monkeypatch):
    random = Random(3000 + seed)
    if seed % 2:
        monkeypatch.setenv("VOXFUSE_MAIN_LOOP", "mma.sync")
    precision = random.choice(list(TOLERANCES))
    use_precision(precision)
    kind, arguments, size, call = random_module_arguments(random)
    print(precision, kind, arguments, size, call)
    ours = getattr(voxfuse.nn, kind)(**arguments, device=device, dtype=DTYPES[precision])
    exact = getattr(torch.nn, kind)(**arguments, dtype=torch.float64)
    exact.load_state_dict(ours.state_dict())
    if random.random() < 0.5:
        ours.weight.data = ours.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)

    input = scattered(random, (random.randint(1, 3), arguments["in_channels"], *size), DTYPES[precision], device)
    input = (input[0] if random.random() < 0.15 else input).requires_grad_()
    exact_input = input.detach().cpu().double().requires_grad_()
    output, exact_output = ours(input, **call), exact(exact_input, **call)
    gradient = scattered(random, (1, *output.shape)[-2 - len(size) :], output.dtype, device).view(output.shape)
    found = torch.autograd.grad(output, [input, *ours.parameters()], gradient)
    wanted = torch.autograd.grad(exact_output, [exact_input, *exact.parameters()], gradient.cpu().double())

    assert len(launches) == 1 + len(found)
    for result, expected in zip([output, *found], [exact_output, *wanted], strict=True):
        assert result.dtype == input.dtype
        assert relative_error(result, expected) < TOLERANCES[precision]


@pytest.mark.parametrize("rank", [slow(1), slow(2), 3])
def test_pytorchs_own_samples_and_errors(device, rank):
    result = run_python(Path(__file__).with_name("opinfo_samples.py"), device, f"conv{rank}d", f"conv_transpose{rank}d")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("kind", voxfuse.nn.__all__)
def test_same_seed_gives_pytorchs_state(kind):
    states = []
    for library in (torch.nn, voxfuse.nn):
        torch.manual_seed(1)
        states.append(getattr(library, kind)(4, 6, 3, groups=2).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("channels", [1, 8])
def test_operators_keep_their_promises(device, channels, layout):
    """Among them that fake strides are the real ones."""
    shapes = (2, channels, 3, 4, 5), (channels, channels, 3, 3, 3), (2, channels, 3, 4, 5)
    input, weight, gradient = (torch.randn(s, device=device).to(memory_format=layout).requires_grad_() for s in shapes)
    geometry = (FORCED, [1] * 3, [1] * 3, [1] * 3, False, 1)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.convolve, (input, weight, None, [3, 4, 5], *geometry), test_utils=checks)
    torch.library.opcheck(ops.weight_gradient, (input, gradient, weight.detach(), *geometry), test_utils=checks)
    torch.library.opcheck(ops.bias_gradient, (gradient,), test_utils=checks)
    assert functional.conv3d(input, weight, padding=1).is_contiguous(memory_format=layout)


@pytest.mark.parametrize("layout", [torch.contiguous_format, slow(torch.channels_last_3d)])
def test_the_operators_of_graphs_keep_their_promises(device, launches, layout):
    """The calls are those that a training step makes, with pieces, operands, statistics and strided weights."""
    operators, calls = (ops.run_region, ops.fused_weight_gradient), []

    def recording(operator):
        run = ops.IMPLEMENTATIONS[operator._opname]
        return lambda *arguments: calls.append((operator, arguments)) or run(*arguments)

    model = through_inductor(UNet().to(device, memory_format=layout))
    with patch.dict(ops.IMPLEMENTATIONS, {operator._opname: recording(operator) for operator in operators}):
        model(torch.randn(2, 1, 4, 4, 4, device=device)).sum().backward()
    assert len(calls) == len(launches) == 14
    calls += [(ops.convert_weight, (model.up.weight, torch.float16, last)) for last in (False, True)]
    for operator, arguments in calls:
        plain = tree_map_only(torch.Tensor, torch.detach, arguments)
        torch.library.opcheck(operator, plain, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("backend", ["inductor", "voxfuse"])
def test_under_torch_compile(device, launches, full_float32, backend):
    def network(library):
        torch.manual_seed(0)
        return torch.nn.Sequential(library.Conv3d(2, 8, 3, padding="same"), library.ConvTranspose3d(8, 3, 2, 2))

    def ours(_):
        chosen = compile_graph if backend == "voxfuse" else backend
        return torch.compile(network(voxfuse.nn).to(device), backend=chosen, fullgraph=True)

    assert_matches_float64(network(torch.nn).to(device), [torch.randn(2, 2, 3, 4, 5, device=device)], compiler=ours)
    assert len(launches) >= 6


@torch.no_grad()
def test_one_shape_at_other_addresses_and_strides(device, launches, full_float32):
    layer, storage = voxfuse.nn.Conv3d(4, 4, 1, device=device), torch.randn(513, device=device)
    aligned, shifted = storage[:-1].view(2, 4, 4, 4, 4), storage[1:].view(2, 4, 4, 4, 4)
    for input in (aligned, shifted, aligned.transpose(1, 4), aligned):
        exact = torch.conv3d(input.double(), layer.weight.double(), layer.bias.double())
        assert relative_error(layer(input), exact) < 1e-5
    assert len(launches) == 4


@pytest.mark.parametrize("kind", ["Conv3d", "ConvTranspose3d"])
def test_a_parametrised_weight(device, launches, full_float32, kind):
    def layer(library):
        torch.manual_seed(0)
        return randomise(torch.nn.utils.parametrizations.weight_norm(getattr(library, kind)(2, 4, 1, device=device)))

    input = torch.randn(2, 2, 3, 4, 5, device=device)
    assert_matches_float64(layer(torch.nn), [input], compiler=lambda _: layer(voxfuse.nn))
    assert len(launches) == 4


def test_double_backward(device, launches, full_float32):
    def penalty_gradients(convolve, *tensors):
        tensors = [tensor.requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(convolve(*tensors, stride=2).tanh().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)

    tensors = [0.3 * torch.randn(shape, device=device) for shape in [(2, 3, 5, 6, 7), (4, 3, 3, 3, 3), (4,)]]
    wanted = penalty_gradients(torch.conv3d, *(tensor.cpu().double() for tensor in tensors))
    for found, exact in zip(penalty_gradients(functional.conv3d, *tensors), wanted, strict=True):
        assert relative_error(found, exact) < 1e-5
    assert len(launches) > 4


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_autocast_with_float32_weights(device, launches, precision):
    layer, input = voxfuse.nn.Conv3d(3, 8, 3, device=device), torch.randn(2, 3, 4, 5, 6, device=device)
    with torch.autocast(device.type, DTYPES[precision]):
        output = layer(input)
    output.sum().backward()
    exact = torch.conv3d(*(tensor.detach().cpu().double() for tensor in (input, layer.weight, layer.bias)))
    assert (output.dtype, layer.weight.grad.dtype, len(launches)) == (DTYPES[precision], torch.float32, 3)
    assert relative_error(output, exact) < TOLERANCES[precision]


@pytest.mark.parametrize("kind", ["Conv3d", "ConvTranspose3d"])
def test_empty_batch(device, kind):
    layer = getattr(voxfuse.nn, kind)(3, 4, 1, device=device)
    output = layer(torch.empty(0, 3, 2, 3, 4, device=device, requires_grad=True))
    output.sum().backward()
    assert output.shape == (0, 4, 2, 3, 4)
    assert not any(parameter.grad.any() for parameter in layer.parameters())


BAD_CALLS = {
    "rank": lambda x, w: (x[0, 0], w),
    "channels": lambda x, w: (x[:, :3], w),
    "groups": lambda x, w: (x, w, None, 1, 0, 1, 3),
    "dtype": lambda x, w: (x.half(), w),
    "bias": lambda x, w: (x, w, w.new_ones(5)),
    "kernel": lambda x, w: (x[:, :, :2], w),
    "stride": lambda x, w: (x, w, None, 0),
    "padding": lambda x, w: (x, w, None, 1, "full"),
    "strided same": lambda x, w: (x, w, None, 2, "same"),
    "type": lambda x, w: (x, w, None, 1.5),
    "no tensor": lambda x, w: (x.tolist(), w),
    "no weight": lambda x, w: (x, None),
    "list of lists": lambda x, w: (x, w, None, [[1], [1], [1]]),
    "float in a tuple": lambda x, w: (x, w, None, (1.0, 1.0, 1.0)),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_bad_calls_get_pytorchs_error(device, launches, fault):
    good = torch.ones(1, 4, 4, 4, 4, device=device), torch.ones(4, 4, 3, 3, 3, device=device)
    functional.conv3d(*good, None, (1, 1, 1))
    arguments = BAD_CALLS[fault](*good)
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        torch.conv3d(*arguments)
    with pytest.raises(theirs.type) as ours:
        functional.conv3d(*arguments)
    assert str(ours.value).split("(")[0] == str(theirs.value).split("(")[0]
    assert len(launches) == 1


@pytest.mark.parametrize(("dtype", "reason"), [(torch.float32, "on the CPU"), (torch.float64, "float64")])
def test_what_we_cannot_run_stays_with_pytorch(launches, dtype, reason):
    layer, input = voxfuse.nn.Conv3d(2, 2, 1, dtype=dtype), torch.randn(1, 2, 2, 2, 2, dtype=dtype)
    assert torch.equal(layer(input), torch.conv3d(input, layer.weight, layer.bias))
    assert not launches
    assert reason in str(voxfuse.explain(layer, input))
    with voxfuse.strict(), pytest.raises(RuntimeError, match=reason):
        layer(input)


def test_a_declined_layer_keeps_the_operators_strides(launches):
    """Wide enough that the planner prefers PyTorch, whose result must still be what the fake promised."""
    input = torch.randn(1, 256, 4, 4, 4).bfloat16().to(memory_format=torch.channels_last_3d).requires_grad_()
    weight = torch.randn(256, 256, 3, 3, 3).bfloat16().requires_grad_()
    output = ops.convolve(input, weight, None, [4] * 3, 0, [1] * 3, [1] * 3, [1] * 3, False, 1)
    assert not launches
    assert output.is_contiguous(memory_format=torch.channels_last_3d)
    assert relative_error(output, torch.conv3d(input.double(), weight.double(), padding=1)) < 1e-2
