"""Replays a compiled graph as a CUDA graph where the host is slower than the GPU. It holds no memory between steps."""
