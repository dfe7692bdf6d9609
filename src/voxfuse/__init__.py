"""Fused CUDA kernels for 3D-convolution models in PyTorch."""

from voxfuse import functional, nn
from voxfuse.api import explain, optimize
from voxfuse.config import emulate, strict

__all__ = ["emulate", "explain", "functional", "nn", "optimize", "strict"]
