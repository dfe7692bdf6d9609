"""The only package that names PyTorch's private APIs, so that a new release is checked in one place."""
