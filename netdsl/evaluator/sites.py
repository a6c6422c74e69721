"""The site of a layer in a program's text: the spans of its parts, and edits of its call."""

from collections.abc import Collection, Iterator, Mapping

from netdsl.diagnostics.diagnostic import Edit
from netdsl.diagnostics.site import KeywordSpans, Site
from netdsl.diagnostics.source import Span
from netdsl.operators.arguments import literal
from netdsl.operators.rules import Written
from netdsl.syntax import tree


class SyntaxSite(Site):
    """`node` is a call, arithmetic or a slice."""

    __slots__ = ("node",)

    def __init__(self, node: tree.Expression) -> None:
        self.node, self.span = node, node.span

    def argument(self, place: int | str | None) -> Span:
        return (self._argument_node(place) or self.node).span

    def keyword(self, name: str) -> KeywordSpans | None:
        found = self._keyword_node(name)
        return found and KeywordSpans(found.span, found.key.span)

    def string(self, keyword: str, text: str | None) -> Span:
        value = self._argument_node(keyword)
        parts = (
            [part for pair in value.pairs for part in pair] if isinstance(value, tree.Dictionary) else [value]
        )
        found = (part for part in parts if isinstance(part, tree.Literal) and part.value == text)
        return next(found, value or self.node).span

    def operands(self, ports: Collection[str], arguments: Collection[int] | None) -> list[Span | None]:
        node, count = self.node, len(ports)
        if isinstance(node, tree.Binary) and count == 2:
            return [node.left.span, node.right.span]
        if isinstance(node, tree.Comparison) and count == 2:
            return [operand.span for operand in node.operands]
        if isinstance(node, tree.Index):
            items = [
                item.span for item in node.items if not (isinstance(item, tree.Slice) or is_literal(item))
            ]
            return [node.base.span, *(items if len(items) == count - 1 else [None] * (count - 1))]
        if isinstance(node, tree.Call):
            places = enumerate(node.arguments, -len(node.arguments))
            nodes = [item for place, item in places if arguments is not None and place not in arguments]
            nodes += [keyword.value for keyword in node.keywords if keyword.key.name in ports]
            if len(nodes) == 1 and isinstance(nodes[0], tree.Sequence):
                nodes = list(nodes[0].items)
            if len(nodes) >= count - 1 and not any(isinstance(item, tree.Starred) for item in nodes):
                # The first input may be the current tensor, which is not written.
                return [*[None] * (count - len(nodes)), *(item.span for item in nodes[:count])]
        return super().operands(ports, arguments)

    def set_arguments(
        self, given: Mapping[str, int | str], values: Mapping[str, object], variadic: str = ""
    ) -> tuple[Edit, ...]:
        """There are no edits if they would overwrite a variable or a formula."""
        node = self.node
        if not isinstance(node, tree.Call):
            return ()
        edits, added = [], []
        for name, value in values.items():
            place = given.get(name)
            old = self._argument_node(place)
            if place is None:
                if value is not None:
                    added.append(f"{name}={literal(value)}")
            elif old is None or (value is None and isinstance(place, int)):
                return ()
            elif value is None:
                edits.append(_removal(node, str(place)))
            elif name == variadic and isinstance(place, int) and isinstance(value, tuple):
                written = old.items if isinstance(old, tree.Sequence) else node.arguments[place:]
                if any(isinstance(item, Written) for item in value) and len(written) != len(value):
                    return ()
                texts = [written[v.place].span.text if isinstance(v, Written) else literal(v) for v in value]
                edits.append(Edit(old.span.to(node.arguments[-1].span), ", ".join(texts)))
            elif is_literal(old):
                edits.append(Edit(old.span, literal(value)))
            else:
                return ()
        if added:
            edits.append(appended_arguments(node, ", ".join(added)))
        return tuple(edits)

    def insert_layer(self, layer: str, operand: Span | None) -> tuple[Edit, ...]:
        node, (source, start, _) = self.node, self.span
        if operand:
            return (
                Edit(operand, self._inverted(operand) if layer == "~" else _applied(layer, operand.text)),
            )
        if not isinstance(node, tree.Call) or self._is_spread():
            return ()
        before = source.text[source.text.rfind("\n", 0, start) + 1 : start]
        if not before.strip():
            return (Edit(Span(source, start, start), f"{layer}\n{before}"),)
        at = source.text.index("(", node.callee.span.end) + 1
        return (Edit(Span(source, at, at), f"{layer}, " if node.arguments or node.keywords else layer),)

    def append_layer(self, layer: str) -> tuple[Edit, ...]:
        (source, start, end), (before, after) = self.span, _applied(layer, "\0").split("\0")
        return Edit(Span(source, start, start), before), Edit(Span(source, end, end), after)

    def replace_layer(self, layer: str, operand: Span | None) -> tuple[Edit, ...]:
        source, start, end = self.span
        if self._is_spread():
            return ()
        if layer:
            return (Edit(self.span, _applied(layer, operand.text) if operand else layer),)
        line_start = source.text.rfind("\n", 0, start) + 1
        is_statement = source.line_text(self.span.line).strip() == self.span.text
        if operand is None and is_statement:
            line_end = source.text.find("\n", end) + 1 or len(source.text)
            return (Edit(Span(source, line_start, line_end), ""),)
        if operand is None or (is_statement and isinstance(self._part(operand), tree.Name)):
            return self.replace_layer("identity()", operand)
        return (Edit(self.span, self._bracketed(operand)),)

    def replace_number(self, number: float, magnitude: str) -> tuple[Edit, ...]:
        literals = (found for part in self._parts() for found in _literals(part))
        return tuple(Edit(found.span, magnitude) for found in literals if found.value == abs(number))

    def _parts(self) -> tuple[tree.Expression, ...]:
        """The operands and arguments."""
        node = self.node
        if isinstance(node, tree.Call):
            return (*node.arguments, *(keyword.value for keyword in node.keywords))
        if isinstance(node, tree.Binary):
            return node.left, node.right
        return node.operands if isinstance(node, tree.Comparison) else ()

    def _is_spread(self) -> bool:
        """Whether a `*` hides which of the arguments is the input."""
        return any(isinstance(part, tree.Starred) for part in self._parts())

    def _part(self, span: Span) -> "tree.Expression | None":
        return next((part for part in self._parts() if part.span == span), None)

    def _bracketed(self, operand: Span) -> str:
        binds_tightly = isinstance(self._part(operand), tree.Name | tree.Call | tree.Index | tree.Group)
        return operand.text if binds_tightly else f"({operand.text})"

    def _inverted(self, operand: Span) -> str:
        part = self._part(operand)
        if isinstance(part, tree.Unary) and part.sign == "~":
            return part.operand.span.text
        return f"~{self._bracketed(operand)}"

    def _keyword_node(self, name: str) -> tree.Keyword | None:
        keywords = self.node.keywords if isinstance(self.node, tree.Call) else ()
        return next((keyword for keyword in keywords if keyword.key.name == name), None)

    def _argument_node(self, place: int | str | None) -> "tree.Expression | None":
        if isinstance(place, str):
            keyword = self._keyword_node(place)
            return keyword.value if keyword else None
        if place is not None and isinstance(self.node, tree.Call) and -place <= len(self.node.arguments):
            is_spread = any(isinstance(argument, tree.Starred) for argument in self.node.arguments[place:])
            return None if is_spread else self.node.arguments[place]
        return None


def _applied(layer: str, operand: str) -> str:
    name, _, rest = layer.partition("(")
    return f"{name}({operand}{'' if rest == ')' else ', '}{rest}"


def _literals(node: tree.Expression) -> Iterator[tree.Literal]:
    if isinstance(node, tree.Literal):
        yield node
    elif isinstance(node, tree.Unary):
        yield from _literals(node.operand)
    elif isinstance(node, tree.Group):
        yield from _literals(node.inner)
    elif isinstance(node, tree.Sequence):
        for item in node.items:
            yield from _literals(item)


def appended_arguments(node: tree.Call, text: str) -> Edit:
    """Puts text after a call's last argument."""
    written = node.keywords or node.arguments
    at = written[-1].span.end if written else node.span.end - len(")")
    return Edit(Span(node.span.source, at, at), f", {text}" if written else text)


def is_literal(node: tree.Expression) -> bool:
    if isinstance(node, tree.Sequence):
        return all(map(is_literal, node.items))
    return is_literal(node.operand) if isinstance(node, tree.Unary) else isinstance(node, tree.Literal)


def _removal(node: tree.Call, name: str) -> Edit:
    spans = [item.span for item in (*node.arguments, *node.keywords)]
    at = len(node.arguments) + [keyword.key.name for keyword in node.keywords].index(name)
    source, start, end = spans[at]
    if at:
        return Edit(Span(source, spans[at - 1].end, end), "")
    return Edit(Span(source, start, spans[1].start if len(spans) > 1 else node.span.end - 1), "")
