"""`config` declarations: from their syntax to entries."""

from collections.abc import Collection, Iterator
from typing import Any

from netdsl.builder.failures import POISON, argument_error
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.evaluator.params import Params, is_plain
from netdsl.ir.config_entries import ConfigEntry
from netdsl.syntax import tree

_USAGES = {
    "default": "`default(eps, 1e-6)`: a param, and what a config without the key means",
    "choice": '`choice(task, {"BertModel": "encoder"})`: a param, and its value for each of the config\'s',
    "rope": "`rope(theta, scaling, 10000.0)`: a param for the base, one for the scaling, and the usual base",
}


def entries_of(node: tree.Declaration, params: Collection[str]) -> Iterator[tuple[ConfigEntry, Any]]:
    """Each entry with its expressions. Nothing is evaluated, as the entries decide the params."""
    if not isinstance(node.value, tree.Dictionary):
        advice = 'write it in place: `config: {"hidden_size": width}`'
        raise argument_error("a `config` declaration is a dict", (node.value or node).span, advice)
    keys, unset = set(), set(params)
    for key, value in node.value.pairs:
        if not isinstance(key, tree.Literal) or not isinstance(key.value, str):
            raise argument_error("a key of a config is a string", key.span)
        if key.value in keys:
            raise Refusal("E_NAME", f"the config has {key.span.brief} twice", key.span)
        keys.add(key.value)
        entry = ConfigEntry(key.value, key.span.to(value.span), "fixed")
        expressions: tuple[tree.Expression, ...] = (value,)
        if isinstance(value, tree.Name) and value.name in unset:
            entry = entry._replace(form="param", params=(value.name,))
        elif isinstance(value, tree.Call) and value.callee.span.text in _USAGES:
            entry, expressions = _called(entry, value, unset), value.arguments[:-1]
        unset.difference_update(entry.params)
        yield entry, expressions


def _called(entry: ConfigEntry, call: tree.Call, unset: set[str]) -> ConfigEntry:
    form = call.callee.span.text
    misuse = argument_error(f"`{form}` does not take these arguments", call.span, f"write {_USAGES[form]}")
    if call.keywords or len(call.arguments) != (3 if form == "rope" else 2):
        raise misuse
    *names, last = call.arguments
    for name in names:
        if name.span.text not in unset:
            raise Refusal("E_NAME", f"`{name.span.brief}` is no param, or another key sets it", name.span)
    entry = entry._replace(params=tuple([name.span.text for name in names]))
    if form != "choice":
        return entry._replace(form="param" if form == "default" else form, default=(_literal(last),))
    if not isinstance(last, tree.Dictionary):
        raise misuse
    choices = [
        (_literal(each), _literal(ours))
        for theirs, ours in last.pairs
        for each in (theirs.items if isinstance(theirs, tree.Sequence) else (theirs,))
    ]
    return entry._replace(form=form, choices=tuple(choices))


def _literal(node: tree.Expression) -> Any:
    if isinstance(node, tree.Unary) and node.sign == "-" and type(_literal(node.operand)) in (int, float):
        return -_literal(node.operand)
    if not isinstance(node, tree.Literal) or node.value is ...:
        raise argument_error("this must be a number, a string, True, False or None, written out", node.span)
    return node.value


def evaluated_entries(node: tree.Declaration, params: Params) -> tuple[ConfigEntry, ...]:
    params.define_those_in(node.value)
    entries = []
    for entry, expressions in entries_of(node, params.nodes):
        values = tuple(map(params.interpreter.evaluate, expressions))
        if all(map(is_plain, values)):
            entries.append(entry._replace(values=values))
        elif not any(value is POISON for value in values):
            raise argument_error("a config holds only numbers, strings, lists and the like", entry.span)
    return tuple(entries)
