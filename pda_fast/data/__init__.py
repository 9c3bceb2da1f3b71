"""Dataset readers and batch loaders. This package does not depend on the adaptation methods."""
