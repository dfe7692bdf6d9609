"""What `explain` and the reports of progress tell the user."""

import logging
import time

import pytest
import torch
from networks import Decoder, UNet
from programs import volume
from support import through_inductor
from torch import nn

import voxfuse
from voxfuse.backend import progress


def test_explain_takes_a_method_and_plans_for_a_named_gpu(launches):
    model, latents = Decoder(), volume("cpu", 1, 4, 4, 32, 32)
    with torch.no_grad(), voxfuse.strict():
        text = str(voxfuse.explain(model.decode, latents=latents, gpu="RTX 4090"))
    assert text.startswith("voxfuse takes 4 of 4 calls")
    assert "100% of the FLOPs: 2 fused and 2 eagerly" in text
    assert "Estimated gain" in text
    assert "rest.3: Conv3d 8 -> 3" in text
    assert "mma.sync" in text
    assert "wgmma" not in text
    assert not launches
    with pytest.raises(ValueError, match="It knows A100"):
        voxfuse.explain(model.decode, latents, gpu="Voodoo")
    with pytest.raises(TypeError, match="one of its methods"):
        voxfuse.explain(len, latents)


def test_explain_shows_the_kernels_that_run(device, launches, monkeypatch):
    kernels, launch = [], voxfuse.ops.loader.LoadedProgram.__call__
    record = lambda self, *tensors: kernels.append(str(self.plan)) or launch(self, *tensors)  # noqa: E731
    monkeypatch.setattr(voxfuse.ops.loader.LoadedProgram, "__call__", record)
    model, x = through_inductor(UNet().to(device)), volume(device, 2, 1, 4, 8, 8)
    lines = str(voxfuse.explain(model, x)).splitlines()
    model(x).square().sum().backward()
    assert sorted(kernels) == sorted(line.removeprefix("  kernel: ") for line in lines if line.startswith("  kernel"))


def test_progress_names_the_phase_that_is_running(monkeypatch):
    messages = []
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0.001)
    monkeypatch.setattr(logging.getLogger("voxfuse"), "warning", lambda _, phase, seconds: messages.append(phase))

    def reported():
        messages.clear()
        while len(messages) < 2:
            time.sleep(0.001)
        return messages[-1]

    with progress.phase("outer"):
        with progress.phase("inner"):
            assert reported() == "inner"
        assert reported() == "outer"


@pytest.mark.parametrize(
    ("channels", "after", "reason"),
    [
        (192, nn.GroupNorm(32, 192), "group_norm: it would slow the kernel by more than a pass of its own costs"),
        (512, nn.Softmax(1), "softmax: no tiling has the registers for it"),
    ],
)
@torch.no_grad()
def test_a_slow_stage_is_told_from_one_that_does_not_fit(channels, after, reason):
    model = nn.Sequential(nn.Conv3d(192, channels, 3, padding=1), after).bfloat16()
    input = torch.empty(1, 8, 120, 208, 192, dtype=torch.bfloat16).movedim(-1, 1)
    assert f"ends before: {reason}" in str(voxfuse.explain(model, input, gpu="H100"))
