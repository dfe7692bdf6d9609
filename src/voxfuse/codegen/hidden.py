"""Generates the C++ type that tells a main loop what its hidden layer is."""

from collections.abc import Sequence
from itertools import accumulate

from voxfuse.codegen.cpp import block, scalar_lines
from voxfuse.ir.region import HiddenLayer, Span, first_columns
from voxfuse.planner.conv.hidden import CHUNK_CHANNELS, chunks_of, steps_of


def _span_table(name: str, spans: Sequence[Span]) -> str:
    """Device code cannot index a constant array that is a member, so the table lies in a function."""
    fields = zip(spans, first_columns(spans), accumulate(map(steps_of, spans), initial=0), strict=False)
    rows = [
        f"{{{span.first // CHUNK_CHANNELS}, {span.channels // CHUNK_CHANNELS}, {int(span.has_ones)}, {column}, {step}}}"
        for span, column, step in fields
    ]
    body = [f"constexpr Span kSpans[] = {{{', '.join(rows)}}};", "return kSpans[index];"]
    return block(f"static VF_CONSTEXPR Span {name}(int index)", body)


def hidden_struct(layer: HiddenLayer) -> str:
    counts = {
        "Width": layer.width,
        "Expansions": len(layer.expansions),
        "Steps": sum(map(steps_of, layer.expansions)),
        "Columns": first_columns(layer.expansions)[-1],
        "Results": len(layer.results),
        "Products": len(layer.products),
        "ProductColumns": first_columns(layer.products)[-1],
        "MostChunks": max(map(chunks_of, layer.products), default=0),
    }
    body = [*scalar_lines(layer.exprs), *(f"results[{i}] = v{expr};" for i, expr in enumerate(layer.results))]
    members = [
        *(f"static constexpr int k{name} = {count};" for name, count in counts.items()),
        _span_table("expansion", layer.expansions),
        *[_span_table("product", layer.products)] * bool(layer.products),
        block("static VF_DEVICE void apply(float v0, const float* operands, float* results)", body),
    ]
    return block("struct Hidden", members, "};")
