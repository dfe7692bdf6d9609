"""The one table of the element types that the kernels take, by their names in PyTorch."""

from typing import NamedTuple


class DType(NamedTuple):
    bytes: int
    cpp_type: str
    is_operand_only: bool = False  # If set, only tensor cores read it, and a model's own tensors never have it.


FP8 = "float8_e4m3fn"
DTYPES = {
    "float32": DType(4, "float"),
    "float16": DType(2, "Half"),
    "bfloat16": DType(2, "BFloat16"),
    FP8: DType(1, "Float8", is_operand_only=True),
}
ELEMENT_BYTES = {name: dtype.bytes for name, dtype in DTYPES.items()}
