"""The library needs only PyTorch and NumPy. The packages of the command line load where they are used."""

from support import run_python

_LIBRARY_THEN_COMMAND = """
import sys

blocked = dict.fromkeys(["matplotlib", "rich", "typer"])
sys.modules.update(blocked)  # An import of any of these now fails.
import torch, voxfuse, voxfuse.integrations.comfyui

model, x = torch.nn.Sequential(torch.nn.Conv3d(2, 4, 1), torch.nn.ReLU()), torch.rand(2, 2, 3, 4, 5)
with torch.no_grad(), voxfuse.emulate(), voxfuse.watch() as seen:
    voxfuse.optimize(model, compile=False)(x)
    voxfuse.optimize(model)(x)
    voxfuse.explain(model, x)
print(seen.eager, seen.fused)

for name in blocked:
    del sys.modules[name]
import voxfuse.cli
print([name for name in blocked if name in sys.modules])
"""
_STEP_WITHOUT_A_GRAPH = """
import sys, torch, voxfuse

model = torch.nn.Sequential(torch.nn.Conv3d(2, 4, 1), torch.nn.Conv3d(4, 4, 1))
with voxfuse.emulate(), voxfuse.watch() as seen:
    voxfuse.optimize(model, compile=False)(torch.rand(2, 2, 3, 4, 5)).sum().backward()
print(seen.pytorch, [name for name in ("sympy", "torch._dynamo") if name in sys.modules])
"""


def test_optimize_needs_none_of_the_commands_packages():
    result = run_python("-c", _LIBRARY_THEN_COMMAND)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["1 1", "['typer']"]


def test_the_eager_tier_does_not_wait_for_the_compilers_imports():
    result = run_python("-c", _STEP_WITHOUT_A_GRAPH)
    assert result.stdout.strip() == "0 []", result.stderr
