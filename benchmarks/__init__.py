"""Timings against PyTorch baselines. Run them with `make bench`."""
