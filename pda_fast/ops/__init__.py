"""The fused loss's kernels: execution plans, autograd integration, and one module per backend."""
