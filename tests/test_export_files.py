"""The text of an exported file, and what nvcc makes of it."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
from exports import EXAMPLES, write_model
from support import run_python, slow
from torch.utils import cpp_extension

from voxfuse.export import standalone, writer
from voxfuse.export.writer import export_text
from voxfuse.runtime.headers import INCLUDE, with_headers
from voxfuse.testing.model_file import ModelFile

HOPPER, AMPERE = ["-arch=sm_90a", "-DVF_HOPPER"], ["-arch=sm_80"]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


def cuda_of(export):
    return ast.parse(export.text).body[-2].value.value


def nvcc(source, folder, *flags):
    (folder / "cuda.cu").write_text(source)
    command = ["nvcc", "-std=c++17", "-O3", "--resource-usage", *flags, "cuda.cu", "-o", "output"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stderr


@needs_nvcc
@pytest.mark.parametrize("path", [*map(slow, EXAMPLES[:3]), *EXAMPLES[3:]], ids=lambda path: path.stem)
def test_examples(tmp_path, path):
    export = export_text(ModelFile(path), "tf32")
    tree = ast.parse(export.text, feature_version=(3, 8))
    modules = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {module.split(".")[0] for module in modules} <= {"torch", *sys.stdlib_module_names}
    assert not re.findall(r"\b(try|except|pass|threading)\b", export.text)
    assert re.findall(r"#include .*", cuda_of(export)) == ["#include <cuda_runtime.h>"]

    report = nvcc(cuda_of(export), tmp_path, "-c", "-gencode=arch=compute_90a,code=sm_90a", "-DVF_HOPPER")
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert not re.search(r"C75\d\d", report), report
    nvcc(cuda_of(export), tmp_path, "-c", *AMPERE)


@needs_nvcc
@pytest.mark.parametrize(("precision", "flags"), [("fp16", HOPPER), ("bf16", AMPERE)], ids=["fp16", "bf16"])
def test_half_precisions_compile(tmp_path, precision, flags):
    """The emulator brings its own conversions and products, so only nvcc sees whether the file has kept its own."""
    members, forward = "self.conv = nn.Conv2d(16, 16, 3)", "return self.conv(x).relu().softmax(2)"
    file = ModelFile(write_model(tmp_path / "model.py", members, forward, "torch.rand(2, 16, 32, 32)"))
    nvcc(cuda_of(export_text(file, precision)), tmp_path, "-ptx", *flags)
    assert re.search(rf"mma.*\.{precision.replace('fp', 'f')}\.", (tmp_path / "output").read_text())


@needs_nvcc
def test_leaving_out_unused_code_changes_no_instruction(tmp_path, monkeypatch):
    def with_whole_headers(source):
        return with_headers("".join(match[0] for match in INCLUDE.finditer(source)) + source)

    members, forward = "self.conv = nn.Conv3d(3, 8, 3)", "return F.max_pool3d(self.conv(x).softmax(1), 2).sum(4).tanh()"
    file = ModelFile(write_model(tmp_path / "model.py", members, forward, "torch.rand(2, 3, 6, 8, 10)"))
    sources, codes = [cuda_of(export_text(file, "fp32"))], []
    monkeypatch.setattr(writer, "with_used_headers", with_whole_headers)
    sources.append(cuda_of(export_text(file, "fp32")))
    for source in sources:
        nvcc(source, tmp_path, "-ptx", *HOPPER)
        codes.append(re.sub(r"//.*", "", (tmp_path / "output").read_text()))
    assert "wgmma" in codes[0]
    assert codes[0] == codes[1]
    assert "Erf" in sources[1]
    assert "Erf" not in sources[0]


@needs_nvcc
@pytest.mark.parametrize(
    ("capability", "target"),
    [((9, 0), "compute_90a,code=sm_90a"), ((8, 9), "compute_89,code=sm_89"), ((99, 0), "compute_80,code=compute_80")],
)
def test_the_build_that_load_inline_writes(tmp_path, monkeypatch, capability, target):
    """The build stops before ninja runs, since linking needs a CUDA build of PyTorch."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(Path(shutil.which("nvcc")).parents[1]))
    monkeypatch.setattr(cpp_extension, "_jit_compile", build := create_autospec(cpp_extension._jit_compile))
    monkeypatch.setattr(standalone, "_CUDA_SOURCE", "// kernels")
    standalone._extension.__wrapped__(torch.device("cuda", 0))
    _, sources, _, cuda_flags, *_ = build.call_args.args
    assert [Path(source).name for source in sources] == ["main.cpp", "cuda.cu"]
    assert 'm.def("run"' in Path(sources[0]).read_text()
    assert f"-gencode=arch={target}" in cuda_flags


def test_the_same_seed_gives_the_same_weights_without_voxfuse(tmp_path):
    path = write_model(
        tmp_path / "model.py", "self.c = nn.Conv3d(1, 2, 1)", "return self.c(x)", "torch.rand(1,1,2,2,2)"
    )
    (tmp_path / "model_new.py").write_text(export_text(ModelFile(path), "tf32").text)
    program = (
        "import sys, torch; sys.modules['voxfuse'] = None; import model, model_new\n"
        "torch.manual_seed(0); old = model.Model(); torch.manual_seed(0); new = model_new.ModelNew()\n"
        "torch.testing.assert_close(new.state_dict(), old.state_dict()); new(*model_new.get_inputs())"
    )
    assert run_python("-c", program, PYTHONPATH=str(tmp_path)).stderr.endswith("but its input is on cpu\n")


@pytest.mark.gpu
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_agree_with_eager(tmp_path, path):
    output = tmp_path / "model_new.py"
    assert run_python("-m", "voxfuse", "export", path, "-o", output).returncode == 0
    file = ModelFile(path)
    model, new = file.model().cuda(), ModelFile(output).model("ModelNew").cuda()
    new.load_state_dict(model.state_dict())
    inputs = [x.cuda() for x in file.inputs()]
    with torch.no_grad():
        torch.testing.assert_close(new(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
