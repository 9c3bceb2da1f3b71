"""One reader for each form of input."""
