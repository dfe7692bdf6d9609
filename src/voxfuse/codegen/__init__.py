"""This package turns a plan into a short instantiation of the kernel templates, and the launches that run it."""
