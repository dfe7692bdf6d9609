"""Small pieces of C++ text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from textwrap import indent

from voxfuse.region import Step

CPP_TYPES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16", "int32": "int", "int64": "long long"}


def float_literal(value: float) -> str:
    if math.isnan(value):
        return "infinity() * 0"
    # As a double, so that C++ rounds it to float as PyTorch does.
    return f"{'-' * (value < 0)}infinity()" if math.isinf(value) else f"float({value!r})"


def step_lines(steps: Sequence[Step], forms: Mapping[str, str], pointwise: str) -> Iterator[str]:
    """Defines v1, v2 and so on. A step that is no row of operations.cuh takes its expression from `forms`."""
    operand = 0
    for index, step in enumerate(steps[1:], 1):
        inputs, constant = ", ".join(f"v{earlier}" for earlier in step.inputs), float_literal(step.constant)
        expression = forms.get(step.operation, pointwise).format(
            operation=step.operation, reduction=step.reduction, inputs=inputs, constant=constant, operand=operand
        )
        yield f"const auto v{index} = {expression};"
        operand += step.operation == "operand"


def block(opening: str, lines: Iterable[str], closing: str = "}") -> str:
    return "\n".join([f"{opening} {{", *(indent(line, "  ") for line in lines), closing])


def translation_unit(name: str, headers: Iterable[str], definitions: Iterable[str]) -> str:
    includes = "".join(f'#include "{header}.cuh"\n' for header in headers)
    body = "\n\n".join(definitions)
    return f"{includes}\nnamespace voxfuse::{name} {{\n\n{body}\n\n}}  // namespace voxfuse::{name}\n"
