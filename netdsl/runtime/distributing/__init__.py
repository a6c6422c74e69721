"""Lays a model out over a process group, with torch's FSDP2, DTensor and activation checkpointing."""

from netdsl.runtime.distributing.applying import distribute

__all__ = ["distribute"]
