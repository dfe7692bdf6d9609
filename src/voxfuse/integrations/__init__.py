"""Connects voxfuse to programs that build and run their networks themselves, so that a user cannot call `optimize`."""
