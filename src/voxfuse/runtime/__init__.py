"""This package compiles, caches and launches kernels, on a GPU or the emulator. It knows nothing of convolutions."""
