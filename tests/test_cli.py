"""The commands, as a user runs them."""

import copy
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from exports import EXAMPLES, write_model
from support import run_python
from torch import nn
from typer.testing import CliRunner

from voxfuse.bench import programs
from voxfuse.bench.measure import check, measure
from voxfuse.bench.networks import Network
from voxfuse.bench.workloads import _network_workload
from voxfuse.cli import app
from voxfuse.testing.accuracy import gradients
from voxfuse.testing.inputs import shrunk
from voxfuse.testing.model_file import ModelFile
from voxfuse.testing.timing import replayed_milliseconds

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="tests what happens with no GPU")


def voxfuse(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def edited_candidate(model, old, new):
    candidate = model.with_name("new.py")
    candidate.write_text(model.read_text().replace("class Model", "class ModelNew").replace(old, new))
    return candidate


@pytest.fixture
def model(tmp_path):
    members = "self.conv, self.norm = nn.Conv3d(3, 8, 3), nn.GroupNorm(2, 8)"
    forward = "return self.norm(self.conv(x)).mean(dim=(1, 2, 3, 4))"
    return write_model(tmp_path / "6_model.py", members, forward, "torch.rand(2, 3, 5, 8, 9)")


@pytest.mark.gpu
def test_bench_measures_first_calls_and_later_sizes(monkeypatch, tmp_path):
    cold = programs.Process("L2-6", "optimize", (programs.Call((8, 3, 10, 18, 18)), programs.Call((8, 3, 14, 22, 26))))
    monkeypatch.setitem(programs.PROGRAMS, "sizes:small", [cold, replace(cold, is_warm=True)])
    result = voxfuse("bench", "sizes:small", "--json", tmp_path / "figures.json")
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "figures.json").read_text())["programs"]
    assert [(row["how"], row["graphs"]) for row in rows] == [
        (how, graphs) for how in ("optimize", "optimize, warm") for graphs in (1, 2)
    ]
    assert all(row["wait_seconds"] > 0 and row["milliseconds"] > 0 for row in rows)


def test_bench_checks_names_and_files(model, tmp_path):
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    result = voxfuse("bench", "L2-6", "nnunet_head:weight-gradient", model, "--json", figures, "--plot", chart)
    assert result.exit_code == 0, result.output
    entries = json.loads(figures.read_text())["results"]
    assert [entry["name"] for entry in entries] == ["L2-6", "nnunet_head:weight-gradient", "6_model.py"]
    assert all(entry["passed"] and bool(entry["costs"]) == torch.cuda.is_available() for entry in entries)
    assert "max_pool3d" in entries[0]["plan"]
    assert ("nothing was timed" in result.output) != torch.cuda.is_available()
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_fails_on_a_wrong_result(model, monkeypatch):
    monkeypatch.setattr("voxfuse.bench.workloads.optimize", lambda _: lambda x: x.new_zeros(len(x)))
    result = voxfuse("bench", model)
    assert result.exit_code == 1
    assert "WRONG" in result.output


def test_bench_suggests_names():
    result = voxfuse("bench", "nnunet_32_3")
    assert result.exit_code == 2
    assert "nnunet_32_32" in result.stderr


@without_gpu
def test_explain_plans_for_an_h100():
    result = run_python("-m", "voxfuse", "explain", next(path for path in EXAMPLES if "softmax" in path.name))
    assert result.returncode == 0, result.stderr
    assert "kernel: wgmma" in result.stdout
    assert "merge pools" in result.stdout


def test_explain_plans_for_a_named_gpu(tmp_path):
    members, inputs = "self.conv = nn.Conv3d(3, 16, 3)", "torch.rand(8, 3, 16, 32, 32)"
    path = write_model(tmp_path / "model.py", members, "return self.conv(x).relu()", inputs)
    assert "kernel: mma.sync" in voxfuse("explain", path, "--gpu", "rtx4090").output
    result = voxfuse("explain", path, "--gpu", "H1000")
    assert result.exit_code == 2
    assert "no GPU named 'H1000'. It knows A100" in result.stderr


@without_gpu
def test_export_takes_a_file_from_windows(model, tmp_path):
    source = f"# Größe\n{model.read_text()}\nclass Unused:\n    pass\n\nif __name__ == '__main__':\n    main()\n"
    model.write_text(source, encoding="utf-8-sig", newline="\r\n")
    result = voxfuse("export", model, "-o", tmp_path / "new.py")
    assert result.exit_code == 0, result.output
    assert "Precision: fp32" in result.output
    assert "no GPU" in result.output
    new = ModelFile(tmp_path / "new.py")
    assert new.model("ModelNew").state_dict().keys() == ModelFile(model).model().state_dict().keys()
    assert new.inputs()[0].shape == (2, 3, 5, 8, 9)
    assert "pass" not in new.source.split()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (None, None, "No such file"),
        ("def get_inputs():", "def get_inputs(:", "SyntaxError"),
        ("class Model", "class Net", "does not define Model"),
        ("def get_inputs", "def inputs", "does not define get_inputs"),
        ("self.norm(self.conv(x))", "x", "runs no convolution"),
        ("import torch\n", "import torch, absent_package\n", "line 1: ModuleNotFoundError"),
        ("rand(2, 3,", "rand(2, 4,", "channel"),
        ("def get_inputs", "ModelNew = 1\ndef get_inputs", "already defines ModelNew"),
    ],
)
def test_a_bad_model_file_gets_one_line(model, tmp_path, old, new, cause):
    model.write_text(model.read_text().replace(old, new)) if old else model.unlink()
    output = tmp_path / "new.py"
    output.write_text("earlier")
    result = voxfuse("export", model, "-o", output)
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1
    assert cause in result.stderr
    assert output.read_text() == "earlier"


@pytest.mark.parametrize("command", ["bench", "explain"])
def test_a_model_that_cannot_run_gets_one_line(model, command):
    model.write_text(model.read_text().replace("rand(2, 3,", "rand(2, 4,"))
    result = voxfuse(command, model)
    assert result.exit_code == 2
    assert "channel" in result.stderr.splitlines()[-1]


def test_export_does_not_overwrite_its_input(model):
    before = model.read_text()
    assert "it is the model file" in voxfuse("export", model, "-o", model).stderr
    assert model.read_text() == before


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        ("", "", None),
        ("return self.norm", "return 0 * self.norm", "values"),
        ("self.norm(self.conv(x))", "F.group_norm(self.conv(x), 2)", "values"),
        ("4))", "4), keepdim=True)", "shapes"),
        ("self.conv(x)", "self.conv(x.detach())", "gradients"),
        ("return self.norm(self.conv(x))", "y = self.conv(x.clone()); x.data.zero_(); return self.norm(y)", "inputs"),
        ("self.conv", "self.layer", "parameters"),
        ("return self", "return 1 / 0 + self", "values"),
    ],
)
def test_check_judges_any_file(model, old, new, failure):
    candidate = edited_candidate(model, old, new)
    result = voxfuse("check", model, candidate)
    assert result.exit_code == (1 if failure else 0), result.output
    assert (f"FAILED {failure}" if failure else "ok     gradients") in result.output


@without_gpu
@pytest.mark.parametrize(
    ("first", "precision"), [("nn.Conv3d(1, 16, 1)", "tf32"), ("nn.Conv3d(2, 16, 1)", "fp32")], ids=["stem", "thin"]
)
def test_layers_that_are_always_float32_do_not_sway_the_guess(tmp_path, first, precision):
    members = f"self.layers = nn.Sequential({first}, nn.ReLU(), nn.Conv3d(16, 16, 1))"
    path = write_model(tmp_path / "model.py", members, "return self.layers(x)", f"torch.rand(2, {first[10]}, 2, 3, 4)")
    assert f"Precision: {precision}" in voxfuse("export", path, "-o", tmp_path / "new.py").output


@without_gpu
def test_check_emulates_our_own_export(model, tmp_path):
    model.write_text(model.read_text().replace("rand(2,", "rand(64,"))
    voxfuse("export", model, "-o", new := tmp_path / "new.py", "--precision", "tf32")
    result = voxfuse("check", model, new)
    assert result.exit_code == 0, result.output
    assert "ran on the emulator, at a batch of 2" in result.output

    new.write_text(new.read_text().replace("Multiply::apply", "Add::apply"))
    result = voxfuse("check", model, new)
    assert result.exit_code == 1
    assert "FAILED values" in result.output


@without_gpu
def test_every_command_takes_a_signal(tmp_path):
    members, inputs = "self.conv = nn.Conv1d(3, 8, 3, dilation=4)", "torch.rand(16, 3, 120)"
    path = write_model(tmp_path / "model.py", members, "return F.avg_pool1d(self.conv(x).relu(), 2)", inputs)
    assert "Conv1d 3 -> 8" in voxfuse("explain", path).output
    assert voxfuse("bench", path).exit_code == 0
    assert "Precision: fp16" in voxfuse("export", path, "-o", tmp_path / "new.py", "--precision", "fp16").output
    result = voxfuse("check", path, tmp_path / "new.py")
    assert result.exit_code == 0, result.output
    assert "[2, 8, 56] torch.float16" in result.output
    assert "ran on the emulator" in result.output


@pytest.mark.parametrize(
    ("layers", "shape", "small"),
    [
        ([nn.Conv1d(2, 4, 3, dilation=64)], (8, 2, 5000), (2, 2, 192)),
        ([nn.Conv2d(2, 4, (21, 3))], (8, 2, 100, 100), (2, 2, 32, 20)),
        ([nn.Conv2d(2, 4, 1), nn.Linear(100, 3)], (1, 2, 100, 100), (1, 2, 16, 100)),
        ([nn.Conv3d(2, 4, 3)], (8, 2, 6, 32, 32), (2, 2, 6, 12, 12)),
    ],
)
def test_inputs_shrink_as_far_as_the_model_allows(layers, shape, small):
    assert shrunk(nn.Sequential(*layers), [torch.rand(shape)])[0].shape == small


def assert_not_checked(result, reason):
    assert result.exit_code == 3, result.output
    assert "values: not checked" in result.output
    assert reason in result.output
    assert "FAILED" not in result.output
    assert [line for line in result.output.splitlines() if line.startswith("ok")] in ([], ["ok     parameters"])


@without_gpu
@pytest.mark.parametrize(("rank", "size"), [(3, "32, 32, 32"), (2, "256, 256")])
def test_check_says_when_the_emulator_would_take_too_long(tmp_path, rank, size):
    members, inputs = f"self.conv = nn.Conv{rank}d(32, 32, 3)", f"torch.rand(2, 32, {size})"
    path = write_model(tmp_path / "model.py", members, "return self.conv(x)", inputs)
    voxfuse("export", path, "-o", tmp_path / "new.py", "--precision", "tf32")
    assert_not_checked(voxfuse("check", path, tmp_path / "new.py"), "too much work")


def test_check_passes_gradients_that_overflow_float16_in_pytorch_too(tmp_path):
    members, forward = "self.conv = nn.Conv2d(2, 2, 1)", "return 8000 * self.conv(x)"
    path = write_model(tmp_path / "model.py", members, forward, "torch.rand(2, 2, 32, 32)")
    voxfuse("export", path, "-o", tmp_path / "new.py", "--precision", "fp16")
    result = voxfuse("check", path, tmp_path / "new.py")
    assert result.exit_code == 0 and "ok     gradients" in result.output, result.output


@without_gpu
def test_check_says_when_pytorch_lacks_an_operator_in_float16(tmp_path):
    members, forward = "self.conv = nn.Conv3d(2, 2, 1)", "return F.avg_pool3d(self.conv(x), 2)"
    path = write_model(tmp_path / "model.py", members, forward, "torch.rand(2, 2, 2, 4, 4)")
    voxfuse("export", path, "-o", tmp_path / "new.py", "--precision", "fp16")
    assert_not_checked(voxfuse("check", path, tmp_path / "new.py"), "needs a GPU for the model in this dtype")


@without_gpu
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("return self.norm", "assert x.is_cuda; return self.norm", "code for a GPU"),
        ("return self.norm", "return 0 * x if x.is_cuda else self.norm", "code for a GPU"),
        ("import torch\n", "import torch, triton.absent\n", "does not load here"),
        ("return self.norm", "torch.cuda.current_stream(); return self.norm", "needs a GPU"),
    ],
)
def test_check_does_not_judge_gpu_code_without_a_gpu(model, old, new, reason):
    candidate = edited_candidate(model, old, new)
    assert_not_checked(voxfuse("check", model, candidate), reason)


@pytest.mark.parametrize("command", ["train", "predict"])
def test_nnunet_says_what_to_install(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "nnunetv2", None)
    result = voxfuse("nnunet", command, "-d", 1)
    assert result.exit_code == 2
    assert result.stderr.splitlines() == [
        'voxfuse: nnU-Net is not installed. Install it with: pip install "voxfuse[nnunet]"'
    ]


def test_nnunet_gets_its_arguments_unparsed(monkeypatch):
    given, arguments = [], ["1", "-tr", "Mine", "-num_gpus", "2", "--c", "-f", "0", "1", "-step_size=1", "-h", "--help"]
    monkeypatch.setattr("voxfuse.cli.nnunet._integration", lambda: SimpleNamespace(train=given.extend))
    assert voxfuse("nnunet", "train", *arguments).exit_code == 0
    assert given == arguments


@pytest.mark.gpu
def test_bench_times_pytorch_as_a_cuda_graph():
    network = Network(lambda: torch.nn.Conv3d(8, 8, 3), (1, 8, 16, 16, 16), (1, 8, 4, 4, 4))
    workload, device = _network_workload("small", network), torch.device("cuda", 0)
    result = measure(workload, device, print)
    assert {"autotuned, CUDA graph", "torch.compile, channels-last, CUDA graph"} <= result.costs.keys()
    assert replayed_milliseconds(torch.ones((), device=device).item) is None


class Amplified(nn.Conv3d):
    def forward(self, x):
        return super().forward(x).float() * 8000


def test_bench_checks_a_network_whose_gradients_overflow_float16(device, launches):
    shape = (1, 8, 8, 8, 8)
    workload = _network_workload("amplified", Network(lambda: Amplified(8, 8, 3), shape, shape))
    model, inputs = workload.model().to(device), [torch.randn(shape, device=device)]
    with workload.autocast(device):
        assert not gradients([model.weight], [model(*inputs)])[0].isfinite().all()
    accuracy = check(workload, model, inputs, [(workload.accelerated(copy.deepcopy(model)), inputs)])
    assert launches
    assert accuracy.ours < accuracy.tolerance
