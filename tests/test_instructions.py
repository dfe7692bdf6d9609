"""The emulator's twins against the instructions that they stand for."""

from array import array
from math import inf, nan
from pathlib import Path

import pytest
import torch

from voxfuse.config import gpu_of
from voxfuse.runtime import cuda, emulator
from voxfuse.runtime.launch import Launch
from voxfuse.runtime.nvrtc import cubin_of

SOURCE = '#include "common/ptx.cuh"\n' + Path(__file__).with_name("instructions.cuh").read_text(encoding="utf-8")
LAUNCHES = [Launch("run_instructions", 1, 128, 8192)]
SPECIALS = [0.0, -0.0, inf, -inf, nan, 1e-40, -1e-40, 1e-7, 65519.0, 65520.0, 3e38, -140.0, 1 + 2**-11, 1 + 3 * 2**-11]
RESULTS = 17 + 2 + (2 + 4 + 8) + 3 * 8 + 3 * (24 + 16)


def results_on(device):
    torch.manual_seed(0)
    specials = torch.cat([torch.tensor(SPECIALS).repeat_interleave(2), 5 * torch.randn(256 - 2 * len(SPECIALS))])
    specials[1::4] = 1.5
    dtypes = torch.float32, torch.float16, torch.bfloat16
    operands = torch.cat([torch.randn(4096 // dtype.itemsize).to(dtype).view(torch.uint8) for dtype in dtypes])
    tensors = [tensor.to(device) for tensor in (specials, operands, torch.full((RESULTS, 128), 12345.0))]
    launcher = emulator.load(SOURCE, LAUNCHES) if device == "cpu" else cuda.load(SOURCE, LAUNCHES, "sm_90a", 0)
    launcher(array("q", [tensor.data_ptr() for tensor in tensors]), tensors)
    return tensors[-1].cpu()


def test_the_probe_builds_and_fills_its_results():
    assert cubin_of(SOURCE, "sm_90a")
    results = results_on("cpu")
    assert not (results == 12345).all(1).any()
    assert results[17:].isfinite().all()


@pytest.mark.gpu
def test_twins_give_what_the_instructions_give():
    if gpu_of(torch.device("cuda", 0)).main_loop != "wgmma":
        pytest.skip("needs wgmma")
    twins, real = results_on("cpu"), results_on("cuda")
    torch.testing.assert_close(twins[:11], real[:11], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(twins[11:17], real[11:17], rtol=1e-6, atol=3e-45, equal_nan=True)
    # Moved bits are whole numbers, so they must be equal.
    torch.testing.assert_close(twins[17:], real[17:], rtol=0, atol=2e-5)
