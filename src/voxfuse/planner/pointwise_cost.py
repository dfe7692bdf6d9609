"""Estimates what the expressions of a prologue or an epilogue cost."""

from voxfuse.ir.region import Expr

# An operation that is not listed takes one instruction.
_INSTRUCTIONS = {
    "input": 0, "convolution": 0, "operand": 0, "constant": 0, "Negate": 0, "Abs": 0, "channels": 2.5, "row": 2,
    "Divide": 2, "Reciprocal": 6, "Sqrt": 8, "Rsqrt": 4, "Exp": 2, "Sigmoid": 5,
    "Expm1": 11, "Log": 22, "Log1p": 28, "Erf": 24, "Tanh": 16, "Power": 60, "Remainder": 60,
    "OnePlusErf": 13, "OnePlusTanh": 6, "TanhOfSoftplus": 10,
}  # fmt: skip


def instructions_of(expr: Expr) -> float:
    """Returns the instructions that the expression takes for one value."""
    return _INSTRUCTIONS.get(expr.operation, 1)
