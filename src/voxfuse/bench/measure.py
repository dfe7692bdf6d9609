"""Checks one workload, then times it beside PyTorch."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from voxfuse.bench import timing
from voxfuse.bench.accuracy import (
    Accuracy,
    gradients,
    randomise,
    relative_error,
    tensors_in,
    tolerance,
    varied,
    widened,
)
from voxfuse.bench.workloads import Workload
from voxfuse.models import explain
from voxfuse.modes import emulate

_LAYOUTS = {"": torch.preserve_format, ", channels-last": torch.channels_last_3d}
OURS, EAGER = "voxfuse", "eager"


@dataclass(frozen=True)
class Result:
    name: str
    accuracy: Accuracy
    plan: str = ""
    floor_milliseconds: float | None = None
    costs: dict[str, timing.Cost] = field(default_factory=dict)  # empty if nothing was timed

    def fastest(self, ours: bool) -> timing.Cost:
        costs = [cost for name, cost in self.costs.items() if name.startswith(OURS) == ours]
        return min(costs, key=lambda cost: cost.milliseconds)

    @property
    def speedup(self) -> float:
        return self.fastest(ours=False).milliseconds / self.fastest(ours=True).milliseconds


def moved_to(device: torch.device, inputs: Sequence[Any]) -> list[Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), list(inputs))  # type: ignore[no-any-return]


def _inputs_on(device: torch.device, workload: Workload) -> list[Any]:
    """Small ones for the emulator. A CPU would take seconds to draw the large ones."""
    with device:
        return moved_to(device, workload.inputs(device.type == "cpu"))


def _in_layout(model: nn.Module, inputs: list[Any], layout: torch.memory_format) -> tuple[nn.Module, list[Any]]:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=layout) if tensor.dim() == 5 else tensor

    return copy.deepcopy(model)._apply(convert), tree_map_only(Tensor, convert, inputs)


def _cudnn(autotune: bool) -> AbstractContextManager[None]:
    """A thread keeps cuDNN's first choice for each shape, autotuned or not."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=autotune, allow_tf32=torch.backends.cudnn.allow_tf32)


def _run(workload: Workload, model: nn.Module, inputs: list[Any], exact: bool = False) -> list[list[Tensor]]:
    """The outputs, and for training also the gradients."""
    with torch.set_grad_enabled(workload.trains):
        with nullcontext() if exact else workload.autocast(tensors_in(inputs)[0].device):
            outputs = tensors_in(model(*inputs))
        return [outputs, gradients(list(model.parameters()), outputs)] if workload.trains else [outputs]


def _layouts_of_ours(workload: Workload) -> list[str]:
    """A lone layer's layout is its user's choice. A model is taken as it comes."""
    return list(_LAYOUTS) if workload.is_layer else [""]


def _check(workload: Workload, model: nn.Module, inputs: list[Any]) -> Accuracy:
    """The worst of the outputs and the gradients, in any layout that is timed."""
    with workload.blamed():
        theirs, found = _run(workload, copy.deepcopy(model), inputs), []
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = _run(workload, *widened(model, inputs, workload.exact_dtype), exact=True)
    allowed = tolerance(torch.float16 if workload.trains else theirs[0][0].dtype)
    for layout in _layouts_of_ours(workload):
        twin, twin_inputs = _in_layout(model, inputs, _LAYOUTS[layout])
        for ours, pytorch, wanted in zip(
            _run(workload, workload.accelerated(twin), twin_inputs), theirs, exact, strict=True
        ):
            found.append(Accuracy(relative_error(ours, wanted), relative_error(pytorch, wanted), allowed))
    return Accuracy.worst(found)


def _step(workload: Workload, model: nn.Module, inputs: list[Any]) -> Callable[[], Any]:
    device = tensors_in(inputs)[0].device

    def train() -> None:
        with torch.enable_grad(), workload.autocast(device):
            loss = model(*inputs).float().square().mean()
        loss.backward()
        model.zero_grad()

    return train if workload.trains else lambda: model(*inputs)


def _time(
    workload: Workload, device: torch.device, report: Callable[[str], None]
) -> tuple[float, dict[str, timing.Cost]]:
    model, inputs, costs = workload.model().to(device), _inputs_on(device, workload), {}

    def time(name: str, layout: str, prepare: Callable[[nn.Module], Any], autotune: bool = True) -> None:
        report(name + layout)
        torch.compiler.reset()
        twin, twin_inputs = _in_layout(model, inputs, _LAYOUTS[layout])
        with _cudnn(autotune), torch.no_grad():
            costs[name + layout] = timing.cost_of(_step(workload, prepare(twin), twin_inputs))

    with ThreadPoolExecutor(1) as untuned_thread:
        untuned_thread.submit(time, EAGER, "", lambda twin: twin, autotune=False).result()
    for layout in _LAYOUTS:
        time("autotuned", layout, lambda twin: twin)
        if not workload.is_layer:
            time("torch.compile", layout, torch.compile)
    for layout in _layouts_of_ours(workload):
        time(OURS, layout, workload.accelerated)

    with timing.Floor() as floor:
        outputs = _run(workload, model, inputs)[0]
    return floor.milliseconds(tensors_in(inputs) + outputs * (not workload.is_layer)), costs


def measure(workload: Workload, device: torch.device, report: Callable[[str], None]) -> Result:
    """A wrong result is not timed. On a CPU nothing is: small sizes run on the emulator."""
    report("checking")
    torch.manual_seed(0)
    torch.compiler.reset()
    emulated = device.type == "cpu"
    model = randomise((workload.checked_model or workload.model)().to(device))
    inputs = varied(_inputs_on(device, workload))
    with emulate() if emulated else _cudnn(autotune=True):
        accuracy = _check(workload, model, inputs)
        with torch.no_grad(), workload.autocast(device):
            plan = "" if workload.is_layer else str(explain(model, *inputs))
    if emulated or not accuracy.passed:
        return Result(workload.name, accuracy, plan)
    del model, inputs
    return Result(workload.name, accuracy, plan, *_time(workload, device, report))
