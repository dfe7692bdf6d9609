"""Connects a model's entries to `torch.compile`. Importing this loads Dynamo and Inductor, which takes seconds."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from voxfuse import backend
from voxfuse._compat import dynamo, patches
from voxfuse.api.entry import ActivationKept, Compiler
from voxfuse.api.slices import refusing_copies

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def _keeps_activation(module: GraphModule) -> bool:
    """Returns whether Python keeps a value that the graph goes on to use. Autograd could not see that use."""
    kept, activations = {node for each in dynamo.changed_objects() for node in each.stored}, set[Node]()
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        is_input = (
            node.op == "placeholder" and isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
        )
        if (is_input and value.dim() > 3) or not activations.isdisjoint(node.all_input_nodes):
            activations.add(node)
            is_used = any(user.op != "output" for user in node.users)
            if node in kept and is_used and not is_input and value.requires_grad:
                return True
    return False


def _raise_activation_kept(*_: Any) -> Any:
    raise ActivationKept


def _for_whole_modules(inner: Backend) -> Backend:
    def compile_whole_module(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if _keeps_activation(module):
            return _raise_activation_kept
        needs_originals = dynamo.changes_or_shares_argument(module.graph)
        return refusing_copies(inner(module, inputs)) if needs_originals else inner(module, inputs)

    return patches.mark_backend(compile_whole_module)  # type: ignore[no-any-return]


def _with_free_sizes(compiled: Callable[..., Any], *arguments: Any) -> Any:
    with dynamo.only_sizes_free():
        return compiled(*arguments)


def compiler_with(inner: Backend, dynamic: bool | None, **others: Any) -> Compiler:
    backends = {False: inner, True: _for_whole_modules(inner)}

    def compile(function: Callable[..., Any], is_whole: bool) -> Callable[..., Any]:
        compiled = torch.compile(function, backend=backends[is_whole], dynamic=dynamic)
        return partial(_with_free_sizes, compiled) if dynamic else compiled

    return Compiler(compile, (dynamo.TorchRuntimeError,), **others)


@cache
def _backend(tune: bool | None, precision: str | None) -> Backend:
    """Dynamo shares a function's graphs between models only if their backend is the same object."""
    options: dict[str, Any] = {"tune": tune, "precision": precision}
    return patches.mark_backend(lambda module, inputs: backend.compile_graph(module, inputs, **options))  # type: ignore[no-any-return]


def fusing_compiler(dynamic: bool | None, tune: bool | None, precision: str | None) -> Compiler:
    return compiler_with(_backend(tune, precision), dynamic, tune=tune, precision=precision)
