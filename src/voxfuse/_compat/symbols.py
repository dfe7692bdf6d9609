"""The private APIs with which a symbolic size of Dynamo's graph is given a new symbol."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._guards import ChainedSource
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, TrackedFake


@dataclass(frozen=True)
class _QuotientSource(ChainedSource):
    """Tells Dynamo's guards how to read a quotient from the arguments of a call."""

    divisor: int

    @property
    def _name_template(self) -> str:
        return f"({{0}} // {self.divisor})"


def conditions_on(size: torch.SymInt) -> list[sympy.Basic]:
    """Returns the guards that ask about this size and about no other."""
    guards = (size.node.shape_env.replace(guard.expr) for guard in size.node.shape_env.guards)
    return [guard for guard in guards if guard.free_symbols == {size.node.expr}]


def replace_by_quotient(placeholder: Node, divisor: int) -> torch.SymInt:
    """Makes a size `divisor * q + remainder` wherever it occurs, and returns the new symbol q."""
    size: Any = placeholder.meta["example_value"].node
    environment, (quotient, remainder) = size.shape_env, divmod(size.hint, divisor)
    source = _QuotientSource(placeholder._dynamo_source, divisor)  # type: ignore[attr-defined]
    symbol = environment.create_symbol(quotient, source, DimDynamic.DYNAMIC)
    result: torch.SymInt = environment.create_symintnode(symbol, hint=quotient, source=source)
    environment.tracked_fakes.append(TrackedFake(result, source, None))
    environment._set_replacement(size.expr, divisor * symbol + remainder, "voxfuse")
    return result
