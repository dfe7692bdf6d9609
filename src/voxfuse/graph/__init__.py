"""Finds regions in ATen graphs and replaces them with our operators. Knows nothing of CUDA."""
