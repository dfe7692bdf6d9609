"""This package plans the convolution kernel, which runs the forward pass and dgrad."""
