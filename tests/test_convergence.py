"""A U-Net learns as well with voxfuse as without it."""

from importlib import import_module
from pathlib import Path

import pytest
import torch


@pytest.mark.gpu
def test_both_reach_the_same_dice(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tools")
    convergence = import_module("convergence")
    theirs, ours = convergence.compare(convergence.FULL, torch.device("cuda", 0))["runs"].values()
    # Each of the eight convolutions has a forward pass and two gradients, but the image needs no gradient.
    assert ours["calls"]["fused"] >= (8 * 3 - 1) * convergence.FULL.steps
    assert (ours["calls"]["eager"], ours["calls"]["pytorch"], sum(theirs["calls"].values())) == (0, 0, 0)
    assert ours["dice"][0] < 0.6
    assert min(ours["final_dice"], theirs["final_dice"]) > 0.9
    assert ours["final_dice"] == pytest.approx(theirs["final_dice"], abs=0.01)
