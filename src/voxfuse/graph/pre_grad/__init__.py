"""These passes run before the forward and backward graphs are split, and so shape both."""
