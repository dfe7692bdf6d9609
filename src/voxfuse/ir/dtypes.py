"""These are the element types that the kernels take, by their names in PyTorch."""

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
