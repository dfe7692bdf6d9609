"""What calling an optimised module does. It runs the module as one graph if it can, and otherwise goes a level down."""

import types
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from inspect import isfunction, signature
from itertools import chain, count
from typing import Any

import torch
from torch import nn

from voxfuse._compat import eager
from voxfuse._compat.eager import CALL_SLOT, ConvolutionModule, ModuleCall, call_plain, never_compiled, outside_dynamo
from voxfuse.api import eager_tier, subclasses
from voxfuse.api.eager_tier import EagerTier
from voxfuse.api.slices import Slices
from voxfuse.config import strict_error, switches

_NOTHING = nullcontext()
_serial_numbers = count()


class NoGraph(Enum):
    """Why a module does not run as one graph. `watch()` and `explain` show these texts."""

    NOT_ASKED = "the model was optimised with compile=False, or Triton is missing"
    ALONE = "it was called by itself, from code outside any graph"
    BREAK = "Dynamo breaks the graph around it, as it does at hooks that move weights"
    SKIPPED = "Dynamo compiles no more graphs here: it has reached its limit on recompilations, or it is turned off"
    KEPT = "an activation is kept outside the graph, as by a hook, and could not get its gradient in one"
    LABELS = "the model reads the metadata of its input"
    REPLICA = "DataParallel makes new copies of the model for each call"
    ERROR = "Dynamo could not trace it"


class ActivationKept(Exception):
    """A graph raises this in place of running."""


@dataclass(frozen=True)
class Compiler:
    """How a model's modules are compiled. `explain` has its own, which plans and runs nothing."""

    # Wraps a function in `torch.compile`. Its second argument tells whether one graph must hold the whole function.
    compile: Callable[[Callable[..., Any], bool], Callable[..., Any]] | None
    tracing_errors: tuple[type[Exception], ...] = ()
    tier: Callable[[str, bool | None], EagerTier] = EagerTier
    tune: bool | None = None
    precision: str | None = None


@never_compiled
def _call_if_inlined(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """At a break anywhere in the module, Dynamo gives up inlining this, and it runs as plain Python."""
    return call_plain(module, args, kwargs) if torch.compiler.is_dynamo_compiling() else NoGraph.BREAK


def _call_as_one_graph(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Returns a NoGraph, with nothing run, if Dynamo cannot trace the whole call."""
    return _call_if_inlined(module, args, kwargs) if torch.compiler.is_dynamo_compiling() else NoGraph.SKIPPED


@never_compiled
def _call_in_fragments(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Dynamo makes what graphs it can of the functions that this calls."""
    return call_plain(module, args, kwargs)


def own_copy(function: Any, name: str) -> Callable[..., Any]:
    """Dynamo keeps its graphs and its limit on them with a code object, and the sizes that changed with its name."""
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__)


@cache
def _default_flags(function: Callable[..., Any]) -> dict[str, Any]:
    """A decorated function is left out, since its wrapper may tell a keyword from its absence."""
    parameters = signature(function, follow_wrapped=False).parameters.values() if isfunction(function) else ()
    return {each.name: each.default for each in parameters if each.default is None or type(each.default) is bool}


class Entry(ModuleCall):
    """Lies in a module's CALL_SLOT. It serves that module alone, however the slot gets into a copy."""

    def __init__(self, module: nn.Module, compiler: Compiler, is_alone: bool) -> None:
        self._module, self.compiler, self._is_alone = weakref.ref(module), compiler, is_alone
        self._name = f"{type(module).__name__}_{next(_serial_numbers)}"
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._is_untraceable = False
        self._defaults = _default_flags(type(module).forward)
        self._reads_labels: dict[type, bool] = {}
        self._slices = Slices()

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle gets None, as a plain module has."""
        return type(None), ()

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_plain(self._module(), args, kwargs)
        module = eager.calling_module()
        if eager.is_traced():
            return call_plain(module, args, kwargs)
        if id(module) != id(self._module()):
            if eager.is_replica(module):
                return self._run_eagerly(NoGraph.REPLICA, module, args, kwargs)
            return call_plain(module, args, kwargs)
        return self._run(module, args, kwargs)

    @outside_dynamo
    def _run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        enclosing = eager_tier.enclosing_tier()
        if not self.compiler.compile:
            return self._run_eagerly(NoGraph.NOT_ASKED, module, args, kwargs)
        if enclosing and (self._is_alone or enclosing.cause in (NoGraph.SKIPPED.value, NoGraph.ERROR.value)):
            # Past the limit, each inner module would start its own series of graphs.
            return call_plain(module, args, kwargs)
        if self._is_alone or self._is_untraceable:
            return self._run_eagerly(NoGraph.ALONE if self._is_alone else NoGraph.ERROR, module, args, kwargs)

        labelled = subclasses.subclasses_among(args, kwargs)
        with eager_tier.suspended() if enclosing else _NOTHING:
            result = self._try_one_graph(module, labelled, args, kwargs)
            if type(result) is not NoGraph:
                return result
            # Around hooks and subclasses, the fragments would be many and hold little.
            if (
                result is NoGraph.BREAK
                and not labelled
                and not any(map(eager.has_forward_hooks, list(module.modules())[1:]))
            ):
                with self.compiler.tier(result.value, self.compiler.tune):
                    return self._compile(_call_in_fragments, None)(module, args, kwargs)
            return self._run_eagerly(result, module, args, kwargs)

    def _run_eagerly(self, cause: NoGraph, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with _NOTHING if eager_tier.enclosing_tier() else self.compiler.tier(cause.value, self.compiler.tune):
            return call_plain(module, args, kwargs)

    def _compile(self, function: Callable[..., Any], key: Hashable) -> Callable[..., Any]:
        if key not in self._compiled:
            assert self.compiler.compile
            is_whole = function is _call_as_one_graph
            self._compiled[key] = self.compiler.compile(
                own_copy(function, self._name) if is_whole else function, is_whole
            )
        return self._compiled[key]

    def _try_one_graph(self, module: nn.Module, labelled: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        if kwargs and not eager.has_forward_hooks(module):
            # A flag that is spelled out with its default makes the same call, and needs no graphs of its own.
            kwargs = {name: each for name, each in kwargs.items() if self._defaults.get(name, _NOTHING) is not each}
        # Each way of calling the module gets its own allowance of graphs.
        compiled = self._compile(_call_as_one_graph, (len(args), *kwargs))
        try:
            if not (labelled and all(subclasses.only_labels(type(tensor)) for tensor in labelled)):
                return self._slices.call(compiled, module, args, kwargs)
            if any(self._may_read_labels(module, tensor) for tensor in labelled):
                return NoGraph.LABELS
            return subclasses.call_unlabelled(partial(compiled, module), labelled, args, kwargs)
        except ActivationKept:
            return NoGraph.KEPT
        except self.compiler.tracing_errors as error:
            cause = str(error).strip().splitlines()[0]
        # Nearly always the call is wrong. Then this raises PyTorch's own error, whose type and message Dynamo's lacks.
        with eager_tier.PyTorchOnly(NoGraph.ERROR.value):
            result = call_plain(module, args, kwargs)
        self._is_untraceable = True
        if switches.strict:
            raise strict_error(f"Dynamo could not trace {type(module).__name__}: {cause}")
        warnings.warn(f"voxfuse will run {type(module).__name__} without a graph. {cause}", stacklevel=2)
        return result

    def _may_read_labels(self, module: nn.Module, tensor: torch.Tensor) -> bool:
        if type(tensor) not in self._reads_labels:
            self._reads_labels[type(tensor)] = subclasses.may_read_labels(module, tensor)
        return self._reads_labels[type(tensor)]


def _convolves(module: nn.Module) -> bool:
    """A module of the user's may hold a filter and call `conv2d` or `conv3d` itself."""
    tensors = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return isinstance(module, ConvolutionModule) or any(not nn.parameter.is_lazy(t) and t.dim() > 3 for t in tensors)


def install(model: nn.Module, compiler: Compiler) -> None:
    """Inner modules get an entry too, for methods such as `decode` that never call the top one."""
    convolving = set(filter(_convolves, model.modules()))
    for module in model.modules():
        if module is model or not convolving.isdisjoint(module.modules()):
            # A lone layer would gain nothing from a graph.
            is_alone = module is not model and isinstance(module, ConvolutionModule)
            vars(module)[CALL_SLOT] = Entry(module, compiler, is_alone)


def entry_of(module: nn.Module) -> Entry | None:
    entry = vars(module).get(CALL_SLOT)
    return entry if isinstance(entry, Entry) else None


def uninstall(model: nn.Module) -> None:
    for module in filter(entry_of, model.modules()):
        del vars(module)[CALL_SLOT]
