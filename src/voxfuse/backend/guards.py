"""What makes Dynamo trace a graph again, beyond its own checks."""

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._guards import TracingContext

from voxfuse.config import CompileSettings

_GLOBAL_HOOKS = {f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")}


def recompile_if_switches_change(settings: CompileSettings) -> None:
    def check(_: Any) -> bool:
        current = CompileSettings.current()
        if torch._C._current_graph_task_id() >= 0:
            # A checkpoint runs the graph again on autograd's thread, which has none of the caller's switches.
            current = current._replace(strict=settings.strict, emulate=settings.emulate)
        return current == settings

    def add_check(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(check, [f"voxfuse's switches are {settings}"], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(add_check))


def recompile_if_modules_change() -> None:
    """Dynamo skips these checks, and would go on in silence with the graph of the model as it was."""
    for guard in list(TracingContext.get().guards_context.dynamo_guards):
        source, check = guard.originating_source, guard.inner_create_fn()
        is_global_hooks = isinstance(source, AttrSource) and source.member in _GLOBAL_HOOKS
        if is_global_hooks or check is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif check is GuardBuilder.TENSOR_MATCH and guard.source.is_unspecialized_nn_module():
            # PyTorch 2.11 checks a parameter's dtype, layout and gradient flag only if it has an attribute to check.
            install_guard(AttrSource(source, "requires_grad").make_guard(GuardBuilder.CONSTANT_MATCH))
