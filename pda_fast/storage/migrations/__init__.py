"""Converts older storage formats as they are loaded. No other package depends on an older format."""
