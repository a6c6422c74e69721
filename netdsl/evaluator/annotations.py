"""Written shapes, such as `int64[B, T]`, and checking tensors against them."""

from typing import Any, NamedTuple

from netdsl import limits
from netdsl.builder.blame import Blame
from netdsl.builder.conflicts import explain
from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing, respelling
from netdsl.evaluator.expressions import Expressions
from netdsl.evaluator.values import Definition, Environment
from netdsl.operators.pattern import DTYPES
from netdsl.shapes.dims import Dim, Poly, show_shape
from netdsl.syntax import tree

_TORCH_DTYPES = {"long": "int64", "int": "int64", "float": "float32", "half": "float16", "double": "float64"}


class WrittenShape(NamedTuple):
    span: Span
    dtype: str | None
    axes: tuple[tree.Expression, ...]


def read_shape(node: tree.Expression) -> WrittenShape:
    if isinstance(node, tree.Sequence) and not any(type(item) is tree.Starred for item in node.items):
        dtype = None
    elif isinstance(node, tree.Index) and isinstance(node.base, tree.Name):
        dtype = read_dtype(node.base.name, node.base.span, DTYPES)
    else:
        raise Refusal("E_SYNTAX", "expected a shape, such as `[B, 16]` or `int64[B, T]`", node.span)
    gaps = list(filter(is_ellipsis, node.items))
    if len(gaps) > 1:
        raise argument_error("a shape has at most one `...`", gaps[1].span)
    if len(node.items) - len(gaps) > limits.RANK:
        raise Refusal("E_LIMIT", f"a tensor has at most {limits.RANK} axes", node.span)
    return WrittenShape(node.span, dtype, node.items)


def new_dimensions(environment: Environment, shape: "tree.Expression | None") -> list[str]:
    """The free dimensions that an input's shape introduces."""
    names = dict.fromkeys(tree.names_in(shape))
    return [name for name in names if name[0].isupper() and not environment.owner(name)]


def read_dtype(name: str, span: Span, allowed: tuple[str, ...]) -> str:
    if name not in allowed:
        ours = _TORCH_DTYPES.get(name)
        advice = f"write `{ours}`" if ours in allowed else respelling(span, allowed)
        raise Refusal(
            "E_DTYPE", f"the dtype must be {listing(allowed, 'or')}, not `{name[:60]}`", span, advice
        )
    return name


def is_wildcard(axis: tree.Expression) -> bool:
    return isinstance(axis, tree.Name) and axis.name == "_"


def is_ellipsis(axis: tree.Expression) -> bool:
    return isinstance(axis, tree.Literal) and axis.value is ...


def size_of(expressions: Expressions, axis: tree.Expression) -> Dim:
    size: Any = expressions.evaluate(axis)
    if size is POISON:
        raise AlreadyReported
    if isinstance(size, Poly) or (type(size) is int and size >= 1):
        return size
    raise argument_error(f"a size is an int of at least 1, not {describe(size)}", axis.span)


def align(state: State, written: WrittenShape, tensor: Tensor, what: str) -> dict[int, int]:
    """Checks the rank and dtype, and gives the tensor's axis for each written one but `...` and `_`."""
    if tensor.type.is_unknown:
        raise AlreadyReported
    shape = state.refreshed(tensor).shape
    gap = next((at for at, axis in enumerate(written.axes) if is_ellipsis(axis)), None)
    listed = len(written.axes) - (gap is not None)
    source = tensor.original
    related = (Label(source.step.span, f"this gives {show_shape(shape)}"),) if source.step else ()
    if len(shape) < listed or (gap is None and len(shape) > listed):
        state.ask_rank(tensor.type, listed)
        state.poison(tensor)
        advice = None
        if len(shape) == listed + 1 and 1 in shape[1:]:
            advice = f"remove the axis of size 1 with `squeeze({shape.index(1, 1)})`"
        elif len(shape) > listed:
            advice = "remove axes with `flatten()`, `mean` or a pooling layer"
        message = f"{what} is declared as {written.span.brief}, but it is {show_shape(shape)}"
        raise Refusal("E_CONSTRAINT", message, written.span, advice, related=related)
    if written.dtype not in (None, tensor.type.dtype):
        message = f"{what} is declared as {written.dtype}, but it is {tensor.type.dtype}"
        raise Refusal("E_DTYPE", message, written.span, "convert it with `cast`", related=related)
    return {
        at: at if gap is None or at < gap else at + len(shape) - len(written.axes)
        for at, axis in enumerate(written.axes)
        if at != gap and not is_wildcard(axis)
    }


def require_size(
    state: State, written: WrittenShape, size: Dim, tensor: Tensor, axis: int, what: str
) -> None:
    found = tensor.shape[axis]
    if found != size:
        message = f"{what} is declared as {written.span.brief}, but its axis {axis} is {{0}}, not {{1}}"
        blame = Blame(written.span, state.reporter.frame, message, found, size, (tensor,))
        if conflict := state.solver.require(found, "==", size, blame):
            raise explain(state, conflict)


def check_parameter(
    expressions: Expressions, block: Definition, parameter: tree.Parameter, free: list[str]
) -> None:
    """Checks a block's argument against its annotation, and binds the annotation's new names for the body."""
    assert parameter.shape is not None
    state, environment, name = expressions.state, expressions.environment, parameter.name.name
    tensor, axes = environment.values[name], getattr(parameter.shape, "items", ())

    def is_new(axis: tree.Expression) -> bool:
        # A free dimension's name is bound afresh: a block's `H` is rarely the input's.
        if not isinstance(axis, tree.Name) or axis.name in environment.values or is_wildcard(axis):
            return False
        return axis.name in free or not environment.owner(axis.name)

    try:
        if tensor is None or tensor is POISON:
            return
        written = read_shape(parameter.shape)
        if type(tensor) is not Tensor:
            message = f"`{name}` of `{block.name}` takes a tensor, not {describe(tensor)}"
            raise argument_error(message, written.span)
        places = align(state, written, tensor, f"`{name}`")
        for at in list(places):
            if is_new(node := axes[at]):
                environment.assign(node.name, tensor.shape[places.pop(at)])
        for at, axis in places.items():
            require_size(state, written, size_of(expressions, axes[at]), tensor, axis, f"`{name}`")
    except (Refusal, AlreadyReported) as error:
        state.reporter.fail(error)
        for node in filter(is_new, axes):
            environment.assign(node.name, POISON)
        environment.assign(
            name, Tensor(state.unknown_type(), tensor.block) if type(tensor) is Tensor else POISON
        )
