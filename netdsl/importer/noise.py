"""Finds our own layers in the noise that a module draws by hand."""

from itertools import permutations
from math import isclose

from netdsl.importer.rewriting import Readers, either_order, made_by, unscaled
from netdsl.importer.trace import Node, Value


def _coin(value: Value) -> tuple[Value, float] | None:
    """For zeros and ones at random: the noise that they come from, and the share of ones."""
    while cast := made_by(value, "cast"):
        value = cast.args[0]
    match value.op, value.node and value.node.args:
        case "floor", [total] if added := made_by(total, "+"):
            noise, share = sorted(added.args, key=lambda side: not isinstance(side, Value))
        case "<" | "<=", [noise, share]:
            pass
        case ">" | ">=", [noise, float() as rate]:
            share = 1 - rate
        case _:
            return None
    if made_by(noise, "rand") and isinstance(share, float) and 0 < share <= 1:
        return noise, share
    return None


def _serves_only(noise: Value, node: Node, readers: Readers) -> bool:
    """A layer draws anew, so it cannot stand for noise that is used twice."""
    while len(readers[noise]) == 1 and (reader := readers[noise][0]):
        if reader is node:
            return True
        noise = reader.outputs[0]
    return False


def drop_path(node: Node, readers: Readers) -> Value | None:
    """Stochastic depth, or dropout by hand: `x * coin / keep`, in any order."""
    (result,) = node.outputs
    product, outer = unscaled(result)
    if not (times := made_by(product, "*")) or len(times.inputs) != 2 or product.dtype != result.dtype:
        return None
    for data, mask in either_order(times):
        mask, factor = unscaled(mask)
        if not (coin := _coin(mask)):
            continue
        noise, keep = coin
        if not _serves_only(noise, times, readers):
            continue
        x: Value = data
        inner = 1.0
        # Other factors, such as a layer scale, stay.
        if (last := made_by(data, "*", "/")) and len(last.inputs) == 1:
            share = unscaled(data)[1] / unscaled(last.inputs[0])[1]
            x, inner = (last.inputs[0], share) if isclose(share * keep, 1) else (x, inner)
        is_scaled, rate = isclose(outer * factor * inner * keep, 1), round(1 - keep, 12)
        is_scaled_later = any(
            each and isclose(unscaled(each.outputs[0])[1] * keep, 1) for each in readers[product]
        )
        if x.dtype != result.dtype or (not is_scaled and (outer * factor * inner != 1 or is_scaled_later)):
            continue
        if x.rank > 1 and noise.shape == (x.shape[0], *[1] * (x.rank - 1)):
            return x.then("drop_path", rate, scale_by_keep=is_scaled)
        if noise.shape == x.shape and is_scaled:
            return x.then("dropout", rate)
    return None


def sample_normal(node: Node, readers: Readers) -> Value | None:
    """`mean + noise * exp(log_var / 2)`."""
    for mean, spread in permutations(node.inputs, 2) if node.op == "+" else ():
        times = made_by(spread, "*")
        for noise, deviation in permutations(times.inputs if times else (), 2):
            if noise.op == "randn" and (exp := made_by(deviation, "exp")):
                log_var, factor = unscaled(exp.args[0])
                is_own = _serves_only(noise, node, readers)
                if is_own and factor == 0.5 and mean.shape == noise.shape == log_var.shape:
                    return mean.then("sample_normal", log_var)
    return None
