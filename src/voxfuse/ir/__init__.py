"""This package holds frozen data that says what a kernel computes, and on which tensors. It needs no PyTorch."""
