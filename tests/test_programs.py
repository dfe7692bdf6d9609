"""Real programs keep our kernels where Dynamo stops: at hooks, tensor subclasses, breaks and its own limits."""

import copy

import numpy
import pytest
import torch
from networks import UNet
from programs import assert_follows, block, volume
from pytest import importorskip
from support import assert_matches_float64, graphs_traced, relative_error
from torch import nn
from torch.nn import functional

import voxfuse
from voxfuse.testing.accuracy import randomise

# ---- Breaks and limits ----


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
def test_a_break_in_an_inner_module_is_the_only_one(device, full_float32):
    model = voxfuse.optimize(nn.Sequential(block(2, 2), Interrupted(), block(4, 4)).to(device))
    assert assert_follows(model, volume(device)) == (4, 1, 0)
    assert len(torch._dynamo.utils.counters["graph_break"]) == 1


@torch.no_grad()
def test_past_the_limit_on_recompilations_no_more_graphs_are_made(device, launches, full_float32):
    model = voxfuse.optimize(nn.Sequential(block(), block(4, 4)).to(device), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        places = [assert_follows(model, volume(device, 1, 2, 2, 3, width)) for width in (4, 5, 6, 4)]
    assert places == [(2, 0, 0), (0, 2, 0), (0, 2, 0), (2, 0, 0)]
    assert graphs_traced() == 1
    assert len(launches) == 8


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


class Masking(nn.Sequential):
    """Fills a mask one row at a time, as HunyuanVideo 1.5 does for each of its thousands of tokens."""

    def mask(self, like, rows):
        mask = like.new_zeros(rows, 4)
        for row in range(rows):
            mask[row, : row % 5] = 1
        return mask

    def forward(self, x):
        offset = sum(index % 3 for index in range(1000)) / 1000
        y = self[0](x)
        return self[1](y * self.mask(y, self.rows).mean(0).view(4, 1, 1, 1) + offset)


@torch.no_grad()
@pytest.mark.parametrize(("rows", "breaks"), [(5, 0), (3000, 1)])
def test_only_a_long_loop_over_tensors_is_left_to_python(device, launches, full_float32, rows, breaks):
    model = voxfuse.optimize(Masking(block(), block(4, 4)).to(device))
    model.rows = rows
    assert assert_follows(model, volume(device)) == (2, 0, 0)
    assert launches
    report = str(voxfuse.explain(model, volume(device)))
    assert f"Graph breaks: {breaks}." in report
    assert ("passes in mask runs in Python" in report) == bool(breaks)


@torch.no_grad()
def test_a_long_loop_is_unrolled_where_one_graph_is_demanded(device, launches, full_float32, monkeypatch):
    monkeypatch.setattr("voxfuse._compat.patches._LONGEST_UNROLLED_LOOP", 2)
    model, x = Masking(block(), block(4, 4)).to(device), volume(device)
    model.rows = 6
    exact = copy.deepcopy(model).double()(x.double())
    assert relative_error(torch.compile(model, backend="voxfuse", fullgraph=True)(x), exact) < 1e-5
    assert launches


def test_explain_covers_breaks_and_the_backward_pass():
    with voxfuse.strict():
        text = str(voxfuse.explain(Interrupted(), volume("cpu"), gpu="H100"))
    assert "Graphs: 2. Graph breaks: 1." in text
    assert "test_programs.py:" in text
    assert "last.0: input gradient of Conv3d 4 -> 4" in text
    assert "first: weight gradient of Conv3d 2 -> 4" in text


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
