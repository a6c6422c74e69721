"""Corrects a keyword that is misspelt, or is spelt as torch or Keras have it."""

from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import respelling
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import FLOATS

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
    "attention_mask": "mask",
}
#: torch's masks of the scores, as opposed to its masks of the keys.
_SCORE_MASKS = ("attn_mask", "src_mask", "tgt_mask", "memory_mask")


def keyword_fixes(site: Site, key: Span, value: object, known: list[str]) -> list[Fix]:
    """For a keyword that names none of the `known` arguments."""
    fix = argument_respelling(key, known)
    return _mask_fixes(site, key, value, known) or ([fix] if fix else [])


def _mask_fixes(site: Site, key: Span, value: object, known: list[str]) -> list[Fix]:
    """For one of torch's masks, which are True for what to hide. Ours is True for what to keep."""
    is_for_scores, written = key.text in _SCORE_MASKS, site.argument(key.text)
    if "mask" not in known or not (is_for_scores or key.text.endswith("key_padding_mask")):
        return []
    sense = "`mask` is True for what to keep, the opposite of torch's"
    if not isinstance(value, Port):
        return [Fix(sense)]
    if is_for_scores and value.rank == 2:
        return [Fix(f"for a triangle pass `causal=True`, and otherwise a `mask` of [B, T, T]; {sense}")]
    if value.dtype in FLOATS and is_for_scores:
        return [Fix("what is added to the scores is called `score_bias`", (Edit(key, "score_bias"),))]
    if value.dtype == "bool":
        edits = site.insert_layer("~", written)
    else:
        edits = (Edit(written, f"({written.text} == 0)"),)
    fixes = [Fix(f"write `mask={edits[0].text}`: {sense}", (Edit(key, "mask"), *edits))] if edits else []
    if key.text == "attn_mask":
        advice = f"but write `mask={written.text}` if it was made for `scaled_dot_product_attention`"
        fixes.append(Fix(advice, (Edit(key, "mask"),)))
    return fixes


def argument_respelling(span: Span, known: list[str]) -> Fix | None:
    if (ours := _ARGUMENTS.get(span.text)) in known:
        return Fix(f"here it is called `{ours}`", (Edit(span, str(ours)),))
    if span.text == "activation":
        return Fix("an activation is a layer of its own: write `relu()` on the next line")
    return respelling(span, known)
