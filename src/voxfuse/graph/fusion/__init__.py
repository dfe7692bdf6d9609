"""Grows a region around each convolution, and replaces it with one operator."""
