"""Compiles kernel source to a cubin with NVRTC, which needs no GPU."""

from functools import cache
from typing import Any

from voxfuse.runtime.cache import cached_bytes
from voxfuse.runtime.headers import with_headers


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


def _options(architecture: str) -> list[str]:
    return [f"--gpu-architecture={architecture}", "--std=c++17", "-default-device", "--ptxas-options=--verbose"]


def compile_with_report(source: str, architecture: str) -> tuple[bytes, str]:
    """Returns the cubin, and what ptxas says of its registers, spills and wgmma."""
    nvrtc, _ = _library()
    options = [option.encode() for option in _options(architecture)]
    program = checked(nvrtc.nvrtcCreateProgram(with_headers(source).encode(), b"voxfuse.cu", 0, [], []))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode().rstrip("\0")
        if failure:
            raise RuntimeError(f"NVRTC could not compile a voxfuse kernel for {architecture}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report
    finally:
        checked(nvrtc.nvrtcDestroyProgram(program))


def cubin_of(source: str, architecture: str) -> bytes:
    """Returns the cubin from the cache on disk, and compiles it first if it is not there."""
    key = (with_headers(source), _library()[1], *_options(architecture))
    return cached_bytes(key, ".cubin", lambda: compile_with_report(source, architecture)[0])
