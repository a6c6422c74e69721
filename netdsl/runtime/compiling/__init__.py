"""`netdsl.compile`: `torch.compile` with a shorter wait."""

from netdsl.runtime.compiling.blocks import compile

__all__ = ["compile"]
