"""Signature help: which parameter the argument under the cursor goes to."""

from itertools import zip_longest

from lsprotocol import types

from netdsl.formatter.tokens import Token, tokens_in
from netdsl.syntax import tree
from netdsl.tools.editor.callees import Callee, Parameter, callee_at, callee_of
from netdsl.tools.editor.cursor import NAMES, OpenBracket, cursor_at, keyword_of
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.markup import markdown

# How many assignments are followed back to tell whether a variable holds a tensor.
_ASSIGNMENTS = 3


def signature_help(document: Document, offset: int) -> types.SignatureHelp | None:
    call = cursor_at(document.source, offset).call
    callee = callee_of(document, call)
    if call is None or callee is None:
        return None
    shown = _parameters_for(document, callee, call)
    active = assigned(document, callee, call)[-1]
    if active and active not in shown:
        shown.append(active)
    label, described = f"{callee.name}(", []
    for at, parameter in enumerate(shown):
        is_first_keyword = not parameter.is_positional and all(
            earlier.is_positional and earlier.label[0] != "*" for earlier in shown[:at]
        )
        label += (", " if at else "") + ("*, " if is_first_keyword else "")
        # These offsets count UTF-16 units in every client.
        start, size = (len(text.encode("utf-16-le", "replace")) // 2 for text in (label, parameter.label))
        described.append(types.ParameterInformation((start, start + size), markdown(parameter.help)))
        label += parameter.label
    signature = types.SignatureInformation(f"{label})", markdown(callee.help), described)
    # An index past the end highlights nothing.
    return types.SignatureHelp([signature], 0, shown.index(active) if active else len(shown))


def _parameters_for(document: Document, callee: Callee, call: OpenBracket) -> list[Parameter]:
    """The parameters, less the first if this call leaves it to the current tensor."""
    first = call.items[0]
    is_omitted = callee.reads_current and (keyword_of(first) or not _is_tensor(document, first, _ASSIGNMENTS))
    return callee.parameters[bool(is_omitted) :]


def assigned(document: Document, callee: Callee, call: OpenBracket) -> list[Parameter | None]:
    """The parameter of each argument so far."""
    free = [parameter for parameter in _parameters_for(document, callee, call) if parameter.is_positional]
    found = []
    for item in call.items:
        if keyword := keyword_of(item):
            found.append(callee.parameter(keyword))
            free = []
        else:
            found.append(free[0] if free else None)
            free = free if free and free[0].label[0] == "*" else free[1:]
    return found


def _is_tensor(document: Document, tokens: list[Token], depth: int) -> bool:
    for token, following in zip_longest(tokens, [later.text for later in tokens[1:]]):
        if token.kind not in NAMES or following in (".", "="):
            continue
        if following == "(":
            callee = callee_at(document, token.text, token.start)
            if callee and callee.origin:
                return True
        elif token.text in document.layers.tensor_names or _is_bound_to_tensor(document, token, depth):
            return True
    return False


def _is_bound_to_tensor(document: Document, name: Token, depth: int) -> bool:
    if not (binding := document.scopes.find(name.text, name.start)):
        return False
    node = binding.statement
    if isinstance(node, tree.Def) and binding.kind == "parameter":
        return any(p.name is binding.name and (p.shape or not at) for at, p in enumerate(node.parameters))
    if isinstance(node, tree.Assign):
        return depth > 0 and _is_tensor(document, list(tokens_in(node.value.span)), depth - 1)
    return binding.kind == "input"
