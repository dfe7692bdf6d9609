"""Chooses between the ways of feeding a kernel, and PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.fx import Node

from voxfuse.graph.feed import Feed
from voxfuse.planner.cost import floor_seconds
from voxfuse.planner.gpu import Gpu
from voxfuse.planner.problems import GradientProblem, RegionProblem
from voxfuse.planner.rival import reason_to_decline

Problem = TypeVar("Problem", RegionProblem, GradientProblem)


def cheapest_feed(
    feeds: Iterable[Feed],
    plain: Feed,
    problem_of: Callable[[Feed], Problem],
    plan: Callable[[Problem, Gpu], Any],
    reader: Node,
    gpu: Gpu,
    forced: bool,
) -> Feed | str:
    """Or the reason to leave the work to PyTorch. Planning is slow, so what loses even at its floor is not planned."""
    choices = [(feed, problem_of(feed), feed.saved_seconds(reader, gpu)) for feed in feeds]

    def refusal(seconds: float) -> str | None:
        return None if forced else reason_to_decline(problem_of(plain), seconds, gpu)

    if reason := refusal(min(floor_seconds(problem, gpu) - saved for _, problem, saved in choices)):
        return reason
    best, lowest = plain, float("inf")
    for feed, problem, saved in choices:
        if (
            floor_seconds(problem, gpu) - saved < lowest
            and (seconds := plan(problem, gpu).schedule.seconds - saved) < lowest
        ):
            best, lowest = feed, seconds
    return refusal(lowest) or best
