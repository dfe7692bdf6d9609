"""Random whole models through `optimize` and Inductor, against eager float64."""

import copy
from contextlib import nullcontext
from itertools import combinations
from random import Random

import pytest
import torch
from random_models import random_case
from support import SCALE, through_inductor, use_precision

import voxfuse
from voxfuse.testing.accuracy import gradients, randomise, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
# Of a whole model's results, and of its gradients. With few bits, rounding often moves an extreme to its neighbour.
TOLERANCES = {"ieee": (3e-5, 1e-4), "tf32": (3e-3, 0.1), torch.float16: (5e-3, 0.1), torch.bfloat16: (3e-2, 0.25)}


def run(case, network, input, autocast):
    input = input.clone().requires_grad_(case.trains)
    with torch.set_grad_enabled(case.trains), torch.autocast(input.device.type, autocast, bool(autocast)):
        outputs = network(input)
    found = gradients([input, *network.parameters()], outputs) if case.trains else []
    # The gradient of a bias before a norm is zero but for rounding, so the parameters' are judged together.
    lumps = [found[:1], found[1:]] if found else []
    return outputs, lumps, [buffer.double() for buffer in network.buffers()]


def significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def sharing(outputs):
    return [a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in combinations(outputs, 2)]


def differences(case, network, compiled, input):
    """Returns what is certainly wrong, and the errors that a rare tie in this one input could explain."""
    plain = copy.deepcopy(network)
    exact = run(case, without_drop_ins(copy.deepcopy(plain)).double(), input.double(), None)
    torch.set_num_threads(2)  # On one thread a CPU's pointwise convolution drops channels-last, which cuDNN keeps.
    theirs = run(case, without_drop_ins(plain), input, case.autocast)
    torch.set_num_threads(1)
    with voxfuse.strict() if case.strict else nullcontext(), voxfuse.emulate():
        ours = run(case, compiled, input, case.autocast)

    wrong, imprecise = [], []
    for name, describe in (
        ("dtypes", lambda t: t.dtype),
        ("shapes", lambda t: t.shape),
        ("strides", significant_strides),
    ):
        if (found := list(map(describe, ours[0]))) != (wanted := list(map(describe, theirs[0]))):
            wrong.append(f"the {name} are {found}, not {wanted}")
    if sharing(ours[0]) != sharing(theirs[0]):
        wrong.append("other outputs share their memory")
    of_values, of_gradients = TOLERANCES[case.autocast or ("tf32" if case.allows_tf32 else "ieee")]
    parts = [(f"output {i}", of_values, [[run[0][i]] for run in (ours, theirs, exact)]) for i in range(len(ours[0]))]
    parts += [
        (f"gradient {i}", of_gradients, [run[1][i] for run in (ours, theirs, exact)]) for i in range(len(ours[1]))
    ]
    parts += [("buffers", of_values, [run[2] for run in (ours, theirs, exact)])]
    for name, tolerance, (found, pytorch, wanted) in parts:
        error, limit = relative_error(found, wanted), max(tolerance, 3 * relative_error(pytorch, wanted))
        if not all(t.isfinite().all() for t in found) and all(t.isfinite().all() for t in pytorch):
            wrong.append(f"{name} is not finite")
        elif error > limit:
            imprecise.append(f"{name} is off by {error:.1e}, and the limit is {limit:.1e}")
    return wrong, imprecise


def without_drop_ins(network):
    for layer in network.modules():
        if type(layer).__module__ == "voxfuse.nn":
            layer.__class__ = getattr(torch.nn, type(layer).__name__)
    return network


def faults(case, network, compiled, device):
    for shape in case.shapes:
        for _ in range(3):
            input = torch.randn(shape, device=device)
            input = input.movedim(1, -1).contiguous().movedim(-1, 1) if case.is_channels_last else input
            wrong, imprecise = differences(case, network, compiled, input)
            if wrong or not imprecise:
                break
        if wrong or imprecise:
            return wrong + imprecise
    return []


@pytest.mark.parametrize(
    ("device", "seed"),
    [("cpu", seed) for seed in range(4 * SCALE)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(20 * SCALE)],
)
def test_random_models(device, seed, launches, planner_decides):
    case = random_case(Random(8000 + seed))
    print(case)
    use_precision("tf32" if case.allows_tf32 else "ieee")
    network = randomise(case.network).to(device)
    rival = without_drop_ins(copy.deepcopy(network))
    found = faults(case, network, through_inductor(network), device)
    assert launches or not case.strict
    if found:
        theirs = faults(case, rival, torch.compile(rival), device)
        kinds = [{" ".join(fault.split()[:2]) for fault in each} for each in (found, theirs)]
        assert kinds[0] <= kinds[1], f"{found}, while torch.compile has {theirs}"
        pytest.xfail(f"torch.compile is as wrong: {theirs}")
