"""Runs PyTorch's samples and error inputs for some functions. Importing them freezes backend flags, hence a script."""

import sys
from unittest import mock

import pytest
import torch

torch.backends.cudnn.allow_tf32 = False

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

import voxfuse  # noqa: E402
from voxfuse.ops.loader import LoadedProgram  # noqa: E402


def results(function, tensors, keywords):
    output = function(*tensors, **keywords)
    weighting = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 2.5
    sources = [tensor for tensor in tensors if tensor is not None]
    return output, *torch.autograd.grad(output, sources, weighting.to(output.dtype))


def check(name, device, launch):
    info = next(info for info in op_db if info.name == f"nn.functional.{name}")
    ours, samples = getattr(voxfuse.functional, name), list(info.sample_inputs(device, torch.float32, True))
    assert samples
    for sample in samples:
        tensors, before = (sample.input, *sample.args), launch.call_count
        exact = [None if tensor is None else tensor.detach().cpu().double().requires_grad_() for tensor in tensors]
        pairs = zip(results(ours, tensors, sample.kwargs), results(info.op, exact, sample.kwargs), strict=True)
        assert launch.call_count >= before + 3, sample
        for found, wanted in pairs:
            assert (found.cpu() - wanted).norm() <= 1e-5 * wanted.norm(), sample
    for error in info.error_inputs(device) if info.error_inputs_func else ():
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            ours(sample.input, *sample.args, **sample.kwargs)


with (
    mock.patch.object(LoadedProgram, "__call__", autospec=True, side_effect=LoadedProgram.__call__) as launch,
    voxfuse.strict(),
    voxfuse.emulate(),
):
    for name in sys.argv[2:]:
        check(name, sys.argv[1], launch)
