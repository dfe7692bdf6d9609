"""This package chooses a kernel and its schedule for a problem and a GPU. It times nothing, so it runs anywhere."""
