"""Checks as much of a ModelNew file as can be checked without a GPU, and says what that leaves out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from voxfuse.testing import emulated_export
from voxfuse.testing.check import TITLES, Check, Finding
from voxfuse.testing.model_file import ModelFile, UsageError

# Code with one of these brings GPU kernels, or takes another path on a GPU. A run on the CPU says nothing about it.
_GPU_CODE = re.compile(
    r"\b(is_cuda|cuda_sources|__global__|triton|tilelang|cupy|cutlass|numba\.cuda)\b|\.cu['\"]|\.type *[!=]= *['\"]cuda"
)
_GPU_ERROR = re.compile(r"cuda|nvidia|\bgpu\b", re.IGNORECASE)
# PyTorch has some operators, such as avg_pool3d, in half precision only on a GPU.
_NO_HALF_ON_CPU = re.compile(r"not implemented for '(Half|BFloat16)'")


def _has_gpu_code(source: str) -> bool:
    return bool(_GPU_CODE.search(re.sub(r"(^|\s)# .*", "", source)))


def _blames_the_missing_gpu(error: UsageError | None) -> bool:
    cause = error and error.__cause__
    return isinstance(cause, (RuntimeError, AssertionError, ValueError, TypeError)) and bool(
        _GPU_ERROR.search(str(cause))
    )


def _unchecked(titles: tuple[str, ...], reason: str) -> list[Finding]:
    """The reason is given once, beside the values."""
    return [Finding(title, None, reason * (title == "values")) for title in titles]


def _first_samples(reference: ModelFile, batched: set[int], samples: int) -> list[Any]:
    return [x[:samples].clone() if index in batched else x for index, x in enumerate(reference.inputs())]


@torch.no_grad()
def _affordable_batch(reference: ModelFile, batched: set[int]) -> int | None:
    """Returns the batch size for the emulator, or None if even the smallest is too much.

    Two samples show a kernel that mixes samples up, and more would only take longer.
    """
    for samples in (2, 1) if batched else (1,):
        model, inputs = reference.model(), _first_samples(reference, batched, samples)
        with reference.blamed(), emulated_export.WorkEstimate() as work:
            model.eval()(*inputs)
        if work.operations <= emulated_export.AFFORDABLE_OPERATIONS:
            return len(inputs[min(batched)]) if batched else samples
    return None


def _emulated(check: Check, reference: ModelFile, candidate: ModelFile) -> Iterator[Finding]:
    batched = emulated_export.batched_inputs(candidate)
    if (samples := _affordable_batch(reference, batched)) is None:
        smallest = "one sample" if batched else "the model's batch"
        yield from _unchecked(TITLES[1:], f"since there is no GPU and {smallest} is too much work for the emulator")
        return
    try:
        emulated_export.run_on_emulator(candidate)
    except RuntimeError as error:
        lines = str(error).splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        yield from _unchecked(TITLES[1:], f"since there is no GPU and the emulator cannot build the kernels: {cause}")
        return
    check.inputs, check.rounds_to_tf32 = partial(_first_samples, reference, batched, samples), True
    where = "; the kernels ran on the emulator" + f", at a batch of {samples}" * bool(batched)
    for finding in check.results():
        if _NO_HALF_ON_CPU.search(str(finding.error)):
            yield Finding(
                finding.title, None, f"since PyTorch needs a GPU for the model in this dtype: {finding.error}"
            )
        else:
            yield replace(finding, detail=finding.detail + where) if finding.title == "values" else finding


def _as_it_is(check: Check) -> Iterator[Finding]:
    for finding in check.results():
        needs_gpu = _blames_the_missing_gpu(finding.error)
        yield Finding(finding.title, None, f"since it needs a GPU: {finding.error}") if needs_gpu else finding


def findings_on_cpu(reference: ModelFile, path: Path) -> Iterator[Finding]:
    """Our own exports run on the emulator, plain PyTorch runs as it is, and other GPU code is not run."""
    source = path.read_text(encoding="utf-8", errors="replace")
    is_foreign_gpu_code = emulated_export.SIGNATURE not in source and _has_gpu_code(source)
    try:
        candidate = ModelFile(path, reference.siblings.folders)
        check = Check(reference, candidate, torch.device("cpu"))
    except UsageError as error:
        is_bad_anywhere = error.__cause__ is None or isinstance(error.__cause__, (SyntaxError, NameError))
        if is_bad_anywhere or not (is_foreign_gpu_code or _blames_the_missing_gpu(error)):
            raise
        yield from _unchecked(TITLES, f"since there is no GPU and the file does not load here: {error}")
        return
    yield (parameters := check.parameters())
    if not parameters.passed:
        return
    if emulated_export.runtime_of(candidate):
        yield from _emulated(check, reference, candidate)
    elif _has_gpu_code(candidate.all_source()):
        yield from _unchecked(TITLES[1:], "since the file has code for a GPU, and there is none")
    else:
        yield from _as_it_is(check)
