"""What a name stands for, and the parameters of one that can be called."""

import inspect
from itertools import takewhile
from typing import NamedTuple

from netdsl import limits
from netdsl.operators.arguments import Argument, Flag
from netdsl.operators.declaration import Operator
from netdsl.reports.reference import summary
from netdsl.syntax import tree
from netdsl.tools.editor import vocabulary
from netdsl.tools.editor.cursor import OpenBracket
from netdsl.tools.editor.documents import Document
from netdsl.tools.editor.markup import fenced
from netdsl.tools.editor.scopes import Binding, Scopes


class Parameter(NamedTuple):
    name: str
    label: str
    help: str = ""
    is_positional: bool = True
    #: The values that it takes, as they are written, if there are few.
    choices: tuple[str, ...] = ()


class Callee(NamedTuple):
    name: str
    parameters: list[Parameter]
    help: str
    #: An operator, a block, or None for a built-in.
    origin: Operator | tree.Def | tree.Extern | None = None
    #: Whether the first parameter is a tensor that may be left out.
    reads_current: bool = False

    def parameter(self, name: str | None) -> Parameter | None:
        return next((found for found in self.keywords if found.name == name), None)

    @property
    def keywords(self) -> list[Parameter]:
        """All that can be passed by name."""
        return [p for p in self.parameters if p.label[0] != "*"] + (_SETTINGS if self.origin else [])


_BOOLS = ("True", "False")
_SETTINGS = [
    Parameter(name, name, help, False, _BOOLS if name == "trainable" else ())
    for name, help in vocabulary.SETTINGS.items()
]


def original(document: Document, scopes: Scopes, binding: Binding) -> tuple[Scopes, Binding]:
    """Follows imports to where a name is defined, as far as they lead."""
    for _ in range(limits.IMPORT_DEPTH):
        node = binding.statement
        if not isinstance(node, tree.Import) or node.network:
            break
        name = next(theirs.name for theirs, ours in node.names if ours is binding.name)
        library = document.workspace.imported_by(scopes.source, node.file.value)
        found = [other for other in library.top if other.name.name == name] if library else []
        if library is None or not found:
            break
        scopes, binding = library, found[-1]
    return scopes, binding


def callee_at(document: Document, name: str, offset: int) -> Callee | None:
    """As in the checker, a variable that holds a tensor or a number hides no operator."""
    scopes = document.scopes
    if scopes.is_in("config", offset) and name in vocabulary.CONFIG_FORMS:
        return _of_function(name, vocabulary.CONFIG_FORMS)
    if scopes.is_in("weights", offset):
        return _of_function(name, vocabulary.WEIGHT_ACTIONS)
    binding = scopes.find(name, offset, callable=True)
    if binding and (call := binding.shared_call):
        name = call.arguments[0].span.text
        binding = scopes.find(name, call.span.start, callable=True)
    block = original(document, scopes, binding)[1].statement if binding else None
    if isinstance(block, tree.Def | tree.Extern):
        return _of_block(block)
    if function := _of_function(name, vocabulary.FUNCTIONS):
        return function
    operator = document.registry.find(name)
    return _of_operator(operator) if operator and not operator.notation else None


def callee_of(document: Document, call: OpenBracket | None) -> Callee | None:
    return callee_at(document, call.callee.text, call.callee.start) if call and call.callee else None


def _of_function(name: str, functions: dict[str, tuple[str, str]]) -> Callee | None:
    if name not in functions:
        return None
    labels, help = functions[name]
    return Callee(name, [Parameter(label.partition("=")[0], label) for label in labels.split(", ")], help)


def _of_block(block: tree.Def | tree.Extern) -> Callee:
    parameters = []
    for name, shape, default in block.parameters:
        label = name.name + (f": {shape.span.brief}" if shape else "")
        label += f"{' = ' if shape else '='}{default.span.brief}" if default else ""
        parameters.append(Parameter(name.name, label))
    # A user's words stay text: as Markdown they could make the editor fetch an image.
    help = fenced(description, "text") if (description := _description(block)) else ""
    return Callee(block.name.name, parameters, help, block, reads_current=True)


def _description(block: tree.Def | tree.Extern) -> str:
    """Its docstring, or else the comment above it."""
    first = block.body[0] if isinstance(block, tree.Def) and block.body else None
    if isinstance(first, tree.Evaluate) and isinstance(first.value, tree.Literal):
        return inspect.cleandoc(str(first.value.value))
    above = (block.span.source.line_text(line).strip() for line in range(block.span.line - 1, 0, -1))
    comments = list(takewhile(lambda text: text.startswith("#"), above))
    return "\n".join(text.lstrip("# ") for text in reversed(comments))


def _of_operator(operator: Operator) -> Callee:
    ports = [
        Parameter(
            port.name,
            ("*" if port.variadic else "") + port.name + ("=None" if port.optional else ""),
            f"A tensor `{port.shape_text}`.",
            not port.optional,
        )
        for port in operator.declared.inputs
    ]
    arguments = [_of_argument(a, a in operator.positional) for a in operator.by_name.values()]
    parameters = sorted(ports + arguments, key=lambda parameter: not parameter.is_positional)
    return Callee(operator.name, parameters, summary(operator), operator, bool(operator.implicit_port))


def _of_argument(argument: Argument, is_positional: bool) -> Parameter:
    words = tuple(f'"{word}"' for word in getattr(argument, "words", ()))
    facts = " ".join(filter(None, (argument.type, argument.constraints)))
    needs = f" Needs `{argument.needs.text}`." if argument.needs else ""
    choices = _BOOLS if isinstance(argument, Flag) else words
    return Parameter(
        argument.name, str(argument), f"{argument.help} ({facts}){needs}", is_positional, choices
    )
