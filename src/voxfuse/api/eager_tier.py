"""The eager tier: it runs the convolutions of an optimised model that are in no compiled graph as drop-ins."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from voxfuse import functional
from voxfuse._compat.eager import (
    ModeOutsideGraphs,
    function_mode_popped,
    has_dispatch_mode,
    outside_dynamo,
    top_function_mode,
)
from voxfuse.config import switches
from voxfuse.ops import watching
from voxfuse.ops.arguments import FUNCTIONS
from voxfuse.ops.dispatch import DEFERRED, TUNING_POLICIES, ModelCalls

DROP_INS: dict[Any, Callable[..., Any]] = {function: getattr(functional, function.__name__) for function in FUNCTIONS}


class EagerTier(ModeOutsideGraphs):
    """A mode sees every call, whichever module, hook or helper makes it. `cause` says why there is no graph."""

    def __init__(self, cause: str, tune: bool | None = None) -> None:
        super().__init__()
        self.cause, self._policy = cause, DEFERRED | TUNING_POLICIES[tune]
        ModelCalls.count += 1

    @outside_dynamo
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What Dynamo traces goes into a graph, where our passes find it.
        if torch.compiler.is_dynamo_compiling() or function not in DROP_INS:
            return function(*args, **(kwargs or {}))
        return self.convolve(function, args, kwargs or {})

    def convolve(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if has_dispatch_mode() and not switches.strict:
            # A mode such as FlopCounterMode knows PyTorch's operators, and would miss ours.
            watching.count_eager_call(function.__name__, "a TorchDispatchMode is active")
            return function(*args, **kwargs)
        switches.cause, switches.policy = self.cause, self._policy
        try:
            return DROP_INS[function](*args, **kwargs)
        finally:
            switches.cause, switches.policy = "", 0


class PyTorchOnly(EagerTier):
    """Leaves every convolution to PyTorch."""

    def convolve(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watching.count_eager_call(function.__name__, self.cause)
        return function(*args, **kwargs)


def enclosing_tier() -> EagerTier | None:
    mode = top_function_mode()
    return mode if isinstance(mode, EagerTier) else None


def suspended() -> AbstractContextManager[Any]:
    """Hides the enclosing tier from Dynamo, which would otherwise trace it again for every operator."""
    return function_mode_popped() if enclosing_tier() else nullcontext()
