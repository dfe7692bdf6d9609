"""Defines the benchmark's workloads, checks them, and times them beside PyTorch."""
