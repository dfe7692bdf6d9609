"""The benchmark's problems, small, with no parameter at its default."""

import pytest
from support import assert_matches_float64, problems_sampled_on_emulator

from voxfuse.bench.problems import PROBLEMS
from voxfuse.testing.accuracy import randomise, varied


def prepared(name, device):
    problem = PROBLEMS[name]
    inputs = [tensor.to(device) for tensor in varied(problem.inputs(small=True))]
    return randomise(problem.model(revealing=True)).to(device), inputs


@pytest.mark.parametrize("name", PROBLEMS)
def test_inference(device, launches, name):
    assert_matches_float64(*prepared(name, device), tolerance=1e-3, backward=False)
    assert launches


@problems_sampled_on_emulator()
def test_training(device, launches, full_float32, name):
    assert_matches_float64(*prepared(name, device))
    assert len(launches) >= 3
