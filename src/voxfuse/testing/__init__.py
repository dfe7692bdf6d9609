"""Loads model files, holds results against float64, and times them."""
