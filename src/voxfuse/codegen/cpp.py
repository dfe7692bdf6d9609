"""Writes small pieces of C++ text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from textwrap import indent

from voxfuse.ir.dtypes import DTYPES
from voxfuse.ir.region import Expr

CPP_TYPES = {name: dtype.cpp_type for name, dtype in DTYPES.items()} | {"int32": "int", "int64": "long long"}


def float_literal(value: float) -> str:
    if math.isnan(value):
        return "infinity() * 0"
    # The literal is a double, so that C++ rounds it to float as PyTorch does.
    return f"{'-' * (value < 0)}infinity()" if math.isinf(value) else f"float({value!r})"


def expr_lines(exprs: Sequence[Expr], forms: Mapping[str, str], pointwise: str, operand: int = 0) -> Iterator[str]:
    """Defines v1, v2 and so on. An expression that is no row of operations.cuh takes its text from `forms`.

    `operand` is the number of the first operand.
    """
    for index, expr in enumerate(exprs[1:], 1):
        inputs, constant = ", ".join(f"v{earlier}" for earlier in expr.inputs), float_literal(expr.constant)
        text = forms.get(expr.operation, pointwise).format(
            operation=expr.operation,
            reduction=expr.reduction,
            inputs=inputs,
            constant=constant,
            operand=operand,
        )
        yield f"const auto v{index} = {text};"
        operand += expr.operation == "operand"


def scalar_lines(exprs: Sequence[Expr]) -> list[str]:
    """Defines the expressions for one value, in a function whose parameters are `v0` and an array of `operands`."""
    forms = {"operand": "operands[{operand}]", "constant": "{constant}"}
    return list(expr_lines(exprs, forms, "{operation}::apply({inputs})"))


def block(opening: str, lines: Iterable[str], closing: str = "}") -> str:
    return "\n".join([f"{opening} {{", *(indent(line, "  ") for line in lines), closing])


def apply_function(exprs: Sequence[Expr], parameters: str) -> str:
    """Defines a struct's function `apply`, which returns the last of the expressions for one value."""
    body = scalar_lines(exprs)
    return block(f"static VF_DEVICE float apply({parameters})", [*body, f"return v{len(body)};"])


def translation_unit(name: str, headers: Iterable[str], definitions: Iterable[str]) -> str:
    includes = "".join(f'#include "{header}.cuh"\n' for header in headers)
    body = "\n\n".join(definitions)
    return f"{includes}\nnamespace voxfuse::{name} {{\n\n{body}\n\n}}  // namespace voxfuse::{name}\n"
