"""An optimised model works with other compilers and tracers, and can be made plain again."""

import copy
import io

import pytest
import torch
from programs import assert_follows, block, volume
from support import through_inductor
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import voxfuse
from voxfuse.bench.problems import Apply


@torch.no_grad()
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential, lambda model: Apply(lambda x: model(x) + 1)])
def test_an_outer_compile_keeps_our_kernels(device, launches, full_float32, wrap):
    model, x = block().to(device), volume(device)
    exact = wrap(copy.deepcopy(model).double())
    assert assert_follows(torch.compile(wrap(voxfuse.optimize(model)), fullgraph=True), x, exact) == (1, 0, 0)
    assert len(launches) == 1


@torch.no_grad()
def test_an_outer_compile_tells_a_plain_model_from_an_optimised_one(device, full_float32):
    model, x = block().to(device), volume(device)
    outer = torch.compile(model)
    assert assert_follows(outer, x, exact := copy.deepcopy(model).double()) == (0, 0, 0)
    voxfuse.optimize(model)
    assert assert_follows(outer, x, exact) == (1, 0, 0)


def test_the_backend_takes_options_and_keeps_the_users_passes(device, launches, full_float32):
    seen = []

    def count_convolutions(graph):
        seen.append(len(graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)))

    with torch._inductor.config.patch(post_grad_custom_pre_pass=count_convolutions), torch.no_grad():
        assert assert_follows(through_inductor(block().to(device)), volume(device)) == (1, 0, 0)
    model = block().to(device)
    for arguments in {"options": {"joint_custom_pre_pass": count_convolutions}}, {"mode": "max-autotune-no-cudagraphs"}:
        with torch.no_grad():
            compiled = torch.compile(model, backend="voxfuse", **arguments)
            assert assert_follows(compiled, volume(device), copy.deepcopy(model).double()) == (1, 0, 0)
    assert seen == [1, 1]
    with pytest.raises(RuntimeError, match="Unexpected optimization option absent"):
        torch.compile(model, backend="voxfuse", options={"absent": True})(volume(device))


TRACERS = {
    "jit": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_the_plain_model(device, launches, full_float32, tracer):
    model, x = voxfuse.optimize(nn.Sequential(block(), block(4, 4)).to(device)), volume(device)
    traced = TRACERS[tracer](model, x)
    # The graph of FX calls the model's own layers.
    assert assert_follows(traced, x, copy.deepcopy(voxfuse.restore(model)).double()) == (0, 0, 0)
    assert not launches


def test_a_flop_counter_sees_pytorchs_operators():
    with voxfuse.emulate(), FlopCounterMode(display=False) as counter, voxfuse.watch() as seen:
        voxfuse.optimize(block())(volume("cpu"))
    assert counter.get_total_flops() == 2 * 2 * 60 * 8
    assert "TorchDispatchMode" in str(seen)


def test_restore(device, launches):
    model = nn.Sequential(block(), block(4, 4)).to(device)
    torch.save(model, before := io.BytesIO())
    voxfuse.optimize(model)(volume(device))
    launches.clear()
    assert voxfuse.restore(model) is model
    model(volume(device)), model[0](volume(device))
    assert not launches
    assert vars(model[0]).keys() == vars(torch.load(io.BytesIO(before.getvalue()), weights_only=False)[0]).keys()


@pytest.mark.parametrize("arguments", [{"compile": "no"}, {"dynamic": 1}, {"tune": "yes"}, {"mode": "max-autotune"}])
def test_a_wrong_argument_leaves_the_model_as_it_was(arguments):
    model = block()
    before = dict(vars(model))
    with pytest.raises(TypeError, match=next(iter(arguments))):
        voxfuse.optimize(model, **arguments)
    assert vars(model) == before
