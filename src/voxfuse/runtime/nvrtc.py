"""Compiles kernel source to a cubin with NVRTC, which needs no GPU."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from voxfuse.runtime.cache import cached_bytes, stored_bytes
from voxfuse.runtime.headers import with_headers

_running: dict[tuple[str, str], Future[bytes]] = {}


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """NVRTC runs without Python's lock. A forked process has none of its parent's threads, so it gets its own."""
    return ThreadPoolExecutor(os.cpu_count(), "voxfuse")


def checked(reply: tuple[Any, ...]) -> Any:
    """Unpacks what a cuda-bindings function returns: its status, then its results."""
    if reply[0]:
        raise RuntimeError(f"voxfuse: a CUDA call failed with {reply[0].name}")
    return reply[1] if len(reply) == 2 else reply[1:]


@cache
def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc, str(checked(nvrtc.nvrtcVersion()))
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "voxfuse compiles its kernels with NVRTC, and could not load it. "
            "Install a CUDA build of PyTorch, or run: pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from error


@cache
def _target(architecture: str) -> str:
    """Returns what to compile for. NVRTC may be older than the GPU, and then refuses its name."""
    wanted, known = int(architecture.strip("sm_a")), checked(_library()[0].nvrtcGetSupportedArchs())
    if wanted in known:
        return architecture
    # A cubin also runs on later GPUs of the same major version. For any other, the driver compiles PTX.
    nearest = max(capability for capability in known if capability < wanted)
    return f"sm_{nearest}" if nearest // 10 == wanted // 10 else f"compute_{nearest}"


def _options(architecture: str) -> list[str]:
    target = _target(architecture)
    return [f"--gpu-architecture={target}", "--std=c++17", "-default-device", "--ptxas-options=--verbose"]


def compile_with_report(source: str, architecture: str) -> tuple[bytes, str]:
    """Returns the code that the driver loads, and what ptxas says of its registers, spills and wgmma."""
    nvrtc, _ = _library()
    options = [option.encode() for option in _options(architecture)]
    program = checked(nvrtc.nvrtcCreateProgram(with_headers(source).encode(), b"voxfuse.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        result = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(program, result))
        return bytes(result)

    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = fetch("ProgramLog").decode().rstrip("\0")
        if failure:
            raise RuntimeError(f"NVRTC could not compile a voxfuse kernel for {architecture}:\n{report}")
        return fetch("CUBIN" if _target(architecture).startswith("sm") else "PTX"), report
    finally:
        checked(nvrtc.nvrtcDestroyProgram(program))


def version() -> str:
    return _library()[1]


def _key(source: str, architecture: str) -> tuple[str, ...]:
    return with_headers(source), version(), *_options(architecture)


def _compiled(source: str, architecture: str) -> bytes:
    return cached_bytes(_key(source, architecture), ".cubin", lambda: compile_with_report(source, architecture)[0])


def start_compiling(source: str, architecture: str) -> Future[bytes] | None:
    """Compiles into the cache on another thread. Returns None if the kernel is there already."""
    key = source, architecture
    if not (running := _running.get(key)) and stored_bytes(_key(*key), ".cubin") is None:
        running = _running[key] = _threads(os.getpid()).submit(_compiled, *key)
        running.add_done_callback(lambda _: _running.pop(key, None))
    return running


def cubin_of(source: str, architecture: str) -> bytes:
    """Returns the cubin from the cache on disk. If it is not there, this waits for its thread or compiles it."""
    running = _running.get((source, architecture))
    return running.result() if running else _compiled(source, architecture)
