"""Plans that are chosen by timing. Without a GPU, a stopwatch with made-up times stands in for the real one."""

import copy
from dataclasses import replace

import pytest
import torch
from plans import layer_problem
from support import assert_matches_float64, relative_error, run_python
from torch import nn

import voxfuse
from voxfuse.ir.layout import Layout
from voxfuse.ir.region import CHANNELS_LAST
from voxfuse.ops import stopwatch, tuning
from voxfuse.ops.plans import promising_plans
from voxfuse.ops.timers import CostModel
from voxfuse.planner.arch import H100, describe_gpu

GEFORCE, CUDA = describe_gpu(89, 128), torch.device("cuda", 0)
PROBLEM = layer_problem("nnunet_32_32", "forward", CHANNELS_LAST)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Starts from an empty cache, and lists what is timed."""
    monkeypatch.setenv("VOXFUSE_CACHE_DIR", str(tmp_path))
    names = []

    def listing(name, function):
        return lambda *arguments: names.append(name) or function(*arguments)

    for name in ("time_plans", "time_pytorch"):
        monkeypatch.setattr(stopwatch, name, listing(name, getattr(stopwatch, name)))
    return names


@pytest.fixture
def made_up_times(monkeypatch):
    """The plan that the cost model likes least takes 1 ms and PyTorch 1.5 ms. The other plans take longer."""
    monkeypatch.setattr(stopwatch, "time_plans", lambda _, plans, __: [1e-3 * n for n in range(len(plans), 0, -1)])
    monkeypatch.setattr(stopwatch, "time_pytorch", lambda *_: 1.5e-3)
    monkeypatch.setattr(stopwatch, "measure_bandwidth", lambda _: 1e12)
    monkeypatch.setattr(tuning, "_versions", lambda _: "made up")
    monkeypatch.setattr(tuning.nvrtc, "start_compiling", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def test_timing_is_the_default_only_without_a_calibration(made_up_times, timings):
    def tunes(gpu, tune):
        return isinstance(tuning.timer_for(gpu, CUDA, tune), tuning.Tuner)

    assert [tunes(gpu, tune) for gpu in (H100, GEFORCE) for tune in (None, True, False)] == [0, 1, 0, 1, 1, 0]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert not tunes(GEFORCE, True)


@pytest.mark.parametrize("error", [1 / 3, 1, 3])
def test_times_decide_whatever_the_rates_are(made_up_times, timings, error):
    gpu = replace(GEFORCE, clock=GEFORCE.clock * error, bandwidth_share=GEFORCE.bandwidth_share * error)
    tuner = tuning.timer_for(gpu, CUDA, None)
    plan = tuner.best_plan(PROBLEM)
    assert plan.kernel == list(promising_plans(PROBLEM, gpu))[2].kernel
    assert (plan.schedule.seconds, tuner.gpu.bandwidth) == pytest.approx((1e-3, 1e12))
    assert tuner.fallback_reason(PROBLEM, 1.4e-3) is None
    assert "measured: ours 1.6 ms, PyTorch 1.5 ms" in tuner.fallback_reason(PROBLEM, 1.6e-3)


@pytest.mark.parametrize(("in_graph", "rank"), [(False, 2), (True, 0)])
def test_a_graph_times_one_plan_of_a_short_kernel(made_up_times, timings, in_graph, rank):
    problem = layer_problem("nnunet_128_128", "forward", CHANNELS_LAST)
    plan = tuning.timer_for(GEFORCE, CUDA, None, in_graph=in_graph).best_plan(problem)
    assert plan.kernel == list(promising_plans(problem, GEFORCE))[rank].kernel


def test_a_new_size_of_a_known_layer_is_not_timed(made_up_times, timings):
    size = (100, 60, 90)
    smaller = replace(PROBLEM, input=Layout.dense((1, 32, *size), CHANNELS_LAST, "bfloat16"), full_size=size)
    for problem in (PROBLEM, smaller):
        tuner = tuning.timer_for(GEFORCE, CUDA, None)
        seconds, theirs = tuner.best_plan(problem).schedule.seconds, tuner.pytorch_seconds(problem)
    assert timings == ["time_plans", "time_pytorch"]
    assert 1e-4 < seconds < theirs < 3e-4


@pytest.mark.parametrize(("size", "count"), [(PROBLEM.full_size, 2), ((100, 60, 90), 1)])
def test_another_epilogue_is_timed_only_at_the_first_size(made_up_times, timings, size, count):
    outputs = (replace(PROBLEM.region.outputs[0], dtype="float32"),)
    input = Layout.dense((PROBLEM.samples, 32, *size), CHANNELS_LAST, "bfloat16")
    other = replace(PROBLEM, region=replace(PROBLEM.region, outputs=outputs), input=input, full_size=size)
    for problem in (PROBLEM, other):
        tuner = tuning.timer_for(GEFORCE, CUDA, None)
        assert tuner.best_plan(problem).schedule.seconds > 1e-4
        assert tuner.is_measured(problem)
    assert timings == ["time_plans"] * count


def test_a_fused_region_is_held_against_the_passes_that_it_saves(made_up_times, timings):
    outputs = (replace(PROBLEM.region.outputs[0], reduction="Max", window=(2, 2, 2)),)
    pooled = replace(PROBLEM, region=replace(PROBLEM.region, outputs=outputs))
    moved = PROBLEM.outputs[0].bytes + pooled.outputs[0].bytes
    assert tuning.timer_for(GEFORCE, CUDA, None).pytorch_seconds(pooled) == pytest.approx(1.5e-3 + moved / 1e12, 0.01)


@pytest.mark.parametrize("obstacle", ["capture", "memory", "explain"])
def test_estimates_decide_where_nothing_can_be_timed(made_up_times, timings, monkeypatch, recwarn, obstacle):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: obstacle == "capture")
    if obstacle == "memory":
        monkeypatch.setattr(stopwatch, "time_plans", run_out_of_memory)
    tuner = tuning.timer_for(GEFORCE, CUDA, None, may_launch=obstacle != "explain")
    assert tuner.best_plan(PROBLEM) == CostModel(GEFORCE).best_plan(PROBLEM)
    assert not timings
    assert not tuner.is_measured(PROBLEM)
    assert any("too little GPU memory" in str(each.message) for each in recwarn) == (obstacle == "memory")


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [True, False])
def test_a_tuned_model_is_right_and_is_timed_once(timings, launches, compile):
    layers = nn.Conv3d(4, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.ReLU(), nn.Conv3d(16, 8 + compile, 3, 2)
    model, x = nn.Sequential(*layers).cuda(), torch.randn(2, 4, 48, 64, 64, device="cuda")
    plain, generator = copy.deepcopy(model), torch.cuda.get_rng_state()
    with torch._inductor.config.patch(force_disable_caches=True):
        voxfuse.optimize(model, compile=compile, tune=True)
        for _ in range(2):
            assert_matches_float64(model, [x], compiler=lambda same: same, tolerance=2e-2)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert timings.count("time_pytorch") == 6
    assert launches
    assert not compile or "(measured)" in str(voxfuse.explain(model, x))

    timings.clear()
    x = torch.randn(1, 4, 40, 56, 72, device="cuda")
    for _ in range(2):
        assert_matches_float64(model, [x], compiler=lambda same: same, tolerance=2e-2)
    assert not timings


@pytest.mark.gpu
def test_nothing_is_timed_inside_a_capture(timings):
    model, x = nn.Conv3d(5, 24, 3).cuda(), torch.randn(2, 5, 40, 40, 40, device="cuda")
    exact, graph = copy.deepcopy(model).double()(x.double()).detach(), torch.cuda.CUDAGraph()
    with torch.no_grad(), voxfuse.strict(), torch.cuda.graph(graph):
        result = voxfuse.optimize(model, compile=False, tune=True)(x)
    graph.replay()
    assert relative_error(result, exact) < 1e-3
    assert not timings


@pytest.mark.gpu
def test_a_gpu_that_poses_as_unknown_is_tuned(tmp_path):
    program = """
import torch, voxfuse
model = voxfuse.optimize(torch.nn.Sequential(torch.nn.Conv3d(3, 16, 3), torch.nn.ReLU()).cuda()).requires_grad_(False)
model(x := torch.randn(8, 3, 48, 48, 48, device="cuda"))
print(voxfuse.explain(model, x))
"""
    result = run_python(
        "-c", program, VOXFUSE_GPU="unknown", VOXFUSE_CACHE_DIR=str(tmp_path), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)
    )
    assert "kernel: mma.sync" in result.stdout, result.stderr
    assert "(measured)" in result.stdout
