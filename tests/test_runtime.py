"""The cache, the compilers, and how kernels are launched."""

import os
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from support import relative_error, run_python, start_python
from torch import nn

import voxfuse
from voxfuse.runtime.cache import cached_file

ONE_CALL = """
import torch, voxfuse
device = "cuda" if torch.cuda.is_available() else "cpu"
x, w = torch.randn(1, 2, 3, 4, 5, device=device), torch.randn(4, 2, 1, 1, 1, device=device)
with voxfuse.strict(), voxfuse.emulate():
    ours = voxfuse.functional.conv3d(x, w)
    torch.testing.assert_close(ours.double(), torch.conv3d(x.double(), w.double()), rtol=0, atol=0.02)
"""
FILL_CACHE = """
import os, runpy, sys, time
cached_file = runpy.run_path(sys.argv[1])["cached_file"]
if sys.argv[2] == "killed":
    os.replace = lambda *_: os.kill(os.getpid(), 9)
for n in range(20):
    content = bytes([n]) * 100_000
    assert cached_file((str(n),), ".bin", lambda: time.sleep(0.01) or content).read_bytes().startswith(content)
"""


def exact(layer, x):
    return torch.conv3d(x.double(), layer.weight.double(), layer.bias.double(), padding=layer.padding).detach()


def test_processes_share_a_cold_cache_though_one_is_killed(tmp_path):
    def fill(fate):
        return start_python("-c", FILL_CACHE, voxfuse.runtime.cache.__file__, fate, VOXFUSE_CACHE_DIR=str(tmp_path))

    assert fill("killed").wait() == -9
    assert [process.communicate()[1] for process in [fill("lives") for _ in range(8)]] == [""] * 8
    assert len(list(tmp_path.glob("*.bin"))) == 20


def test_a_restart_compiles_only_what_was_cut_short(tmp_path):
    def entries():
        result = run_python("-c", ONE_CALL, VOXFUSE_CACHE_DIR=str(tmp_path))
        assert result.returncode == 0, result.stderr
        return {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    before = entries()
    damaged = max(before, key=before.get)
    os.truncate(damaged, 100)
    assert {path for path, _ in entries().items() ^ before.items()} == {damaged}
    assert damaged.stat().st_size > 100


def test_an_unwritable_cache_warns_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VOXFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="VOXFUSE_CACHE_DIR") as caught:
        entries = [cached_file((key,), ".bin", lambda: b"code") for key in "ab"]
    assert len(caught) == 1
    assert all(entry.read_bytes().startswith(b"code") for entry in entries)


def test_importing_starts_neither_cuda_nor_a_compiler():
    loaded = (
        "import sys, torch, voxfuse; print(torch.cuda.is_initialized(), 'torch._inductor.compile_fx' in sys.modules)"
    )
    assert run_python("-c", loaded).stdout == "False False\n"


def test_missing_compilers_are_named():
    on_emulator = run_python("-c", ONE_CALL, CXX="absent-compiler", CUDA_VISIBLE_DEVICES="")
    assert "Install g++" in on_emulator.stderr
    program = (
        "import sys; from voxfuse.runtime import nvrtc; sys.modules['cuda.bindings'] = None; nvrtc.cubin_of('', '')"
    )
    assert "pip install cuda-bindings nvidia-cuda-nvrtc" in run_python("-c", program).stderr


def test_fifty_sizes_share_a_handful_of_kernels(device, launches):
    random, layer = Random(0), voxfuse.nn.Conv3d(8, 8, 3, padding=1).to(device)
    for _ in range(50):
        x = torch.randn(random.randint(1, 3), 8, random.randint(1, 4), *random.sample(range(2, 24), 2), device=device)
        assert relative_error(layer(x), exact(layer, x)) < 1e-3
    assert len(launches) == 50
    assert len({program.source for program in launches}) <= 8


def test_runs_give_the_same_bits(device, launches):
    """The emulator runs warps in a new order each time."""
    model = voxfuse.optimize(nn.Sequential(nn.Conv3d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()).to(device))
    x = torch.randn(2, 4, 6, 12, 20, device=device, requires_grad=True)
    runs = [[y := model(x), *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])] for _ in range(2)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert len(launches) >= 6


def test_two_threads(device, launches):
    layer, inputs = voxfuse.nn.Conv3d(4, 8, 3).to(device), torch.randn(6, 1, 4, 5, 6, 9, device=device)

    def run(x):
        with voxfuse.strict(), voxfuse.emulate(), torch.no_grad():
            return layer(x)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, inputs))
    assert relative_error(torch.cat(results), exact(layer, inputs[:, 0])) < 1e-3
    assert len(launches) == 6


@pytest.mark.gpu
def test_a_side_stream_and_a_cuda_graph(launches):
    layer, x = voxfuse.nn.Conv3d(8, 8, 3).cuda(), torch.randn(2, 8, 9, 9, 9, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with voxfuse.strict(), torch.no_grad():
        layer(x)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2 * 10**9)
            result = layer(x.normal_())
            assert not stream.query(), "the call synchronised"
        stream.synchronize()
        assert relative_error(result, exact(layer, x)) < 1e-3
        with torch.cuda.graph(graph):
            result = layer(x)
    x.normal_()
    graph.replay()
    assert relative_error(result, exact(layer, x)) < 1e-3
    assert len(launches) == 3


@pytest.mark.gpu
def test_our_kernel_is_the_first_call_of_the_backward_thread(tmp_path):
    program = ONE_CALL + "    y = voxfuse.functional.conv3d(x.requires_grad_(), w)\ny.backward(y.detach())\n"
    program += "print(x.grad.ne(0).all().item())"
    for _ in ("cold", "warm"):
        assert run_python("-c", program, VOXFUSE_CACHE_DIR=str(tmp_path)).stdout == "True\n"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_device(launches):
    layer, x = voxfuse.nn.Conv3d(8, 8, 3).to("cuda:1"), torch.randn(2, 8, 9, 9, 9, device="cuda:1")
    with voxfuse.strict():
        assert relative_error(layer(x), exact(layer, x)) < 1e-3
    assert launches
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory_works(launches):
    layer, x = voxfuse.nn.Conv3d(8, 8, 3).cuda(), torch.randn(1, 8, 9, 9, 9, device="cuda")
    with voxfuse.strict():
        with pytest.raises(torch.OutOfMemoryError):
            layer(x.expand(10**8, -1, -1, -1, -1))
        assert relative_error(layer(x), exact(layer, x)) < 1e-3
    assert len(launches) == 1
