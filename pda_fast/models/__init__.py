"""The networks that the methods train, and the trained model with its serialization."""
