"""Fits the constants in planner/calibration.py to the timings of tools/sweep.py, and rewrites that file.

python tools/calibrate.py timings.pickle [more.pickle ...]
"""

import pickle
import re
import sys
from pathlib import Path

import torch
from rich.progress import track

from voxfuse.ir.problem import WgradProblem
from voxfuse.planner import calibration
from voxfuse.planner.conv.cost import region_schedule
from voxfuse.planner.conv.epilogue import Epilogue
from voxfuse.planner.wgrad.cost import wgrad_schedule

NAMES = [name for name in vars(calibration) if name.isupper()]
TRIALS = 1500
ERROR_WEIGHT, DRIFT_WEIGHT = 1.0, 0.002  # against the time lost to wrong choices


def estimator(gpu, problem, kernel):
    if isinstance(problem, WgradProblem):
        return lambda: wgrad_schedule(problem, gpu, kernel).seconds
    buffered = any(visitor.kind == "BufferedStore" for visitor in kernel.visitors)
    epilogue = Epilogue(problem, kernel.arrangement.fragment(kernel.gemm), kernel.gemm.merged_outputs, buffered)
    return lambda: region_schedule(problem, gpu, kernel, epilogue).seconds


def judge(logarithms, cases):
    """Sets the constants. Returns the mean share of time that the choices lose, and the mean error of an estimate."""
    vars(calibration).update(zip(NAMES, logarithms.exp().tolist(), strict=True))
    lost = error = 0.0
    for estimators, measured in cases:
        estimated = torch.tensor([1e3 * estimate() for estimate in estimators]).log()
        # A soft choice, so that near ties count against the model too.
        lost += (torch.softmax(-estimated / 0.02, 0) @ (measured - measured.min())).item()
        error += (estimated - measured).abs().mean().item()
    return lost / len(cases), error / len(cases)


def main(*paths):
    cases = []
    for gpu, timings in (pickle.loads(Path(path).read_bytes()) for path in paths):
        for problem, times in timings:
            cases.append(([estimator(gpu, problem, kernel) for kernel in times], torch.tensor([*times.values()]).log()))
    best = start = torch.tensor([getattr(calibration, name) for name in NAMES]).log()

    def loss(logarithms):
        lost, error = judge(logarithms, cases)
        return lost + ERROR_WEIGHT * error + DRIFT_WEIGHT * (logarithms - start).square().sum().item()

    torch.manual_seed(0)
    lowest = loss(best)
    for _ in track(range(TRIALS), "Fitting"):
        trial = best + 0.3 * torch.rand(()) * torch.randn(len(NAMES)) * (torch.rand(len(NAMES)) < 0.08)
        if (found := loss(trial)) < lowest:
            best, lowest = trial, found

    print("Choices lose {:.1%}, and estimates are off by {:.1%}.".format(*judge(best, cases)))
    file = Path(calibration.__file__)
    rounded = lambda match: f"{match[1]} = {float(f'{getattr(calibration, match[1]):.3g}')}"  # noqa: E731
    file.write_text(re.sub(r"^(\w+) = \S+", rounded, file.read_text(encoding="utf-8"), flags=re.MULTILINE), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
