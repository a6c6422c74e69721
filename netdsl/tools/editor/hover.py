"""Hover: a layer's shapes and parameters with its operator's reference, and what any other name is."""

from lsprotocol import types

from netdsl.checker.editing import operand_nodes
from netdsl.diagnostics.source import shorten
from netdsl.diagnostics.wording import count
from netdsl.graph.costs import step_parameters
from netdsl.graph.graph import weights_in
from netdsl.graph.nodes import Operation, Step
from netdsl.operators.declaration import Operator
from netdsl.reports.reference import operator_page
from netdsl.shapes.dims import is_open, show_shape
from netdsl.syntax import tree
from netdsl.tools.editor import vocabulary
from netdsl.tools.editor.callees import Callee, callee_at, callee_of, original
from netdsl.tools.editor.cursor import NAMES, Word, word_at
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.layers import distinct, shapes_text
from netdsl.tools.editor.markup import fenced, markdown
from netdsl.tools.editor.scopes import Binding

_MOST_LAYERS = 4
_MOST_WEIGHTS = 16


def hover(document: Document, offset: int) -> types.Hover | None:
    word = word_at(document.source, offset)
    parts = list(filter(None, _parts(document, word))) if word else []
    if word is None or not parts:
        return None
    return types.Hover(markdown("\n\n".join(parts)), document.positions.range(word.span))


def _reference(callee: Callee) -> str:
    if isinstance(callee.origin, Operator):
        return operator_page(callee.origin, examples=False)
    signature = f"{callee.name}({', '.join(parameter.label for parameter in callee.parameters)})"
    return f"{fenced('def ' + signature if callee.origin else signature)}\n\n{callee.help}".rstrip()


def _parts(document: Document, word: Word) -> list[str]:
    name, offset, call = word.span.text, word.span.start, word.cursor.call
    if word.kind == "SIGN":
        steps = document.layers.around(word.span)
        return [_layers(document, steps)] if steps and not isinstance(steps[0].node, tree.Call) else []
    if word.kind not in NAMES or word.preceding == ".":
        return []
    if word.is_keyword_argument:
        callee = callee_of(document, call)
        parameter = callee and callee.parameter(name)
        return [fenced(parameter.label), parameter.help] if parameter else []
    statement = document.scopes.statement_before(offset)
    if isinstance(statement, tree.Declaration | tree.Param) and statement.span.start == offset:
        return [vocabulary.DECLARATIONS[name], _network(document) if name in ("input", "output") else ""]
    binding = document.scopes.find(name, offset)
    may_be_callee = word.following == "(" or binding is None or binding.kind in ("block", "import")
    if may_be_callee and (callee := callee_at(document, name, offset)):
        steps = [step for step in document.layers.around(word.span) if _is_call_at(step, offset)]
        return [_layers(document, steps), _reference(callee)]
    return _variable(document, word, binding) if binding else []


def _is_call_at(step: Step, offset: int) -> bool:
    return isinstance(step.node, tree.Call) and step.span.start == offset


def _network(document: Document) -> str:
    if not document.analysis.ok:
        return ""
    graph = document.analysis.graph
    requirements = f"\nRequires: {', '.join(map(str, graph.requirements))}" if graph.requirements else ""
    return fenced(f"Parameters: {graph.parameter_count:,}{requirements}", "text")


def _layers(document: Document, steps: list[Step]) -> str:
    """The runs of one layer, like ones together."""
    alike: dict[tuple[str, str, int | None], list[Step]] = {}
    counts: dict[Operation, int] = {}
    for step in steps:
        if outputs := shapes_text(step.outputs):
            parameters = step_parameters(step, counts) if _is_solved(step) else None
            alike.setdefault((shapes_text(step.inputs) or "?", outputs, parameters), []).append(step)
    lines = []
    for (inputs, outputs, parameters), runs in list(alike.items())[:_MOST_LAYERS]:
        paths = distinct(step.path for step in runs)
        names = paths[0] if len(paths) == 1 else f"{paths[0]} ... {paths[-1]} (x{len(paths)})"
        lines.append(f"{names}{' (shared)' if runs[0].shared else ''}: {inputs} -> {outputs}")
        if parameters:
            lines += [f"  {count(parameters, 'parameter')}{' each' if len(paths) > 1 else ''}"]
            lines += _weights(runs[0], document.analysis.graph.ties) if len(alike) == 1 else []
    if len(alike) > _MOST_LAYERS:
        lines.append(f"and {len(alike) - _MOST_LAYERS} more with other shapes")
    return fenced("\n".join(lines), "text") if lines else ""


def _is_solved(step: Step) -> bool:
    """After an error, a step may lack what its parameters are counted from."""
    if step.block:
        return all(map(_is_solved, step.block.members))
    return step.operation is not None and not any(
        tensor.type.vague or any(map(is_open, tensor.shape)) for tensor in (*step.inputs, *step.outputs)
    )


def _weights(step: Step, ties: dict[str, str]) -> list[str]:
    if step.block:
        prefix = step.block.prefix
        weights = {key.removeprefix(prefix): shape for key, shape in weights_in(step.block).items()}
    else:
        weights = step.operation.weights if step.operation else {}
    lines = []
    for key, shape in list(weights.items())[:_MOST_WEIGHTS]:
        tie = ties.get(f"{step.path}.{key}")
        lines.append(f"  {key} {show_shape(shape)}" + (f", tied to {tie}" if tie else ""))
    return [*lines, "  ..."] if len(weights) > _MOST_WEIGHTS else lines


def _variable(document: Document, word: Word, binding: Binding) -> list[str]:
    name, graph = word.span.text, document.analysis.graph
    if shapes := distinct(_tensor_shapes(document, word, binding)):
        return [fenced("\n".join(f"{name}: {shape}" for shape in shapes[:_MOST_LAYERS]))]
    if binding.kind == "dimension" and name in graph.free:
        requirements = [str(found) for found in graph.requirements if name in found.symbols]
        return [
            f"`{name}` is a free dimension.",
            f"Requires: `{', '.join(requirements)}`" if requirements else "",
        ]
    statement = original(document, document.scopes, binding)[1].statement
    text = shorten(statement.span.text, 600)
    if isinstance(statement, tree.Param) and binding.kind == "param" and name in graph.params:
        is_computed = not isinstance(statement.default, tree.Literal | tree.Sequence)
        if is_computed:
            text += f"  # {shorten(repr(graph.params[name]))}"
    return [fenced(text)]


def _tensor_shapes(document: Document, word: Word, binding: Binding) -> list[str]:
    """The shapes that a variable has where a layer reads it, or where it is assigned."""
    name, node = word.span.text, binding.statement
    if binding.name.span == word.span and isinstance(node, tree.Assign):
        steps = document.layers.runs.get((node.value.span.start, node.value.span.end), [])
        outputs = [t for step in steps for t in step.outputs if t.name == name or len(step.outputs) == 1]
        return [shapes_text([tensor]) for tensor in outputs]
    shapes = []
    for step in document.layers.around(word.span):
        for operand, tensor in zip(operand_nodes(step), step.inputs, strict=True):
            if operand.span[1:] == word.span[1:] if operand else tensor.name == name:
                shapes.append(shapes_text([tensor]))
    return shapes
