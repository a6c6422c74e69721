"""Checkpoints as headers and keys. Nothing here imports torch."""
