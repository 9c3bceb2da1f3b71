"""Accuracy when an encoder is trained: on signals, small images and photographs."""
