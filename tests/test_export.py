"""Exported files give their model's results."""

import copy
from random import Random

import pytest
import torch
from chains import random_chain
from exports import ModelInMemory, exported, write_model
from support import SCALED, assert_matches_float64, problems_sampled_on_emulator, relative_error, seeds
from torch import nn

from voxfuse.bench.chains import CHAINS
from voxfuse.bench.problems import PROBLEMS, Apply
from voxfuse.testing.accuracy import randomise, varied
from voxfuse.testing.check import Check
from voxfuse.testing.model_file import ModelFile

# Each export takes a build, which on a GPU is one by nvcc. So all the chains run only if the tests are scaled.
SAMPLED_CHAINS = list(CHAINS) if SCALED else ["plain_norm_pool", "signal_transposed"]
NORM_THEN_MEAN = (
    "self.conv, self.norm = nn.Conv3d(3, 8, 3), nn.GroupNorm(2, 8)",
    "return self.norm(self.conv(x)).mean(dim=(1, 2, 3, 4))",
    "torch.rand(2, 3, 5, 8, 9)",
)
WITH_STATE = (
    "self.conv, self.norm, self.drop = nn.Conv3d(2, 4, 1), nn.BatchNorm3d(4), nn.Dropout(0.5)",
    "return self.drop(self.norm(self.conv(x)))",
    "torch.rand(2, 2, 3, 4, 5)",
)


def assert_export_matches(model, inputs, device, folder, *, batches=(), hopper=True, backward=False):
    new = exported(ModelInMemory(folder, model, inputs), device, hopper=hopper)

    def as_exported(inner):
        twin = new.model("ModelNew")
        twin.inner = inner
        return twin

    for batch in (len(inputs[0]), *batches):
        resized = varied([torch.cat([x] * batch)[:batch].to(device) for x in inputs])
        new.routines.clear()
        assert_matches_float64(model.to(device), resized, backward=backward, tolerance=3e-5, compiler=as_exported)
        assert new.routines
    assert "aten.convolution" not in new.source


@problems_sampled_on_emulator()
def test_problems(device, full_float32, tmp_path, name):
    problem = PROBLEMS[name]
    hopper = device.type == "cuda" or problem.shape[1] > 8  # mma.sync is slow to emulate
    model = randomise(problem.model(revealing=True))
    assert_export_matches(model, problem.inputs(small=True), device, tmp_path, batches=[1], hopper=hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_problems_as_built_for_other_gpus(full_float32, tmp_path, name):
    model, inputs = randomise(PROBLEMS[name].model(revealing=True)), PROBLEMS[name].inputs(small=True)
    assert_export_matches(model, inputs, torch.device("cuda", 0), tmp_path, batches=[1], hopper=False)


@pytest.mark.parametrize("name", SAMPLED_CHAINS)
def test_1d_and_2d_chains(device, full_float32, tmp_path, name):
    model, inputs = randomise(CHAINS[name].model()), CHAINS[name].inputs(small=True)
    assert_export_matches(model, inputs, device, tmp_path, batches=[3])


def test_a_classifier_of_images(device, full_float32, tmp_path):
    separable = nn.Conv2d(4, 4, 3, groups=4, bias=False), nn.Conv2d(4, 8, 1)
    tail = nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Linear(48, 5)
    model = randomise(nn.Sequential(*separable, *tail))
    assert_export_matches(model, [torch.rand(2, 4, 9, 11)], device, tmp_path, batches=[3], backward=True)


@pytest.mark.parametrize(
    "layers",
    [[nn.Conv2d(3, 4, 3)], [Apply(lambda x: x[None]), nn.Conv3d(1, 4, 2)]],
    ids=["channels", "depth"],
)
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_first_axis_that_is_not_a_batch(device, full_float32, tmp_path, layers):
    assert_export_matches(nn.Sequential(*copy.deepcopy(layers)), [torch.rand(3, 6, 7)], device, tmp_path)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_pytorch_runs_a_lifted_convolution_that_our_kernels_cannot_take(device, tmp_path):
    members = "self.exact, self.conv = nn.Conv1d(2, 4, 3, 2).double(), nn.Conv1d(4, 4, 1)"
    forward = "return self.conv(F.avg_pool1d(self.exact(x.double()).relu(), 2).float())"
    file = ModelFile(write_model(tmp_path / "model.py", members, forward, "torch.rand(2, 2, 30)"))
    new, model, x = exported(file, device), file.model(), torch.randn(3, 2, 30)
    twin = new.model("ModelNew").to(device)
    twin.load_state_dict(model.state_dict())
    exact = model.conv.double()(nn.functional.avg_pool1d(model.exact(x.double()).relu(), 2))
    assert relative_error(twin(x.to(device)), exact) < 1e-5
    assert new.source.count("aten.convolution") == new.source.count("stays with PyTorch") == 1
    assert new.routines


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precisions(device, tmp_path, precision, dtype):
    members = "self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)"
    forward = "return F.max_pool2d(self.norm(self.conv(x)).tanh(), 2)"
    file = ModelFile(write_model(tmp_path / "model.py", members, forward, "torch.rand(2, 3, 10, 12)"))
    new = exported(file, device, precision)
    findings = list(Check(file, new, device).findings())
    assert [finding.passed for finding in findings] == [True] * 5, findings
    assert findings[1].detail == f"[2, 8, 4, 5] {dtype}"
    assert new.routines
    with pytest.raises(ValueError, match=rf"built for x .* {dtype} .* but got .* torch\.float32"):
        new.model("ModelNew").to(device)(file.inputs()[0].to(device))


@seeds(on_emulator=4, on_gpu=6)
def test_random_chains(device, seed, full_float32, tmp_path):
    model, input = random_chain(Random(6000 + seed))
    print(model)
    assert_export_matches(randomise(model), [input], device, tmp_path, backward=True)


def test_several_layers_inputs_and_results(device, full_float32, tmp_path):
    path = write_model(
        tmp_path / "model.py",
        "self.down, self.up = nn.Conv3d(2, 4, 3, 2, 1), nn.ConvTranspose3d(4, 2, 2, 2)\n"
        "self.head, self.offset = nn.Conv3d(4, 3, 1), torch.arange(3.0).view(3, 1, 1, 1)",
        "low = F.gelu(self.down(x))\n"
        "joined = torch.cat([self.up(low), skip * scale], 1)\n"
        "return {'logits': self.head(joined) + self.offset, 'rest': [low.flatten(1).sort().values, None]}",
        "torch.rand(2, 2, 4, 6, 8), torch.rand(2, 2, 4, 6, 8), 0.5",
        "x, skip, scale",
    )
    file = ModelFile(path)
    new, model = exported(file, device), file.model().double()
    twin = new.model("ModelNew").to(device)
    twin.load_state_dict(model.state_dict())
    x, skip = torch.rand(2, 5, 2, 4, 6, 8)
    ours, exact = twin(x.to(device), skip.to(device), 0.5), model(x.double(), skip.double(), 0.5)
    assert len(new.routines) >= 3
    assert ours["rest"][1] is None
    assert relative_error(ours["logits"], exact["logits"]) < 1e-5
    assert relative_error(ours["rest"][0], exact["rest"][0]) < 1e-5
    with pytest.raises(ValueError, match=r"built for scale = 0\.5, but got 2"):
        twin(x.to(device), skip.to(device), 2)


def test_a_prologue(device, full_float32, tmp_path):
    path = write_model(
        tmp_path / "model.py",
        "self.first, self.norm = nn.Conv3d(2, 8, 1), nn.GroupNorm(2, 8)\nself.last = nn.Conv3d(12, 3, 3)",
        "joined = torch.cat([F.relu(self.norm(self.first(x))), skip], 1)\n"
        "return self.last(F.pad(joined, (1, 1, 1, 1, 2, 0)))",
        "torch.rand(2, 2, 4, 6, 8), torch.rand(2, 4, 4, 6, 8)",
        "x, skip",
    )
    file = ModelFile(path)
    new = exported(file, device)
    assert [finding for finding in Check(file, new, device).findings() if not finding.passed] == []
    assert "reads through: group_norm, relu, cat, constant_pad_nd" in new.source
    assert new.routines


def test_modes_statistics_and_dropout(device, full_float32, tmp_path):
    file = ModelFile(write_model(tmp_path / "model.py", *WITH_STATE))
    new, model = exported(file, device), randomise(file.model()).double()
    twin, x = new.model("ModelNew").to(device), torch.randn(3, 2, 3, 4, 5)
    twin.load_state_dict(model.state_dict())

    ours, whole = twin(x.to(device)), model(x.double())
    kept = (ours != 0).cpu()
    assert 0.3 < kept.float().mean() < 0.7
    assert relative_error(ours, 2 * whole * kept) < 1e-5
    # Backward must draw the same mask, and leave the statistics alone.
    ours.square().sum().backward()
    (2 * whole * kept).square().sum().backward()
    assert relative_error(twin.norm.weight.grad, model.norm.weight.grad) < 1e-5
    for mine, exact in zip(twin.buffers(), model.buffers(), strict=True):
        assert relative_error(mine, exact.double()) < 1e-5

    assert relative_error(twin.eval()(x.to(device)), model.eval()(x.double())) < 1e-5
    assert new.routines


def test_check_passes_and_other_inputs_are_refused(device, tmp_path):
    file = ModelFile(write_model(tmp_path / "model.py", *NORM_THEN_MEAN))
    new = exported(file, device)
    findings = list(Check(file, new, device).findings())
    assert [finding for finding in findings if not finding.passed] == []
    assert len(findings) == 5
    assert new.routines

    twin, x = new.model("ModelNew").to(device), torch.rand(2, 3, 5, 8, 9, device=device)
    torch.testing.assert_close(copy.deepcopy(twin)(x.to(memory_format=torch.channels_last_3d)), twin(x))
    for wrong in (x[:, :, 1:], x[:, :2], x.double(), x[:0], x[0]):
        with pytest.raises(ValueError, match="ModelNew was built for"):
            twin(wrong)
