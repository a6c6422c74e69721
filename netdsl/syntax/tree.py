"""The syntax tree."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from netdsl.diagnostics.source import Span

if TYPE_CHECKING:
    Expression: TypeAlias = (
        "Literal | Name | Group | Sequence | Dictionary | Starred | Unary | Binary | Logical | Comparison"
        " | Conditional | Call | Index | Slice | Attribute | FormattedString | Comprehension"
    )
    Statement: TypeAlias = (
        "Evaluate | Assign | Declaration | Param | Import | Return | Assert | Jump | Def | For | If | Broken"
        " | Extern"
    )
else:
    # NamedTuple would compile the strings once for each field, as every command starts.
    Expression = Statement = tuple
Body: TypeAlias = list[Statement]


class Literal(NamedTuple):
    span: Span
    value: object


class Name(NamedTuple):
    span: Span
    name: str


class Group(NamedTuple):
    span: Span
    inner: Expression


class Sequence(NamedTuple):
    span: Span
    items: tuple[Expression, ...]
    is_list: bool


class Dictionary(NamedTuple):
    span: Span
    pairs: tuple[tuple[Expression, Expression], ...]


class Starred(NamedTuple):
    span: Span
    inner: Expression


class Unary(NamedTuple):
    span: Span
    sign: str
    operand: Expression


class Binary(NamedTuple):
    span: Span
    left: Expression
    sign: str
    right: Expression


class Logical(NamedTuple):
    span: Span
    left: Expression
    word: str
    right: Expression


class Comparison(NamedTuple):
    span: Span
    operands: tuple[Expression, ...]
    signs: tuple[str, ...]


class Conditional(NamedTuple):
    span: Span
    then: Expression
    condition: Expression
    otherwise: Expression


class Keyword(NamedTuple):
    """`name=value`. The name of `**options` is "**"."""

    span: Span
    key: Name
    value: Expression


class Call(NamedTuple):
    span: Span
    callee: Expression
    arguments: tuple[Expression, ...]
    keywords: tuple[Keyword, ...]


class Index(NamedTuple):
    span: Span
    base: Expression
    items: tuple[Expression, ...]


class Slice(NamedTuple):
    span: Span
    bounds: tuple[Expression | None, ...]


class Attribute(NamedTuple):
    span: Span
    base: Expression
    member: Name


class Field(NamedTuple):
    """`{value!r:spec}` in an f-string."""

    span: Span
    value: Expression
    is_quoted: bool
    spec: tuple[Any, ...]


class FormattedString(NamedTuple):
    span: Span
    parts: tuple[str | Field, ...]


class Clause(NamedTuple):
    """`for target in source`, or with no target `if source`."""

    span: Span
    target: Expression | None
    source: Expression


class Comprehension(NamedTuple):
    """With a key it makes a dict. Otherwise it makes a list, even if it is written as a generator."""

    span: Span
    key: Expression | None
    value: Expression
    clauses: tuple[Clause, ...]


class Evaluate(NamedTuple):
    span: Span
    value: Expression


class Assign(NamedTuple):
    """`a = b = value`. In the augmented `a += b` the value is the Binary `a + b`."""

    span: Span
    targets: tuple[Expression, ...]
    value: Expression
    is_augmented: bool = False


class Declaration(NamedTuple):
    """An `input`, `output`, `dtype`, `weights` or `config` line."""

    span: Span
    kind: str
    name: Name | None
    value: Expression | None
    #: For an input that ends in `= None`.
    is_optional: bool = False


class Param(NamedTuple):
    span: Span
    name: Name
    default: Expression


class Import(NamedTuple):
    span: Span
    file: Literal
    #: Each name in the other file, with the name that it gets here.
    names: tuple[tuple[Name, Name], ...]
    #: The values for the other file's params.
    settings: tuple[Keyword, ...] = ()
    #: In `import "file.net" as name`, the name that its whole network gets.
    network: Name | None = None


class Return(NamedTuple):
    span: Span
    value: Expression | None


class Assert(NamedTuple):
    span: Span
    condition: Expression
    message: Expression | None


class Jump(NamedTuple):
    """`pass`, `break` or `continue`."""

    span: Span
    word: str


class Parameter(NamedTuple):
    name: Name
    shape: Expression | None
    default: Expression | None


class Def(NamedTuple):
    """A block. Here and in `For` and `If`, the span covers the header alone."""

    span: Span
    name: Name
    parameters: tuple[Parameter, ...]
    body: Body


class Extern(NamedTuple):
    span: Span
    name: Name
    parameters: tuple[Parameter, ...]
    results: tuple[Expression, ...]


class For(NamedTuple):
    span: Span
    target: Expression
    items: Expression
    body: Body


class Branch(NamedTuple):
    span: Span
    word: str
    condition: Expression | None
    body: Body


class If(NamedTuple):
    span: Span
    branches: list[Branch]


class Broken(NamedTuple):
    """A line that did not parse, with the lines indented under it."""

    span: Span
    body: Body


def names_in(node: object) -> list[str]:
    """The variables that an expression, or a statement's own line, mentions, in order."""
    names, pending = [], [node]
    while pending:
        part = pending.pop()
        if isinstance(part, Name):
            names.append(part.name)
        elif isinstance(part, Keyword):
            pending.append(part.value)
        elif isinstance(part, Attribute):
            pending.append(part.base)
        elif isinstance(part, Param | Parameter):
            pending += (part.default, getattr(part, "shape", None))
        elif isinstance(part, Comprehension):
            own = names_in(tuple([clause.target for clause in part.clauses]))
            inside = names_in((part.key, part.value, part.clauses[1:]))
            names += [name for name in inside if name not in own]
            pending.append(part.clauses[0].source)
        elif isinstance(part, tuple) and not isinstance(part, Span | Literal):
            pending += reversed(part)
    return names


def declarations(body: Body, kind: str) -> list[Declaration]:
    return [node for node in body if type(node) is Declaration and node.kind == kind]


def param_names(body: Body) -> list[str]:
    return [node.name.name for node in body if type(node) is Param]


def assigns(body: Body, name: str) -> bool:
    """Whether an assignment outside the blocks has this variable among its targets."""
    for node in body:
        if isinstance(node, Assign) and any(_binds(target, name) for target in node.targets):
            return True
        nested = node.branches if isinstance(node, If) else [node] if isinstance(node, For) else []
        if any(assigns(part.body, name) for part in nested):
            return True
    return False


def _binds(target: Expression, name: str) -> bool:
    if isinstance(target, Sequence):
        return any(_binds(item, name) for item in target.items)
    return isinstance(target, Name) and target.name == name


def is_library(body: Body) -> bool:
    """Whether a file defines blocks or values and shows no sign of a network of its own."""
    statements = [
        node for node in body if not (isinstance(node, Evaluate) and isinstance(node.value, Literal))
    ]
    return bool(statements) and all(
        isinstance(node, Def | Assign | Param | Import | Assert | Extern) for node in statements
    )
