"""Chooses between the ways in which a kernel can read its input, and leaving the work to PyTorch."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf

from torch.fx import Node

from voxfuse.graph.fusion.prologue import PrologueCandidate
from voxfuse.graph.report import Decision
from voxfuse.ir.problem import Problem
from voxfuse.ops.plans import best_plan
from voxfuse.planner.arch import Gpu
from voxfuse.planner.cost import floor_seconds
from voxfuse.planner.cudnn_model import fallback_reason, pytorch_seconds


def cheapest_candidate(
    decision: Decision,
    candidates: Iterable[PrologueCandidate],
    plain: PrologueCandidate,
    problem_of: Callable[[PrologueCandidate], Problem],
    reader: Node,
    gpu: Gpu,
    forced: bool,
) -> tuple[PrologueCandidate | None, Decision]:
    """Returns the best candidate, or None if PyTorch should be faster, and the decision with its estimates.

    Planning is slow, so a candidate that would lose even at its floor is not planned.
    """
    choices = [(each, problem_of(each), each.saved_seconds(reader, gpu)) for each in candidates]
    theirs = pytorch_seconds(problem_of(plain), gpu)

    def reason_to_fall_back(seconds: float) -> str | None:
        return None if forced else fallback_reason(problem_of(plain), seconds, gpu)

    best, lowest, best_saved = plain, inf, 0.0
    if not (reason := reason_to_fall_back(min(floor_seconds(problem, gpu) - saved for _, problem, saved in choices))):
        for candidate, problem, saved in choices:
            can_win = floor_seconds(problem, gpu) - saved < lowest
            if can_win and (seconds := best_plan(problem, gpu).schedule.seconds - saved) < lowest:
                best, lowest, best_saved = candidate, seconds, saved
        reason = reason_to_fall_back(lowest)
    if reason:
        return None, replace(decision, fallback=reason, seconds=theirs, pytorch_seconds=theirs)
    estimates = {"seconds": lowest + best_saved, "pytorch_seconds": theirs + best_saved}
    return best, replace(decision, read_through=best.titles, **estimates)  # type: ignore[arg-type]
