"""Plans the convolution kernel, which runs the forward pass and dgrad."""
