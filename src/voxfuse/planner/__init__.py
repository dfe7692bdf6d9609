"""Chooses a kernel and its tiling for a problem and a GPU. Pure, so it runs and is tested anywhere."""
