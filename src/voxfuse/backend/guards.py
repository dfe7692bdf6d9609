"""Makes Dynamo trace a graph again when something changes that its own guards do not check."""

from voxfuse._compat.dynamo import add_guard, add_missing_module_guards
from voxfuse._compat.eager import is_in_backward
from voxfuse.config import CompileSettings, LaunchSettings, switches


def add_guards(settings: CompileSettings) -> None:
    def still_hold() -> bool:
        # A checkpoint runs the graph again on autograd's thread, which has none of the caller's switches.
        are_same = (switches.strict == settings.strict and switches.emulate == settings.emulate) or is_in_backward()
        return are_same and LaunchSettings.current() == settings.launch

    add_guard(still_hold, f"voxfuse's switches are {settings}")
    add_missing_module_guards()
