"""Inference with a finished run's model. Imports neither the trainer nor the kernels."""

from pda_fast.inference.classifier import Classifier, load

__all__ = ["Classifier", "load"]
