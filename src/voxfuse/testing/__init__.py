"""Loads model files, compares results with float64, and times them."""
