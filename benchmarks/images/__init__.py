"""Benchmarks of the image pipeline and of whole runs on images."""
