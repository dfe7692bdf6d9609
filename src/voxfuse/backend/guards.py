"""Makes Dynamo trace a graph again when something changes that its own guards do not check."""

from voxfuse._compat.dynamo import add_guard, add_missing_module_guards
from voxfuse._compat.eager import is_in_backward
from voxfuse.config import CompileSettings


def add_guards(settings: CompileSettings) -> None:
    def still_hold() -> bool:
        current = CompileSettings.current(settings.tune, settings.precision)
        if is_in_backward():
            # A checkpoint runs the graph again on autograd's thread, which has none of the caller's switches.
            current = current._replace(strict=settings.strict, emulate=settings.emulate)
        return current == settings

    add_guard(still_hold, f"voxfuse's switches are {settings}")
    add_missing_module_guards()
