"""Times many plans of each benchmark workload on the GPU, for tools/calibrate.py to fit the cost model to.

python tools/sweep.py timings.pickle
"""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import torch
from rich.progress import track

import voxfuse
from voxfuse.bench.problems import PROBLEMS
from voxfuse.config import gpu_of
from voxfuse.ir.problem import WgradProblem
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER
from voxfuse.ops.loader import LoadedProgram, program_of
from voxfuse.planner.plan import all_plans
from voxfuse.runtime.nvrtc import cubin_of
from voxfuse.testing import timing

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from plans import LAYER_PASSES, layer_problem, problem_decisions

BEST_PLANS, FURTHER_PLANS = 5, 7


def problems(gpu):
    with voxfuse.strict():
        found = [decision.problem for name in PROBLEMS for decision in problem_decisions(name, gpu)]
    return found + [layer_problem(*each, order) for each in LAYER_PASSES for order in (CHANNELS_LAST, DEFAULT_ORDER)]


def plans(problem, gpu):
    """Those that the model likes best, and some that it puts within twice their time."""
    ranked = sorted(all_plans(problem, gpu), key=lambda plan: plan.schedule.seconds)
    near = [plan for plan in ranked[BEST_PLANS:] if plan.schedule.seconds < 2 * ranked[0].schedule.seconds]
    return ranked[:BEST_PLANS] + Random(0).sample(near, min(len(near), FURTHER_PLANS))


def random_tensors(problem, device):
    def random(layout):
        values = torch.randn(layout.span, dtype=getattr(torch, layout.dtype), device=device)
        return values.as_strided(layout.shape, layout.strides)

    inputs, is_wgrad = list(map(random, problem.input.tensors)), isinstance(problem, WgradProblem)
    operands, outputs = ([problem.gradient], []) if is_wgrad else (problem.operands, problem.outputs)
    weight = inputs[0].new_empty(problem.convolution.weight_shape).normal_()
    return inputs, weight, list(map(random, operands)), list(map(random, outputs))


def main(path):
    device = torch.device("cuda", 0)
    gpu, timings = gpu_of(device), []
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        for problem in track(problems(gpu), "Timing"):
            chosen = plans(problem, gpu)
            sources = [program_of(problem, plan).source for plan in chosen]
            list(compilers.map(partial(cubin_of, architecture=gpu.architecture), sources))
            tensors = random_tensors(problem, device)
            calls = {plan.kernel: partial(LoadedProgram(problem, plan, device), *tensors) for plan in chosen}
            timings.append((problem, {kernel: timing.cost_of(call).milliseconds for kernel, call in calls.items()}))
    Path(path).write_bytes(pickle.dumps((gpu, timings)))


if __name__ == "__main__":
    main(*sys.argv[1:])
