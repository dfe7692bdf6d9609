"""What NVRTC and ptxas make of the benchmark's kernels. Needs no GPU."""

import re
from dataclasses import replace

import pytest
import torch
from plans import IMAGE_PASSES, LAYER_PASSES, layer_problem, problem_decisions
from support import slow
from torch import nn

import voxfuse
from voxfuse.api.explain import decide
from voxfuse.bench.chains import CHAINS
from voxfuse.bench.problems import PROBLEMS
from voxfuse.ir.dtypes import FP8
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER
from voxfuse.ops.loader import program_of
from voxfuse.ops.plans import best_plan
from voxfuse.ops.timers import CostModel
from voxfuse.planner.arch import H100, WARPGROUP, describe_gpu
from voxfuse.runtime.nvrtc import compile_with_report


def assert_compiles_cleanly(problem, plan, gpu):
    program, registers = program_of(problem, plan), plan.kernel.registers
    main = max(program.launches, key=lambda launch: launch.shared_bytes)
    cubin, report = compile_with_report(program.source, gpu.architecture)
    assert main.shared_bytes <= gpu.shared_bytes
    # The driver reserves about 3.5 GB of device memory for a module that imports a system call.
    assert b"__cuda_syscall" not in cubin
    # The register model is fitted to Hopper. Elsewhere it may miss by a few.
    assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= (0 if gpu is H100 else 64), report
    # C7508 is an ignored setmaxnreg, and C7510 to C7520 are serialised wgmma.
    assert not re.search(r"C75\d\d", report), report
    if registers.producer < registers.consumer:
        # Consumers wait for ever if they claim more registers than the block was launched with.
        at_launch = int(re.search(rf"'{main.kernel}'.*?Used (\d+) registers", report, re.DOTALL)[1])
        warpgroups = main.threads // WARPGROUP
        producers = plan.kernel.producers.warpgroups
        assert producers * registers.producer + (warpgroups - producers) * registers.consumer <= warpgroups * at_launch


def sampled(cases, step):
    return [slow(case) if index % step else case for index, case in enumerate(cases)]


@pytest.mark.parametrize("name", sampled(PROBLEMS, 3))
def test_problems_on_hopper(name):
    with voxfuse.strict():
        decisions = problem_decisions(name, H100)
    assert decisions
    for decision in decisions:
        assert_compiles_cleanly(decision.problem, decision.plan, H100)


@pytest.mark.parametrize("order", [CHANNELS_LAST, slow(DEFAULT_ORDER)], ids=str)
@pytest.mark.parametrize("layer_pass", sampled(LAYER_PASSES, 2), ids=str)
def test_layers_on_hopper(layer_pass, order):
    name, which = layer_pass
    problem = layer_problem(name, which, order)
    plan = best_plan(problem, H100)
    if reason := CostModel(H100).fallback_reason(problem, plan.schedule.seconds):
        convolution = problem.convolution
        channels = convolution.group_inputs, convolution.group_outputs
        is_dense = max(convolution.stride) == 1 < max(convolution.kernel)
        assert max(channels) >= (128 if is_dense and which != "weight-gradient" else 64), reason
    else:
        assert_compiles_cleanly(problem, plan, H100)


def problems_of(name, gpu):
    if isinstance(name, tuple):
        return [layer_problem(*name, CHANNELS_LAST)]
    with voxfuse.strict():
        return [decision.problem for decision in problem_decisions(name, gpu)]


@pytest.mark.parametrize("name", sampled([*CHAINS, *IMAGE_PASSES], 5), ids=str)
def test_images_and_signals_on_hopper(name):
    for problem in problems_of(name, H100):
        assert_compiles_cleanly(problem, best_plan(problem, H100), H100)


EVERYWHERE = [(name, capability) for name in [*PROBLEMS, *LAYER_PASSES] for capability in (80, 86, 89, 100, 120)]


@pytest.mark.parametrize("case", sampled(EVERYWHERE, 41), ids=str)
def test_other_gpus(case):
    name, capability = case
    gpu = describe_gpu(capability, 100)
    for problem in problems_of(name, gpu):
        assert_compiles_cleanly(problem, best_plan(problem, gpu), gpu)


@pytest.mark.parametrize("gpu", [H100, describe_gpu(89, 100), describe_gpu(120, 100)], ids=lambda gpu: gpu.architecture)
def test_fp8_on_each_kind_of_gpu_that_has_it(gpu):
    problem = layer_problem("wan_96_96", "forward", CHANNELS_LAST)
    problem = replace(problem, input=replace(problem.input, dtype=FP8))
    assert_compiles_cleanly(problem, best_plan(problem, gpu), gpu)


@pytest.mark.parametrize("gpu", [H100, describe_gpu(86, 100)], ids=lambda gpu: gpu.architecture)
def test_hidden_layers(gpu):
    block = nn.Sequential(nn.GroupNorm(8, 32), nn.Conv3d(32, 64, 1), nn.GELU(), nn.Conv3d(64, 32, 1)).half()
    decisions = decide(block, [torch.empty(2, 64, 64, 64, 32).half().movedim(-1, 1).requires_grad_()], gpu)
    planned = [decision for decision in decisions if decision.plan]
    assert len(planned) == 3
    for decision in planned:
        assert_compiles_cleanly(decision.problem, decision.plan, gpu)


@pytest.mark.parametrize("gpu", [H100, slow(describe_gpu(86, 100))], ids=lambda gpu: gpu.architecture)
def test_the_prologues_of_a_training_step(gpu):
    def normalised(convolution):
        return convolution, nn.InstanceNorm3d(32, affine=True), nn.LeakyReLU()

    model = nn.Sequential(
        *normalised(nn.Conv3d(1, 32, 3)), *normalised(nn.ConvTranspose3d(32, 32, 2, 2)), nn.Conv3d(32, 3, 1)
    )
    decisions = decide(model.half(), [torch.empty(2, 1, 66, 66, 66).half()], gpu)
    assert gpu is not H100 or any(each.plan.kernel.producers.warpgroups == 2 for each in decisions)
    for decision in filter(lambda each: each.plan, decisions):
        assert_compiles_cleanly(decision.problem, decision.plan, gpu)


def test_bulk_copies_need_no_system_call():
    gpu, problem = describe_gpu(120, 100), layer_problem("nnunet_32_32", "forward", CHANNELS_LAST)
    plan = best_plan(problem, gpu)
    assert plan.kernel.packed_bytes, "only weights that a launch has packed arrive by a bulk copy"
    assert_compiles_cleanly(problem, plan, gpu)


@pytest.mark.parametrize(("architecture", "start"), [("sm_129", b"\x7fELF"), ("sm_990", b"//")])
def test_a_gpu_that_is_newer_than_nvrtc(architecture, start):
    """It gets the cubin of an earlier GPU of its major version, or else PTX for the driver to compile."""
    problem = layer_problem("nnunet_head", "forward", CHANNELS_LAST)
    source = program_of(problem, best_plan(problem, describe_gpu(120, 100))).source
    assert compile_with_report(source, architecture)[0].startswith(start)
