"""Corrects a keyword that is misspelt, or is spelt as torch or Keras have it."""

from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import respelling

_ARGUMENTS = {
    "units": "out_features",
    "filters": "out_channels",
    "strides": "stride",
    "pool_size": "kernel_size",
    "dilation_rate": "dilation",
    "use_bias": "bias",
    "rate": "p",
    "epsilon": "eps",
    "num_heads": "heads",
    "nhead": "heads",
    "is_causal": "causal",
    "embedding_dim": "dim",
    "hidden_size": "hidden",
    "num_layers": "layers",
    "elementwise_affine": "affine",
    "keepdims": "keepdim",
    "axis": "dim",
    "dim": "axis",
    "requires_grad": "trainable",
}


def argument_respelling(span: Span, known: list[str]) -> Fix | None:
    if (ours := _ARGUMENTS.get(span.text)) in known:
        return Fix(f"here it is called `{ours}`", (Edit(span, str(ours)),))
    if span.text == "activation":
        return Fix("an activation is a layer of its own: write `relu()` on the next line")
    return respelling(span, known)
