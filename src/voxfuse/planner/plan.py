"""A plan is the kernel that runs a problem and the schedule that it runs on. A config is the part worth storing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from voxfuse.ir.problem import Problem, Schedule, WgradProblem
from voxfuse.planner.arch import Gpu
from voxfuse.planner.conv import search as conv_search
from voxfuse.planner.conv.kernel import ConvKernel
from voxfuse.planner.cost import floor_seconds
from voxfuse.planner.wgrad import search as wgrad_search
from voxfuse.planner.wgrad.kernel import WgradKernel

Kernel = TypeVar("Kernel", ConvKernel, WgradKernel)
_CHOICES: dict[str, Any] = {"conv": conv_search.Choices, "wgrad": wgrad_search.Choices}


@dataclass(frozen=True)
class Config:
    """The choices that a search made. They hold for any batch and volume, and the rest of a plan follows from them.

    `efficiency` is the floor's time over the plan's, on the problem that the plan was made for. It shows whether the
    same choices suit another size as well, and it takes no part in comparisons.
    """

    choices: conv_search.Choices | wgrad_search.Choices
    efficiency: float = field(compare=False)

    def as_text(self) -> str:
        """Returns a text such as "conv:0,0,0,1,4,32,0,2,1,2,1,0,0@0.71234", which `read_config` reads back."""
        kind = "conv" if isinstance(self.choices, conv_search.Choices) else "wgrad"
        return f"{kind}:{','.join(str(int(choice)) for choice in self.choices)}@{self.efficiency}"


def read_config(text: str) -> Config | None:
    """Returns None for a text that this version did not write, so that a stale one costs a search and no more."""
    kind, _, rest = text.partition(":")
    numbers, _, efficiency = rest.partition("@")
    try:
        return Config(_CHOICES[kind](*map(int, numbers.split(","))), float(efficiency))
    except (KeyError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Plan(Generic[Kernel]):
    """The kernel is fixed when it is compiled. The schedule is passed at launch, and holds the estimated time."""

    kernel: Kernel
    schedule: Schedule
    config: Config


def _plan(problem: Problem, gpu: Gpu, kernel: Any, schedule: Schedule) -> Plan[Any]:
    search = wgrad_search if isinstance(problem, WgradProblem) else conv_search
    efficiency = float(f"{floor_seconds(problem, gpu) / schedule.seconds:.5g}")
    return Plan(kernel, schedule, Config(search.choices_of(kernel), efficiency))


def plan_with(problem: Problem, gpu: Gpu, config: Config) -> Plan[Any] | None:
    """Rebuilds a plan without searching. Returns None unless the choices are valid for this problem on this GPU."""
    choices = config.choices
    found: Any
    if isinstance(problem, WgradProblem):
        found = isinstance(choices, wgrad_search.Choices) and wgrad_search.rebuild(problem, gpu, choices)
    else:
        found = isinstance(choices, conv_search.Choices) and conv_search.rebuild(problem, gpu, choices)
    return _plan(problem, gpu, *found) if found else None


def search_plan(problem: Problem, gpu: Gpu) -> Plan[Any]:
    """Searches for the plan with the lowest estimate. `voxfuse.ops.plans.best_plan` caches the result."""
    if isinstance(problem, WgradProblem):
        return _plan(problem, gpu, *wgrad_search.best(problem, gpu))
    return _plan(problem, gpu, *conv_search.best(problem, gpu))


def all_plans(problem: Problem, gpu: Gpu) -> Iterator[Plan[Any]]:
    """Yields every plan that should fit in registers and shared memory, of which a search tries only some."""
    search: Any = wgrad_search if isinstance(problem, WgradProblem) else conv_search
    return (_plan(problem, gpu, *candidate) for candidate in search.candidates(problem, gpu))
