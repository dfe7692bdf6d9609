"""Compiles, caches and launches kernels, on a GPU or on the emulator. Knows nothing of convolutions."""
