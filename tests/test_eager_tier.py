"""Convolutions that are in no graph run one at a time on our kernels."""

import copy
import functools

import pytest
import torch
from networks import UNet
from programs import assert_follows, block, volume
from support import assert_matches_float64, graphs_traced, relative_error, run_python
from torch import nn

import voxfuse
from voxfuse.testing.accuracy import randomise


def test_without_compiling(device, launches, full_float32):
    with voxfuse.watch() as seen:
        compiler = lambda model: voxfuse.optimize(model, compile=False)  # noqa: E731
        assert_matches_float64(randomise(UNet()).to(device), [volume(device, 2, 1, 4, 4, 4)], compiler=compiler)
    assert (seen.fused, seen.eager, seen.pytorch, graphs_traced()) == (0, 15, 0, 0)
    assert "compile=False" in str(seen)
    assert len(launches) >= 15


@pytest.mark.gpu
def test_pytorch_takes_the_first_call_while_the_kernels_compile(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("VOXFUSE_CACHE_DIR", str(tmp_path))
    model = nn.Sequential(nn.Conv3d(13, 16, 3), nn.Conv3d(16, 11, 3)).cuda()
    x, exact = volume("cuda", 2, 13, 64, 64, 64), copy.deepcopy(model).double()
    voxfuse.optimize(model, compile=False)
    for places in [(0, 2), (2, 0)]:
        with voxfuse.watch() as seen, torch.no_grad():
            assert relative_error(model(x), exact(x.double())) < 2e-3
        assert (seen.eager, seen.pytorch) == places
        assert ("was compiling" in str(seen)) == bool(seen.pytorch)
    assert len(launches) == 2


@torch.no_grad()
def test_a_twin_of_a_layer_does_not_wait_for_its_kernel(launches, monkeypatch):
    monkeypatch.setattr("voxfuse.ops.eager._is_forced", lambda _: False)
    monkeypatch.setattr("voxfuse.ops.timers.CostModel.fallback_reason", lambda *_: None)
    monkeypatch.setattr("voxfuse.ops.dispatch.start_compiling", lambda *_: "still compiling")
    model, x = nn.Sequential(nn.Conv3d(5, 5, 1), nn.Conv3d(5, 5, 1)), volume("cpu", 1, 5, 2, 3, 4)
    exact = copy.deepcopy(model).double()(x.double())
    voxfuse.optimize(model, compile=False)
    for places in [(0, 2), (2, 0)]:
        with voxfuse.emulate(), voxfuse.watch() as seen:
            assert relative_error(model(x), exact) < 2e-3
        assert (seen.eager, seen.pytorch) == places
    assert len(launches) == 2


def test_without_triton_the_eager_tier_takes_over_with_one_warning(launches, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(voxfuse.api, "find_spec", lambda name: None)
    monkeypatch.setattr(voxfuse.api, "_lacks_triton", functools.cache(voxfuse.api._lacks_triton.__wrapped__))
    with pytest.warns(UserWarning, match="needs Triton") as warnings:
        models = [voxfuse.optimize(block()) for _ in range(2)]
    with voxfuse.emulate():
        models[1](volume("cpu"))
    assert (len(warnings), len(launches), graphs_traced()) == (1, 1, 0)


def test_without_compiling_neither_dynamo_nor_triton_is_loaded():
    program = """
import sys, torch, voxfuse
device = "cuda" if torch.cuda.is_available() else "cpu"
model = voxfuse.optimize(torch.nn.Sequential(torch.nn.Conv3d(2, 4, 1)).to(device), compile=False)
with voxfuse.emulate(), voxfuse.strict(), voxfuse.watch() as seen:
    model(torch.randn(1, 2, 2, 3, 4, device=device)).sum().backward()
print(seen.eager, [name for name in ("torch._dynamo", "triton") if name in sys.modules])
"""
    result = run_python("-c", program)
    assert result.stdout == "2 []\n", result.stderr


def test_a_replica_of_data_parallel_runs_its_own_weights_eagerly(device, launches, full_float32):
    replica = voxfuse.optimize(nn.Conv3d(2, 4, 1).to(device))._replicate_for_data_parallel()
    exact = nn.Conv3d(2, 4, 1).to(device).double()
    replica.weight, replica.bias = exact.weight.detach().float(), exact.bias.detach().float()
    assert assert_follows(replica, volume(device), exact) == (0, 1, 0)
    assert len(launches) == 1


def test_strict_raises_in_the_eager_tier():
    model = voxfuse.optimize(block().double(), compile=False)
    with voxfuse.watch() as seen:
        model(volume("cpu").double())
    assert "1 x Conv3d 2 -> 4, kernel 1x1x1: there are no kernels for torch.float64" in str(seen)
    with voxfuse.strict(), pytest.raises(RuntimeError, match="float64"):
        model(volume("cpu").double())


@torch.no_grad()
@pytest.mark.parametrize("compile", [True, False])
def test_the_planner_may_leave_a_layer_to_pytorch(lenient_device, launches, monkeypatch, compile):
    monkeypatch.setattr("voxfuse.ops.eager._is_forced", lambda _: False)
    model = nn.Sequential(nn.Conv3d(256, 256, 3), nn.ReLU())
    model.to(lenient_device, torch.bfloat16, memory_format=torch.channels_last_3d)
    x = volume(lenient_device, 1, 256, 4, 4, 4).to(torch.bfloat16, memory_format=torch.channels_last_3d)
    exact = copy.deepcopy(model).double()(x.double())
    with voxfuse.watch() as seen:
        assert relative_error(voxfuse.optimize(model, compile=compile)(x), exact) < 1e-2
    assert (seen.pytorch, launches) == (1, [])
    assert "no clear gain on cuDNN" in str(seen)
