"""Chooses by measuring: the cost model names a few plans, and they are timed on the user's GPU beside PyTorch.

What is cached on disk is each time over its estimate. So it also serves other sizes of the same layer, at which the
estimates are corrected by the same factors.
"""

import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from hashlib import sha256
from itertools import islice
from math import inf, log2, prod
from typing import Any

import torch

from voxfuse.config import is_deterministic
from voxfuse.ir.layout import CHANNEL
from voxfuse.ir.problem import Problem, RegionProblem
from voxfuse.ops import stopwatch
from voxfuse.ops.loader import program_of
from voxfuse.ops.plans import hash_of_planner, promising_plans
from voxfuse.ops.timers import CostModel
from voxfuse.planner.arch import Gpu
from voxfuse.planner.plan import Plan, plan_with, read_config
from voxfuse.runtime import nvrtc
from voxfuse.runtime.cache import cached_bytes, stored_bytes
from voxfuse.runtime.headers import with_headers

_PLANS_TIMED = 3
# Below this estimate only one plan is timed, since another could save little and would take seconds to compile.
_SHORT_SECONDS = 50e-6
# The same holds in a graph for longer kernels, since each of its many layers is timed with several prologues.
_SHORT_SECONDS_IN_GRAPH = 300e-6
# A measurement serves the sizes that have up to 2 ** _REACH times as many positions, or as few.
_REACH = 6
_PYTORCH, _POSITIONS = "pytorch", "positions"

Factors = dict[str, float]  # For each contender, this holds its time over its estimate.


@cache
def _versions(device: torch.device) -> str:
    kernels = with_headers(
        "".join(f'#include "{name}.cuh"\n' for name in ("conv/hidden_products", "conv/winograd", "wgrad/kernel"))
    )
    libraries = torch.__version__, torch.backends.cudnn.version(), nvrtc.version()
    return repr((torch.cuda.get_device_name(device), *libraries, hash_of_planner(), sha256(kernels.encode()).digest()))


def _layer_of(problem: Problem, with_epilogue: bool) -> str:
    """Describes all of a problem but its batch and its size."""
    if isinstance(problem, RegionProblem):
        others, epilogue = (*problem.operands, *problem.outputs) * with_epilogue, repr(problem.region) * with_epilogue
    else:
        others, epilogue = problem.gradient.tensors, repr(problem.gradient.prologue)
    layouts = [(each.dtype, each.strides[CHANNEL] == 1) for each in (*problem.input.tensors, *others)]
    has_one_plane = problem.input.size[0] == 1
    return repr((problem.convolution, problem.input.prologue, epilogue, layouts, problem.tf32_parts, has_one_plane))


class Tuner(CostModel):
    """Where it has no measurement and may take none, it estimates as the cost model does."""

    def __init__(self, gpu: Gpu, device: torch.device, may_launch: bool, in_graph: bool) -> None:
        self._short_seconds = _SHORT_SECONDS_IN_GRAPH if in_graph else _SHORT_SECONDS
        # Plans are searched with the spec's own rates, so that their cache does not depend on a measurement.
        self._device, self._model, self._may_launch = device, CostModel(gpu), may_launch
        found = self._factors("bandwidth", 0, lambda: {"": stopwatch.measure_bandwidth(device) / gpu.bandwidth})
        super().__init__(replace(gpu, bandwidth_share=gpu.bandwidth_share * found.get("", 1)))

    def _factors(self, what: str, size: float, measure: Callable[[], Factors] | None) -> Factors:
        """Returns the factors that were found at the nearest size. If there are none, it measures where it can."""
        key, octave = (what, repr(self._model.gpu), _versions(self._device)), round(log2(max(1, size)))
        for distance in sorted(range(-_REACH, _REACH + 1), key=abs):
            if stored := stored_bytes((*key, str(octave + distance)), ".timing"):
                return dict(json.loads(stored))
        if not (measure and self._may_launch) or torch.cuda.is_current_stream_capturing():
            return {}
        try:
            return dict(
                json.loads(cached_bytes((*key, str(octave)), ".timing", lambda: json.dumps(measure()).encode()))
            )
        except torch.OutOfMemoryError:
            warnings.warn("voxfuse has too little GPU memory to time a layer, so it goes by estimates", stacklevel=1)
            return {}

    def _candidates(self, problem: Problem) -> list[Plan[Any]]:
        plans = list(islice(promising_plans(problem, self._model.gpu), _PLANS_TIMED))
        return plans[:1] if plans[0].schedule.seconds < self._short_seconds else plans

    def _ours(self, problem: Problem, measure: Callable[[], Factors] | None = None) -> Factors:
        """The graph of a later size may give a layer another epilogue. It then takes the factors of the first size."""
        positions, any_epilogue = problem.samples * prod(problem.input.size), _layer_of(problem, False)
        if factors := self._factors(_layer_of(problem, True), positions, None):
            return factors
        earlier = self._factors(any_epilogue, positions, None)
        if earlier.pop(_POSITIONS, positions) != positions:
            return earlier
        if factors := self._factors(_layer_of(problem, True), positions, measure):
            self._factors(any_epilogue, positions, lambda: factors | {_POSITIONS: positions})
        return factors

    def _theirs(self, problem: Problem, measure: Callable[[], Factors] | None = None) -> Factors:
        settings = torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark
        what = repr((_PYTORCH, _layer_of(problem, False), settings))
        return self._factors(what, problem.samples * prod(problem.input.size), measure)

    def start_compiling(self, problem: Problem) -> bool:
        """Starts on the kernels that `best_plan` needs, and returns whether it would have to wait for any."""
        gpu = self._model.gpu
        plans = [self.best_plan(problem)] if self._ours(problem) else self._candidates(problem)
        started = [nvrtc.start_compiling(program_of(problem, plan).source, gpu.architecture) for plan in plans]
        return any(started)

    def best_plan(self, problem: Problem) -> Plan[Any]:
        def measure() -> Factors:
            self.start_compiling(problem)
            plans = self._candidates(problem)
            times = zip(plans, stopwatch.time_plans(problem, plans, self._device), strict=True)
            return {plan.config.as_text(): seconds / plan.schedule.seconds for plan, seconds in times}

        def corrected(plan: Plan[Any], factor: float) -> Plan[Any]:
            return replace(plan, schedule=replace(plan.schedule, seconds=plan.schedule.seconds * factor))

        factors = self._ours(problem, measure)
        configs = [(config, factor) for text, factor in factors.items() if (config := read_config(text))]
        plans = [
            corrected(plan, factor)
            for config, factor in configs
            if (plan := plan_with(problem, self._model.gpu, config))
        ]
        # None of the timed plans may suit this size, as when they mix samples and there is only one.
        plans = plans or [corrected(self._model.best_plan(problem), min(factors.values(), default=1))]
        return min(plans, key=lambda plan: plan.schedule.seconds)

    def floor_seconds(self, problem: Problem) -> float:
        """The rates of the tensor cores are not known, so only device memory gives a bound."""
        return problem.bytes / self.gpu.bandwidth / 2

    def convolution_seconds(self, problem: Problem) -> float:
        estimate = self._model.convolution_seconds(problem)
        factors = self._theirs(problem, lambda: {_PYTORCH: stopwatch.time_pytorch(problem, self._device) / estimate})
        return estimate * factors.get(_PYTORCH, 1)

    def is_measured(self, problem: Problem) -> bool:
        return bool(self._theirs(problem) or self._ours(problem))


class Rehearsal(CostModel):
    """Takes every layer, and starts to compile what a tuner will time. So a whole graph's kernels compile together."""

    def __init__(self, tuner: Tuner) -> None:
        super().__init__(tuner._model.gpu)
        self._tuner = tuner

    def best_plan(self, problem: Problem) -> Plan[Any]:
        self._tuner.start_compiling(problem)
        return super().best_plan(problem)

    def floor_seconds(self, problem: Problem) -> float:
        return 0

    def convolution_seconds(self, problem: Problem) -> float:
        return inf


def timer_for(
    gpu: Gpu, device: torch.device, tune: bool | None, may_launch: bool = True, in_graph: bool = False
) -> CostModel:
    """Timing would make the order of a sum depend on chance, so the flags for determinism rule it out."""
    is_wanted = not gpu.is_calibrated if tune is None else tune
    can_time = device.type == "cuda" and not is_deterministic()
    return Tuner(gpu, device, may_launch, in_graph) if is_wanted and can_time else CostModel(gpu)
