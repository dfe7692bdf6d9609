"""A plan is the kernel that runs a problem and the schedule that it runs on. A config is the part worth storing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from voxfuse.ir.orientation import orientations, turned
from voxfuse.ir.problem import Problem, RegionProblem, Schedule, WgradProblem
from voxfuse.planner.arch import Gpu
from voxfuse.planner.conv import search as conv_search
from voxfuse.planner.conv.kernel import ConvKernel
from voxfuse.planner.cost import floor_seconds
from voxfuse.planner.wgrad import search as wgrad_search
from voxfuse.planner.wgrad.kernel import WgradKernel

Kernel = TypeVar("Kernel", ConvKernel, WgradKernel)
_CHOICES: dict[str, Any] = {"conv": conv_search.Choices, "wgrad": wgrad_search.Choices}
_ORIENTATIONS = ("", ", rows as the depth", ", rows as the depth and samples as rows", ", samples as the depth")


@dataclass(frozen=True)
class Config:
    """The choices that a search made. They hold for any batch and volume, and the rest of a plan follows from them.

    `efficiency` is the floor's time over the plan's, on the problem that the plan was made for. It shows whether the
    same choices suit another size as well, and it takes no part in comparisons.
    """

    choices: conv_search.Choices | wgrad_search.Choices
    orientation: int
    efficiency: float = field(compare=False)

    def as_text(self) -> str:
        """Returns a text such as "conv:0,0,0,1,4,32,0,0,2,1,2,1,0,0,1,0@0.71234", which `read_config` reads back."""
        kind = "conv" if isinstance(self.choices, conv_search.Choices) else "wgrad"
        return f"{kind}:{','.join(str(int(choice)) for choice in (*self.choices, self.orientation))}@{self.efficiency}"


def read_config(text: str) -> Config | None:
    """Returns None for a text that this version did not write, so that a stale one costs a search and no more."""
    kind, _, rest = text.partition(":")
    numbers, _, efficiency = rest.partition("@")
    try:
        *choices, orientation = map(int, numbers.split(","))
        return Config(_CHOICES[kind](*choices), orientation, float(efficiency))
    except (KeyError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Plan(Generic[Kernel]):
    """The kernel is fixed when it is compiled. The schedule is passed at launch, and holds the estimated time."""

    kernel: Kernel
    schedule: Schedule
    config: Config

    def __str__(self) -> str:
        return f"{self.kernel}{_ORIENTATIONS[self.config.orientation]}"


def _search_for(problem: Problem) -> Any:
    return wgrad_search if isinstance(problem, WgradProblem) else conv_search


def _plan(problem: Problem, gpu: Gpu, orientation: int, kernel: Any, schedule: Schedule) -> Plan[Any]:
    efficiency = float(f"{floor_seconds(problem, gpu) / schedule.seconds:.5g}")
    return Plan(kernel, schedule, Config(_search_for(problem).choices_of(kernel), orientation, efficiency))


def plan_with(problem: Any, gpu: Gpu, config: Config) -> Plan[Any] | None:
    """Rebuilds a plan without searching. Returns None unless the choices are valid for this problem on this GPU."""
    search, orientation = _search_for(problem), config.orientation
    is_valid = isinstance(config.choices, search.Choices) and orientation in orientations(problem)
    found = is_valid and search.rebuild(turned(problem, orientation), gpu, config.choices)
    return _plan(problem, gpu, orientation, *found) if found else None


def search_plans(problem: Any, gpu: Gpu) -> list[Plan[Any]]:
    """Returns the best plan of each of the most promising GEMMs, with the lowest estimate first.

    Plans of one GEMM differ less than the cost model may be wrong by, so these are the ones that are worth timing.
    `voxfuse.ops.plans` caches the result.
    """
    # An estimate leaves out the spills of a last resort, so none may compete with a kernel of another orientation.
    for last_resort in (False, True):
        plans = [
            _plan(problem, gpu, orientation, *candidate)
            for orientation in orientations(problem)
            for candidate in _search_for(problem).shortlist(turned(problem, orientation), gpu, last_resort)
        ]
        if plans:
            return sorted(plans, key=lambda plan: plan.schedule.seconds)
    raise RuntimeError(f"voxfuse has no kernel for this epilogue of {problem.convolution}")


def all_plans(problem: Any, gpu: Gpu) -> Iterator[Plan[Any]]:
    """Yields every plan that should fit in registers and shared memory, of which a search tries only some."""
    for orientation in orientations(problem):
        for candidate in _search_for(problem).candidates(turned(problem, orientation), gpu):
            yield _plan(problem, gpu, orientation, *candidate)


def can_fuse(problem: RegionProblem, gpu: Gpu) -> bool:
    """Returns whether some kernel holds this region's epilogue without spilling registers."""
    return any(all_plans(problem, gpu))
