"""`explain` calls a copy of the model as `optimize` would run it, but each graph and convolution is only planned."""

import copy
import types
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from voxfuse.api import entry
from voxfuse.api.eager_tier import EagerTier, suspended
from voxfuse.config import CompileSettings, gpu_named
from voxfuse.planner.arch import Gpu
from voxfuse.runtime.launch import elements_spanned

if TYPE_CHECKING:
    from voxfuse.graph.report import Decision


@dataclass(frozen=True)
class Explanation:
    """Print it."""

    _calls: "Counter[Decision]"  # how often each runs
    _graphs: int
    _breaks: tuple[str, ...]

    def _summary(self) -> list[str]:
        def total(measure: Callable[["Decision"], float]) -> float:
            return sum(calls * measure(decision) for decision, calls in self._calls.items())

        calls, taken = total(lambda _: 1), total(lambda each: not each.fallback)
        eager = total(lambda each: bool(each.eager_reason and not each.fallback))
        share = total(lambda each: each.flops * (not each.fallback)) / max(1, total(lambda each: each.flops))
        lines = [
            f"voxfuse takes {taken} of {calls} calls of convolutions and their gradients, with {share:.0%} of the "
            f"FLOPs: {taken - eager} fused and {eager} eagerly.",
            f"Graphs: {self._graphs}. Graph breaks: {len(self._breaks)}.",
            *(f"  {reason}" for reason in self._breaks),
        ]
        if in_fp8 := total(lambda each: each.is_in_fp8):
            lines.append(f"{in_fp8} of these calls have FP8 operands.")
        if ours := total(lambda each: each.seconds):
            theirs = total(lambda each: each.pytorch_seconds)
            lines.append(
                f"Estimated gain on these convolutions and what they fuse: {theirs / ours:.1f}x "
                f"({theirs * 1e3:.3g} ms in PyTorch, {ours * 1e3:.3g} ms here). The rest of the model is not counted."
            )
        return lines

    def __repr__(self) -> str:
        if not self._calls:
            return "The model runs no convolution."
        entries = [f"{decision}" + f"\n  calls: {calls}" * (calls > 1) for decision, calls in self._calls.items()]
        return "\n".join([*self._summary(), "", *entries])


def _zeros_like(fake: Any) -> Any:
    if not isinstance(fake, Tensor):
        return fake
    zeros = torch.zeros(elements_spanned(fake), dtype=fake.dtype, device=fake.device)
    zeros = zeros.as_strided(fake.shape, fake.stride())
    return zeros.requires_grad_().clone() if fake.requires_grad else zeros


@dataclass
class _Planning:
    """Collects the decisions of one call."""

    settings: CompileSettings
    paths: dict[str, str]  # of the modules, by their `id` and by that of each of their parameters
    calls: list["Decision"] = field(default_factory=list)
    graphs: int = 0
    breaks: dict[str, None] = field(default_factory=dict)
    eager_layer: str = ""
    eager_reason: str | None = None

    def backend(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        from voxfuse.backend import plan_graph

        fakes = [result.meta["example_value"] for result in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        # The eager tier has no FP8.
        decisions = plan_graph(
            module, inputs, self.settings._replace(precision=None) if self.eager_reason else self.settings
        )
        self.graphs += bool(decisions) and not self.eager_reason

        def count_in_place_of_running(*_: Any) -> list[Any]:
            for decision in decisions:
                layer = self.eager_layer if self.eager_reason else self.paths.get(decision.layer, "")
                self.calls.append(replace(decision, layer=layer, eager_reason=self.eager_reason))
            return [_zeros_like(fake) for fake in fakes]

        return count_in_place_of_running


def _apply(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _planned(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], gpu: Gpu | None) -> _Planning:
    from voxfuse._compat import dynamo, patches
    from voxfuse.api.compilers import compiler_with

    model = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"voxfuse takes a torch.nn.Module or one of its methods, not {type(function).__name__}")
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    paths = {str(id(x)): path for path, module in twin.named_modules() for x in (module, *module.parameters(False))}
    own = entry.entry_of(model)
    settings = CompileSettings.current(own.compiler.tune, own.compiler.precision) if own else CompileSettings.current()
    planning = _Planning(settings._replace(assumed_gpu=gpu, may_launch=False), paths)
    backend = patches.mark_backend(lambda module, inputs: planning.backend(module, inputs))
    lone_calls: dict[str, Callable[..., Any]] = {}

    class PlanningTier(EagerTier):
        def convolve(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            """Plans a graph that holds this convolution alone, which gets the kernel that a drop-in gets."""
            layer = repr([(x.shape[1:], x.dtype) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())])
            if layer not in lone_calls:
                lone_calls[layer] = torch.compile(entry.own_copy(_apply, "layer"), backend=backend, dynamic=False)
            weight = kwargs["weight"] if "weight" in kwargs else args[1]
            planning.eager_reason, planning.eager_layer = self.cause, paths.get(str(id(weight)), "")
            try:
                with suspended():
                    return lone_calls[layer](function, args, kwargs)
            finally:
                planning.eager_reason = None

    compiler = replace(compiler_with(backend, dynamic=False), tier=PlanningTier)
    entry.install(twin, replace(compiler, compile=None) if own and not own.compiler.compile else compiler)
    with dynamo.graph_breaks() as reasons:
        (twin if function is model else types.MethodType(function.__func__, twin))(*args, **kwargs)  # type: ignore[attr-defined]
    planning.breaks = dict.fromkeys(reasons)
    return planning


def decide(model: nn.Module, inputs: Sequence[Any], assumed_gpu: Gpu | None = None) -> list["Decision"]:
    return _planned(model, inputs, {}, assumed_gpu).calls


def explain(model: Callable[..., Any], *inputs: Any, gpu: str | None = None, **keywords: Any) -> Explanation:
    """Says for each convolution which kernel it gets and what that fuses, or why it stays with PyTorch.

    `model` is a module or one of its methods, and is given the other arguments. `gpu` names a GPU to plan for, such as
    "H100", wherever the tensors are. With gradients on, the backward pass is covered too.
    """
    planning = _planned(model, inputs, keywords, None if gpu is None else gpu_named(gpu))
    return Explanation(Counter(planning.calls), planning.graphs, tuple(planning.breaks))
