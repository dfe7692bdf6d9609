"""A timer says how long a problem takes on our best kernel and in PyTorch. This one estimates; tuning.py measures."""

from typing import Any

from voxfuse.ir.problem import Problem
from voxfuse.ops.plans import best_plan
from voxfuse.planner import cudnn_model
from voxfuse.planner.arch import Gpu
from voxfuse.planner.cost import floor_seconds
from voxfuse.planner.plan import Plan

# One estimate must beat another by this factor, since either may be off by about as much.
MARGIN = 1.1


class CostModel:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def best_plan(self, problem: Problem) -> Plan[Any]:
        """Returns the plan to run. Its schedule holds its time."""
        return best_plan(problem, self.gpu)

    def floor_seconds(self, problem: Problem) -> float:
        """Returns a time that no plan is below, without planning."""
        return floor_seconds(problem, self.gpu)

    def convolution_seconds(self, problem: Problem) -> float:
        """Returns PyTorch's time for the convolution alone."""
        return cudnn_model.convolution_seconds(problem, self.gpu)

    def pytorch_seconds(self, problem: Problem) -> float:
        """Returns PyTorch's time for the convolution and its epilogue. The problem must have no prologue."""
        return self.convolution_seconds(problem) + cudnn_model.epilogue_seconds(problem, self.gpu)

    def is_measured(self, problem: Problem) -> bool:
        return False

    def fallback_reason(self, problem: Problem, seconds: float) -> str | None:
        """Returns why the problem should fall back to PyTorch, or None if our kernel is the faster.

        `seconds` is our time, less that of any pass in which PyTorch would write out the input or convert the weight.
        """
        theirs, is_measured = self.pytorch_seconds(problem), self.is_measured(problem)
        if seconds * (1 if is_measured else MARGIN) < theirs:
            return None
        source = "measured" if is_measured else "estimates"
        return f"no clear gain on cuDNN ({source}: ours {seconds * 1e3:.3g} ms, PyTorch {theirs * 1e3:.3g} ms)"
