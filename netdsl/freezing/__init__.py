"""`netdsl.freeze`: a faster copy of a model, for inference only."""

from netdsl.freezing.frozen import freeze

__all__ = ["freeze"]
