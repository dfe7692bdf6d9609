"""Plans the kernel that computes a weight gradient (wgrad)."""
