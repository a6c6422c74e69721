"""Shorter ways through common layers, for the steps of generation.

Between two matrix-vector products the processor's caches are cold, so every module call and small kernel
counts. A shortcut is taken only where no hook, adapter or patch would notice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.runtime.decoding import plain
from netdsl.runtime.hooks import is_bare

Function = Callable[..., Any]
#: By the settings of a rotary layer: the latest positions, and its matrix for them.
Rotations = dict[object, tuple[Tensor, Tensor]]
#: The attribute that marks the positions which a cache has made for one step.
OF_STEP = "of_step"

#: The optional inputs of attention that its shortcuts know.
_PLAIN_INPUTS = {"mask"}
_KERNELS = (
    plain.dot_product.DotProduct,
    plain.dot_product.MaskedDotProduct,
    plain.sliding_window.WindowedDotProduct,
)


def _without_shortcut(layer: Any) -> Any:
    return getattr(layer, "__dict__", {}).get("_without_shortcut", layer)


def is_plain(layer: object, *originals: type) -> bool:
    if not isinstance(layer, nn.Module):
        return False
    return plain.is_copy(type(layer), *originals) and is_bare(_without_shortcut(layer))


def ignores_key_order(kernel: object) -> bool:
    """Whether all that a kernel does with one query is to weigh the keys that it is given."""
    return is_plain(kernel, *_KERNELS) and getattr(kernel, "position_bias", None) is None


def are_matrices(*layers: Any) -> bool:
    """Whether these are linear layers that are nothing more than their weights."""
    return all(is_bare(layer, nn.Linear) and type(layer.weight) is nn.Parameter for layer in layers)


class Shortcuts:
    """Those of one stand-in. Each is made from a layer in eval mode, to which it leaves the other cases."""

    def __init__(self, may_read_values: bool) -> None:
        self.rotations: Rotations = {}
        self.makers: dict[type, Callable[[Any], Function | None]] = {
            plain.attention.Attention: partial(_attention, self.rotations),
            plain.latent_attention.LatentAttention: partial(_latent_attention, self.rotations),
            plain.rotary.Rotary: partial(_rotary, self.rotations),
            plain.rotary.PartialRotary: partial(_rotary, self.rotations),
            plain.feed_forward.GatedFeedForward: _gated,
        }
        if may_read_values:
            self.makers[plain.normalization.RMSNorm] = _norm
        self.by_class: dict[type, Any] = {}

    def changes_to(self, layer: nn.Module) -> dict[str, Any]:
        """The attributes that give a copy of the layer its shortcut, if it has one."""
        if (kind := type(layer)) not in self.by_class:
            found = (maker for original, maker in self.makers.items() if plain.is_copy(kind, original))
            self.by_class[kind] = next(found, None)
        make = self.by_class[kind]
        forward = make(layer) if make and is_bare(layer) else None
        # The layer has no hooks, so a call skips torch's search for them, as that of a compiled layer does.
        return (
            {"forward": forward, "_compiled_call_impl": forward, "_without_shortcut": layer}
            if forward
            else {}
        )


def _on_rows(layer: Any) -> Function:
    return partial(torch.mm if layer.bias is None else partial(torch.addmm, layer.bias), mat2=layer.weight.T)


def _on_columns(layer: Any) -> Function:
    """With the weight on the left, the CPU multiplies a few vectors faster."""
    return layer.weight.mm if layer.bias is None else partial(torch.addmm, layer.bias[:, None], layer.weight)


def _side_by_side(*layers: Any) -> Callable[[Tensor], Sequence[Tensor]] | None:
    """Layers that read the same rows, as one function. An int8 layer brings its own, as `together`."""
    kind = type(layers[0])
    if hasattr(kind, "together") and all(is_bare(layer, kind) for layer in layers):
        joined: Callable[[Tensor], Sequence[Tensor]] = kind.together(*layers)
        return joined
    if not are_matrices(*layers):
        return None
    products = list(map(_on_rows, layers))
    return lambda rows: [product(rows) for product in products]


def _norm(norm: Any) -> Function | None:
    """One vector on the CPU takes two kernels here, where torch's RMS norm takes seven."""
    weight, width, eps = norm.weight, norm.width, norm.eps
    if norm.zero_centered or not weight.is_cpu or weight.dtype.itemsize < 4:
        return None
    zero, dtype = weight.new_zeros(()), weight.dtype

    def run(x: Tensor) -> Any:
        if x.numel() != width or x.dtype != dtype:
            return norm.forward(x)
        length = torch.linalg.vector_norm(x).item()
        return torch.addcmul(zero, x, weight, value=(length * length / width + eps) ** -0.5)

    return run


def _gated(block: Any) -> Function | None:
    if not are_matrices(block.gate, block.up, block.down):
        return _quantized_gated(block)
    if block.up.weight.dtype.itemsize < 4 or not block.up.weight.is_cpu:
        return None  # There, the weight on the left is no faster.
    gate, up, down = map(_on_columns, (block.gate, block.up, block.down))
    activation, width = block.activation, block.up.in_features

    def run(x: Tensor) -> Any:
        is_single = x.numel() == width
        columns = x.reshape(width, 1) if is_single else x.reshape(-1, width).T
        gates, values = gate(columns), up(columns)
        out = down(values.mul_(activation(gates)))
        return (out if is_single else out.T.contiguous()).view_as(x)

    return run


def _quantized_gated(block: Any) -> Function | None:
    inward, outward = _side_by_side(block.gate, block.up), _side_by_side(block.down)
    if not (inward and outward):
        return None

    def run(x: Tensor) -> Tensor:
        gates, values = inward(x.flatten(0, -2))
        return outward(block.activation(gates).mul_(values))[0].view_as(x)

    return run


def _settings(part: Any) -> object:
    """Equal for two modules without weights that were built alike."""
    attributes = getattr(_without_shortcut(part), "__dict__", None)
    if not attributes:
        return part
    public = [value for name, value in attributes.items() if name[0] != "_"]
    parts = [*public, *attributes.get("_modules", {}).values()]
    return type(part), *[each if type(each) in (int, float, bool, str) else _settings(each) for each in parts]


def _rotation(rotations: Rotations, rope: Any) -> Function | None:
    """RoPE at one position is a small matrix, [d, d] or [B, d, d], which the layers that are alike share."""
    if not all(is_plain(part, plain.rotary.Rotary, plain.rotary.PartialRotary) for part in rope.modules()):
        return None
    rope, settings = _without_shortcut(rope), _settings(rope)

    def matrix_at(positions: Tensor, x: Tensor) -> Tensor:
        found = rotations.get(key := (settings, x.shape[-1], x.dtype))
        if found is None or found[0] is not positions:
            basis = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device).expand(len(positions), 1, -1, -1)
            found = rotations[key] = positions, rope(basis, positions=positions)[0].squeeze((0, 1))
        return found[1]

    return matrix_at


def _rotary(rotations: Rotations, rope: Any) -> Function | None:
    matrix_at = _rotation(rotations, rope)

    def run(*tensors: Tensor, positions: Tensor | None = None) -> Any:
        # A program's own position ids may have been changed in place since a matrix was made for them.
        if (
            matrix_at is None
            or positions is None
            or tensors[0].shape[2] > 1
            or not hasattr(positions, OF_STEP)
        ):
            return rope.forward(*tensors, positions=positions)
        matrix = matrix_at(positions, tensors[0])
        return [x @ matrix if matrix.ndim == 2 else (x[:, :, 0] @ matrix)[:, :, None] for x in tensors]

    return run


def _attention(rotations: Rotations, layer: Any) -> Function | None:
    """One token after the first step sees every key, and needs no transposing."""
    rope, q_norm, k_norm, kernel, width = layer.rope, layer.q_norm, layer.k_norm, layer.kernel, layer.head_dim
    inward, outward = _side_by_side(layer.q_proj, layer.k_proj, layer.v_proj), _side_by_side(layer.o_proj)
    matrix_at = rope and _rotation(rotations, rope)
    norms = plain.normalization.RMSNorm, plain.attention.UnitLength
    has_plain_norms = all(norm is None or is_plain(norm, *norms) for norm in (q_norm, k_norm))
    if not (inward and outward and has_plain_norms and ignores_key_order(kernel)) or (rope and not matrix_at):
        return None

    def run(x: Tensor, context: Tensor | None = None, cache: Any = None, **masks: Tensor) -> Any:
        is_next_token = cache is not None and cache.count == 1 and cache.length and cache.batch
        if not is_next_token or context is not None or not masks.keys() <= _PLAIN_INPUTS:
            return layer.forward(x, context, cache, **masks)
        q, k, v = inward(x.flatten(1))
        batch, kv_width = k.shape
        q, k = q.reshape(-1, width), k.reshape(-1, width)
        if q_norm is not None:
            q, k = q_norm(q), k_norm(k)
        if matrix_at is not None:
            matrix = matrix_at(cache.positions(x.device), q)
            if matrix.ndim == 2:
                q, k = q.mm(matrix), k.mm(matrix)
            else:
                q, k = q.view(batch, -1, width).bmm(matrix), k.view(batch, -1, width).bmm(matrix)
        shape = (batch, kv_width // width, -1, width)
        mixed = cache.attend_to_all(kernel, q.view(*shape), k.view(*shape), v.view(*shape), masks.get("mask"))
        return outward(mixed.reshape(batch, -1))[0].view_as(x)

    return run


def _latent_attention(rotations: Rotations, layer: Any) -> Function | None:
    """Moves the expansion from every key and value to the one query and its result."""
    matrix_at = layer.rope and _rotation(rotations, layer.rope)
    if not (ignores_key_order(layer.kernel) and are_matrices(layer.kv_b_proj)) or (
        layer.rope and not matrix_at
    ):
        return None
    heads, rank, widths = layer.heads, layer.kv_rank, [layer.nope_dim, layer.rope_dim]
    by_head = layer.kv_b_proj.weight.view(heads, -1, rank)
    to_keys, to_values = by_head[:, : layer.nope_dim], by_head[:, layer.nope_dim :].mT
    scale = layer.kernel.scale or sum(widths) ** -0.5

    def mix(q: Tensor, past: Tensor, mask: Tensor | None = None) -> Tensor:
        """The heads act as the queries of one head, whose keys and values are the latents."""
        if mask is None:
            return F.scaled_dot_product_attention(q, past, past, scale=scale)
        mask = mask[:, None, None]
        return F.scaled_dot_product_attention(q, past, past, mask, scale=scale).where(mask.any(-1, True), 0)

    def run(x: Tensor, cache: Any = None, **masks: Tensor) -> Any:
        if (
            cache is None
            or cache.count > 1
            or not (cache.length and cache.batch)
            or not masks.keys() <= _PLAIN_INPUTS
        ):
            return layer.forward(x, cache, **masks)
        latent, shared_key = layer.compress(x)
        own, shared = layer.queries(x).squeeze(2).split(widths, dim=-1)
        shared_key = shared_key.squeeze(1)
        if matrix_at is not None:
            matrix = matrix_at(cache.positions(x.device), shared)
            shared, shared_key = shared @ matrix, shared_key @ matrix
        q = torch.cat((own.transpose(0, 1).bmm(to_keys).transpose(0, 1), shared), dim=-1)
        mixed = cache.attend(mix, q[:, None], torch.cat((latent, shared_key), dim=-1)[:, None], **masks)
        values = mixed[:, 0, :, :rank].transpose(0, 1).bmm(to_values)
        return layer.o_proj(values.transpose(0, 1).reshape(len(x), 1, -1))

    return run
