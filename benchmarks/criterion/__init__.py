"""Accuracy and speed of `PartialAdaptationLoss` in ordinary training loops."""
