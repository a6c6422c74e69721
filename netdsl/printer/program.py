"""Prints a whole network, in the shortest style that is found to check to the same network."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType

from netdsl.analysis.likeness import same_function
from netdsl.diagnostics.source import Source
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome, is_shown
from netdsl.formatter.program import formatted
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import OpCall, Value
from netdsl.ir.walking import walk
from netdsl.operators.registry import Registry
from netdsl.printer.arguments import Widths
from netdsl.printer.columns import Column, Variables
from netdsl.printer.declarations import mapping_lines, signature_lines
from netdsl.printer.definitions import Definition, Definitions
from netdsl.printer.lines import literal
from netdsl.printer.merging import indented, merged_text
from netdsl.printer.plans import Plan
from netdsl.printer.restating import restated
from netdsl.printer.statements import Statements, Style
from netdsl.shapes.requirements import Requirement
from netdsl.syntax.reading import SHIPPED

_STYLES = [Style(widths, indirect) for widths in Widths for indirect in (False, True)]
_MOST_ROUNDS = 5


class Unprintable(ValueError):
    """No text was found that checks to the same network."""


def print_net(graph: Graph) -> str:
    """A formatted program that stands alone. Printing its own graph gives the same text."""
    if graph.variants:
        raise Unprintable("a network that tests its optional inputs cannot be printed from its graph")
    options = Options(_registry(graph))
    text, graph = _print(graph, options, None)
    # The text names tensors that had no name, and names guide the layout, so it may need a round to settle.
    for _ in range(_MOST_ROUNDS):
        earlier, (text, graph) = text, _print(graph, options, text)
        if text == earlier:
            break
    return formatted(Source(text))


def source_of(graph: Graph, options: Options) -> str:
    """A program that stands alone, for a network that was loaded with these options."""
    if not graph.variants:
        return print_net(graph)
    text = restated(graph, options)
    if not all(source.name.startswith(SHIPPED) for source in graph.imports.values()):
        raise Unprintable("a network that tests its optional inputs cannot be written without its imports")
    outcome = check(Source(text), Options(options.registry), advise=False)
    facts = [[_facts(variant.graph) for variant in each.variants] for each in (graph, outcome.graph)]
    if not outcome.ok or facts[0] != facts[1]:
        raise Unprintable("a network that tests its optional inputs must declare its outputs' shapes itself")
    return text


def _registry(graph: Graph) -> Registry:
    operators = {call.operation.operator for call in walk(graph.root) if isinstance(call, OpCall)}
    operators -= set(graph.externs.values())
    plugin = ModuleType("plugins")
    declarations = {each.identity: type(each) for each in operators if not each.is_built_in}
    vars(plugin).update(declarations)
    return Registry([plugin] if declarations else [])


def _print(graph: Graph, options: Options, source: str | None) -> tuple[str, Graph]:
    """The text and its graph. `source` is a text that is known to give this graph."""
    facts, renamed, problem = _facts(graph), None, "it would be another network"
    for style in _STYLES:
        body = list(_body(graph, style))
        asserted: list[Requirement] = []
        # The layers bring most requirements with them. Assert none, then the missing ones, then all.
        while True:
            lines = [*signature_lines(graph), *(f"assert {each}" for each in asserted), "", *body]
            text = "\n".join([*lines, "", *mapping_lines(graph)])
            if text == source:
                return text, graph
            outcome = check(Source(text), options, advise=False)
            found = outcome.graph
            if outcome.ok and found.requirements == graph.requirements and _facts(found) == facts:
                break
            missing = [each for each in graph.requirements if each not in found.requirements]
            if len(asserted) == len(graph.requirements):
                break
            asserted = missing if missing and outcome.ok and not asserted else list(graph.requirements)
        if not outcome.ok:
            problem = next(each.message for each in outcome.diagnostics if each.severity == "error")
        elif set(found.requirements) == set(graph.requirements) and _facts(found) == facts:
            printed = _with_allowances(text, graph, outcome, options)
            if [call.path for call in walk(found.root)] == [call.path for call in walk(graph.root)]:
                return printed
            renamed = renamed or printed
    if renamed:
        return renamed
    raise Unprintable(f"this network cannot be written as a program: {problem}")


def _facts(graph: Graph) -> object:
    """All that must stay, apart from the names of layers that have no weights."""
    numbers: dict[Value, int] = {}
    layers = []
    for call in walk(graph.root):
        values = [*call.inputs, *call.outputs]
        if isinstance(call, OpCall):
            function = call.operation.operator.identity, same_function(call.operation)
        else:
            function = None
            values += (*call.block.parameters, *call.block.results)
        layers.append((function, [(numbers.setdefault(x, len(numbers)), x.type) for x in values]))
    layers.append(
        (None, [(numbers.get(x, -1), x.type) for x in (*graph.root.parameters, *graph.root.results)])
    )
    return layers, graph.weights(), graph.buffers(), dict(graph.ties), dict(graph.inits), set(graph.frozen)


def _with_allowances(text: str, graph: Graph, outcome: Outcome, options: Options) -> tuple[str, Graph]:
    """Allows the warnings that the original allowed, and those about a mapping's names."""
    originals = {
        new.span: old.span for new, old in zip(walk(outcome.graph.root), walk(graph.root), strict=True)
    }
    allowed: dict[int, set[str]] = defaultdict(set)
    for warning in outcome.diagnostics:
        if warning.span not in originals or not is_shown(warning._replace(span=originals[warning.span])):
            allowed[warning.span.line].add(warning.code)
    if not allowed:
        return text, outcome.graph
    lines = text.split("\n")
    for number, codes in allowed.items():
        lines[number - 1] += f"  # allow: {', '.join(sorted(codes))}"
    text = "\n".join(lines)
    return text, check(Source(text), options, advise=False).graph


def _body(graph: Graph, style: Style) -> Iterator[str]:
    definitions = Definitions(graph)
    taken = definitions.namespace.taken
    plans = {graph.root: Plan(graph.root, list(graph.inputs), Namespace(taken), not style.indirect)}
    for block in definitions.of:
        namespace = Namespace({*taken, *definitions.of[block].signature})
        plans[block] = Plan(block, definitions.tensors(block), namespace, not style.indirect)
    statements = Statements(graph, definitions, plans, style)
    defined = set(definitions.needed)
    for definition in [*definitions.ordered, None]:
        blocks = list(definition.blocks) if definition else [graph.root]
        bodies = list(map(statements.body, blocks))
        namespace = Namespace({"out", *(name for block in blocks for name in plans[block].namespace.taken)})
        runs = [(at,) for at in range(len(blocks))]
        variables = Variables(runs, namespace, _offered(definition) if definition else {})
        lines = merged_text(blocks, bodies, variables)
        if definition:
            definition.variables = variables
            lines = _definition(definition, lines, definition.name in defined)
            defined.update((definition.name, definition.variable))
        yield from [*lines, ""]


def _offered(definition: Definition) -> dict[str, Column]:
    blocks = definition.blocks
    return {
        name: {(at,): literal(block.arguments[name]) for block, at in blocks.items()}
        for name in next(iter(blocks)).arguments
        if all(name in block.arguments for block in blocks)
    }


def _definition(definition: Definition, body: Iterable[str], hides: bool) -> list[str]:
    """If its name `hides` something, that is put back afterwards."""
    name, variable = definition.name, definition.variable
    lines = [f"def {name}({', '.join(definition.parameters())}):", *indented(body)]
    if hides:
        return [f"_ = {name}", *lines, f"{variable}, {name} = {name}, _"]
    return lines if variable == name else [*lines, f"{variable} = {name}"]
