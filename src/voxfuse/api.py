"""`optimize` and `explain`."""

import copy
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from voxfuse.config import CompileSettings
from voxfuse.planner.arch import Gpu
from voxfuse.runtime.launch import elements_spanned

if TYPE_CHECKING:
    from voxfuse.graph.report import Decision

Model = TypeVar("Model", bound=torch.nn.Module)
_serial_numbers = count()


def _require_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"voxfuse takes a torch.nn.Module, not {type(model).__name__}")


def _own_frame(module: torch.nn.Module) -> Callable[..., Any]:
    """Dynamo keeps its graphs, its limit on them and its record of changing sizes with the code object."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    code = call.__code__.replace(co_name=f"{type(module).__name__}_{next(_serial_numbers)}")
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


def optimize(model: Model) -> Model:
    """Runs the model's 3D convolutions, and what surrounds them, on fused kernels. Changes it in place and returns it.

    Compilation happens at the first call. Parameters and `state_dict` are untouched. A copy or a pickle of the model
    is a plain model again.
    """
    # Imported here because Inductor takes seconds to load.
    from voxfuse.backend import compile_graph

    _require_module(model)
    convolutions = (torch.nn.Conv3d, torch.nn.ConvTranspose3d)
    # Inner modules too, for methods such as `decode` that never call the top one.
    for module in model.modules():
        if module is model or any(isinstance(inner, convolutions) for inner in module.modules()):
            module._compiled_call_impl = torch.compile(_own_frame(module), backend=compile_graph)
    return model


@dataclass(frozen=True)
class Explanation:
    """Print it."""

    _decisions: tuple["Decision", ...]

    def __repr__(self) -> str:
        return "\n".join(map(str, self._decisions)) or "The model runs no 3D convolution that Dynamo can trace."


def decide(model: torch.nn.Module, inputs: Sequence[Any], assumed_gpu: Gpu | None = None) -> list["Decision"]:
    """Traces a copy of the model and runs none of its graphs: zeros stand for their results."""
    from voxfuse.backend import compile_without_inductor

    _require_module(model)
    settings, decisions = CompileSettings.current()._replace(assumed_gpu=assumed_gpu), list["Decision"]()

    def plan_only(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        fakes = [result.meta["example_value"] for result in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        compile_without_inductor(module, example_inputs, settings, decisions)
        return lambda *_: [_zeros_like(fake) for fake in fakes]

    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    torch.compile(_own_frame(twin), backend=plan_only, dynamic=False)(*inputs)
    return decisions


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    zeros = torch.zeros(elements_spanned(fake), dtype=fake.dtype, device=fake.device)
    zeros = zeros.as_strided(fake.shape, fake.stride())
    return zeros.requires_grad_().clone() if fake.requires_grad else zeros


def explain(model: torch.nn.Module, *inputs: Any) -> Explanation:
    """For each 3D convolution of the forward pass: its kernel and what that fuses, or why it stays with PyTorch."""
    return Explanation(tuple(decide(model, inputs)))
