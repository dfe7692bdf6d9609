"""Algebraic rewrites that make more of a graph fusible, or save work."""
