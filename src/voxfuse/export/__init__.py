"""Writes a model as one file that needs only PyTorch and nvcc."""
