"""Shortens the reshapes, permutes and slices of a trace."""

from netdsl.importer.idioms.layouts import MOVES, View, again, moved, moves_to, start_and_step, swapped
from netdsl.importer.idioms.matching import bottlenecks, depends_on_input, is_private, on
from netdsl.importer.idioms.pointwise import ARITHMETIC, COMPARISONS
from netdsl.importer.lifting.layout import reshaped
from netdsl.importer.rewriting import Readers, Rewrite, made_by
from netdsl.importer.trace import ModuleCall, Node, Value, upstream
from netdsl.shapes.dims import Dim

_REDUCTIONS = ("mean", "sum", "amax", "amin")
_BLOCKS = ("feed_forward", "swiglu", "geglu", "reglu", "moe")
_ON_ROWS = (*_BLOCKS, "linear", "layer_norm", "rms_norm", "dropout", "relu", "gelu", "silu", "sigmoid")


@on(*MOVES)
def shorter_moves(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    steps = [node]
    while (earlier := made_by(steps[0].args[0], *MOVES)) and earlier.call is node.call:
        steps.insert(0, earlier)
    for start in range(len(steps)):
        view = View(steps[start].args[0], steps[start:])
        layout = view.layout
        moves = layout and moves_to(layout, view.source)
        if all(step.op == "reshape" for step in view.steps):
            moves = [("reshape", result.shape)]
        # A step that something else reads stays, so it cannot be saved.
        shared = [at for at, step in enumerate(view.steps[:-1]) if len(readers[step.outputs[0]]) > 1]
        saved = len(view.steps) - (shared[-1] + 1 if shared else 0)
        if moves is not None and (len(moves) < saved or (len(moves) == 1 and len(view.steps) > 1)):
            return moved(view.source, moves)
    return None


def _batch_first(value: Value) -> Value | None:
    """The tensor whose first two axes this one swaps."""
    permute = made_by(value, "permute")
    return permute.inputs[0] if permute and permute.args[1:] == [1, 0, *range(2, value.rank)] else None


@on(*_ON_ROWS, *ARITHMETIC, "permute", "embedding", "[]", *_REDUCTIONS)
def swap_later(node: Node, readers: Readers) -> Value | None:
    """torch's Transformer has the sequence first. Put off step by step, its swaps meet and cancel."""
    result = node.outputs[0]
    sources = {value: source for value in node.inputs if (source := _batch_first(value))}
    if not sources or len(sources) < len(set(node.inputs)) or len({value.rank for value in sources}) > 1:
        return None
    x = sources[node.inputs[0]]
    if _batch_first(result):
        return x
    if x.rank != 3 - (node.op == "embedding"):
        return None
    if node.op in _REDUCTIONS and node.keywords == {"dim": (0,), "keepdim": False}:
        return again(node, sources, dim=(1,))
    if node.op == "[]" and len(node.inputs) == 1 and not isinstance(node.args[1][0], slice):
        first, second, last = node.args[1]
        return x.then("[]", (second, first, last))
    if not (_is_on_rows(node) or node.op in (*ARITHMETIC, "embedding")):
        return None
    found = again(node, sources)
    # Where the swap stays, it belongs to a module that has both this step and its readers.
    lineages = [reader.call.lineage if reader else [x.trace.root] for reader in readers[result]]
    shared = [call for call in node.call.lineage if all(call in lineage for lineage in lineages)]
    with x.trace.at(node, shared[-1]):
        return swapped(found, 0, 1)


def _is_on_rows(node: Node) -> bool:
    """Whether it works on each vector along the last axis alone."""
    return node.op in _ON_ROWS and len(node.inputs) == 1 and not node.keywords.keys() & {"axes", "channels"}


def _keeps_rows_apart(node: Node) -> bool:
    are_rows = all(each.rank == 2 or _is_the_same_for_all_rows(each) for each in node.inputs)
    return _is_on_rows(node) or (node.op in ARITHMETIC and are_rows)


def _is_the_same_for_all_rows(value: Value) -> bool:
    return value.op == "weight" and value.rank <= 1


@on("reshape")
def needless_folding(node: Node, readers: Readers) -> Value | None:
    """Some code folds the leading axes into one, for steps that take any number of them."""
    result, folded = node.outputs[0], node.args[0]
    for start in bottlenecks(node, _keeps_rows_apart, _is_the_same_for_all_rows) if folded.rank == 2 else ():
        fold = made_by(start, "reshape")
        if fold is None or start is folded or fold.call is not node.call or start.shape[0] != folded.shape[0]:
            continue
        x = fold.args[0]
        if x.shape[-1:] != start.shape[1:] or result.shape[: x.rank - 1] != x.shape[:-1] or x.rank < 3:
            continue
        if not is_private(node, readers, start):
            return None
        unfolded = {start: x}
        for step in upstream(folded, known={fold: None}):
            if step.inputs:
                with x.trace.at(step):
                    unfolded[step.outputs[0]] = again(step, unfolded)
        return reshaped(unfolded[folded], result.shape)
    return None


@on("reshape")
def needless_unit_axes(node: Node, readers: Readers) -> Value | None:
    """A norm of pooled channels needs no permutes if the flattening comes first."""
    result = node.outputs[0]
    view = View.of(result, lambda step: step.op in MOVES or (step.op.endswith("_norm") and _is_on_rows(step)))
    norms = [step for step in view.steps if step.op not in MOVES]
    if result.rank != 2 or not norms or view.source.shape != (*result.shape, 1, 1):
        return None
    if any(step.outputs[0].shape[0] != result.shape[0] for step in view.steps):
        return None
    if any(norm.args[0].shape[-1] != result.shape[1] for norm in norms):
        return None
    if not is_private(node, readers, view.source) or not view.source.node:
        return None
    with result.trace.at(view.source.node):
        found = reshaped(view.source, result.shape)
    for norm in norms:
        with result.trace.at(norm):
            found = again(norm, {norm.args[0]: found})
    return found


@on("reshape")
def pointwise_between_reshapes(node: Node, readers: Readers) -> Value | None:
    """`(x[:, None] == 0)[:, 0]` is `x == 0`."""
    inner = made_by(node.args[0], *COMPARISONS, *ARITHMETIC, "~", "cast")
    if inner is None or len(inner.inputs) > 1 or inner.call is not node.call:
        return None
    (x,) = inner.inputs
    reshape = made_by(x, "reshape")
    if reshape and reshape.call is node.call and len(readers[node.args[0]]) == 1:
        return again(inner, {x: reshaped(reshape.args[0], node.outputs[0].shape)})
    return None


def _run_on_one_axis(node: Node | None) -> tuple[int, Dim, Dim] | None:
    """The axis, the start and the length of a slice that cuts one axis."""
    if node is None or node.op != "[]" or not all(isinstance(item, slice) for item in node.args[1]):
        return None
    x, items = node.args
    cuts = [axis for axis, item in enumerate(items) if item != slice(None)]
    if len(cuts) != 1 or cuts == [0] or items[cuts[0]].step not in (None, 1):
        return None
    return cuts[0], start_and_step(items[cuts[0]], x.shape[cuts[0]])[0], node.outputs[0].shape[cuts[0]]


def as_chunks() -> Rewrite:
    """For one pass, after all that read slices: equal slices that take up an axis become one `chunk`."""
    made: dict[tuple[Value, ModuleCall], list[Value]] = {}

    @on("[]")
    def chunk(node: Node, readers: Readers) -> Value | None:
        x = node.args[0]
        if (run := _run_on_one_axis(node)) is None:
            return None
        axis, _, length = run
        runs = {_run_on_one_axis(each) for each in readers[x] if each and each.call is node.call} - {None}
        wanted = [(axis, at * length, length) for at in range(len(runs))]
        if runs != set(wanted) or len(runs) * length != x.shape[axis] or not depends_on_input(x):
            return None
        key = x, node.call
        if key not in made:
            made[key] = x.trace.add_node("chunk", x, len(runs), dim=axis).outputs
        return made[key][wanted.index(run)]

    return chunk


def _stacked(value: Value) -> tuple[list[Value], int] | None:
    """The tensors that a `concat` joins along a new axis, and that axis."""
    if (concat := made_by(value, "concat")) is None:
        return None
    axis = concat.keywords["axis"]
    shape = value.shape[:axis] + value.shape[axis + 1 :]
    parts = [step.args[0] for part in concat.args if (step := made_by(part, "reshape"))]
    is_stack = len(parts) == len(concat.args) == value.shape[axis] and all(x.shape == shape for x in parts)
    return (parts, axis) if is_stack else None


@on("concat")
def stack(node: Node, readers: Readers) -> Value | None:
    parts, axis = _stacked(node.outputs[0]) or ([], 0)
    return node.outputs[0].trace.add("stack", *parts, axis=axis) if axis else None


@on(*_REDUCTIONS)
def reduced_stack(node: Node, readers: Readers) -> Value | None:
    """`stack(xs).sum(0)` needs no axis before the batch."""
    (stacked, *_), result = node.args, node.outputs[0]
    parts, axis = _stacked(stacked) or ([], 1)
    if axis or not result.rank or node.keywords != {"dim": (0,), "keepdim": False}:
        return None
    return again(node, {stacked: result.trace.add("stack", *parts, axis=1)}, dim=(1,))


@on("reshape")
def without_kept_axes(node: Node, readers: Readers) -> Value | None:
    """`amax(x, 2, keepdim=True)[:, :, 0]` is `amax(x, 2)`."""
    reduced, result = node.args[0], node.outputs[0]
    reduction = made_by(reduced, *_REDUCTIONS)
    if reduction is None or not reduction.keywords.get("keepdim") or len(readers[reduced]) > 1:
        return None
    axes = reduction.keywords.get("dim") or ()
    if not axes or result.shape != tuple(size for axis, size in enumerate(reduced.shape) if axis not in axes):
        return None
    with result.trace.at(reduction):
        return again(reduction, {}, keepdim=False)
