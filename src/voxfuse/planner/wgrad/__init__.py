"""This package plans the kernel that computes a weight gradient (wgrad)."""
