"""Fused CUDA kernels for 3D-convolution models in PyTorch."""

from voxfuse import functional, nn
from voxfuse.modes import emulate, strict

__all__ = ["emulate", "functional", "nn", "strict"]
