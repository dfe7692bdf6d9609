"""Small pieces of C++ text."""

import math
from collections.abc import Iterable
from textwrap import indent

CPP_TYPES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16", "int32": "int", "int64": "long long"}


def float_literal(value: float) -> str:
    if math.isnan(value):
        return "infinity() * 0"
    # As a double, so that C++ rounds it to float as PyTorch does.
    return f"{'-' * (value < 0)}infinity()" if math.isinf(value) else f"float({value!r})"


def block(opening: str, lines: Iterable[str], closing: str = "}") -> str:
    return "\n".join([f"{opening} {{", *(indent(line, "  ") for line in lines), closing])


def translation_unit(name: str, headers: Iterable[str], definitions: Iterable[str]) -> str:
    includes = "".join(f'#include "{header}.cuh"\n' for header in headers)
    body = "\n\n".join(definitions)
    return f"{includes}\nnamespace voxfuse::{name} {{\n\n{body}\n\n}}  // namespace voxfuse::{name}\n"
