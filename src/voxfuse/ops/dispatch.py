"""Decides once for each kind of call whether one of our kernels runs it, and which."""

from collections.abc import Hashable
from concurrent.futures import Future
from functools import lru_cache

import torch

from voxfuse.config import gpu_of, is_deterministic
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Problem, RegionProblem
from voxfuse.ops.loader import LoadedProgram, program_of
from voxfuse.ops.plans import LayerPlans
from voxfuse.ops.tuning import Tuner, timer_for
from voxfuse.planner.plan import read_config
from voxfuse.runtime.nvrtc import start_compiling

# A policy is a sum of these flags. It is an argument of the operators, so that a backward pass follows it too.
FORCED = 1  # Our kernel must run, even if PyTorch is faster.
TUNED, UNTUNED = 2, 4  # With neither, plans are timed on a GPU that has no calibration.
# PyTorch takes the first call if our kernel is not compiled yet. So all the kernels of a model compile side by side.
DEFERRED = 8

COMPILING = "its kernel was compiling, and takes over at the next call"
TUNING_POLICIES = {None: 0, True: TUNED, False: UNTUNED}


class ModelCalls:
    """Counts the runs of graphs and of the eager tier. Within one run, identical layers share a `Dispatch`."""

    count = 0


@lru_cache(maxsize=4096)
def _layer_plans(layer: Hashable, plan_text: str) -> LayerPlans:
    """Returns the plans that all calls of one layer share, as long as they carry the same text."""
    return LayerPlans(read_config(plan_text))


def forget_layers() -> None:
    """Makes each new kind of call wait for its own best kernel, as in a new process."""
    _layer_plans.cache_clear()


class Dispatch:
    """`plan_text` is the config of a plan that was chosen ahead of time, if there is one."""

    def __init__(
        self, problem: Problem, weight: Layout, device: torch.device, policy: int, plan_text: str = ""
    ) -> None:
        self._problem, self._weight, self._device = problem, weight, device
        self._policy, self._plan_text = policy, plan_text
        self._program: LoadedProgram | None = None
        self._successor: Future[bytes] | None = None  # It compiles while an earlier kernel stands in.
        self._is_decided, self._first_run = False, ModelCalls.count
        self.fallback: str | None = None  # This says why PyTorch took the latest call.

    def program(self) -> LoadedProgram | None:
        """Returns the program for this call, or None if PyTorch is to take it."""
        # Deciding takes the host most of a millisecond, so it is not repeated while the answer cannot change.
        if not self._is_decided and not (self._successor and not self._successor.done() and self._is_first_run()):
            self._decide()
        return self._program

    def _is_first_run(self) -> bool:
        """Nothing waits for a kernel until the model's next run, by when all the new ones have compiled side by side.

        Under the flags for determinism, the first run must give the same bits as the second.
        """
        return ModelCalls.count == self._first_run and not is_deterministic()

    def _decide(self) -> None:
        problem, gpu, policy = self._problem, gpu_of(self._device), self._policy
        tune = False if self._plan_text or policy & UNTUNED else True if policy & TUNED else None
        timer = timer_for(gpu, self._device, tune)
        may_fall_back, is_first_run = not policy & FORCED, self._is_first_run()
        may_defer = may_fall_back and policy & DEFERRED and is_first_run
        if may_defer and isinstance(timer, Tuner) and timer.start_compiling(problem):
            self.fallback = COMPILING
            return
        plans = self._layer_plans()
        plan = timer.best_plan(problem) if isinstance(timer, Tuner) else plans.choose(problem, gpu, is_deterministic())
        self.fallback = timer.fallback_reason(problem, plan.schedule.seconds) if may_fall_back else None
        if may_defer and not self.fallback and start_compiling(program_of(problem, plan).source, gpu.architecture):
            self.fallback = COMPILING
            return
        # At a new size, an earlier kernel of the layer can stand in.
        may_stand_in = is_first_run and not self.fallback and self._device.type == "cuda"
        earlier = plans.stand_in(problem, gpu, plan) if may_stand_in else None
        self._successor = start_compiling(program_of(problem, plan).source, gpu.architecture) if earlier else None
        if earlier and self._successor:
            self._program = self._program or LoadedProgram(problem, earlier, self._device, self._weight)
            return
        self._program = None if self.fallback else LoadedProgram(problem, plan, self._device, self._weight)
        self._is_decided = True

    def _layer_plans(self) -> LayerPlans:
        problem, gpu = self._problem, gpu_of(self._device)
        if isinstance(problem, RegionProblem):
            layer: Hashable = problem.region
        else:
            layer = problem.convolution, problem.input.prologue, problem.gradient.prologue
        return _layer_plans((layer, problem.input.dtype, problem.tf32_parts, gpu), self._plan_text)
