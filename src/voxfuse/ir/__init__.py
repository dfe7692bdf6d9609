"""Frozen data that says what a kernel computes, and on which tensors. It does not import PyTorch."""
