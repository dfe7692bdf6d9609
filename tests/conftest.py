import contextlib
import gc
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from support import SCALED, use_precision

import voxfuse
from voxfuse import config
from voxfuse.config import EMULATED_GPU, CompileSettings
from voxfuse.ops.loader import LoadedProgram
from voxfuse.runtime import emulator


def pytest_configure():
    torch.set_num_threads(1)
    # Inductor's C++ only stands in for Triton here, and it builds a third sooner without vector instructions.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    torch._inductor.config.cpp.vec_isa_ok = False
    if not torch.cuda.is_available():
        # After each graph, Dynamo collects garbage, and flushes the CPU's caches to log how long its guards take.
        torch._dynamo.config.run_gc_after_compile = False
        torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of PyTorch's."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("slow") and not item.get_closest_marker("gpu") and not SCALED:
        pytest.skip("slow on a CPU: set VOXFUSE_TEST_SCALE")


def pytest_terminal_summary(terminalreporter):
    """A run without the GPU tests is green too, so it must not pass for one with them."""
    if not torch.cuda.is_available() and (gpus := installed_gpus()):
        terminalreporter.write_sep("!", "THE GPU TESTS WERE SKIPPED", red=True, bold=True)
        terminalreporter.write_line(
            f"This machine has {gpus[0]}, but PyTorch {torch.__version__} cannot use it. Install a CUDA build of "
            "PyTorch that suits the driver, check CUDA_VISIBLE_DEVICES, delete .venv, and run the tests again.",
            red=True,
        )


def installed_gpus():
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return [line.split(" (UUID")[0] for line in listing.splitlines() if line.startswith("GPU ")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the suite's many kernels out of the user's cache, unless one is named."""
    os.environ.setdefault("VOXFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(scope="session", autouse=True)
def precompiled_math_header(tmp_path_factory):
    """Parsing it takes much of each emulated kernel's build. g++ finds this copy on its include path."""
    folder = tmp_path_factory.mktemp("headers")
    (folder / "source.h").write_text("#include <math.h>\n")
    compiler, _ = emulator._compiler()
    subprocess.run([*compiler, "-std=c++17", "-fPIC", "source.h", "-o", "math.h.gch"], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPLUS_INCLUDE_PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    use_precision("tf32")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test on the emulator and on the GPU, with every convolution on our kernels."""
    on_gpu = request.param == "cuda"
    with voxfuse.strict(), contextlib.nullcontext() if on_gpu else voxfuse.emulate():
        yield torch.device("cuda", 0) if on_gpu else torch.device("cpu")


@pytest.fixture
def planner_decides(monkeypatch):
    """The emulator would otherwise take every layer."""
    monkeypatch.setattr(CompileSettings, "forces", lambda settings, _: settings.strict)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def lenient_device(request, planner_decides):
    """Runs the test as users do, without strict(), so that the planner may leave layers to PyTorch."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
        return
    with voxfuse.emulate():
        yield torch.device("cpu")


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """Plans for as few as the emulator has. A tiny layer leaves most of a real GPU idle, and gets other plans there."""
    detect, count = config._detected_gpu, EMULATED_GPU.multiprocessors
    monkeypatch.setattr(config, "_detected_gpu", lambda device: replace(detect(device), multiprocessors=count))


@pytest.fixture
def launches(monkeypatch):
    """The programs that ran."""
    programs, launch = [], LoadedProgram.__call__

    def record(self, *tensors):
        programs.append(self.program)
        launch(self, *tensors)

    monkeypatch.setattr(LoadedProgram, "__call__", record)
    return programs


@pytest.fixture
def full_float32(fresh_state):
    use_precision("ieee")
