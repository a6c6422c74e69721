"""`netdsl.freeze`: a faster copy of a model, for inference only."""

from netdsl.runtime.freezing.frozen import freeze

__all__ = ["freeze"]
