"""Runs an `Attention` module on packed queries and keys."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from netdsl.runtime.hooks import kind_of
from netdsl.runtime.training.packing import DropoutAsUnpacked, Packing

if TYPE_CHECKING:
    from ops.impl import recompute, recomputing_layers
else:
    from netdsl.ops.impl import recompute, recomputing_layers

#: Many short rows are quicker in one padded call than in a call each.
_MOST_SHORT_ROWS, _SHORT_ROW_ELEMENTS = 16, 2**13


class Rows(NamedTuple):
    """Neighbouring rows of the batch that one call of the kernel serves."""

    rows: int
    #: In each row.
    queries: int
    keys: int
    #: `[queries, keys]` or `[1, keys]`, to be added to the scores. It hides later keys too.
    bias: Tensor | None


class PackedAttention(NamedTuple):
    layer: Any
    queries: Packing
    keys: Packing
    #: Whether any part of the model draws dropout.
    has_dropout: bool
    #: The `Rows` that the layers of this call have worked out.
    known: dict[object, list[Rows] | None]

    def __call__(self, x: Tensor, context: Tensor, **given: Tensor) -> Tensor:
        layer = self.layer
        plain: Any = kind_of(layer)
        with recompute.saving_recipes(layer, context):
            # The skipped positions pay for projecting twice. A frozen weight has no gradient to pay for.
            skips = self.keys.share <= 0.9
            is_frozen = not layer.q_proj.weight.requires_grad
            q = self._project(partial(plain.queries, layer), x, self.queries, again=skips and is_frozen)
            project = partial(plain.keys_and_values, layer)
            k, v = self._project(project, context, self.keys, again=skips or layer.rope is not None)
            if layer.rope is not None:
                q, k = self._rotate(q, k, given.pop("position_ids", None))
            rows = self._rows(q, given)
            mixed = self._mix_by_row(q, k, v, rows) if rows else self._mix_padded(q, k, v, given)
            out: Tensor = self._project(layer.o_proj, mixed, self.queries, again=False)
            return out

    def _project(self, project: Callable[[Tensor], Any], x: Tensor, packing: Packing, again: bool) -> Any:
        again = again and recompute.is_recording(x)
        with (
            DropoutAsUnpacked(packing) if self.has_dropout else nullcontext(),
            recomputing_layers.RecomputableProducts() if again else nullcontext(),
        ):
            return project(x)

    def _rotate(self, q: Tensor, k: Tensor, ids: Tensor | None) -> list[Tensor]:
        def rotate(packing: Packing, *tensors: Tensor) -> list[Tensor]:
            positions = packing.positions if ids is None else packing.pack(ids)
            return list(self.layer.rope(*tensors, positions=positions))

        if self.queries.count == self.keys.count:
            return rotate(self.keys, q, k)
        return rotate(self.queries, q) + rotate(self.keys, k)

    def _rows(self, q: Tensor, given: dict[str, Tensor]) -> list[Rows] | None:
        """None where the layer's own kernel is needed, or is quicker."""
        kernel, mask = self.layer.kernel, given.get("mask")
        extras = [getattr(kernel, name, None) for name in ("window", "cap", "position_bias")]
        is_special = any(extra is not None for extra in extras) or (kernel.training and kernel.dropout)
        if is_special or "score_bias" in given or (mask is not None and mask.ndim > 2) or not q.is_cpu:
            return None
        key = self.queries, self.keys, mask, kernel.causal, q.dtype
        if key not in self.known:
            self.known[key] = _split_rows(self.queries, self.keys, mask, kernel.causal, q)
        rows = self.known[key]
        return rows if rows and len(rows) <= max(_MOST_SHORT_ROWS, q.numel() // _SHORT_ROW_ELEMENTS) else None

    def _mix_by_row(self, q: Tensor, k: Tensor, v: Tensor, rows: list[Rows]) -> Tensor:
        kernel = self.layer.kernel
        queries, keys = [row.rows * row.queries for row in rows], [row.rows * row.keys for row in rows]
        parts = [(q, k, v)]
        if len(rows) > 1:
            parts = list(
                zip(*map(partial(torch.split, dim=2), (q, k, v), (queries, keys, keys)), strict=True)
            )
        mixed = [
            F.scaled_dot_product_attention(
                _as_batch(own_q, row.rows),
                _as_batch(own_k, row.rows),
                _as_batch(own_v, row.rows),
                attn_mask=row.bias,
                is_causal=kernel.causal and row.bias is None,
                scale=kernel.scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
            for row, (own_q, own_k, own_v) in zip(rows, parts, strict=True)
            if row.queries
        ]
        return recompute.recomputable(_join(*mixed), _join, *mixed)

    def _mix_padded(self, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Tensor]) -> Tensor:
        """A key that is not live is masked, or comes after every query that is."""

        def pad(packing: Packing, x: Tensor) -> Tensor:
            return packing.unpack(x.transpose(1, 2))

        def pack(heads: Tensor) -> Tensor:
            return queries.pack(heads.transpose(1, 2).flatten(2))

        queries, padded = self.queries, []
        for packing, x in ((queries, q), (self.keys, k), (self.keys, v)):
            out = pad(packing, x)
            out = out if packing.is_full else recompute.recomputable(out, partial(pad, packing), x)
            padded.append(out.transpose(1, 2))
        mixed = self.layer.kernel(*padded, **given)
        return pack(mixed) if queries.is_full else recompute.recomputable(pack(mixed), pack, mixed)


def _as_batch(x: Tensor, rows: int) -> Tensor:
    """[1, heads, rows * T, d] -> [rows, heads, T, d]"""
    return x if rows == 1 else torch.unflatten(x[0], 1, (rows, -1)).transpose(0, 1)


def _join(*mixed: Tensor) -> Tensor:
    """Each [rows, heads, T, d] -> together [1, N, heads * d]"""
    tokens = torch.cat([x.transpose(1, 2).flatten(0, 1) for x in mixed])
    return tokens.view(1, len(tokens), -1)


def _split_rows(
    queries: Packing, keys: Packing, mask: Tensor | None, causal: bool, like: Tensor
) -> list[Rows] | None:
    """In self-attention the keys include the queries, and so may hold positions that the mask hides."""
    kept = keys.mask if mask is None else keys.mask & mask
    found = []
    for row, (asking, held, seen) in enumerate(
        zip(queries.lengths, keys.lengths, kept.sum(1).tolist(), strict=True)
    ):
        if asking and not held:
            return None
        bias = None
        if asking and (seen < held or (causal and asking < held)):
            columns = keys.mask[row].nonzero().T
            visible = kept[row, columns]
            if causal:
                visible = visible & (queries.mask[row].nonzero() >= columns)
            bias = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        found.append(Rows(1, asking, held, bias))
    groups = [list(alike) for _, alike in groupby(found, lambda row: (row.queries, row.keys, id(row.bias)))]
    return [group[0]._replace(rows=len(group)) for group in groups]
