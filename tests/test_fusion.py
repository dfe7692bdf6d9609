"""What follows a convolution: right in any order, and inside the kernel where the docs say so."""

import copy
from functools import partial
from random import Random
from unittest.mock import patch

import pytest
import torch
from chains import ACTIVATIONS, random_chain
from plans import problem_decisions
from support import assert_matches_float64, seeds, slow, through_inductor
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import voxfuse
from voxfuse._compat.fx import REALIZE
from voxfuse.api.explain import decide
from voxfuse.bench.problems import Apply
from voxfuse.config import CompileSettings
from voxfuse.graph import pipeline
from voxfuse.graph.match.nodes import Builder
from voxfuse.graph.post_grad.foreach import batch_small_values
from voxfuse.graph.post_grad.realize import mark_stored_values
from voxfuse.planner.arch import H100
from voxfuse.planner.plan import search_plans
from voxfuse.testing.accuracy import randomise


def inference_plan(*layers, shape=(2, 3, 6, 8, 10)):
    with torch.no_grad():
        return decide(nn.Sequential(*layers), [torch.empty(shape)], H100)


@seeds(on_emulator=6, on_gpu=60)
def test_random_chains(device, seed, launches, full_float32):
    model, input = random_chain(Random(4000 + seed))
    print(model)
    for backward in (False, True):
        launches.clear()
        assert_matches_float64(randomise(model).to(device), [input.to(device)], backward=backward, tolerance=3e-5)
        assert launches


@pytest.mark.parametrize("seed", [0, slow(1), 2])
def test_random_chains_through_inductor(seed, launches, full_float32):
    """The way that graphs take on a GPU."""
    model, input = random_chain(Random(5000 + seed))
    with voxfuse.emulate():
        assert_matches_float64(randomise(model), [input], compiler=through_inductor, tolerance=3e-5)
    assert len(launches) >= 3


@pytest.mark.parametrize("pool", [nn.AvgPool3d(2), nn.MaxPool3d((1, 2, 3))], ids=str)
def test_a_small_pool_after_the_kernel_ends(launches, full_float32, pool):
    model, input = randomise(nn.Sequential(nn.Conv3d(2, 4, 1), nn.LayerNorm((4, 7)), pool)), torch.randn(2, 2, 5, 4, 7)
    with voxfuse.emulate():
        assert_matches_float64(model, [input], backward=False, compiler=through_inductor)
    assert launches


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.ConvTranspose3d(3, 4, 3, 2, 1), nn.LayerNorm(37), nn.AvgPool3d(2), nn.GELU()], (2, 3, 2, 3, 19)),
        (lambda: [nn.Conv2d(3, 4, 3), nn.LayerNorm(9), nn.Softmax(-1)], (2, 3, 6, 11)),
        (lambda: [nn.Conv3d(3, 4, 1), Apply(lambda t: t / t.std(4, keepdim=True)), nn.Softmax(1)], (2, 3, 2, 3, 7)),
    ],
    ids=["pooled", "image", "deviation"],
)
def test_a_norm_over_rows(device, launches, full_float32, layers, shape):
    """Training needs the rows' statistics outside the kernel, so there the norm is left to Inductor."""
    model, input = randomise(nn.Sequential(*layers())).to(device), torch.randn(shape, device=device)
    assert_matches_float64(model, [input], backward=False, tolerance=3e-5)
    assert ["Rows::reduce" in program.source for program in launches] == [True]
    assert_matches_float64(model, [input], tolerance=3e-5)


@pytest.mark.parametrize(
    ("after", "shape", "is_fused"),
    [
        (nn.LayerNorm(64), (16, 32, 16, 32, 32), True),
        (nn.LayerNorm(256), (16, 32, 16, 8, 128), False),
        (nn.LayerNorm((64, 64)), (16, 32, 16, 32, 32), False),
        (nn.Softmax(1), (16, 32, 16, 32, 32), True),
    ],
    ids=["row", "long row", "plane", "channels"],
)
def test_what_fuses_after_a_strided_transposed_layer(after, shape, is_fused):
    (decision,) = inference_plan(nn.ConvTranspose3d(32, 64, 3, 2, 1, 1), after, shape=shape)
    assert (not decision.stops) == is_fused


AFTER_POOLS = {
    "activation": ([nn.AvgPool2d(2), nn.Mish()], 2, "(pooled)"),
    "global pool": ([nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(1)], 3, "the mean of each pooled volume"),
    "image": ([nn.MaxPool2d(2), nn.Hardswish(), Apply(lambda t: t.sum((1, 2, 3)))], 2, "the sum of each pooled volume"),
    "signal": ([nn.MaxPool1d(2), nn.ELU(), Apply(lambda t: t.amin(2))], 1, "the min of each pooled volume"),
    "channels": ([nn.MaxPool3d(2), nn.Softmax(1), Apply(lambda t, b: (t - b).amax(1), (6, 1, 1, 1))], 3, "2x1x2x3x9"),
    "channels of an image": ([nn.AvgPool2d(2), nn.LogSoftmax(1)], 2, "2x6x1x3x9"),
    "channels and volume": ([nn.MaxPool2d(2), Apply(lambda t: t.logsumexp(1).mean((1, 2)))], 2, "each pooled volume"),
    "needed twice": ([nn.MaxPool3d(2), Apply(lambda t: t.tanh() - t.mean((2, 3, 4), keepdim=True))], 3, "(pooled)"),
}


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float16)], ids=str)
@pytest.mark.parametrize("case", AFTER_POOLS)
@pytest.mark.usefixtures("few_multiprocessors")
def test_what_follows_a_pool_runs_on_each_window(device, launches, full_float32, case, dtype):
    layers, rank, written = AFTER_POOLS[case]
    model = nn.Sequential(getattr(nn, f"Conv{rank}d")(2, 6, 3), nn.SiLU(), *copy.deepcopy(layers)).to(device, dtype)
    input = torch.randn(2, 2, *(7, 9, 21)[-rank:]).to(device, dtype)
    with torch.no_grad():
        (decision,) = decide(model, [input])
    assert written in str(decision)
    assert (len(decision.problem.region.outputs[0].after) > 1) == (case not in ("global pool", "needed twice"))
    assert_matches_float64(model, [input], backward=False, tolerance=3e-5 if dtype == torch.float32 else 1e-3)
    assert len(launches) == 1


@pytest.mark.usefixtures("few_multiprocessors")
@pytest.mark.parametrize(("samples", "orientations"), [(1, 3), (4, 2)], ids=["shared", "for each sample"])
@torch.no_grad()
def test_an_operand_after_a_pool_in_every_orientation(device, launches, full_float32, samples, orientations):
    """Where samples are rows, one that differs between them would vary within a kernel's volume."""
    model = nn.Sequential(nn.Conv2d(2, 6, 3), nn.AvgPool2d(2), Apply(torch.mul, (samples, 6, 1, 1))).to(device)
    input = torch.randn(4, 2, 6, 10, device=device)
    (decision,) = decide(model, [input])
    gpu = CompileSettings.current().gpu(device)
    plans = {plan.config.orientation: plan for plan in search_plans(decision.problem, gpu)}
    for plan in plans.values():
        torch.compiler.reset()
        # Inductor's cache would serve the first plan's graph again.
        uncached = torch._inductor.config.patch(fx_graph_cache=False)
        with uncached, patch("voxfuse.ops.timers.best_plan", return_value=plan):
            assert_matches_float64(copy.deepcopy(model), [input], backward=False)
    assert len(plans) == len({program.source for program in launches}) == orientations


def test_a_softmax_over_the_volume_gathers_both_statistics_at_once(device, launches, full_float32):
    """The channels are masked in part, masked whole, infinite at one position, and far from zero."""
    mask = torch.zeros(5, 3, 4, 9, device=device)
    mask[0, :2], mask[1], mask[2, 1, 1, 1], mask[3] = -torch.inf, -torch.inf, torch.inf, 100
    softmax = Apply(lambda t: (t + mask).flatten(2).softmax(2))
    model, input = nn.Sequential(nn.Conv3d(2, 5, 1), softmax).to(device), torch.randn(2, 2, 3, 4, 9, device=device)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(input.double())
        torch.testing.assert_close(voxfuse.optimize(model)(input).double(), exact, equal_nan=True, rtol=1e-4, atol=0)
    assert "OnlineSoftmax" in launches[0].source


OTHER_POOLS_OVER_ONE_ELEMENT = [
    ((1, 3, 4), nn.MaxPool3d(3, 2, 1)),
    (1, nn.MaxPool3d(2, 2, 1)),
    (1, Apply(lambda t: nn.functional.max_pool3d(t, 3, 2, 1, return_indices=True)[0])),
    (1, Apply(lambda t: nn.functional.avg_pool2d(t.squeeze(2), 3, 2, 1))),
]


@pytest.mark.parametrize(
    ("size", "pool"),
    [
        (1, nn.MaxPool3d(3, 2, 1)),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in OTHER_POOLS_OVER_ONE_ELEMENT),
    ],
    ids=["split", "one plane", "small window", "large window", "average"],
)
def test_a_padded_pool_over_one_element(device, launches, full_float32, size, pool):
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.AdaptiveAvgPool3d(size), nn.Tanh(), pool).to(device)
    assert_matches_float64(model, [torch.randn(2, 2, 4, 5, 6, device=device)], compiler=through_inductor)
    assert launches


@pytest.mark.parametrize("names", [list(ACTIVATIONS)[start::3] for start in range(3)], ids=" ".join)
def test_activations_run_inside_the_kernel(device, launches, full_float32, names):
    class Each(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.ModuleList(nn.Conv3d(2, 4, 1) for _ in names)
            self.activations = nn.ModuleList(ACTIVATIONS[name]() for name in names)

        def forward(self, x):
            return [after(before(x)) for before, after in zip(self.convolutions, self.activations, strict=True)]

    model, input = Each().to(device), 6 * torch.randn(1, 2, 2, 5, 9, device=device)
    with torch.no_grad():
        assert "ends before" not in str(voxfuse.explain(model, input))
    assert_matches_float64(model, [input], backward=False)
    assert len(launches) == len(names)


@pytest.mark.parametrize(
    ("reduce", "compiler"),
    [
        (lambda t: t.min(3).values, voxfuse.optimize),
        (lambda t: t.mean(4), through_inductor),
        (lambda t: t.flatten(3).amax(3), voxfuse.optimize),
        (lambda t: t.sum((0, 4)), voxfuse.optimize),
    ],
)
def test_reductions_within_a_plane(device, launches, full_float32, reduce, compiler):
    model = nn.Sequential(nn.Conv3d(2, 6, 1), nn.Tanh(), Apply(reduce)).to(device)
    input = torch.randn(2, 2, 3, 11, 21, device=device)
    with torch.no_grad():
        assert "ends before" not in str(voxfuse.explain(model, input))
    assert_matches_float64(model, [input], backward=False, compiler=compiler)
    assert ["Pool<" in program.source for program in launches] == [True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backward", [False, True])
def test_sixteen_bits(device, launches, dtype, backward):
    layers = nn.Conv3d(8, 8, 3), nn.InstanceNorm3d(8, affine=True), nn.SiLU(), nn.Conv3d(8, 4, 1), nn.Softmax(1)
    model, input = randomise(nn.Sequential(*layers)).to(device, dtype), torch.randn(2, 8, 5, 8, 9).to(device, dtype)
    assert_matches_float64(model, [input], backward=backward)
    assert len(launches) >= 2


@pytest.mark.parametrize("name", ["L2-6", "L2-23"])
def test_the_fused_chains_never_write_the_convolution(name):
    (decision,) = problem_decisions(name, H100)
    problem = decision.problem
    whole = 4 * problem.samples * problem.region.convolution.out_channels * torch.Size(problem.full_size).numel()
    assert sum(layout.bytes for layout in problem.outputs) < whole / 50


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (partial(nn.MaxPool3d, 3, 2), "its windows overlap"),
        (nn.Dropout, "dropout: it draws random numbers"),
        (partial(Apply, lambda t: t.cumsum(2)), "cumsum: kernels have no stage"),
    ],
)
def test_explain_says_why_a_region_ends(layer, reason):
    with voxfuse.strict():
        (decision,) = inference_plan(nn.Conv3d(3, 8, 3), nn.ReLU(), layer())
    assert "relu" in decision.fused
    assert reason in str(decision)


@pytest.mark.parametrize("channels", [96, 192])
def test_a_norm_over_the_channels_of_a_large_image_stays_in_the_kernel(channels):
    """It slows the kernel much, but Inductor's pass for it takes longer still."""
    norm = Apply(lambda t: nn.functional.silu(nn.functional.normalize(t, dim=1)))
    form = {"dtype": torch.bfloat16, "memory_format": torch.channels_last_3d}
    # The head keeps the norm's result channels-last. A last layer would get PyTorch's layout, which varies by CPU.
    layer, head = nn.Conv3d(channels, channels, (1, 3, 3), padding=(0, 1, 1)), nn.Conv3d(channels, 3, (1, 3, 3))
    model = nn.Sequential(layer, norm, head).to(**form)
    with torch.no_grad():
        decision, _ = decide(model, [torch.empty(1, channels, 1, 664, 664, **form)], H100)
    assert (decision.fallback, decision.stops) == (None, ("convolution: kernels have no stage for it",))
    assert {"linalg_vector_norm", "div", "silu"} <= set(decision.fused)


def test_a_wide_layer_stays_with_cudnn():
    form = {"dtype": torch.bfloat16, "memory_format": torch.channels_last_3d}
    with torch.no_grad():
        (decision,) = decide(nn.Conv3d(320, 320, 3).to(**form), [torch.empty(2, 320, 10, 10, 10, **form)], H100)
    assert "no clear gain on cuDNN" in str(decision)


@torch.no_grad()
@pytest.mark.parametrize("norm", [nn.Identity(), nn.GroupNorm(2, 16)], ids=["alone", "after a norm"])
def test_random_numbers_are_not_written_out_for_a_kernel(device, launches, norm):
    """Inductor's pass for the dropout also applies the norm, so a second run of the convolution would save nothing."""
    model = nn.Sequential(nn.Conv3d(1, 16, 1), norm, nn.Dropout(0.25)).to(device)
    input = torch.randn(256 if device.type == "cuda" else 2, 1, 8, 32, 32, device=device)
    exact = copy.deepcopy(model).double().eval()(input.double())
    output = through_inductor(model)(input)
    assert ["VolumeOperand<" in program.source for program in launches] == [False]
    assert 0.2 < (output == 0).float().mean() < 0.3
    torch.testing.assert_close(output.double(), exact * (output != 0) / 0.75, atol=1e-4, rtol=1e-4)


def test_dropout_draws_anew_on_each_call(device, launches):
    model = voxfuse.optimize(nn.Sequential(nn.Conv3d(2, 4, 1), nn.Sigmoid(), nn.Dropout(0.25)).to(device))
    input = torch.randn(2, 2, 8, 8, 8, device=device)
    with torch.no_grad():
        first, second, whole = model(input), model(input), model.eval()(input)
    assert len(launches) == 3
    assert not torch.equal(first, second)
    assert 0.2 < (first == 0).float().mean() < 0.3
    torch.testing.assert_close(first[first != 0], whole[first != 0] / 0.75)


def inductors_code(model, input, without=None):
    """Returns the code for one call, optionally with one of our passes left out."""
    passes = tuple(each for each in pipeline.PASSES if each.run is not without)
    torch.compiler.reset()
    uncached = torch._inductor.config.patch(force_disable_caches=True)
    with patch.object(pipeline, "PASSES", passes), uncached, voxfuse.emulate(), voxfuse.strict(), torch.no_grad():
        return "".join(run_and_get_code(through_inductor(model), input)[1])


@pytest.mark.gpu
def test_small_values_take_one_launch(launches):
    """Each weight is scaled before its convolution. Inductor makes one kernel of a foreach operator on a GPU only."""

    class Scaled(nn.Conv3d):
        def forward(self, x):
            return torch.conv3d(x, self.weight * 0.5)

    model, input = nn.Sequential(*(Scaled(n, n + 1, 1) for n in range(2, 6))).cuda(), torch.randn(1, 2, 2, 3, 4).cuda()
    assert inductors_code(model, input).count("async_compile.triton(") == 1
    assert inductors_code(model, input, without=batch_small_values).count("async_compile.triton(") > 1
    assert len(launches) == 8


def test_an_operand_for_each_channel_is_computed_once(launches):
    """Inductor would otherwise compute it again at every position."""
    model = nn.Sequential(nn.Conv3d(2, 5, 1), Apply(lambda y, k: y.cumsum(2) * k.cos(), (5, 1, 1, 1)))
    input, written = torch.randn(1, 2, 2, 3, 4), "empty_strided_cpu((5, 1, 1, 1)"
    assert written in inductors_code(model, input)
    assert written not in inductors_code(model, input, without=mark_stored_values)
    assert len(launches) == 2


@pytest.mark.parametrize(("step", "is_stored"), [(1, True), (3, False)])
def test_a_tensor_is_stored_whole_if_layers_read_overlapping_windows_of_it(step, is_stored):
    def windows(x, weight):
        clip = x.exp()
        return [nn.functional.conv3d(clip[:, :, start : start + 3], weight) for start in range(0, 4, step)]

    graph = make_fx(windows, tracing_mode="fake")(torch.ones(1, 2, 6, 4, 5), torch.ones(2, 2, 3, 1, 1)).graph
    mark_stored_values(graph)
    (clip,) = graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)
    assert bool(clip.meta.get(REALIZE)) == is_stored


def test_small_values_are_gathered_into_one_operator():
    graph = make_fx(lambda *weights: [weight * 0.5 for weight in weights], tracing_mode="fake")(*torch.ones(4, 3)).graph
    batch_small_values(graph)
    (batch,) = {result.args[0] for result in graph.output_node().all_input_nodes}
    assert batch.target is torch.ops.aten._foreach_mul.Scalar


@pytest.mark.parametrize(("terms", "is_stored"), [(2, False), (5, True)])
def test_a_long_sum_with_several_users_is_stored(terms, is_stored):
    def two_users(*volumes):
        total = sum(volumes[1:], volumes[0])
        return total.relu(), total.tanh()

    graph = make_fx(two_users, tracing_mode="fake")(*torch.ones(terms, 1, 2, 3, 4, 5).unbind()).graph
    mark_stored_values(graph)
    assert [bool(node.meta.get(REALIZE)) for node in graph.nodes if len(node.users) == 2] == [is_stored]


UNREAD_INPUTS = {
    "dilated pool": (nn.MaxPool3d(2, 2, 1, 2), 3),
    "adaptive max": (nn.AdaptiveMaxPool3d(3), 3),
    "adaptive max of an image": (nn.AdaptiveMaxPool2d(3), 2),
    "adaptive mean": (nn.AdaptiveAvgPool3d(3), 3),
    "replicate": (nn.ReplicationPad3d(1), 3),
    "replicate a signal": (nn.ReplicationPad1d(2), 1),
}


@pytest.mark.parametrize("case", [slow(case) if index else case for index, case in enumerate(UNREAD_INPUTS)])
@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_an_input_that_a_gradient_ignores_is_not_recomputed(device, launches, full_float32, case, dynamic):
    layer, rank = UNREAD_INPUTS[case]
    convolution = getattr(nn, f"Conv{rank}d")
    model = nn.Sequential(convolution(2, 8, 3, 2), nn.SiLU(), layer, convolution(8, 4, 1)).to(device)
    input = torch.randn(2, 2, *(9, 11, 21)[-rank:], device=device)

    def full_of_nan(build, like, blank=Builder.blank):
        return build(torch.ops.aten.add.Tensor, blank(build, like), torch.nan)

    uncached = torch._inductor.config.patch(force_disable_caches=True)
    with uncached, patch.object(Builder, "blank", autospec=True, side_effect=full_of_nan) as blank:
        assert_matches_float64(model, [input], compiler=partial(through_inductor, dynamic=dynamic), tolerance=3e-5)
    assert blank.called
    assert launches


def test_a_gradient_of_sixteen_bits_is_not_stored_in_float32(device, launches):
    """The activation's gradient is computed in float32, and the norm's gradient takes it in float32 too."""
    norm, activation = nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(inplace=True)
    model = randomise(nn.Sequential(nn.Conv3d(1, 8, 3), norm, activation, nn.Conv3d(8, 8, 1))).to(device).half()
    input = torch.randn(2, 1, 4, 6, 10, device=device).half()
    assert_matches_float64(model, [input], compiler=through_inductor, tolerance=2e-3)
    assert any(program.source.count("VolumeReduction<") == 2 for program in launches)
    assert not any("Store<G, float" in program.source for program in launches)
