"""Checks one workload, then times it beside PyTorch."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from voxfuse._compat.eager import tree_map_only
from voxfuse.api.explain import explain
from voxfuse.bench.workloads import Workload
from voxfuse.config import emulate
from voxfuse.ops.dispatch import forget_layers
from voxfuse.testing import timing
from voxfuse.testing.accuracy import (
    Accuracy,
    gradients,
    randomise,
    relative_error,
    tensors_in,
    tolerance,
    varied,
    widened,
    without_overflow,
)
from voxfuse.testing.inputs import moved_to

_LAYOUTS = {"": torch.preserve_format, ", channels-last": torch.channels_last_3d}
OURS, EAGER = "voxfuse", "eager"
_untuned_thread = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Result:
    name: str
    accuracy: Accuracy
    plan: str = ""
    floor_milliseconds: float | None = None
    costs: dict[str, timing.Cost] = field(default_factory=dict)  # It is empty if nothing was timed.

    def fastest(self, ours: bool) -> timing.Cost:
        costs = [cost for name, cost in self.costs.items() if name.startswith(OURS) == ours]
        return min(costs, key=lambda cost: cost.milliseconds)

    @property
    def speedup(self) -> float:
        return self.fastest(ours=False).milliseconds / self.fastest(ours=True).milliseconds


def inputs_on(device: torch.device, workload: Workload) -> list[Any]:
    """Draws the inputs on the device, since a CPU needs seconds for large ones. The emulator gets small ones."""
    with device:
        return moved_to(device, workload.inputs(device.type == "cpu"))


def _in_layout(model: nn.Module, inputs: list[Any], layout: torch.memory_format) -> tuple[nn.Module, list[Any]]:
    def convert(tensor: Tensor) -> Tensor:
        is_converted = layout == torch.channels_last_3d and tensor.dim() in (4, 5)
        return tensor.to(memory_format=layout if tensor.dim() == 5 else torch.channels_last) if is_converted else tensor

    twin = copy.deepcopy(model)
    # `Module.to` would refuse a 3D memory format for a model that also has 4D parameters.
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.data = convert(tensor.data)
    return twin, tree_map_only(Tensor, convert, inputs)


def cudnn(autotune: bool) -> AbstractContextManager[None]:
    """Turns cuDNN's autotuning on or off. Each thread keeps its first algorithm for a shape, whatever is set later."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=autotune, allow_tf32=torch.backends.cudnn.allow_tf32)


def _run(
    workload: Workload, model: nn.Module, inputs: list[Any], loss_scale: float = 1, exact: bool = False
) -> list[list[Tensor]]:
    """Returns the outputs, and for a workload that trains also the gradients."""
    with torch.set_grad_enabled(workload.trains):
        with nullcontext() if exact else workload.autocast(tensors_in(inputs)[0].device):
            outputs = tensors_in(model(*inputs))
        return [outputs, gradients(list(model.parameters()), outputs, loss_scale)] if workload.trains else [outputs]


@dataclass(frozen=True)
class Contestant:
    """One way to run a workload, such as eager PyTorch or voxfuse, in one memory layout."""

    name: str
    layout: torch.memory_format
    wrap: Callable[[nn.Module], Any] = lambda model: model
    compiles: bool = False

    def prepared(self, model: nn.Module, inputs: list[Any]) -> tuple[nn.Module, list[Any]]:
        twin, twin_inputs = _in_layout(model, inputs, self.layout)
        return self.wrap(twin), twin_inputs

    def run(self, call: Callable[[], Any]) -> Any:
        def in_mode() -> Any:
            # Autograd's thread keeps cuDNN's choices too, so the untuned backward pass stays off it.
            is_tuned = self.name != EAGER
            with cudnn(is_tuned), torch.autograd.set_multithreading_enabled(is_tuned), torch.no_grad():
                return call()

        return _untuned_thread.submit(in_mode).result() if self.name == EAGER else in_mode()


def contestants(workload: Workload) -> list[Contestant]:
    """Lists the ways to run a workload. PyTorch runs in both layouts.

    voxfuse runs a single layer in both too, but a model only as it comes, since `optimize` chooses the layouts inside.
    """
    found, is_model = [Contestant(EAGER, torch.preserve_format)], not workload.is_layer
    for suffix, layout in _LAYOUTS.items():
        found += [Contestant("autotuned" + suffix, layout)]
        found += [Contestant("torch.compile" + suffix, layout, torch.compile, compiles=True)] * is_model
        found += [Contestant(OURS + suffix, layout, workload.accelerated, is_model)] * (not is_model or not suffix)
    return found


def check(
    workload: Workload, model: nn.Module, inputs: list[Any], ours: Iterable[tuple[nn.Module, list[Any]]]
) -> Accuracy:
    """Returns the worst accuracy among the outputs and gradients of `ours`, the accelerated copies of the model.

    Each is called several times on a GPU, because later calls are replayed as a CUDA graph.
    """
    with workload.blamed():
        theirs, loss_scale = without_overflow(lambda scale: _run(workload, copy.deepcopy(model), inputs, scale))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = _run(workload, *widened(model, inputs, workload.exact_dtype), loss_scale, exact=True)
    allowed, found = tolerance(torch.float16 if workload.autocasts else theirs[0][0].dtype), []
    calls = timing.SETTLING_CALLS if theirs[0][0].is_cuda and not workload.is_layer else 1
    for (twin, twin_inputs), _ in product(ours, range(calls)):
        results = _run(workload, twin, twin_inputs, loss_scale)
        for result, pytorch, wanted in zip(results, theirs, exact, strict=True):
            found.append(Accuracy(relative_error(result, wanted), relative_error(pytorch, wanted), allowed))
    return Accuracy.worst(found)


def step_of(workload: Workload, model: nn.Module, inputs: list[Any]) -> Callable[[], Any]:
    device = tensors_in(inputs)[0].device

    def train() -> None:
        with torch.enable_grad(), workload.autocast(device):
            loss = model(*inputs).float().square().mean()
        loss.backward()
        model.zero_grad()

    def infer() -> Any:
        with workload.autocast(device):
            return model(*inputs)

    return train if workload.trains else infer if workload.autocasts else partial(model, *inputs)


def floor_of(workload: Workload, model: nn.Module, inputs: list[Any]) -> float:
    with timing.Floor() as floor:
        outputs = _run(workload, model, inputs)[0]
    return float(floor.milliseconds(tensors_in(inputs) + outputs * (not workload.is_layer)))


def costs_of(
    workload: Workload, contestant: Contestant, step: Callable[[], Any], report: Callable[[str], None]
) -> dict[str, timing.Cost]:
    """PyTorch's side of a network is also timed as one CUDA graph, since ours may be replayed too."""
    name, cost = contestant.name, contestant.run(partial(timing.cost_of, step))
    if not workload.is_network or name in (OURS, EAGER):
        return {name: cost}
    if milliseconds := contestant.run(partial(timing.replayed_milliseconds, step)):
        return {name: cost, f"{name}, CUDA graph": replace(cost, milliseconds=milliseconds)}
    report(f"{name} waits for the GPU, so it is not timed as a CUDA graph")
    return {name: cost}


def _time(
    workload: Workload, device: torch.device, report: Callable[[str], None]
) -> tuple[float, dict[str, timing.Cost]]:
    model, inputs, costs = workload.model().to(device), inputs_on(device, workload), dict[str, timing.Cost]()
    for each in contestants(workload):
        report(each.name)
        torch.compiler.reset()
        costs |= costs_of(workload, each, step_of(workload, *each.prepared(model, inputs)), report)
    with cudnn(autotune=True):
        return floor_of(workload, model, inputs), costs


def measure(workload: Workload, device: torch.device, report: Callable[[str], None]) -> Result:
    """Checks a workload, and times it if it is right. Without a GPU it checks small sizes on the emulator."""
    with workload.running():
        return _measure(workload, device, report)


def _measure(workload: Workload, device: torch.device, report: Callable[[str], None]) -> Result:
    report("checking")
    torch.manual_seed(0)
    torch.compiler.reset()
    forget_layers()  # Or the kernel of an earlier workload with the same filter could be checked and timed.
    emulated = device.type == "cpu"
    model = randomise((workload.checked_model or workload.model)().to(device))
    inputs = varied(inputs_on(device, workload))
    with emulate() if emulated else cudnn(autotune=True):
        ours = (each.prepared(model, inputs) for each in contestants(workload) if each.name.startswith(OURS))
        accuracy = check(workload, model, inputs, ours)
        with torch.no_grad(), workload.autocast(device):
            plan = "" if workload.is_layer else str(explain(model, *inputs))
    if emulated or not accuracy.passed:
        return Result(workload.name, accuracy, plan)
    del model, inputs
    return Result(workload.name, accuracy, plan, *_time(workload, device, report))
