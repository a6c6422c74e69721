"""`extern eye(x: [B, 3, H, W]) -> [B, 512]`: a block whose module the caller supplies."""

from functools import lru_cache
from typing import Any

from netdsl import limits
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.layer_names import name_problem
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.site import Site
from netdsl.evaluator import annotations
from netdsl.evaluator.expressions import Expressions
from netdsl.evaluator.values import Environment, Instance
from netdsl.operators.extern import ANY_AXES, ANY_SIZE, Extern, Signature
from netdsl.operators.validation import SETTINGS
from netdsl.shapes.dims import Poly, symbol, symbols_of
from netdsl.syntax import tree


def declare_extern(expressions: Expressions, node: tree.Extern, free: list[str]) -> None:
    """`free` are the network's dimensions. As in a block's annotation, their names are bound afresh."""
    outer, name, builder = expressions.environment, node.name.name, expressions.calls.builder
    value: Any = POISON
    expressions.environment = Environment(outer)
    try:
        operator = _operator(expressions, node, free)
        known, layer = builder.externs.get(name) or (operator, builder.add_extern(operator, Site(node.span)))
        # An imported network declares its own again in each call.
        if known.declaration != operator.declaration or layer.preset.site.span != node.span:
            related = (Label(layer.preset.site.span, "first here"),)
            raise Refusal("E_NAME", f"the extern `{name}` is declared twice", node.name.span, related=related)
        value = Instance(known, layer)
    except (Refusal, AlreadyReported) as error:
        expressions.state.reporter.fail(error)
        outer.callables[name] = POISON
    finally:
        expressions.environment = outer
    outer.assign(name, value)


def _operator(expressions: Expressions, node: tree.Extern, free: list[str]) -> Extern:
    name, environment = node.name.name, expressions.environment
    if problem := name_problem(name):
        raise Refusal(problem[0], problem[1], node.name.span, problem[2])
    if not node.parameters:
        raise argument_error(
            f"`{name}` has no input", node.span, f"write `extern {name}(x: [B, 16]) -> [B, 4]`"
        )
    shapes = {}
    for key, shape, default in node.parameters:
        if shape is None or default or key.name in SETTINGS:
            message = "an extern's parameter is a tensor, with a shape and no default"
            if key.name in SETTINGS:
                message = f"every call takes `{key.name}=` already"
            raise argument_error(message, key.span, "write `x: [B, 16]`")
        shapes[key.name] = annotations.read_shape(shape)
    for axis in (axis for shape in shapes.values() for axis in shape.axes):
        is_unbound = isinstance(axis, tree.Name) and (axis.name in free or not environment.owner(axis.name))
        if is_unbound and (dimension := axis.span.text)[0].isupper():
            environment.assign(dimension, symbol(dimension))
    inputs = {key: _signature(expressions, shape) for key, shape in shapes.items()}
    outputs = []
    for written in map(annotations.read_shape, node.results):
        outputs.append(_signature(expressions, written))
        has_axes = any(ANY_AXES in each.sizes for each in inputs.values())
        if ANY_SIZE in outputs[-1].sizes or (ANY_AXES in outputs[-1].sizes and not has_axes):
            raise argument_error("the sizes of an extern's result must follow from its inputs", written.span)
    return _interned(name, tuple(inputs.items()), tuple(outputs))


@lru_cache(maxsize=1024)
def _interned(name: str, inputs: tuple[tuple[str, Signature], ...], outputs: tuple[Signature, ...]) -> Extern:
    """Layers are compared by the identity of their operators, also between variants and between programs."""
    return Extern(name, dict(inputs), outputs)


def _signature(expressions: Expressions, written: annotations.WrittenShape) -> Signature:
    sizes: list[Any] = []
    for axis in written.axes:
        if annotations.is_wildcard(axis) or annotations.is_ellipsis(axis):
            sizes.append(axis.span.text)
            continue
        size = annotations.size_of(expressions, axis)
        if isinstance(size, Poly):
            size = expressions.state.decided(size, axis.span, "an extern's shape")
        if unbound := symbols_of(size) - expressions.environment.values.keys():
            advice = f"give an axis of one of its inputs the size `{min(unbound)}`"
            raise Refusal(
                "E_NAME", f"{min(unbound)} cannot be read off the extern's inputs", axis.span, advice
            )
        if isinstance(size, int) and size > limits.SIZE:
            raise argument_error(f"a size is at most {limits.SIZE:,}", axis.span)
        sizes.append(size)
    return Signature(written.dtype, tuple(sizes))
