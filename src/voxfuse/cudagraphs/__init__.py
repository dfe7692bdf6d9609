"""Replays a compiled graph as a CUDA graph where the host is slower than the GPU. No value outlives a call."""
