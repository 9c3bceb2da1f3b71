"""Versioned file formats, atomic writes, and the output directory of a run."""
