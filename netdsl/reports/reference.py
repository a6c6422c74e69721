"""The operator reference, made from the declarations: a page for each operator, and their index."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from netdsl.diagnostics.render import Styled, plain, render
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.operators.arguments import Argument, Marker, literal
from netdsl.operators.declaration import Operator
from netdsl.operators.pattern import DTYPE_CLASSES, PortPattern
from netdsl.operators.registry import Registry
from netdsl.reports.document import Code, Grid, Heading, Part, Prose, markdown
from netdsl.reports.table import table

_DTYPES = {
    "any": "any",
    "number": "any but bool",
    "index": listing(DTYPE_CLASSES["index"], "or"),
    "compute": "the compute dtype",
}


def operator_page(operator: Operator, examples: bool = True) -> str:
    """As Markdown. Each example is checked to get its table, which `examples=False` saves."""
    return markdown(page(operator, _registry_of(operator) if examples else None))


def page(operator: Operator, registry: Registry | None) -> list[Part]:
    """It has the examples if there is a registry to check them with."""
    parts: list[Part] = [
        Heading(operator.name, 1),
        Prose(summary(operator)),
        Code([(operator.signature(), "cyan")]),
        Prose(f"Category: {_category(operator)}. Identity: `{operator.identity}`."),
        Heading("Shapes"),
        Code([(operator.ports, "green")]),
        Grid(("Port", "Direction", "Pattern", "Dtype"), [_port_row(port) for port in _ports(operator)]),
    ]
    if operator.by_name:
        rows = [_argument_row(argument) for argument in _arguments(operator)]
        parts += [
            Heading("Arguments"),
            Grid(("Argument", "Type", "Default", "Constraints", "Description"), rows),
        ]
    if description := _description(operator):
        parts += [Heading("Description"), Prose(description)]
    if registry and operator.examples:
        parts.append(Heading("Examples"))
        for program, report in _examples(operator, registry):
            parts += [Code([(program, "")], "net"), Code(report)]
    return parts


def index(operators: Iterable[Operator], *, links: bool) -> list[Part]:
    """The operators by category. With `links` each name leads to `name.md`."""
    categories: dict[str, list[Operator]] = {}
    for operator in operators:
        categories.setdefault(_category(operator), []).append(operator)
    width = max(len(operator.name) for members in categories.values() for operator in members)
    parts: list[Part] = []
    for category, members in sorted(categories.items()):
        rows = [
            (f"[`{o.name}`]({o.name}.md)" if links else f"`{o.name:{width}}`", summary(o))
            for o in sorted(members, key=lambda operator: operator.name)
        ]
        headings = ("Operator", "Summary") if links else ("", "")
        parts += [Heading(category[:1].upper() + category[1:]), Grid(headings, rows)]
    return parts


def operator_json(operator: Operator, registry: Registry | None) -> dict[str, Any]:
    """The facts of `page`."""
    facts: dict[str, Any] = {
        "name": operator.name,
        "identity": operator.identity,
        "category": operator.category,
        "summary": summary(operator),
        "signature": operator.signature(),
        "pattern": operator.ports,
        "ports": _ports(operator),
        "arguments": _arguments(operator),
        "description": _description(operator),
    }
    if registry:
        examples = _examples(operator, registry)
        facts["examples"] = [{"program": program, "table": plain(report)} for program, report in examples]
    return facts


def summary(operator: Operator) -> str:
    return " ".join(_docstring(operator).partition("\n\n")[0].split())


def _description(operator: Operator) -> str:
    return _docstring(operator).partition("\n\n")[2]


def _docstring(operator: Operator) -> str:
    return inspect.cleandoc(operator.__doc__ or "")


def _category(operator: Operator) -> str:
    return operator.category.replace("_", " ")


def _registry_of(operator: Operator) -> Registry:
    return Registry([sys.modules[type(operator).__module__]])


def _ports(operator: Operator) -> list[dict[str, Any]]:
    inputs, outputs = operator.declared
    return [
        {
            "name": port.name,
            "direction": direction,
            "pattern": port.shape_text,
            "dtype": _dtype(operator, port, direction),
            "optional": port.optional,
            "variadic": port.variadic,
        }
        for direction, ports in (("input", inputs), ("output", outputs))
        for port in ports
    ]


def _dtype(operator: Operator, port: PortPattern, direction: str) -> str:
    if port.dtype not in (None, "float"):
        return _DTYPES.get(port.dtype or "", port.dtype or "")
    if direction == "output":
        return "as the input"
    return _DTYPES["compute"] if operator.has_weights else "float"


def _port_row(port: dict[str, Any]) -> tuple[str, ...]:
    direction = f"{port['direction']}s" if port["variadic"] else port["direction"]
    if port["optional"]:
        direction = f"optional {direction}"
    return f"`{port['name']}`", direction, f"`{port['pattern']}`", port["dtype"]


def _arguments(operator: Operator) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": argument.type,
            "default": _default(argument),
            "constraints": argument.constraints,
            "description": argument.help,
            "keyword_only": argument not in operator.positional,
            "alias": argument.alias,
            "needs": argument.needs and argument.needs.text,
            "dimension": argument.dim,
        }
        for name, argument in operator.by_name.items()
    ]


def _default(argument: Argument) -> str:
    """`required`, `inferred`, or the value as a program would write it."""
    return argument.default.value if isinstance(argument.default, Marker) else literal(argument.default)


def _argument_row(argument: dict[str, Any]) -> tuple[str, ...]:
    notes = {"dimension": "It is `{}` in the pattern.", "alias": "Also called `{}`.", "needs": "Needs {}."}
    help = [
        argument["description"],
        *(text.format(argument[key]) for key, text in notes.items() if argument[key]),
    ]
    default = argument["default"]
    is_word = default in [marker.value for marker in Marker]
    return (
        f"`{argument['name']}`",
        argument["type"],
        default if is_word else f"`{default}`",
        argument["constraints"],
        " ".join(help),
    )


def _examples(operator: Operator, registry: Registry) -> Iterator[tuple[str, Styled]]:
    """Each program with what `netdsl check` prints for it."""
    for example in operator.examples:
        program = inspect.cleandoc(example) if example[:1].isspace() else example.rstrip()
        analysis = check(Source(program, "example"), Options(registry))
        yield program, table(analysis.graph) if analysis.ok else render(analysis.diagnostics)
