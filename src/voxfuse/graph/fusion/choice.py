"""Chooses the fastest prologue candidate of a convolution, or the fallback to PyTorch."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf

import torch
from torch.fx import Node

from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.fallback import conversion_seconds
from voxfuse.graph.fusion.prologue import PrologueCandidate
from voxfuse.graph.match.nodes import named_arguments
from voxfuse.graph.report import Decision
from voxfuse.ir.problem import Problem
from voxfuse.ops.timers import CostModel
from voxfuse.ops.tuning import Rehearsal, Tuner, timer_for


def timer_of(settings: CompileSettings, device: torch.device) -> CostModel:
    tune = False if settings.assumed_gpu else settings.tune
    timer = timer_for(settings.gpu(device), device, tune, settings.may_launch, in_graph=True)
    return Rehearsal(timer) if settings.is_rehearsal and isinstance(timer, Tuner) else timer


def cheapest_candidate(
    decision: Decision,
    candidates: Iterable[PrologueCandidate],
    plain: PrologueCandidate,
    problem_of: Callable[[PrologueCandidate], Problem],
    reader: Node,
    timer: CostModel,
    forced: bool,
) -> tuple[PrologueCandidate | None, Decision]:
    """Returns the best candidate, or None if PyTorch is faster, and the decision with its times.

    Planning is slow, so a candidate that would lose even at the lower bound of its time is not planned.
    """
    choices = [(each, problem_of(each), each.saved_seconds(reader, timer.gpu)) for each in candidates]
    unfused = problem_of(plain)
    # Timing cuDNN can take seconds, and a forced kernel does not depend on it.
    theirs = (CostModel(timer.gpu) if forced else timer).pytorch_seconds(unfused)
    converting = conversion_seconds(plain.input, named_arguments(reader)["weight"], timer.gpu)

    def reason_to_fall_back(seconds: float) -> str | None:
        return None if forced else timer.fallback_reason(unfused, seconds - converting)

    best, lowest, best_saved = plain, inf, 0.0
    if not (reason := reason_to_fall_back(min(timer.floor_seconds(problem) - saved for _, problem, saved in choices))):
        for candidate, problem, saved in choices:
            can_win = timer.floor_seconds(problem) - saved < lowest
            if can_win and (seconds := timer.best_plan(problem).schedule.seconds - saved) < lowest:
                best, lowest, best_saved = candidate, seconds, saved
        reason = reason_to_fall_back(lowest)
    if reason:
        return None, replace(decision, fallback=reason, seconds=theirs, pytorch_seconds=theirs)
    return best, replace(
        decision,
        read_through=best.titles,
        seconds=lowest + best_saved,
        pytorch_seconds=theirs + best_saved,
        is_measured=timer.is_measured(problem_of(best)),
    )
