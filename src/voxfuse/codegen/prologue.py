"""Generates the C++ type that tells the producer what its prologue is."""

from voxfuse.codegen.cpp import CPP_TYPES, apply_function, block
from voxfuse.ir.region import NO_PROLOGUE, Prologue


def prologue_members(prologue: Prologue) -> list[str]:
    if prologue == NO_PROLOGUE:
        return ["using Prologue = NoPrologue;"]
    lines, types = [], []
    for index, (piece, tensor) in enumerate(zip(prologue.pieces, prologue.tensor_indices, strict=True)):
        arguments = index, tensor, *piece.upsampling, *(CPP_TYPES[dtype] for dtype in piece.operands[piece.paired :])
        types.append(f"Piece<{', '.join(map(str, arguments))}>")
        if piece.has_exprs:
            apply = apply_function(piece.exprs, "float v0, const float* operands")
            members = [f"static constexpr bool kHasExprs = true{', kPaired = true' * piece.paired};", apply]
            lines.append(block(f"struct Piece{index} : {types[-1]}", members, "};"))
            types[-1] = f"Piece{index}"
    return [*lines, f"using Prologue = voxfuse::Prologue<{', '.join([str(prologue.axis), *prologue.edges, *types])}>;"]
