"""Tensors on their way from a checkpoint into a model."""
