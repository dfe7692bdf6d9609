"""Plans as data: their configs, the cache on disk, and how a layer chooses as its sizes change. Needs no GPU."""

import os
from dataclasses import replace
from random import Random

import pytest
from plans import LAYER_PASSES, layer_problem, problem_decisions
from support import random_convolution, run_python

from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, Convolution, Expr, Output, Region
from voxfuse.ops import plans
from voxfuse.ops.loader import program_of
from voxfuse.ops.plans import LayerPlans, best_plan
from voxfuse.planner.arch import H100, describe_gpu
from voxfuse.planner.plan import all_plans, plan_with, read_config, search_plans

A100 = describe_gpu(80, 108)
KINDS = ["forward", "wgrad"]
SEVERAL_SIZES = """
import sys, torch, voxfuse
from voxfuse.ops import plans
from voxfuse.runtime import cache
if sys.argv[1] == "warm":
    plans.search_plans = cache._store = None
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = voxfuse.nn.Conv3d(2, 4, (1, 3, 3), bias=False).to(device)
with voxfuse.strict(), voxfuse.emulate():
    for width in (5, 12, 40, 21, 70):
        layer(torch.randn(1, 2, 2, 6, width, device=device)).sum().backward()
"""


def problem_of(kind, convolution, samples, size, output_size=None, order=CHANNELS_LAST, dtype="bfloat16"):
    output_size = output_size or convolution.output_size(size)
    input = Layout.dense((samples, convolution.in_channels, *size), order, dtype)
    if kind == "forward":
        return RegionProblem(Region.plain(convolution, dtype, order), input, (), output_size, True)
    gradient = Layout.dense((samples, convolution.out_channels, *output_size), order, dtype)
    return WgradProblem.of(convolution, input, gradient, True)


def cube_filter(channels, length=3, dilation=1):
    return Convolution.of_weight((channels, channels, *[length] * 3), (1,), (1,), (dilation,), False, 1)


@pytest.fixture
def searches(monkeypatch, tmp_path):
    """Starts from empty caches, and lists the problems that are searched."""
    problems = []
    monkeypatch.setenv("VOXFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        plans, "search_plans", lambda problem, gpu: problems.append(problem) or search_plans(problem, gpu)
    )
    best_plan.cache_clear()
    return problems


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_of_a_config_gives_its_plan_back(kind):
    random = Random(0)
    for _ in range(20):
        convolution, size, output_size = random_convolution(random, (6, 30, 90))
        order, dtype = random.choice([CHANNELS_LAST, DEFAULT_ORDER]), random.choice(["float32", "float16"])
        problem, gpu = problem_of(kind, convolution, 2, size, output_size, order, dtype), random.choice([H100, A100])
        found = [*all_plans(problem, gpu), search_plans(problem, gpu)[0]]
        for plan in random.choices(found, k=30):
            assert plan_with(problem, gpu, read_config(plan.config.as_text())) == plan


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_resort_is_rebuilt_too(kind):
    problem = problem_of(kind, cube_filter(16, 5, dilation=30), 1, (130, 130, 130))
    assert not any(all_plans(problem, H100))
    plan, *_ = search_plans(problem, H100)
    assert plan_with(problem, H100, plan.config) == plan


def test_a_foreign_config_gives_no_plan_or_one_that_the_search_knows():
    problems = [layer_problem(name, which, CHANNELS_LAST) for name, which in LAYER_PASSES[::5]]
    configs = [best_plan(problem, H100).config for problem in problems]
    for problem in problems:
        rebuilt = [plan_with(problem, A100, config) for config in configs]
        assert None in rebuilt
        # The first six choices cut up the filter and its channels, so no size has a say in them.
        known = {plan.config.choices[:6] for plan in all_plans(problem, A100)} if any(rebuilt) else set()
        for plan in filter(None, rebuilt):
            assert plan.config.choices[:6] in known
            assert plan.kernel.shared_bytes <= A100.shared_bytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_choice_out_of_range_gives_no_plan(kind):
    problem = problem_of(kind, cube_filter(32), 1, (32, 32, 32))
    config = best_plan(problem, H100).config
    counts = [name for name, choice in config.choices._asdict().items() if not isinstance(choice, bool)]
    assert len(counts) >= 8
    for name in counts:
        for wrong in (-1, 1000):
            assert plan_with(problem, H100, replace(config, choices=config.choices._replace(**{name: wrong}))) is None


@pytest.mark.parametrize("text", ["", "conv", "conv:1,2@0.5", "gemm:1@1", "wgrad:a@1", "conv:" + "1," * 12 + "1"])
def test_a_broken_text_is_no_config(text):
    assert read_config(text) is None


def test_a_plan_on_disk_is_searched_again_only_if_it_is_lost(searches, tmp_path):
    problem = problem_of("forward", cube_filter(16), 1, (20, 20, 20))

    def in_a_new_process():
        best_plan.cache_clear()
        return best_plan(problem, H100)

    plan = in_a_new_process()
    assert (in_a_new_process(), len(searches)) == (plan, 1)
    (entry,) = tmp_path.iterdir()
    os.truncate(entry, 10)
    assert (in_a_new_process(), len(searches)) == (plan, 2)
    entry.unlink()
    assert (in_a_new_process(), len(searches)) == (plan, 3)
    assert best_plan(problem, A100).kernel.main_loop == "mma.sync"


def test_constants_that_differ_only_in_the_sign_of_zero_get_their_own_kernels():
    plain = problem_of("forward", cube_filter(8), 1, (8, 8, 8))
    for zero in (0.0, -0.0):
        exprs = (Expr("convolution"), Expr("constant", constant=zero), Expr("Divide", (0, 1)))
        region = replace(plain.region, exprs=exprs, outputs=(replace(plain.region.outputs[0], expr=2),))
        problem = replace(plain, region=region)
        assert f"float({zero})" in program_of(problem, best_plan(problem, H100)).source


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_config_gives_its_own_plan_without_a_search(kind, searches):
    first, *others = (problem_of(kind, cube_filter(64), 1, (n, n, n)) for n in (21, 128, 6, 75))
    expected, *_ = search_plans(first, H100)
    layer = LayerPlans(read_config(expected.config.as_text()))
    assert layer.choose(first, H100, False) == expected
    for problem in others:
        layer.choose(problem, H100, False)
    assert layer.choose(first, H100, False) == expected
    assert first not in searches


def test_a_first_config_that_does_not_fit_is_passed_over():
    problem = problem_of("forward", cube_filter(8), 1, (40, 40, 40))
    foreign = best_plan(problem_of("forward", cube_filter(128), 1, (40, 40, 40)), H100).config
    assert LayerPlans(foreign).choose(problem, H100, False) == best_plan(problem, H100)


@pytest.mark.parametrize(("kind", "channels", "longest"), [("forward", 32, 192), ("wgrad", 128, 64)])
def test_later_sizes_share_a_few_kernels_and_lose_little(kind, channels, longest):
    random = Random(0)
    sizes = [[random.randint(longest // 3, longest) for _ in range(3)] for _ in range(50)]
    problems = [problem_of(kind, cube_filter(channels), random.randint(1, 2), size) for size in sizes]
    layer = LayerPlans(best_plan(problems[0], H100).config)
    chosen = [layer.choose(problem, H100, False) for problem in problems]
    best = [best_plan(problem, H100) for problem in problems]
    assert len({plan.kernel for plan in chosen}) <= min(8, len({plan.kernel for plan in best}) - 1)
    for plan, ideal in zip(chosen, best, strict=True):
        assert plan.schedule.seconds <= 1.2 * ideal.schedule.seconds + 5e-6
    assert [layer.choose(problem, H100, True) for problem in problems] == best


def test_a_size_that_suits_a_known_kernel_is_not_searched(searches):
    first, deeper = (problem_of("forward", cube_filter(32), samples, (128, 128, 128)) for samples in (2, 4))
    plan, *_ = search_plans(first, H100)
    assert LayerPlans(plan.config).choose(deeper, H100, False).kernel == plan.kernel
    assert not searches


def test_a_second_process_neither_searches_nor_compiles(tmp_path):
    for caches in ("cold", "warm"):
        result = run_python("-c", SEVERAL_SIZES, caches, VOXFUSE_CACHE_DIR=str(tmp_path))
        assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("*.plan"))) >= 6


def test_a_reduced_row_has_a_last_resort():
    """An export plans its regions again for a GPU with little shared memory, and must find a kernel there."""
    convolution = Convolution.of_weight((8, 8, 7, 7, 31), [1], [0], [3], False, 1)
    exprs = Expr("convolution"), Expr("row", (0,), reduction="Max"), Expr("Subtract", (0, 1))
    input, gpu = Layout.dense((1, 8, 20, 26, 186), DEFAULT_ORDER, "float32"), describe_gpu(89, 128)
    problem = RegionProblem(Region(convolution, exprs, (Output(2, 8, "float32"),)), input, (), (2, 8, 96), False)
    plan, *_ = search_plans(problem, gpu)
    assert plan.kernel.tile.columns.im2col
    assert plan_with(problem, gpu, plan.config) == plan


def test_a_signal_whose_channels_start_inside_a_sector_is_stored_through_shared_memory():
    """Stores straight from registers would write parts of sectors, which takes twice as long."""
    convolution = Convolution.of_weight((64, 8, 1, 1, 3), (1,), (0,), (1,), False, 1)
    problem = problem_of("forward", convolution, 32, (1, 1, 65536), order=DEFAULT_ORDER, dtype="float32")
    assert [visitor.kind for visitor in search_plans(problem, H100)[0].kernel.visitors] == ["BufferedStore"]


def test_the_search_finds_a_gemm_that_holds_a_pooling_window_in_few_arrangements(full_float32):
    (decision,) = problem_decisions("L2-6", H100)
    lowest = min(plan.schedule.seconds for plan in all_plans(decision.problem, H100))
    assert search_plans(decision.problem, H100)[0].schedule.seconds == lowest


def test_a_slice_of_the_channels_is_not_fetched_in_whole_lines():
    whole = problem_of("forward", cube_filter(32), 2, (16, 16, 16))
    wider = Layout.dense((2, 64, 16, 16, 16), CHANNELS_LAST, "bfloat16")
    sliced = replace(whole, input=replace(wider, shape=whole.input.shape))
    assert [search_plans(each, H100)[0].kernel.tile.whole_lines for each in (whole, sliced)] == [True, False]
