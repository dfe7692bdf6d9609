"""What users stored with the released version still opens, and what they read from it is still there."""

import json
import lzma
from dataclasses import fields
from pathlib import Path

import torch
from support import assert_matches_float64
from torch import nn
from typer.testing import CliRunner

import voxfuse
from voxfuse.cli import app
from voxfuse.testing.timing import Cost

RELEASED = Path(__file__).with_name("released")


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_a_pickled_model_runs_on_our_kernels(device, full_float32, launches):
    pickled = torch.load(RELEASED / "drop_ins.pt", weights_only=False).to(device)
    assert [type(layer) for layer in pickled] == [voxfuse.nn.Conv3d, nn.ReLU, voxfuse.nn.ConvTranspose3d]
    stock = nn.Sequential(nn.Conv3d(2, 3, 3, padding=1), nn.ReLU(), nn.ConvTranspose3d(3, 2, 2, stride=2)).to(device)
    stock.load_state_dict(pickled.state_dict())
    input = torch.randn(2, 2, 3, 4, 5, device=device)
    assert_matches_float64(stock, [input], backward=False, compiler=lambda _: pickled)
    assert len(launches) == 2


def test_bench_writes_the_released_keys(tmp_path):
    run("bench", RELEASED / "model.py", "--json", tmp_path / "bench.json")
    now, then = (json.loads((folder / "bench.json").read_text()) for folder in (tmp_path, RELEASED))
    assert now.keys() >= then.keys()
    (ours,), (released,) = now["results"], then["results"]
    assert ours.keys() >= released.keys()
    assert ours["accuracy"].keys() >= released["accuracy"].keys()
    # Only a run on a GPU has entries under "costs". These are their keys.
    assert {field.name for field in fields(Cost)} >= {"milliseconds", "peak_bytes", "first_call_seconds"}


def test_check_runs_a_released_export(tmp_path):
    path = tmp_path / "model_new.py"
    path.write_bytes(lzma.decompress((RELEASED / "model_new.py.xz").read_bytes()))
    output = run("check", RELEASED / "model.py", path)
    assert "ok     values" in output
    assert "ok     gradients" in output
