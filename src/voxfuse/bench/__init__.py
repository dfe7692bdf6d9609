"""Workloads, and the checking and timing of them beside PyTorch."""
