"""The rule for torch's fused attention."""

from math import inf, sqrt
from typing import Any

from netdsl.importer.lifting.dropout import rate_in_training
from netdsl.importer.lifting.elementwise import where
from netdsl.importer.lifting.layout import expand, reshaped, unsqueeze, with_rank
from netdsl.importer.lifting.table import cast, fixed, lifts, require_equal
from netdsl.importer.trace import Trace, Value


@lifts("scaled_dot_product_attention")
def scaled_dot_product(
    t: Trace,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if attn_mask and query.rank < 4:
        q, k, v, mask = (unsqueeze(t, with_rank(x, 3), 1) for x in (query, key, value, attn_mask))
        result = scaled_dot_product(t, q, k, v, mask, dropout_p, is_causal, scale)
        return reshaped(result, query.shape[:-1] + result.shape[-1:])
    rank = max(query.rank, 3)
    q, k, v = (with_rank(x, rank) for x in (query, key, value))
    options: dict[str, Any] = {}
    if is_causal:
        require_equal(t, q.shape[-2], k.shape[-2])
        options["causal"] = True
    if attn_mask:
        mask = expand(t, attn_mask, (*with_rank(attn_mask, rank).shape[:-1], k.shape[-2]))
        if mask.dtype != "bool":
            options["score_bias"] = mask
        elif mask.shape[-3] == 1:
            options["mask"] = reshaped(mask, mask.shape[:-3] + mask.shape[-2:])
        else:
            options["score_bias"] = cast(where(t, mask, 0.0, -inf), q.dtype)
    if scale is not None and abs((scale := fixed(t, scale)) * sqrt(fixed(t, q.shape[-1])) - 1) > 1e-12:
        options["scale"] = float(scale)
    if dropout_p:
        options["dropout"] = rate_in_training(t, dropout_p, True)
    fixed(t, q.shape[-1])
    result = q.then("scaled_dot_product", k, v, **options)
    return reshaped(result, result.shape[rank - query.rank :])
