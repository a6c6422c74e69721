"""`weights` declarations: from their syntax to rules. They hold literals, so nothing is evaluated."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Edit, Fix, Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing, nearest, respelling
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import Join, KeyMapping, Rule, Split, StoredShape
from netdsl.ir.names import Namespace, identifier
from netdsl.ir.nodes import Block, OpCall
from netdsl.syntax import tree

if TYPE_CHECKING:
    from netdsl.evaluator.networks import NetworkCall

_KEYWORDS = {
    "transpose": ("axes",),
    "split": ("axis", "groups"),
    "reshape": ("stored",),
    "join": ("axis",),
    "stack": (),
    "unstack": (),
    "add": (),
}
_ACTIONS = 'write a name such as "attn.o_proj", None, `transpose()`, `split("q", "k", "v")` or `reshape()`'


def read_mappings(
    state: State, options: Options, declarations: list[tree.Declaration], graph: Graph
) -> tuple[KeyMapping, ...]:
    mappings: dict[str, KeyMapping] = {}
    for node in declarations:
        name, reader = node.name.name if node.name else "", _Reader(state, graph.params)
        head = node.span._replace(end=node.name.span.end if node.name else node.span.start + len("weights"))
        if name in mappings:
            advice = "give each its own name: `weights timm: {...}`"
            first = (Label(mappings[name].span, "first here"),)
            error = Refusal("E_NAME", f"`{head.brief}` is declared twice", head, advice, related=first)
            state.reporter.fail(error)
        mappings[name] = KeyMapping(name, head, reader.read(node))
        # Other params may well leave out layers that a mapping speaks of.
        if not state.reporter.has_errors() and not options.params:
            reader.warn_of_unknown_names(graph.roots)
    return tuple(mappings.values())


def carried_mappings(
    state: State, calls: "list[NetworkCall]", own: tuple[KeyMapping, ...]
) -> Iterator[KeyMapping]:
    """For each imported network, its own keys and its mappings, moved under the name of its call."""
    names = Namespace({"own", "weights", *(mapping.name for mapping in own)})
    for call in calls:
        stem, move = identifier(call.path.replace(".", "_"), "network"), Rule("^*", (f"{call.path}.*",))
        yield KeyMapping(names.claim(f"{stem}_own"), call.span, (move,))
        for node in call.mappings:
            name = names.claim(f"{stem}_{node.name.name}" if node.name else stem)
            yield KeyMapping(name, call.span, (*_Reader(state, call.params.values).read(node), move))


class _Reader:
    def __init__(self, state: State, params: Mapping[str, Any]) -> None:
        self.state, self.params = state, params
        self.rules: list[Rule] = []
        self._patterns: dict[str, Span] = {}
        #: The names that rules have put into keys and no later rule has matched.
        self._written: dict[str, Span] = {}

    def read(self, node: tree.Declaration) -> tuple[Rule, ...]:
        if not isinstance(node.value, tree.Dictionary):
            advice = 'write it in place: `weights: {"their_name": "our_name"}`'
            message = "a `weights` declaration is a dict of rules"
            self.state.reporter.fail(argument_error(message, (node.value or node).span, advice))
            return ()
        for patterns, action in node.value.pairs:
            several = patterns.items if isinstance(patterns, tree.Sequence) else ()
            try:
                for position, pattern in enumerate(several or (patterns,)):
                    rule = self._rule(self._pattern(pattern), action)
                    if rule.join and len(several) < 2:
                        advice = 'list them in order: `("q", "k", "v"): join("qkv")`'
                        raise argument_error("`join` needs a pattern for each part", patterns.span, advice)
                    if rule.join:
                        rule = rule._replace(join=Join(rule.join.axis, position, len(several)))
                    self.rules.append(rule._replace(span=action.span))
            except (Refusal, AlreadyReported) as error:
                self.state.reporter.fail(error)
        return tuple(self.rules)

    def _pattern(self, node: tree.Expression) -> str:
        if not isinstance(node, tree.Literal) or not isinstance(pattern := node.value, str):
            raise argument_error("a rule's pattern is a string, or a tuple of strings", node.span)
        _check_names(pattern.removeprefix("^"), node.span, "^#?[]\\$|(){}")
        for name in pattern.removeprefix("^").split("."):
            self._written.pop(name, None)
            if "*" in name and name != "*":
                start, end = name.split("*")
                self._written = {
                    word: span
                    for word, span in self._written.items()
                    if not (word.startswith(start) and word.endswith(end))
                }
        return pattern

    def _rule(self, pattern: str, node: tree.Expression) -> Rule:
        if not isinstance(node, tree.Call):
            self._claim(pattern, node.span)
            return Rule(pattern, (self._target(pattern, node),))
        action = node.callee.span.text
        if action not in _KEYWORDS:
            fix = respelling(node.callee.span, _KEYWORDS) or _ACTIONS
            raise Refusal("E_NAME", f"a rule cannot `{node.callee.span.brief}`", node.callee.span, fix)
        keywords = _keywords(action, node)
        names = node.arguments[1:] if action == "add" else node.arguments
        targets = tuple([self._target(pattern, name, unstacks=action == "unstack") for name in names])
        if action == "split":
            if len(targets) < 2:
                raise argument_error(
                    "`split` needs a name for each of two or more parts", node.span, _ACTIONS
                )
            numbers = {key: self._int(value, least=int(key == "groups")) for key, value in keywords.items()}
            return Rule(pattern, targets, split=Split(**numbers))
        if len(targets) > 1 or None in targets:
            raise argument_error(f"`{action}` takes at most one new name", node.span, _ACTIONS)
        rule = Rule(pattern, targets)
        if action == "reshape":
            return rule._replace(reshape=True, stored=self._shape(keywords["stored"]) if keywords else None)
        if action == "transpose":
            return rule._replace(transpose=self._axes(keywords["axes"]) if keywords else ())
        if action == "add":
            return rule._replace(add=_constant(node))
        if not targets:
            raise argument_error(f"`{action}` needs a new name", node.span)
        if action == "join":
            return rule._replace(join=Join(self._int(keywords["axis"]) if keywords else 0, 0, 0))
        _check_index(action, pattern, targets[0] or "", node.span)
        return rule._replace(stack=action == "stack", unstack=action == "unstack")

    def _claim(self, pattern: str, span: Span) -> None:
        first = self._patterns.setdefault(pattern, span)
        if first is not span:
            message = f'an earlier rule has renamed or ignored "{pattern}" already'
            raise Refusal("E_NAME", message, span, related=(Label(first, "first here"),))

    def _target(self, pattern: str, node: tree.Expression, *, unstacks: bool = False) -> str | None:
        if isinstance(node, tree.Call):
            advice = "give each a rule of its own: every rule that matches applies"
            raise argument_error("actions do not nest", node.span, advice)
        if not isinstance(node, tree.Literal) or not isinstance(target := node.value, str | None):
            raise argument_error(f"`{node.span.brief}` is not what a rule can do", node.span, _ACTIONS)
        if not target:
            return target
        _check_names(target, node.span, "^?[]\\$|(){}")
        if target.count("*") > pattern.count("*"):
            raise argument_error(f'"{target}" has more `*` than "{pattern}" has to fill them', node.span)
        if "#" in target and "*" not in pattern and not unstacks:
            raise argument_error(f'`#` counts what `*` matches, and "{pattern}" has no `*`', node.span)
        self._written |= {name: node.span for name in target.split(".") if name.isidentifier()}
        return target

    def _int(self, node: tree.Expression, least: int = 0) -> int:
        value = node.value if isinstance(node, tree.Literal) else self.params.get(node.span.text)
        if value is POISON:
            raise AlreadyReported
        if type(value) is not int or value < least:
            raise argument_error(
                f"this must be an int of at least {least}, or a param that holds one", node.span
            )
        return value

    def _axes(self, node: tree.Expression) -> tuple[int, ...]:
        axes = tuple(map(self._int, node.items)) if isinstance(node, tree.Sequence) else ()
        if len(axes) < 2 or sorted(axes) != list(range(len(axes))):
            raise argument_error(
                "`axes` lists every axis once, in its new order: `axes=(3, 2, 0, 1)`", node.span
            )
        return axes

    def _shape(self, node: tree.Expression) -> StoredShape:
        items = node.items if isinstance(node, tree.Sequence) else None
        if items and items[0].span.text == "..." and all(item.span.text == "1" for item in items[1:]):
            return (..., *[1] * len(items[1:]))
        shape = tuple([-1 if item.span.text == "-1" else self._int(item, least=1) for item in items or ()])
        if items is None or shape.count(-1) > 1:
            advice = "write it as in `stored=(1, -1, 768)` or `stored=(..., 1, 1)`"
            raise argument_error(
                "`stored` is a shape with at most one -1, or `...` and ones", node.span, advice
            )
        return shape

    def warn_of_unknown_names(self, roots: list[Block]) -> None:
        known, blocks = set[str](), list(roots)
        # Outer blocks come first, so the first of many like layers is usually the last to be looked into.
        for block in blocks:
            if known.issuperset(self._written):
                return
            for call in block.members:
                known.update(call.label.split("."))
                if inner := call.block:
                    blocks.append(inner)
                elif isinstance(call, OpCall):
                    known.update(".".join([*call.target.weights, *call.target.buffers]).split("."))
        for name, span in self._written.items():
            if name not in known:
                fix = None
                if match := nearest(name, known):
                    text = re.sub(rf"\b{name}\b", match, span.text)
                    fix = Fix(f"did you mean `{match}`?", (Edit(span, text),))
                message = f"the network has no layer or weight called `{name}`"
                self.state.reporter.report(Refusal("W_WEIGHTS", message, span, fix), None)


def _constant(call: tree.Call) -> float:
    node, sign = next(iter(call.arguments), call), 1
    if isinstance(node, tree.Unary) and node.sign == "-":
        node, sign = node.operand, -1
    value = node.value if isinstance(node, tree.Literal) else None
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < abs(value) < 1e30:
        raise argument_error("`add` takes a number other than 0, and then at most one new name", node.span)
    return sign * value


def _check_index(action: str, pattern: str, target: str, span: Span) -> None:
    if action == "unstack" and target.count("#") != 1:
        advice = 'as in `"experts.down": unstack("experts.#.down.weight")`'
        raise argument_error("the new name of `unstack` needs one `#` for the index", span, advice)
    if action == "stack" and (target.count("*") >= pattern.count("*") or "#" in target):
        message = "`stack` takes its index from the pattern's last `*`, which the new name leaves out"
        raise argument_error(message, span, 'as in `"experts.*": stack("experts")`')


def _keywords(action: str, call: tree.Call) -> dict[str, tree.Expression]:
    for span, key, _ in call.keywords:
        if key.name not in _KEYWORDS[action]:
            advice = f"it takes {listing(f'`{word}`' for word in _KEYWORDS[action]) or 'no keywords'}"
            raise argument_error(f"`{action}` takes no `{key.name}`", span, advice)
    return {keyword.key.name: keyword.value for keyword in call.keywords}


def _check_names(text: str, span: Span, refused: str) -> None:
    names = text.split(".")
    if "" in names:
        raise argument_error(
            "this has an empty name", span, "write whole names joined by dots, with no dot at either end"
        )
    if any(name.count("*") > 1 for name in names):
        raise argument_error(
            "a name holds at most one `*`", span, "a pattern matches anywhere in a key, so it needs no `**`"
        )
    if sign := next((sign for sign in text if sign in refused), None):
        advice = "the only signs are `*`, a `^` that starts a pattern, and `#` in a new name"
        raise argument_error(f"`{sign}` means nothing here", span, advice)
