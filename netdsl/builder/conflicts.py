"""Explains a failed condition: the shapes, where each number came from, and what would mend it."""

from collections.abc import Iterator, Sequence
from math import isqrt
from typing import Any

from netdsl.builder.blame import Blame
from netdsl.builder.drafts import OpStep, Tensor
from netdsl.builder.inferred_values import resolved
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Fix, Label, Refusal
from netdsl.diagnostics.wording import listing
from netdsl.ir.advice import fix_for, operand_spans
from netdsl.operators import traits
from netdsl.operators.arguments import INFERRED
from netdsl.operators.pattern import parse_pattern
from netdsl.operators.rules import Advice
from netdsl.shapes.dims import Dim, Shape, is_open, show_shape, symbol
from netdsl.shapes.solver import Conflict

_LARGEST_FACTORED = 10**10


def report_conflicts(state: State) -> None:
    """Reports the conditions that waited for a width and then failed."""
    conflicts, state.solver.conflicts = state.solver.conflicts, []
    for conflict in conflicts:
        state.reporter.report(explain(state, conflict), conflict.condition.blame.frame)


def explain(state: State, conflict: Conflict) -> Refusal:
    blame: Blame = conflict.condition.blame
    left, right = state.solver.final(blame.left), state.solver.final(blame.right)
    words = ["?" if is_open(dim) else str(dim) for dim in (left, right)]
    message = blame.message.replace("{0}", words[0]).replace("{1}", words[1])
    related = list(_inferred_from(state, blame))
    fixes = list(_argument_fixes(state, blame, conflict.condition.relation, left, right))
    blamed = blame.step and resolved(state.solver, vars(blame.step.operation.args).get(blame.argument or ""))
    for tensor, axis, found, other in _conflicting_axes(state, blame.tensors, left, right):
        if found == blamed:
            continue
        tensor, axis = _origin_of(state, tensor, axis)
        span = tensor.step.span if tensor.step else state.declared_at.get(tensor)
        if span and span != blame.span and not is_open(found):
            related.append(Label(span, f"{found} comes from here"))
        is_mismatch = conflict.condition.relation == "==" and not blame.argument
        if is_mismatch and isinstance(tensor.step, OpStep) and type(found) is int and type(other) is int:
            fixes.append(_producer_fix(state, tensor.step, axis, found, other))
    names = [_name(tensor, None) for tensor in blame.tensors]
    label = shapes_label(state, blame.step) if blame.step else _label(state, blame.tensors, names, False)
    notes = (conflict.reason,) if conflict.reason else ()
    details = {"label": label, "related": tuple(dict.fromkeys(related)), "notes": notes}
    return Refusal("E_CONSTRAINT", message, blame.span, *dict.fromkeys(fixes), **details)


def _shape(state: State, tensor: Tensor) -> Shape:
    return tuple(map(state.solver.final, tensor.shape))


def shapes_label(state: State, step: OpStep, with_dtypes: bool = False) -> str:
    """`x is [B, 64] and linear(x, 32) is [B, 32]`"""
    texts = [span and span.brief for span in operand_spans(step)]
    names = [_name(tensor, text) for tensor, text in zip(step.inputs, texts, strict=True)]
    return _label(state, step.inputs, names, with_dtypes)


def _name(tensor: Tensor, text: str | None) -> str:
    name = text if text and len(text) <= 30 else tensor.name
    return f"`{name}`" if name else "the current tensor"


def _label(state: State, tensors: Sequence[Tensor], names: list[str], with_dtypes: bool) -> str:
    texts = [
        f"{name} is {tensor.type.dtype if with_dtypes else ''}{show_shape(_shape(state, tensor))}"
        for name, tensor in zip(names, tensors, strict=True)
        if not tensor.type.is_unknown
    ]
    return listing(texts, most=4)


def _inferred_from(state: State, blame: Blame) -> Iterator[Label]:
    solver = state.solver
    for name in sorted({name for dim in (blame.left, blame.right) for name in getattr(dim, "unknowns", ())}):
        value = solver.final(symbol(name))
        if not is_open(value) and (span := solver.deciders[name].blame.span) != blame.span:
            yield Label(span, f"{value} is inferred from here")


def _conflicting_axes(
    state: State, tensors: Sequence[Tensor], left: Dim, right: Dim
) -> Iterator[tuple[Tensor, int, Dim, Dim]]:
    """The tensor and axis that hold each of the two numbers, with that number and the other one."""
    shapes = [_shape(state, tensor) for tensor in tensors]
    # With one tensor, one of the numbers is the layer's own.
    sides = [(right, left), (left, right)]
    for found, other in sides[1:] if len(shapes) == 1 and left in shapes[0] else sides:
        places = [
            (index, axis)
            for index, shape in enumerate(shapes)
            for axis, dim in enumerate(shape)
            if dim == found
        ]
        opposed = [
            (index, axis) for index, axis in places if any(s[axis : axis + 1] == (other,) for s in shapes)
        ]
        if places:
            index, axis = (opposed or places)[-1]
            yield tensors[index], axis, found, other


def _argument_for(step: OpStep, axis: int) -> str | None:
    """The argument that sets an axis of a layer's first result."""
    operator = step.operation.operator
    result = parse_pattern(operator.pattern(step.operation.args)).outputs[0]
    names = result.names_by_axis(len(step.outputs[0].shape))
    return next((name for name, a in operator.by_name.items() if names[axis:][:1] == [a.dim or name]), None)


def _origin_of(state: State, tensor: Tensor, axis: int) -> tuple[Tensor, int]:
    """Follows a size back through the layers that only pass it on."""
    size = state.solver.resolve(tensor.shape[axis])
    while True:
        tensor = tensor.original
        step = tensor.step
        if not isinstance(step, OpStep) or _argument_for(step, axis):
            return tensor, axis
        own = state.solver.resolve_shape(tensor.shape)
        for earlier in step.inputs:
            shape = state.solver.resolve_shape(earlier.shape)
            is_moved = len(shape) != len(own) or set(shape) == set(own)
            if shape[axis : axis + 1] == (size,) or (is_moved and size in shape):
                tensor, axis = earlier, axis if shape[axis : axis + 1] == (size,) else shape.index(size)
                break
        else:
            return tensor, axis


def _producer_fix(state: State, step: OpStep, axis: int, found: int, wanted: int) -> Fix | None:
    operation = step.operation
    if (argument := _argument_for(step, axis)) in operation.given:
        text = f"make `{argument}` {wanted} in `{step.span.brief}`"
        if operation.operator.by_name[argument].default is INFERRED:
            text += ", or leave it out to have it inferred"
        return fix_for(step, Advice(text, {argument: wanted}))
    if any(is_open(state.solver.resolve(dim)) for tensor in step.inputs for dim in tensor.shape):
        return None
    args = operation.operator.record(**resolved(state.solver, vars(operation.args)))
    return fix_for(step, traits.advise(operation.operator, args, axis, found, wanted))


def _argument_fixes(state: State, blame: Blame, relation: str, left: Dim, right: Dim) -> Iterator[Fix | None]:
    step, name = blame.step, blame.argument
    if not (step and name and blame.would_pass and isinstance(left, int) and isinstance(right, int)):
        return
    value: Any = resolved(state.solver, getattr(step.operation.args, name, None))
    argument = step.operation.operator.by_name.get(name)
    if isinstance(value, tuple) and len(set(value)) == 1 and argument and not argument.variadic:
        value = value[0]
    if value not in (left, right) or min(left, right) < 1:
        return
    other = right if value == left else left
    below, above = [other], []
    if relation == "%" and value == right and left <= _LARGEST_FACTORED:
        small = [divisor for divisor in range(1, isqrt(left) + 1) if left % divisor == 0]
        divisors = sorted({*small, *(left // divisor for divisor in small)})
        below, above = [d for d in reversed(divisors) if d < value], [d for d in divisors if d > value]
    elif relation == "%":
        floor = value - value % other
        below, above = [*range(floor, 0, -other)[:8]], [floor + other * steps for steps in range(1, 9)]
    nearest = [
        found
        for side in (below, above)
        if (found := next((v for v in side[:16] if blame.would_pass(name, v)), None))
    ]
    for choice in sorted(nearest, key=lambda choice: abs(choice - value)):
        yield fix_for(step, Advice(f"use {name}={choice}", {name: choice}))
