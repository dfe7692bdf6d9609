"""The one place that chooses a plan: the best one for a problem, or one whose kernel a layer already has."""

from collections.abc import Hashable, Iterator
from functools import cache, lru_cache
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any

from voxfuse import ir, planner
from voxfuse.ir.problem import Problem
from voxfuse.planner.arch import Gpu
from voxfuse.planner.plan import Config, Plan, plan_with, read_config, search_plans
from voxfuse.runtime.cache import cached_bytes

# A layer that is given no config compiles the best kernel for each new size, until it has this many.
_KERNELS_BEFORE_REUSE = 3
# A compiled kernel is kept over a better one if it takes at most this share more time, and these seconds more.
_ALLOWED_SHARE, _ALLOWED_SECONDS = 0.1, 5e-6
# A kernel this short takes about as long as the host needs to launch it, so a better one would gain nothing.
_TINY_SECONDS = 30e-6
# Nor is one compiled for a call that takes this share of the layer's longest. The tiles at the edges of a frame come in
# many such shapes, and compiling for each would take longer than the whole decode.
_NEGLIGIBLE_SHARE = 0.1
# A config is kept without a search if it keeps this share of the efficiency that the layer's best plans had.
_KEPT_EFFICIENCY = 0.97


@cache
def hash_of_planner() -> str:
    """Hashes the sources that decide a plan, so that no version reads the plans that another one cached."""
    files = [file for package in (ir, planner) for file in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def promising_plans(problem: Problem, gpu: Gpu) -> Iterator[Plan[Any]]:
    """Yields the result of a search, which depends on nothing but the arguments, with the lowest estimate first.

    The configs are cached on disk beside the kernels, so a later process rebuilds the plans and does not search.
    """

    def search() -> bytes:
        return " ".join(plan.config.as_text() for plan in search_plans(problem, gpu)).encode()

    for text in cached_bytes((repr(problem), repr(gpu), hash_of_planner()), ".plan", search).decode().split():
        plan = (config := read_config(text)) and plan_with(problem, gpu, config)
        assert plan, f"the planner cannot rebuild its own plan {text}"
        yield plan


@lru_cache(maxsize=4096)
def best_plan(problem: Problem, gpu: Gpu) -> Plan[Any]:
    return next(promising_plans(problem, gpu))


class LayerPlans:
    """Chooses the plans of one layer or call site, whose sizes may change from call to call.

    A kernel takes any size but suits only some, and a new one takes a second or more to compile. So a new size gets a
    new kernel only where it gains clearly on those that the layer has. `first` is a config that was chosen ahead of
    time, and the problem that it was chosen for gets exactly its plan.
    """

    def __init__(self, first: Config | None = None) -> None:
        self._first = first
        self._configs = [first] if first else []
        self._kernels: set[Hashable] = set()
        self._efficiency = first.efficiency if first else 0.0
        self._longest = 0.0
        self._lock = Lock()

    def choose(self, problem: Problem, gpu: Gpu, deterministic: bool) -> Plan[Any]:
        """Returns the plan to run. Reuse makes the order of a sum depend on earlier calls, so determinism has none."""
        with self._lock:
            is_new = not self._first and len(self._kernels) < _KERNELS_BEFORE_REUSE
            plan = self._searched(problem, gpu) if deterministic or is_new else self._reused_or_searched(problem, gpu)
            if plan.config not in self._configs:
                self._configs.append(plan.config)
            self._kernels.add(plan.kernel)
            self._longest = max(self._longest, plan.schedule.seconds)
            return plan

    def stand_in(self, problem: Problem, gpu: Gpu, chosen: Plan[Any]) -> Plan[Any] | None:
        """Returns the best plan with an earlier kernel of this layer, which can run while the chosen one compiles."""
        with self._lock:
            plans = self._rebuilt(problem, gpu)
            earlier = [plan for plan in plans if plan.kernel in self._kernels and plan.kernel != chosen.kernel]
            return min(earlier, key=lambda plan: plan.schedule.seconds, default=None)

    def _loses_little(self, plan: Plan[Any], best_seconds: float) -> bool:
        negligible = max(_TINY_SECONDS, _NEGLIGIBLE_SHARE * self._longest)
        return plan.schedule.seconds <= max(negligible, best_seconds * (1 + _ALLOWED_SHARE) + _ALLOWED_SECONDS)

    def _rebuilt(self, problem: Problem, gpu: Gpu) -> list[Plan[Any]]:
        """Returns a plan for each of the layer's configs that suits this problem."""
        return [plan for config in self._configs if (plan := plan_with(problem, gpu, config))]

    def _searched(self, problem: Problem, gpu: Gpu) -> Plan[Any]:
        plan = best_plan(problem, gpu)
        self._efficiency = max(self._efficiency, plan.config.efficiency)
        return plan

    def _reused_or_searched(self, problem: Problem, gpu: Gpu) -> Plan[Any]:
        plans = self._rebuilt(problem, gpu)
        # The text holds the efficiency, by which the problem that `first` was chosen for is recognised.
        if plans and self._first and plans[0].config.as_text() == self._first.as_text():
            return plans[0]
        # One config gives several kernels, because a size decides how wide the loads and stores can be.
        compiled = [plan for plan in plans if plan.kernel in self._kernels or not self._kernels]
        known = min(compiled, key=lambda plan: plan.schedule.seconds, default=None)
        if known is None:
            return self._searched(problem, gpu)
        floor = known.schedule.seconds * known.config.efficiency
        if known.config.efficiency >= _KEPT_EFFICIENCY * self._efficiency or self._loses_little(known, floor):
            return known
        best = self._searched(problem, gpu)
        return known if best.kernel not in self._kernels and self._loses_little(known, best.schedule.seconds) else best
