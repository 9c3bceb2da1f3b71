"""Refines a classifier's labels with the target's own structure; see docs/default-method.md."""
