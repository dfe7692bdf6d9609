"""The type that tells a loader what its prologue is."""

from voxfuse.codegen.syntax import CPP_TYPES, block, float_literal
from voxfuse.region import NO_PROLOGUE, Piece, Prologue


def _apply(piece: Piece) -> str:
    body, operands_read = [], 0
    for index, step in enumerate(piece.steps[1:], 1):
        if step.operation == "operand":
            expression, operands_read = f"operands[{operands_read}]", operands_read + 1
        elif step.operation == "constant":
            expression = float_literal(step.constant)
        else:
            expression = f"{step.operation}::apply({', '.join(f'v{earlier}' for earlier in step.inputs)})"
        body.append(f"const float v{index} = {expression};")
    return block("static VF_DEVICE float apply(float v0, const float* operands)", [*body, f"return v{len(body)};"])


def prologue_members(prologue: Prologue) -> list[str]:
    if prologue == NO_PROLOGUE:
        return ["using Prologue = NoPrologue;"]
    lines, types = [], []
    for index, (piece, slot) in enumerate(zip(prologue.pieces, prologue.slots, strict=True)):
        arguments = index, slot, *piece.upsampling, *(CPP_TYPES[dtype] for dtype in piece.operands)
        types.append(f"Piece<{', '.join(map(str, arguments))}>")
        if piece.has_steps:
            members = ["static constexpr bool kHasSteps = true;", _apply(piece)]
            lines.append(block(f"struct Piece{index} : {types[-1]}", members, "};"))
            types[-1] = f"Piece{index}"
    return [*lines, f"using Prologue = voxfuse::Prologue<{', '.join([str(prologue.axis), *prologue.edges, *types])}>;"]
