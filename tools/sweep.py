"""Times many plans of each benchmark workload on the GPU, for tools/calibrate.py to fit the cost model to.

python tools/sweep.py timings.pickle
"""

import pickle
import sys
from pathlib import Path
from random import Random

import torch
from rich.progress import track

import voxfuse
from voxfuse.bench.chains import CHAINS
from voxfuse.bench.problems import PROBLEMS
from voxfuse.config import gpu_of
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER
from voxfuse.ops.loader import program_of
from voxfuse.ops.stopwatch import time_plans
from voxfuse.planner.plan import all_plans
from voxfuse.runtime.nvrtc import start_compiling

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from plans import IMAGE_PASSES, LAYER_PASSES, layer_problem, problem_decisions

BEST_PLANS, FURTHER_PLANS = 5, 7


def problems(gpu):
    found = []
    for allows_tf32 in (True, False):
        with voxfuse.strict(), torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32):
            found += [decision.problem for name in PROBLEMS | CHAINS for decision in problem_decisions(name, gpu)]
    passes = LAYER_PASSES + IMAGE_PASSES
    return found + [layer_problem(*each, order) for each in passes for order in (CHANNELS_LAST, DEFAULT_ORDER)]


def plans(problem, gpu):
    """Returns those that the model likes best, and some that it puts within twice their time."""
    ranked = sorted(all_plans(problem, gpu), key=lambda plan: plan.schedule.seconds)
    near = [plan for plan in ranked[BEST_PLANS:] if plan.schedule.seconds < 2 * ranked[0].schedule.seconds]
    return ranked[:BEST_PLANS] + Random(0).sample(near, min(len(near), FURTHER_PLANS))


def main(path):
    device = torch.device("cuda", 0)
    gpu, timings = gpu_of(device), []
    for problem in track(problems(gpu), "Timing"):
        chosen = plans(problem, gpu)
        for plan in chosen:
            start_compiling(program_of(problem, plan).source, gpu.architecture)
        times = time_plans(problem, chosen, device)
        timings.append((problem, {plan.kernel: 1e3 * seconds for plan, seconds in zip(chosen, times, strict=True)}))
    Path(path).write_bytes(pickle.dumps((gpu, timings)))


if __name__ == "__main__":
    main(*sys.argv[1:])
