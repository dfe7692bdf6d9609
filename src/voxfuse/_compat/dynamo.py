"""The private APIs of Dynamo: its guards, its state while it traces, and its errors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo import config, utils
from torch._dynamo.exc import TorchRuntimeError as TorchRuntimeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._guards import TracingContext
from torch.fx import Graph, Node
from torch.fx.experimental import _config as shape_config
from torch.multiprocessing.reductions import StorageWeakRef

from voxfuse._compat import faults

_GLOBAL_HOOKS = {f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")}


def add_guard(check: Callable[[], bool], description: str) -> None:
    """Makes the graph that is being compiled serve only the calls for which `check()` holds."""

    def add_check(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: check(), [description], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(add_check))


def add_missing_module_guards() -> None:
    """Dynamo skips these checks, and would go on in silence with the graph of the model as it was."""
    for guard in list(TracingContext.get().guards_context.dynamo_guards):
        source, check = guard.originating_source, guard.inner_create_fn()
        is_global_hooks = isinstance(source, AttrSource) and source.member in _GLOBAL_HOOKS
        if is_global_hooks or check is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            if faults.UNGUARDED_HOOKS.is_present:
                install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif check is GuardBuilder.TENSOR_MATCH and faults.UNGUARDED_PARAMETERS.is_present:  # noqa: SIM102
            if guard.source.is_unspecialized_nn_module():
                # It checks the whole parameter as soon as there is one attribute to check.
                install_guard(AttrSource(source, "requires_grad").make_guard(GuardBuilder.CONSTANT_MATCH))


def is_whole_trace(graph: Graph) -> bool:
    """Returns whether this is the graph that Dynamo traced, and not one of the parts that DDP cuts it into."""
    return graph is InstructionTranslator.current_tx().output.graph


def _nodes_in(variables: Any) -> set[Node]:
    found = set[Node]()

    def note(variable: VariableTracker) -> None:
        if issubclass(type(variable), TensorVariable):
            found.add(variable.as_proxy().node)

    VariableTracker.visit(note, variables)
    return found


class ChangedObject(NamedTuple):
    """An object that outlives the call, and in which the traced code stored something."""

    read: set[Node]  # These are the graph's inputs that are items of it.
    stored: set[Node]


def changed_objects() -> list[ChangedObject]:
    output = InstructionTranslator.current_tx().output
    inputs = {node: node._dynamo_source for node in output.graph.find_nodes(op="placeholder")}

    def describe(variable: VariableTracker) -> ChangedObject:
        items = {node for node, source in inputs.items() if getattr(source, "base", None) == variable.source}
        attributes = output.side_effects.store_attr_mutations.get(variable)
        return ChangedObject(items, _nodes_in(list(attributes.values()) if attributes else variable))

    return [describe(variable) for variable in output.side_effects._get_modified_vars() if variable.source is not None]


def nodes_left_to_python() -> set[Node]:
    """Returns the tensors that the traced function returns, or may go on with after a break."""
    tracer = InstructionTranslator.current_tx()
    has_ended = tracer.output.compile_subgraph_reason.reason == "return_value"
    return _nodes_in(tracer.stack) if has_ended else set(tracer.output.graph.nodes)


def changes_or_shares_argument(graph: Graph) -> bool:
    """Returns whether the traced code writes to a tensor, or lets the memory of a positional argument out."""

    if not is_whole_trace(graph):
        return True

    def memory(nodes: Iterable[Node]) -> set[StorageWeakRef]:
        values = (node.meta.get("example_value") for node in nodes)
        return {StorageWeakRef(each.untyped_storage()) for each in values if isinstance(each, torch.Tensor)}

    inputs = graph.find_nodes(op="placeholder")
    arguments = [node for node in inputs if node._dynamo_source.name.startswith("L['args']")]
    stored = (node for each in changed_objects() for node in each.stored)
    leaving = {*graph.output_node().all_input_nodes, *nodes_left_to_python(), *stored}
    changes = InstructionTranslator.current_tx().output.current_tracer.has_input_mutation().has_mutation
    return changes or not memory(arguments).isdisjoint(memory(leaving))


@contextmanager
def only_sizes_free() -> Iterator[None]:
    """With `dynamic=True` Dynamo would also free Python's floats, and tie together sizes that happen to be equal."""
    with config.patch(specialize_float=True), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def without_profiler_marks() -> Any:
    """Within the block, Dynamo leaves out two calls that only label a profile. They take a tenth of a short call."""
    return config.patch(record_runtime_overhead=False)


@contextmanager
def graph_breaks() -> Iterator[list[str]]:
    """Collects the cause and the place of each graph break within the block."""
    reasons, found = utils.graph_break_reasons, list[str]()
    known = len(reasons)
    yield found
    for reason in reasons[known:]:
        place = (
            f" ({Path(reason.user_stack[-1].filename).name}:{reason.user_stack[-1].lineno})"
            if reason.user_stack
            else ""
        )
        found.append(str(reason.reason).strip().splitlines()[0] + place)


def inductor_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the Inductor settings that these arguments of `torch.compile` stand for, or raises its error."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config
