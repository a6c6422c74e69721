"""Hover: a layer's shapes and parameters with its operator's reference, and what any other name is."""

from collections.abc import Mapping

from lsprotocol import types

from netdsl.analysis.counts import call_parameters
from netdsl.analysis.variants import all_requirements
from netdsl.diagnostics.source import shorten
from netdsl.diagnostics.wording import count
from netdsl.ir.advice import operand_spans
from netdsl.ir.names import state_key
from netdsl.ir.nodes import UNKNOWN_DTYPE, Call, OpCall, Operation
from netdsl.ir.walking import own_weights
from netdsl.operators.declaration import Operator
from netdsl.reports.reference import operator_page
from netdsl.reports.table import requirement_texts
from netdsl.shapes.dims import is_open, show_shape
from netdsl.syntax import tree
from netdsl.tools.editor import vocabulary
from netdsl.tools.editor.callees import Callee, callee_at, callee_of, original
from netdsl.tools.editor.cursor import NAMES, Word, word_at
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.layers import distinct, shapes_text, written_call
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
    if isinstance(callee.origin, tree.Extern):
        return f"{fenced(shorten(callee.origin.span.text, 600))}\n\n{callee.help}".rstrip()
    return f"{fenced('def ' + signature if callee.origin else signature)}\n\n{callee.help}".rstrip()


def _parts(document: Document, word: Word) -> list[str]:
    name, offset, call = word.span.text, word.span.start, word.cursor.call
    if word.kind == "SIGN":
        calls = document.layers.around(word.span)
        return [_layers(document, calls)] if calls and not written_call(calls[0]) else []
    if word.kind not in NAMES or word.preceding == ".":
        return []
    if word.is_keyword_argument:
        callee = callee_of(document, call)
        parameter = callee and callee.parameter(name)
        return [fenced(parameter.label), parameter.help] if parameter else []
    statement = document.scopes.statement_before(offset)
    if isinstance(statement, tree.Declaration | tree.Param | tree.Extern) and statement.span.start == offset:
        return [vocabulary.DECLARATIONS[name], _network(document) if name in ("input", "output") else ""]
    binding = document.scopes.find(name, offset)
    may_be_callee = word.following == "(" or binding is None or binding.kind in ("block", "import")
    if may_be_callee and (callee := callee_at(document, name, offset)):
        calls = [call for call in document.layers.around(word.span) if _is_call_at(call, offset)]
        return [_layers(document, calls), _reference(callee)]
    return _variable(document, word, binding) if binding else []


def _is_call_at(call: Call, offset: int) -> bool:
    return written_call(call) is not None and call.span.start == offset


def _network(document: Document) -> str:
    if not document.analysis.ok:
        return ""
    graph = document.analysis.graph
    texts = requirement_texts(graph)
    requirements = f"\nRequires: {', '.join(texts)}" if texts else ""
    return fenced(f"Parameters: {graph.parameter_text}{requirements}", "text")


def _layers(document: Document, calls: list[Call]) -> str:
    """The runs of one layer, like ones together."""
    alike: dict[tuple[str, str, int | None], list[Call]] = {}
    counts: dict[Operation, int] = {}
    for call in calls:
        if outputs := shapes_text(call.outputs):
            parameters = call_parameters(call, counts) if _is_solved(call) else None
            alike.setdefault((shapes_text(call.inputs) or "?", outputs, parameters), []).append(call)
    lines = []
    for (inputs, outputs, parameters), runs in list(alike.items())[:_MOST_LAYERS]:
        paths = distinct(call.path for call in runs)
        names = paths[0] if len(paths) == 1 else f"{paths[0]} ... {paths[-1]} (x{len(paths)})"
        lines.append(f"{names}{' (shared)' if runs[0].shared else ''}: {inputs} -> {outputs}")
        if parameters:
            lines += [f"  {count(parameters, 'parameter')}{' each' if len(paths) > 1 else ''}"]
            lines += _weights(runs[0], document.analysis.graph.ties) if len(alike) == 1 else []
    if len(alike) > _MOST_LAYERS:
        lines.append(f"and {len(alike) - _MOST_LAYERS} more with other shapes")
    return fenced("\n".join(lines), "text") if lines else ""


def _is_solved(call: Call) -> bool:
    """After an error, a call may lack what its parameters are counted from."""
    if call.block:
        return all(map(_is_solved, call.block.members))
    return not any(
        tensor.type.dtype == UNKNOWN_DTYPE or any(map(is_open, tensor.shape))
        for tensor in (*call.inputs, *call.outputs)
    )


def _weights(call: Call, ties: Mapping[str, str]) -> list[str]:
    weights = own_weights(call)
    lines = []
    for key, shape in list(weights.items())[:_MOST_WEIGHTS]:
        tie = ties.get(state_key(call.path, key))
        lines.append(f"  {key or call.name} {show_shape(shape)}" + (f", tied to {tie}" if tie else ""))
    return [*lines, "  ..."] if len(weights) > _MOST_WEIGHTS else lines


def _variable(document: Document, word: Word, binding: Binding) -> list[str]:
    name, graph = word.span.text, document.analysis.graph
    if shapes := distinct(_tensor_shapes(document, word, binding)):
        return [fenced("\n".join(f"{name}: {shape}" for shape in shapes[:_MOST_LAYERS]))]
    if binding.kind == "dimension" and name in graph.free:
        requirements = [str(found) for found in all_requirements(graph) if name in found.requirement.symbols]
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
        calls = document.layers.runs.get((node.value.span.start, node.value.span.end), [])
        outputs = [t for call in calls for t in call.outputs if t.name == name or len(call.outputs) == 1]
        return [shapes_text([tensor]) for tensor in outputs]
    shapes = []
    for call in document.layers.around(word.span):
        operands = operand_spans(call) if isinstance(call, OpCall) else [None] * len(call.inputs)
        for operand, tensor in zip(operands, call.inputs, strict=True):
            is_here = operand and (operand.start, operand.end) == (word.span.start, word.span.end)
            if is_here or (not operand and tensor.name == name):
                shapes.append(shapes_text([tensor]))
    return shapes
