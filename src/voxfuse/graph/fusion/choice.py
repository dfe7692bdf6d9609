"""Chooses between the ways of feeding a kernel, and PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.fx import Node

from voxfuse.graph.fusion.prologue import PrologueCandidate
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.planner.arch import Gpu
from voxfuse.planner.cost import floor_seconds
from voxfuse.planner.cudnn_model import fallback_reason

Problem = TypeVar("Problem", RegionProblem, WgradProblem)


def cheapest_candidate(
    prologue_candidates: Iterable[PrologueCandidate],
    plain: PrologueCandidate,
    problem_of: Callable[[PrologueCandidate], Problem],
    plan: Callable[[Problem, Gpu], Any],
    reader: Node,
    gpu: Gpu,
    forced: bool,
) -> PrologueCandidate | str:
    """Or the reason to leave the work to PyTorch. Planning is slow, so what loses even at its floor is not planned."""
    choices = [
        (candidate, problem_of(candidate), candidate.saved_seconds(reader, gpu)) for candidate in prologue_candidates
    ]

    def refusal(seconds: float) -> str | None:
        return None if forced else fallback_reason(problem_of(plain), seconds, gpu)

    if reason := refusal(min(floor_seconds(problem, gpu) - saved for _, problem, saved in choices)):
        return reason
    best, lowest = plain, float("inf")
    for candidate, problem, saved in choices:
        if (
            floor_seconds(problem, gpu) - saved < lowest
            and (seconds := plan(problem, gpu).schedule.seconds - saved) < lowest
        ):
            best, lowest = candidate, seconds
    return refusal(lowest) or best
