"""The filters of layers that are left to cuDNN."""

import re

import pytest
import torch

from voxfuse import ops
from voxfuse.ops import conversion
from voxfuse.runtime.nvrtc import compile_with_report

CHANNELS_LAST = torch.channels_last_3d


@pytest.fixture
def kernel_runs(monkeypatch):
    runs, launcher = [], conversion._launcher
    monkeypatch.setattr(conversion, "_launcher", lambda *arguments: runs.append(arguments) or launcher(*arguments))
    return runs


def assert_converts(weight, dtype, channels_last):
    result = ops.convert_weight(weight, dtype, channels_last)
    assert result.is_contiguous(memory_format=CHANNELS_LAST if channels_last else torch.contiguous_format)
    torch.testing.assert_close(result, weight.double().to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.float16), (torch.float16, torch.float32), (torch.bfloat16,) * 2, (torch.float32,) * 2],
    ids=str,
)
def test_the_kernel_gives_pytorchs_bits(device, kernel_runs, source, target, channels_last):
    for shape in (5, 24, 3, 3, 3), (3, 8, 1, 7, 7), (1, 16, 3, 1, 1):
        weight = torch.randn(shape, device=device).to(source)
        weight.view(-1)[:3] = torch.tensor([torch.nan, -torch.inf, 1e6])
        assert_converts(weight if channels_last else weight.to(memory_format=CHANNELS_LAST), target, channels_last)
    assert len(kernel_runs) == 3


def test_slices_of_a_filter(device, kernel_runs):
    weight = torch.randn(4, 16, 3, 3, 3, device=device)
    for part in weight[:, :, 1:], weight[:, :, 2:], weight[1::2, 8:]:
        assert_converts(part, torch.float16, True)
    assert len(kernel_runs) == 3


def test_other_filters_are_copied(device, kernel_runs):
    weight = torch.randn(4, 16, 3, 3, 3, device=device)
    for other in weight[:, :12], weight[..., 1:], weight.transpose(2, 4), weight.double(), weight[:0]:
        assert_converts(other, torch.float16, True)
    assert_converts(weight, torch.float16, False)
    misaligned = torch.randn(1 + weight.numel(), device=device)[1:].view(4, 3, 3, 3, 16).movedim(-1, 1)
    assert_converts(misaligned, torch.float16, False)
    assert not kernel_runs


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_120"])
def test_it_compiles(architecture):
    _, report = compile_with_report(conversion.conversion_source(torch.float16, torch.float32, True), architecture)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
