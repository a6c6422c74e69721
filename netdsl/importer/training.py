"""Keeps what a module does only in training."""

from itertools import permutations
from math import isclose

from netdsl.importer.likeness import Fingerprints
from netdsl.importer.rewriting import Readers, rewrite
from netdsl.importer.trace import Node, Trace, Value, operands


def _unscaled(value: Value) -> tuple[Value, float]:
    """A value before it was multiplied or divided by a number, and that factor."""
    for op in "*/":
        match operands(value, op):
            case [Value() as x, float() | int() as number] if number:
                return x, number if op == "*" else 1 / number
            case [float() | int() as number, Value() as x] if op == "*":
                return x, number
    return value, 1.0


def _coin(value: Value) -> tuple[Value, float] | None:
    """For zeros and ones at random: the noise that they come from, and the share of ones."""
    while cast := operands(value, "cast"):
        value = cast[0]
    match value.op, operands(value, value.op):
        case "floor", [total]:
            sides = sorted(operands(total, "+"), key=lambda side: not isinstance(side, Value))
            noise, share = sides or (None, None)
        case "<" | "<=", [noise, share]:
            pass
        case ">" | ">=", [noise, float() as rate]:
            share = 1 - rate
        case _:
            return None
    if isinstance(noise, Value) and noise.op == "rand" and isinstance(share, float) and 0 < share <= 1:
        return noise, share
    return None


def _drop_path(node: Node, readers: Readers) -> Value | None:
    """Stochastic depth, or dropout by hand: `x * coin / keep`, in any order."""
    product, outer = _unscaled(node.outputs[0])
    sides = operands(product, "*")
    if len(sides) != 2 or not all(isinstance(side, Value) for side in sides):
        return None
    for data, mask in (sides, sides[::-1]):
        mask, factor = _unscaled(mask)
        if not (coin := _coin(mask)):
            continue
        noise, keep = coin
        inner = _unscaled(data)
        x, factor = (inner[0], factor * inner[1]) if isclose(inner[1] * keep, 1) else (data, factor)
        is_scaled, rate = isclose(outer * factor * keep, 1), round(1 - keep, 12)
        is_scaled_later = any(
            each and isclose(_unscaled(each.outputs[0])[1] * keep, 1) for each in readers[product]
        )
        if not is_scaled and (outer * factor != 1 or is_scaled_later):
            continue
        if x.rank > 1 and noise.shape == (x.shape[0], *[1] * (x.rank - 1)):
            return x.then("drop_path", rate, scale_by_keep=is_scaled)
        if noise.shape == x.shape and is_scaled:
            return x.then("dropout", rate)
    return None


def _sample_normal(node: Node, readers: Readers) -> Value | None:
    """`mean + noise * exp(log_var / 2)`."""
    for mean, spread in permutations(operands(node.outputs[0], "+"), 2):
        for noise, deviation in permutations(operands(spread, "*"), 2):
            if (
                isinstance(mean, Value)
                and isinstance(noise, Value)
                and noise.op == "randn"
                and operands(deviation, "exp")
            ):
                log_var, factor = _unscaled(operands(deviation, "exp")[0])
                if factor == 0.5 and mean.shape == noise.shape == log_var.shape:
                    return mean.then("sample_normal", log_var)
    return None


def first_difference(training: Trace, evaluating: Trace) -> Node | None:
    """Gives the training trace our own layers for its noise. Finds where it still differs from the other."""
    rewrite(training, _drop_path)
    if all(node.op != "randn" for node in evaluating.nodes()):
        rewrite(training, _sample_normal)
    prints = Fingerprints()
    results = prints.of(evaluating)
    known = range(prints.count)
    if prints.of(training) == results:
        return None
    # Otherwise it leaves out something that the other does.
    if found := prints.first_new(training, known):
        return found
    prints = Fingerprints()
    prints.of(training)
    known = range(prints.count)
    prints.of(evaluating)
    return prints.first_new(evaluating, known) or evaluating.nodes()[-1]
