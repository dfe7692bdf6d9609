"""Real programs keep our kernels where Dynamo stops: at hooks, tensor subclasses, breaks and its own limits."""

import copy
import functools
import io
import logging
import time

import numpy
import pytest
import torch
from networks import CausalConv3d, Decoder, UNet
from pytest import importorskip
from support import assert_matches_float64, graphs_traced, relative_error, run_python, through_inductor
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import voxfuse
from voxfuse.backend import progress
from voxfuse.bench.problems import Apply
from voxfuse.graph.fusion import fuse as fusion
from voxfuse.graph.match.nodes import value
from voxfuse.testing.accuracy import randomise


def block(inputs=2, outputs=4):
    return randomise(nn.Sequential(nn.Conv3d(inputs, outputs, 1), nn.Tanh()))


def volume(device, *shape):
    return torch.randn(shape or (2, 2, 3, 4, 5), device=device)


def assert_follows(model, x, exact=None):
    """Returns where the convolutions of one call ran."""
    wanted = (exact or copy.deepcopy(model).double())(x.double())
    with voxfuse.watch() as seen:
        assert relative_error(model(x), wanted.detach()) < 1e-5
    return seen.fused, seen.eager, seen.pytorch


# ---- The eager tier ----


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


@pytest.mark.gpu
def test_at_a_new_size_an_earlier_kernel_runs_while_a_better_one_compiles(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("VOXFUSE_CACHE_DIR", str(tmp_path))
    layer = voxfuse.nn.Conv3d(24, 40, 3, padding=1).cuda()
    exact = nn.Conv3d(24, 40, 3, padding=1).cuda().double()
    exact.load_state_dict(layer.state_dict())
    for size in [(64, 64, 8), (4, 128, 256), (4, 128, 256)]:
        with voxfuse.strict(), torch.no_grad():
            x = volume("cuda", 2, 24, *size)
            assert relative_error(layer(x), exact(x.double())) < 2e-3
    assert launches[0].source == launches[1].source != launches[2].source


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


@torch.compiler.disable
def blurred(x):
    return functional.conv3d(x, x.new_full((x.shape[1], 1, 1, 1, 2), 0.5), groups=x.shape[1])


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv3d(2, 4, 1), block(4, 4)

    def forward(self, x):
        return self.last(blurred(self.first(x).relu()))


def test_a_convolution_that_dynamo_does_not_see_runs_eagerly(device, launches, full_float32):
    model = voxfuse.optimize(Interrupted().to(device))
    assert assert_follows(model, volume(device)) == (2, 1, 0)
    assert_matches_float64(model, [volume(device)], compiler=lambda same: same)
    assert launches


@torch.no_grad()
def test_past_the_limit_on_recompilations_no_more_graphs_are_made(device, launches, full_float32):
    model = voxfuse.optimize(nn.Sequential(block(), block(4, 4)).to(device), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        places = [assert_follows(model, volume(device, 1, 2, 2, 3, width)) for width in (4, 5, 6, 4)]
    assert places == [(2, 0, 0), (0, 2, 0), (0, 2, 0), (2, 0, 0)]
    assert graphs_traced() == 1
    assert len(launches) == 8


def test_a_replica_of_data_parallel_runs_its_own_weights_eagerly(device, launches, full_float32):
    replica = voxfuse.optimize(nn.Conv3d(2, 4, 1).to(device))._replicate_for_data_parallel()
    exact = nn.Conv3d(2, 4, 1).to(device).double()
    replica.weight, replica.bias = exact.weight.detach().float(), exact.bias.detach().float()
    assert assert_follows(replica, volume(device), exact) == (0, 1, 0)
    assert len(launches) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_frames_and_tiles_share_the_graph_whose_sizes_are_free(device, launches, full_float32, mode):
    model = nn.Sequential(nn.Tanh(), nn.Conv3d(2, 4, 1)).to(device)
    exact, fast = copy.deepcopy(model).double(), voxfuse.optimize(model)
    with mode():
        frames = [volume(device, 1, 2, 3, *size)[:, :, 1:2] for size in [(4, 5), (6, 7)]]
        for x in [*frames, volume(device, 1, 2, 1, 8, 9)]:
            assert relative_error(fast(x), exact(x.double())) < 1e-5
    assert (graphs_traced(), len(launches)) == (2, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", ["changes", "returns", "returns a view", "keeps"])
def test_a_slice_that_the_model_changes_or_lets_out_is_not_copied(device, launches, mode, use):
    class Model(nn.Conv3d):
        def forward(self, x, kept):
            kept += [x] * (use == "keeps")
            result = super().forward(x.zero_() if use == "changes" else x)
            return {"returns": x, "returns a view": x[:, 1]}.get(use, result), result

    model = voxfuse.optimize(Model(2, 4, 1).to(device))
    with mode():
        for size in [(4, 5), (6, 7), (8, 9)]:
            video, kept = volume(device, 1, 2, 3, *size), []
            result = model(video[:, :, 1:2], kept)[0]
            (kept[0] if kept else result).zero_()
            assert not video[0, 1, 1].any()
    assert len(launches) == 3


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
    model = nn.Sequential(nn.Conv3d(256, 256, 3), nn.ReLU()).to(lenient_device, torch.bfloat16)
    x = volume(lenient_device, 1, 256, 4, 4, 4).to(torch.bfloat16, memory_format=torch.channels_last_3d)
    exact = copy.deepcopy(model).double()(x.double())
    with voxfuse.watch() as seen:
        assert relative_error(voxfuse.optimize(model, compile=compile)(x), exact) < 1e-2
    assert (seen.pytorch, launches) == (1, [])
    assert "no clear gain on cuDNN" in str(seen)


# ---- Hooks ----


def offloaded_by_accelerate(model, device):
    importorskip("accelerate").cpu_offload(model, device)


def cast_by_diffusers(model, device):
    importorskip("diffusers.hooks").apply_layerwise_casting(
        model, torch.float64, torch.float32, skip_modules_pattern=()
    )


@torch.no_grad()
@pytest.mark.parametrize("hook", [offloaded_by_accelerate, cast_by_diffusers])
def test_hooks_that_move_weights(device, launches, full_float32, hook):
    model = nn.Sequential(*(block(channels, channels + 1) for channels in range(2, 6))).to(device)
    exact = copy.deepcopy(model).double()
    hook(voxfuse.optimize(model), device)
    for width in (4, 5):
        fused, eager, pytorch = assert_follows(model, volume(device, 1, 2, 2, 3, width), exact)
        assert (fused + eager, pytorch) == (4, 0)
    assert graphs_traced() <= 2
    assert len(launches) == 8


class Keeping(nn.Module):
    def forward(self, x):
        self.kept = x.sigmoid()
        return self.kept


@pytest.mark.parametrize("way", ["hook", "attribute"])
def test_a_kept_activation_has_its_true_gradient(device, launches, full_float32, way):
    model, x, kept = nn.Sequential(block(), Keeping(), block(4, 4)).to(device), volume(device), []
    for each, input in ((copy.deepcopy(model).double(), x.double()), (voxfuse.optimize(model), x)):
        if way == "hook":
            each[1] = nn.Identity()
            each[0][0].register_forward_hook(lambda module, inputs, output, kept=kept: kept.append(output))
        y = each(input)
        kept += [each[1].kept] if way == "attribute" else []
        kept[-1].retain_grad()
        (y.sum() + 1e-3 * kept[-1].sum()).backward()
    assert relative_error(kept[1].grad, kept[0].grad) < 1e-5
    assert len(launches) >= 5


@torch.no_grad()
def test_a_hook_that_collects_activations_keeps_the_graph_whole_without_gradients(device, full_float32):
    model, kept = voxfuse.optimize(nn.Sequential(block(), block(4, 4)).to(device)), []
    model[0].register_forward_hook(lambda module, inputs, output: kept.append(output))
    assert assert_follows(model, volume(device)) == (2, 0, 0)
    assert (graphs_traced(), len(kept)) == (1, 2)


# ---- Inputs ----


def test_a_meta_tensor_goes_through_one_graph(device, launches, full_float32):
    data = importorskip("monai.data")
    model = voxfuse.optimize(randomise(UNet()).to(device))
    model.deep_supervision = True
    x = data.MetaTensor(volume(device, 2, 1, 4, 4, 4), affine=2 * torch.eye(4), meta={"case": 7})
    exact = copy.deepcopy(model).double()
    wanted = exact(x.double())
    with voxfuse.watch() as seen:
        found = model(x)
        sum(output.square().sum() for output in found).backward()
    sum(output.square().sum() for output in wanted).backward()
    assert type(found) is list
    for ours, theirs in zip(found, wanted, strict=True):
        assert (type(ours), ours.meta["case"], ours.is_batch) == (data.MetaTensor, 7, theirs.is_batch)
        assert torch.equal(ours.affine, theirs.affine)
        assert relative_error(ours.as_tensor(), theirs.as_tensor().detach()) < 1e-5
    assert relative_error(model.up.weight.grad, exact.up.weight.grad) < 1e-4
    assert (graphs_traced(), seen.eager, seen.pytorch, seen.fused) == (1, 0, 0, len(launches))


@torch.no_grad()
def test_a_model_that_reads_metadata_gets_it(device, full_float32):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (x.meta["scale"] if hasattr(x, "meta") else 1)

    x = importorskip("monai.data").MetaTensor(volume(device), meta={"scale": 3.0})
    assert assert_follows(voxfuse.optimize(Scaled(block()).to(device)), x) == (1, 0, 0)


@torch.no_grad()
def test_checks_of_types_and_numpy_flags_do_not_break_the_graph(device, full_float32):
    class Checking(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return self[1](y) if torch.jit.isinstance(y, torch.Tensor) and self.flag else y

    model = voxfuse.optimize(Checking(block(), block(4, 4)).to(device))
    for model.flag, convolutions in ((numpy.True_, 2), (numpy.False_, 1)):
        assert assert_follows(model, volume(device)) == (convolutions, 0, 0)
    assert graphs_traced() == 2


def test_a_model_may_check_its_size_with_numpy(device, full_float32):
    class Checking(nn.Sequential):
        def check(self, size):
            if (numpy.array(size) % numpy.power(1, 5) > 0).any():
                raise ValueError("the size does not fit")

        def forward(self, x):
            self.check(x.shape[2:])
            return self[1](self[0](x))

    model = voxfuse.optimize(Checking(block(), block(4, 4)).to(device))
    assert assert_follows(model, volume(device)) == (2, 0, 0)


# ---- Sizes ----


@pytest.mark.parametrize(
    "upsampling",
    [nn.Upsample(scale_factor=(1, 2, 2)), nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True)],
    ids=repr,
)
def test_dynamic_serves_every_size_with_one_graph(device, launches, full_float32, upsampling):
    layers = nn.Conv3d(2, 8, 1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1), upsampling, nn.Conv3d(8, 2, 2)
    model = voxfuse.optimize(randomise(nn.Sequential(*layers)).to(device), dynamic=True)
    for shape in [(2, 2, 4, 4, 4), (3, 2, 5, 4, 6)]:
        assert_matches_float64(model, [volume(device, *shape)], compiler=lambda same: same, tolerance=3e-5)
    assert graphs_traced() == 1
    if upsampling.mode == "nearest":
        assert sum("Piece<0, 0, 1, 2, 2" in program.source for program in launches) == 4, "forward and wgrad, twice"


def test_sizes_that_a_unet_divides_become_multiples(device, launches, full_float32, monkeypatch):
    sizes, fuse = [], fusion.fuse
    monkeypatch.setattr(fusion, "fuse", lambda conv, *rest: sizes.append(str(value(conv.node))) or fuse(conv, *rest))
    model = through_inductor(randomise(UNet(rank=2)).to(device), dynamic=True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        for size in [(6, 8), (10, 4)]:
            assert_matches_float64(model, [volume(device, 2, 1, *size)], compiler=lambda same: same, tolerance=3e-5)
    assert graphs_traced() == 1
    assert len(sizes) == 10
    assert not any("//" in each for each in sizes)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(volume(device, 2, 1, 7, 8))


class Streaming(nn.Module):
    """Keeps its last two input frames in a list, as the decoders of video models do."""

    def __init__(self):
        super().__init__()
        self.first, self.causal = nn.Conv3d(2, 8, 1), CausalConv3d(8, 2, 3)

    def forward(self, x, cache, is_first=False):
        x, before = self.first(x).tanh(), cache[0]
        latest = x.clone() if before is None else torch.cat([before[:, :, -1:], x], 2)
        cache[0] = latest if latest.shape[2] <= 2 else None
        return self.causal(x, before)


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_frame_cache_is_read_in_place(device, launches, full_float32, dynamic):
    model = Streaming().to(device)
    exact, caches = copy.deepcopy(model).double(), ([None], [None])
    voxfuse.optimize(model, dynamic=dynamic)
    for keywords in ({}, {}, {}, {}, {"is_first": False}):
        x = volume(device, 1, 2, 1, 4, 5)
        assert relative_error(model(x, caches[0], **keywords), exact(x.double(), caches[1])) < 1e-5
        assert relative_error(caches[0][0], caches[1][0]) < 1e-5
    assert graphs_traced() == 3
    assert caches[0][0].is_contiguous(memory_format=torch.channels_last_3d)
    assert "Piece<1, 1, " in launches[-1].source


@torch.no_grad()
@pytest.mark.parametrize("use", ["viewed", "returned"])
def test_a_list_that_is_more_than_a_cache_keeps_pytorchs_strides(device, use):
    class Keeping(nn.Conv3d):
        def forward(self, x, cache):
            x, before = super().forward(x), cache[0]
            cache[0] = torch.cat([before[:, :, -1:], x], 2)
            return cache[0] if use == "returned" else before.view(-1).sum()

    model, cache = voxfuse.optimize(Keeping(2, 8, 1).to(device)), [volume(device, 1, 8, 2, 3, 4)]
    model(volume(device, 1, 2, 1, 3, 4), cache)
    assert cache[0].is_contiguous()


# ---- Other compilers and tracers ----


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


# ---- What the user sees ----


def test_explain_takes_a_method_and_plans_for_a_named_gpu(launches):
    model, latents = Decoder(), volume("cpu", 1, 4, 4, 32, 32)
    with torch.no_grad(), voxfuse.strict():
        text = str(voxfuse.explain(model.decode, latents=latents, gpu="RTX 4090"))
    assert text.startswith("voxfuse takes 4 of 4 calls")
    assert "100% of the FLOPs: 2 fused and 2 eagerly" in text
    assert "Estimated gain" in text
    assert "rest.3: Conv3d 8 -> 3" in text
    assert "mma.sync" in text
    assert "wgmma" not in text
    assert not launches
    with pytest.raises(ValueError, match="It knows A100"):
        voxfuse.explain(model.decode, latents, gpu="Voodoo")
    with pytest.raises(TypeError, match="one of its methods"):
        voxfuse.explain(len, latents)


def test_explain_covers_breaks_and_the_backward_pass():
    with voxfuse.strict():
        text = str(voxfuse.explain(Interrupted(), volume("cpu"), gpu="H100"))
    assert "Graphs: 2. Graph breaks: 1." in text
    assert "test_programs.py:" in text
    assert "last.0: input gradient of Conv3d 4 -> 4" in text
    assert "first: weight gradient of Conv3d 2 -> 4" in text


def test_explain_shows_the_kernels_that_run(device, launches, monkeypatch):
    kernels, launch = [], voxfuse.ops.loader.LoadedProgram.__call__
    record = lambda self, *tensors: kernels.append(str(self.plan)) or launch(self, *tensors)  # noqa: E731
    monkeypatch.setattr(voxfuse.ops.loader.LoadedProgram, "__call__", record)
    model, x = through_inductor(UNet().to(device)), volume(device, 2, 1, 4, 8, 8)
    lines = str(voxfuse.explain(model, x)).splitlines()
    model(x).square().sum().backward()
    assert sorted(kernels) == sorted(line.removeprefix("  kernel: ") for line in lines if line.startswith("  kernel"))


def test_progress_names_the_phase_that_is_running(monkeypatch):
    messages = []
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0.001)
    monkeypatch.setattr(logging.getLogger("voxfuse"), "warning", lambda _, phase, seconds: messages.append(phase))

    def reported():
        messages.clear()
        while len(messages) < 2:
            time.sleep(0.001)
        return messages[-1]

    with progress.phase("outer"):
        with progress.phase("inner"):
            assert reported() == "inner"
        assert reported() == "outer"
