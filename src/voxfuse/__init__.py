"""Fused CUDA kernels for convolutional models in PyTorch, 3D ones first."""

from voxfuse import functional, nn
from voxfuse.api import optimize, restore
from voxfuse.api.explain import explain
from voxfuse.config import emulate, strict
from voxfuse.ops.watching import watch

__all__ = ["emulate", "explain", "functional", "nn", "optimize", "restore", "strict", "watch"]
