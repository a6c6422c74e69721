"""Warns where a param has a namesake in an imported file, which it does not set."""

from collections.abc import Iterable

from netdsl.builder.failures import POISON
from netdsl.builder.quoting import describe
from netdsl.builder.reporter import Reporter
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.evaluator.imports import Imports
from netdsl.evaluator.params import Params
from netdsl.syntax import tree


def warn_of_unpassed_params(reporter: Reporter, ours: Params, imports: Imports) -> None:
    def warn(theirs: Params, read: set[str], span: Span, example: str) -> None:
        for name, value in theirs.values.items():
            own = ours.values.get(name, value)
            if name in read and name not in theirs.overrides and POISON not in (own, value) and own != value:
                file = theirs.program.source.name
                message = f"`{name}` is {describe(own)} here, but stays {describe(value)} in {file}"
                advice = f"pass it, or any other value that you mean: `{example}({name}={name})`"
                related = (Label(theirs.nodes[name].span, "this is another param"),)
                reporter.report(Refusal("W_PARAM", message, span, advice, related=related), None)

    for node, (_, theirs) in imports.uses:
        # The default of a param that is passed is not used, nor is what it reads.
        passed = [theirs.nodes[name] for name in theirs.overrides if name in theirs.nodes]
        body = [statement for statement in theirs.program.body if statement not in passed]
        read = _read_by(body, {name.name for name, _ in node.names})
        # A param that is imported under another name is meant to differ.
        read -= {name.name for name, alias in node.names if name.name != alias.name}
        warn(theirs, read, node.span, f"from {node.file.span.text}")
    for call in imports.network_calls:
        if call.span.source is ours.program.source:
            # An output's declared shape may lie beyond `until=`.
            unread = ("output", "weights", "config")
            read = _words(node for node in call.body if getattr(node, "kind", None) not in unread)
            warn(call.params, read, call.span, call.span.text.partition("(")[0])


def _read_by(body: tree.Body, names: set[str]) -> set[str]:
    """The names that those of a file's blocks and values may depend on."""
    defining: dict[str, list[tree.Statement]] = {}
    for node in body:
        if isinstance(node, tree.Def | tree.Param):
            defining.setdefault(node.name.name, []).append(node)
        elif isinstance(node, tree.Assign):
            for name in tree.names_in(node.targets):
                defining.setdefault(name, []).append(node)
    pending = list(names)
    while pending:
        found = _words(defining.get(pending.pop(), ())) - names
        names |= found
        pending += found
    return names


def _words(body: Iterable[tree.Statement | tree.Branch]) -> set[str]:
    words: set[str] = set()
    for node in body:
        inner = _words(node.branches if isinstance(node, tree.If) else getattr(node, "body", ()))
        if isinstance(node, tree.Def):
            inner -= {parameter.name.name for parameter in node.parameters}
        words |= inner | set(tree.names_in(node))
    return words
