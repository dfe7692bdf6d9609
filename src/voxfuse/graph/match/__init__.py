"""Recognises operators and patterns in an ATen graph, and changes nothing."""
