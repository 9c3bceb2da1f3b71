"""The state that `SelectiveSGD` defers: unmaterialized gradients, and updates that are not yet written."""
