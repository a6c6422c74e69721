"""Prints a whole network, in the shortest style that is found to check to the same network."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import ModuleType

from netdsl.analysis.variants import all_requirements, condition_text
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.source import Source
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome, is_shown
from netdsl.formatter.program import formatted
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import walk
from netdsl.operators.registry import Registry
from netdsl.printer.comparing import are_same, variants_of
from netdsl.printer.declarations import mapping_lines, signature_lines
from netdsl.printer.definitions import Definitions
from netdsl.printer.from_graph import Widths, outline_of
from netdsl.printer.outline import Body
from netdsl.printer.packing import packed
from netdsl.printer.params import Params

_MOST_ROUNDS = 5


class Unprintable(ValueError):
    """No text was found that checks to the same network."""


def print_net(graph: Graph) -> str:
    """A formatted program that stands alone. Printing its own graph gives the same text."""
    options = Options(_registry(graph))
    text, graph = _print(graph, options)
    # The text names tensors that had no name, and names guide the layout, so it may need a round to settle.
    for _ in range(_MOST_ROUNDS):
        earlier, (text, graph) = text, _print(graph, options)
        if text == earlier:
            break
    return text


def _registry(graph: Graph) -> Registry:
    calls = [call for root in graph.roots for call in walk(root) if isinstance(call, OpCall)]
    operators = {call.operation.operator for call in calls} - set(graph.externs.values())
    plugin = ModuleType("plugins")
    declarations = {each.identity: type(each) for each in operators if not each.is_built_in}
    vars(plugin).update(declarations)
    return Registry([plugin] if declarations else [])


def _print(graph: Graph, options: Options) -> tuple[str, Graph]:
    problem = None
    for widths in Widths:
        try:
            lines, outcome = checked_lines(graph, outline_of(graph, widths), Params(), options)
        except Unprintable as error:
            problem = error
            continue
        pairs = zip(variants_of(outcome.graph), variants_of(graph), strict=True)
        originals = {
            new.span: old.span
            for ours, theirs in pairs
            for new, old in zip(walk(ours.root), walk(theirs.root), strict=True)
        }
        # Those that the original allowed, and those about a mapping's names.
        allowed = [
            warning
            for warning in outcome.diagnostics
            if warning.span not in originals or not is_shown(warning._replace(span=originals[warning.span]))
        ]
        text = finished(with_allowances(lines, allowed))
        return text, check(Source(text), options, advise=False).graph
    assert problem is not None
    raise problem


def checked_lines(
    graph: Graph,
    roots: Sequence[Body],
    params: Params,
    options: Options,
) -> tuple[list[str], Outcome]:
    """The lines for an outline of this graph, and their check. The params' lines come first."""
    given = [variant.given for variant in graph.variants] or [{}]
    body = [params.resolved(line) for line in list(Definitions(roots, graph.free, params).lines(given))]
    body = [*(f"{name} = {text}" for text, name in params.constants.items()), "", *body]
    head = list(signature_lines(graph, params))
    wanted, asserted = all_requirements(graph), list[str]()
    assertions = [
        f"if {condition_text(each.given)}:\n    assert {each.requirement}" if each.given else f"assert {each}"
        for each in wanted
    ]
    # The layers bring most requirements with them. Assert none, then the missing ones, then all.
    while True:
        text = "\n".join(
            [*params.declarations().values(), "", *head, *asserted, "", *body, "", *mapping_lines(graph)]
        )
        outcome = check(Source(text), options, advise=False)
        found = set(map(str, all_requirements(outcome.graph)))
        if outcome.ok and found == set(map(str, wanted)) and are_same(graph, outcome.graph):
            return text.split("\n"), outcome
        if len(asserted) == len(wanted):
            errors = [each for each in outcome.diagnostics if each.severity == "error"]
            problem = (
                f"{errors[0].message}, at `{errors[0].span.brief}`"
                if errors
                else "it would be another network"
            )
            raise Unprintable(f"this network cannot be written as a program: {problem}")
        missing = [line for line, each in zip(assertions, wanted, strict=True) if str(each) not in found]
        asserted = missing if missing and outcome.ok and not asserted else assertions


def with_allowances(lines: list[str], warnings: Iterable[Diagnostic]) -> list[str]:
    allowed: dict[int, set[str]] = defaultdict(set)
    for warning in warnings:
        allowed[warning.span.line - 1].add(warning.code)
    return [
        f"{line}  # allow: {', '.join(sorted(allowed[at]))}" if at in allowed else line
        for at, line in enumerate(lines)
    ]


def finished(lines: Iterable[str]) -> str:
    return formatted(Source("\n".join(map(packed, lines))))
