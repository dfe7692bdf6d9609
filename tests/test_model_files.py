"""Model files as people write them: with names of their own, modules beside them, and calls that ask for a GPU."""

import ast
import builtins
import re
import sys

import pytest
import torch
from exports import exported, write_model
from typer.testing import CliRunner

from voxfuse.cli import app
from voxfuse.export.writer import export_text
from voxfuse.testing.check import Check
from voxfuse.testing.model_file import ModelFile

# The models share one convolution, so that the emulator builds few kernels.
CONVOLUTION, INPUTS = "nn.Conv3d(2, 4, 1)", "torch.rand(2, 2, 3, 4, 5)"


def voxfuse(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def assert_export_passes(file, device):
    new = exported(file, device)
    assert [finding for finding in Check(file, new, device).findings() if not finding.passed] == []
    assert new.routines
    return new


def assert_all_commands_work(path, output):
    assert "kernel: " in voxfuse("explain", path) or torch.cuda.is_available()
    assert "WRONG" not in voxfuse("bench", path)
    said = voxfuse("export", path, "-o", output, "--precision", "fp32")
    assert "ok     gradients" in voxfuse("check", path, output)
    return said


def test_every_name_of_ours_can_be_the_users_too(device, tmp_path):
    path = write_model(tmp_path / "model.py", f"self.conv = {CONVOLUTION}", "return self.conv(x)", INPUTS)
    tree = ast.parse(export_text(ModelFile(path), "fp32").text)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    names = (names | vars(builtins).keys()) - {"Model", "ModelNew", "get_inputs", "get_init_inputs", "nn"}
    names = sorted(name for name in names - {"True", "False", "None"} if not name.startswith("__"))
    assert {"_call", "re", "torch", "Path", "len", "_voxfuse", "_CUDA_SOURCE"} <= set(names)

    # The names arrive by `import *`, so the text of the model file does not show them.
    (tmp_path / "names.py").write_text(f"__all__ = {names}\n" + " = ".join(names) + " = 'mine'\n")
    source = path.read_text().replace("torch.rand", "th.rand").replace("super().__init__()", "nn.Module.__init__(self)")
    path.write_text(f"import torch as th\n{source}\nfrom names import *\n")
    new = assert_export_passes(ModelFile(path), device)
    assert [name for name in names if vars(new.module)[name] != "mine"] == []


def test_members_and_arguments_named_like_ours(device, tmp_path):
    path = write_model(
        tmp_path / "model.py",
        f"self.t0, self._stock_forward = {CONVOLUTION}, nn.ReLU()\n"
        "self.__t9, self.t7 = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(()))",
        "return self._stock_forward(self.t0(outputs)) * self.__t9 + self.t7 * model + _voxfuse * t8",
        f"{INPUTS}, torch.rand(2, 4, 3, 4, 5), 2, 3",
        "outputs, /, model, _voxfuse, t8",
    )
    path.write_text(path.read_text() + "\nif Model.__name__:\n    SMOKE_TEST = Model()(*get_inputs())\n")
    new = assert_export_passes(ModelFile(path), device)
    assert new.module.SMOKE_TEST.shape == (2, 4, 3, 4, 5)
    assert not re.findall(r"\b(try|except|pass|threading)\b", new.source)


def project(folder, activation):
    """The model is in a sibling, which imports from a package, and the inputs come from a module imported late."""
    (folder / "parts").mkdir(parents=True)
    (folder / "parts/__init__.py").write_text("from .functions import activate\n")
    (folder / "parts/functions.py").write_text(
        f"from torch import {activation} as chosen\n\ndef activate(x):\n    return chosen(x)\n"
    )
    (folder / "sizes.py").write_text("SHAPE = 2, 2, 3, 4, 5\n")
    blocks = write_model(folder / "blocks.py", f"self.conv = {CONVOLUTION}", "return activate(self.conv(x))", "")
    blocks.write_text("from parts import activate\n" + blocks.read_text())
    (folder / "model.py").write_text(
        "import torch\nfrom blocks import Model, get_init_inputs\n\n"
        "def get_inputs():\n    import sizes\n    return [torch.rand(sizes.SHAPE)]\n"
    )
    return folder / "model.py"


def test_siblings(tmp_path):
    first, second, search_path = project(tmp_path / "a", "relu"), project(tmp_path / "b", "tanh"), list(sys.path)
    said = assert_all_commands_work(first, tmp_path / "new.py")
    assert "imports blocks, parts, sizes from" in said
    assert "imports blocks, parts, sizes from" in (tmp_path / "new.py").read_text()

    files = ModelFile(first), ModelFile(second)
    assert [(file.model()(*file.inputs()) < 0).any() for file in files] == [False, True]
    assert "WRONG" not in voxfuse("bench", first, second)
    assert sys.path == search_path
    assert not {"blocks", "parts", "parts.functions", "sizes"} & sys.modules.keys()


def test_siblings_with_a_loaded_name_or_in_a_folder_that_the_file_adds(tmp_path):
    loaded, search_path = sys.modules["statistics"], list(sys.path)
    for name in "ab":
        (tmp_path / name / "models").mkdir(parents=True)
        (tmp_path / name / "shared.py").write_text(f"NAME = {name!r}\n")
        (tmp_path / name / "models/statistics.py").write_text(f"NAME = {name!r}\n")
        (path := tmp_path / name / "models/model.py").write_text(
            "import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), '..'))\n"
            "import shared\nimport statistics\n"
        )
        module = ModelFile(path).module
        assert (name, name) == (module.shared.NAME, module.statistics.NAME)
    assert sys.modules["statistics"] is loaded
    assert sys.path == search_path


def test_a_file_that_asks_for_a_gpu(tmp_path):
    path = write_model(
        tmp_path / "model.py",
        f"self.conv, self.offset = {CONVOLUTION}.cuda(), torch.ones(1, device='cuda:0')\nself.to(DEVICE)",
        "return self.conv(x.to(DEVICE)) * SCALE + self.offset + torch.ones(5, device=DEVICE)",
        f"{INPUTS}.cuda()",
    )
    path.write_text(path.read_text() + "\nDEVICE = torch.device('cuda')\nSCALE = torch.arange(5.0).to('cuda')\n")
    assert_all_commands_work(path, tmp_path / "new.py")


@pytest.mark.parametrize(
    "statements",
    [
        "x = torch.ones(2).to(0)",
        "x = torch.ones(2).to('cuda:0', torch.float32, non_blocking=True)",
        "x = torch.ones(2, pin_memory=True).pin_memory().cuda(non_blocking=True)",
        "x = torch.ones_like(torch.zeros(2), device=torch.device('cuda', 0))",
        "x = torch.ones(2).double().type(torch.cuda.FloatTensor)",
        "x = torch.ones(2).type('torch.cuda.FloatTensor')",
        "x = torch.cuda.FloatTensor([1, 1])",
        "x = torch.rand(2, device='cuda', generator=torch.Generator(device='cuda').manual_seed(1)).ceil()",
        "with torch.device('cuda'): x = torch.ones(2)",
        "torch.set_default_device('cuda'); x = torch.ones(2); torch.set_default_device(None)",
        "torch.cuda.set_device(0); x = torch.ones(2, device=torch.cuda.current_device()); torch.cuda.synchronize()",
        "x = torch.nn.LayerNorm(2, device='cuda').to('cuda').cuda().weight",
        "torch.save(torch.ones(2), __file__ + '.pt'); x = torch.load(__file__ + '.pt', map_location='cuda')",
    ],
)
def test_ways_to_ask_for_a_gpu(tmp_path, statements):
    (path := tmp_path / "model.py").write_text(f"import torch\n{statements}\n")
    file = ModelFile(path)
    assert file.module.x.is_cuda == torch.cuda.is_available()
    torch.testing.assert_close(file.on_cpu().module.x, torch.ones(2))
