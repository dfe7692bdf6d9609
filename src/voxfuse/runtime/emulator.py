"""Builds kernel source with the host's C++ compiler and runs it on kernels/emulator/machine.cpp."""

import ctypes
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from voxfuse.runtime.cache import cached_file
from voxfuse.runtime.headers import with_headers
from voxfuse.runtime.launch import Launch, Launcher, elements_spanned

# A kernel takes longer to build than to run. It finds the C library through the machine, so it is linked with nothing.
_KERNEL_OPTIONS = ("-O0", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-nostdlib")
_seeds = itertools.count()


@cache
def _compiler() -> tuple[list[str], str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise RuntimeError(
            f"voxfuse's emulator needs a C++17 compiler, and did not find {command[0]}. Install g++, or set CXX."
        )
    return command, subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout


def _library(source: str, options: Sequence[str], mode: int) -> ctypes.CDLL:
    compiler, version = _compiler()
    command, text = [*compiler, "-std=c++17", *options, "-shared", "-fPIC", "-x", "c++", "-"], with_headers(source)

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "library.so"
            result = subprocess.run([*command, "-o", library], input=text, capture_output=True, text=True, check=False)
            if result.returncode:
                raise RuntimeError(f"{compiler[0]} could not compile a voxfuse kernel:\n{result.stderr}")
            return library.read_bytes()

    return ctypes.CDLL(str(cached_file((text, version, *command), ".so", build)), mode)


@cache
def _machine() -> ctypes.CDLL:
    # The machine's symbols are global, since each kernel's library finds its functions among them.
    machine = _library('#include "emulator/machine.cpp"\n', ["-O2"], ctypes.RTLD_GLOBAL)
    machine.emulator_launch.restype = ctypes.c_char_p
    return machine


@cache
def _kernels(source: str) -> ctypes.CDLL:
    return _library('#include "emulator/ptx_twin.h"\n' + source, _KERNEL_OPTIONS, ctypes.RTLD_LOCAL)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + elements_spanned(tensor) * tensor.element_size()


def load(source: str, launches: Sequence[Launch]) -> Launcher:
    """Builds the source unless it is cached, and returns a function that runs its launches on the emulator."""
    machine, kernels = _machine(), _kernels(source)

    def launcher(words: "array[int]", tensors: Sequence[torch.Tensor]) -> None:
        spans = array("Q", itertools.chain.from_iterable(map(_span, tensors)))
        for launch in launches:
            fault = machine.emulator_launch(
                kernels[launch.kernel],
                ctypes.c_void_p(words.buffer_info()[0]),
                launch.blocks,
                launch.threads,
                launch.shared_bytes,
                ctypes.c_void_p(spans.buffer_info()[0]),
                len(tensors),
                next(_seeds),
            )
            if fault:
                raise RuntimeError(f"voxfuse's emulator stopped {launch.kernel}: {fault.decode()}")

    return launcher
