"""`init=`, `trainable=` and `tie=`: from what calls say to what holds for each state-dict key."""

import re
from fnmatch import translate
from functools import cache
from typing import Any, NamedTuple

from netdsl.checker.blame import Blame
from netdsl.checker.computing import wrong
from netdsl.checker.explaining import explain
from netdsl.checker.sharing import weights_so_far
from netdsl.checker.state import State
from netdsl.checker.tracing import Scope
from netdsl.checker.values import POISON, Call, Silent, argument_node, describe
from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing, nearest
from netdsl.graph.graph import Init, weights_in
from netdsl.graph.nodes import Block, Step
from netdsl.operators.declaration import Weights
from netdsl.shapes.dims import Shape, show_shape
from netdsl.syntax import tree

_MATRIX_SCHEMES = ("xavier", "kaiming", "orthogonal")
_FLOAT16_LARGEST = 65504


class Setting(NamedTuple):
    step: Step
    call: Call
    keyword: str
    #: Values by key or glob.
    entries: dict[str, Any]
    #: The prefixes of the enclosing blocks, innermost first.
    prefixes: list[str]

    def span_of(self, text: str | None = None) -> Span:
        """Where this string stands in the setting's value, or else the whole value."""
        value = argument_node(self.call.node, self.keyword)
        parts = (
            [part for pair in value.pairs for part in pair] if isinstance(value, tree.Dictionary) else [value]
        )
        found = (part for part in parts if isinstance(part, tree.Literal) and part.value == text)
        return next(found, value or self.call.node).span


class Settings:
    def __init__(self, state: State) -> None:
        self.state = state
        self.ties: dict[str, str] = {}
        self.inits: dict[str, Init] = {}
        self.trainable: dict[str, bool] = {}
        self._settings: list[Setting] = []
        self._failed: set[int] = set()
        #: The layers that ties have searched so far, by path, and how many members of each block those are.
        self._layers: dict[str, Step] = {}
        self._indexed: dict[Block, int] = {}

    def note(self, step: Step, call: Call, settings: dict[str, Any], scope: Scope) -> None:
        blocks: list[Block] = []
        enclosing: Scope | None = scope
        while enclosing:
            blocks.append(enclosing.block)
            enclosing = enclosing.outer
        for keyword, value in settings.items():
            try:
                if value is not None and not step.is_repeat:
                    entries = self._entries(keyword, value, call.span_of(keyword))
                    self.state.charge(10 * len(entries))
                    self._settings.append(Setting(step, call, keyword, entries, [b.prefix for b in blocks]))
                    if keyword == "tie":
                        self._tie_early(self._settings[-1], blocks)
            except (Refusal, Silent) as error:
                self.state.fail(error)
                self.state.spoil(step.outputs)

    def _entries(self, keyword: str, value: Any, span: Span) -> dict[str, Any]:
        short = {"tie": (str, "weight"), "trainable": (bool, "*")}.get(keyword)
        entries = {short[1]: value} if short and type(value) is short[0] else value
        if entries is POISON or (type(entries) is dict and any(item is POISON for item in entries.values())):
            raise Silent
        kinds, example = {
            "init": ((int, float, Init), '`init={"weight": normal(std=0.02), "bias": 0}`'),
            "trainable": ((bool,), '`trainable=False` or `trainable={"bias": False}`'),
            "tie": ((str,), '`tie="wte"` or `tie={"weight": "wte.weight"}`'),
        }[keyword]
        if type(entries) is not dict or not all(type(key) is str and len(key) < 1000 for key in entries):
            raise wrong(f"`{keyword}` cannot be {describe(value)}", span, f"write {example}")
        for item in entries.values():
            if type(item) not in kinds:
                raise wrong(f"`{keyword}` cannot give a weight {describe(item)}", span, f"write {example}")
        return dict(entries)

    def _tie_early(self, setting: Setting, blocks: list[Block]) -> None:
        """Lets a tie decide widths as soon as it is made, so that conditions and loops see them."""
        self._index(blocks)
        own = self._weights_now(setting.step)
        for key, target in setting.entries.items():
            for candidate in _candidates(setting, key, target):
                parts = candidate.split(".")
                paths = (".".join(parts[:length]) for length in range(1, len(parts)))
                layer = next((self._layers[path] for path in paths if path in self._layers), None)
                if layer and layer is not setting.step:
                    theirs = self._weights_now(layer).get(candidate)
                    if theirs and (mine := own.get(f"{setting.step.path}.{key}")):
                        self._equate(setting, key, mine, candidate, theirs)
                    break

    def _index(self, blocks: list[Block]) -> None:
        for block in blocks:
            fresh = block.members[self._indexed.get(block, 0) :]
            self._indexed[block] = len(block.members)
            self._layers |= {step.path: step for step in fresh if step.operation}
            self._index([step.callee for step in fresh if step.callee])

    def _weights_now(self, step: Step) -> Weights:
        if step.operation:
            return {f"{step.path}.{key}": shape for key, shape in weights_so_far(step.operation).items()}
        members = step.callee.members if step.callee else []
        return {key: shape for member in members for key, shape in self._weights_now(member).items()}

    def tie_forward(self, root: Block) -> None:
        """Lets ties to layers that ran later decide widths too."""
        for setting in self._settings:
            if setting.keyword == "tie" and id(setting) not in self._failed:
                try:
                    self._tie_early(setting, [root])
                except Refusal as error:
                    self.state.report(error.diagnostic, setting.step.frame)

    def _equate(self, setting: Setting, key: str, mine: Shape, target: str, theirs: Shape) -> None:
        solver, step = self.state.solver, setting.step
        shapes = [show_shape(solver.resolve_shape(shape)) for shape in (mine, theirs)]
        message = f"`{key}` is {shapes[0]}, so it cannot be tied to `{target}`, which is {shapes[1]}"
        self._failed.add(id(setting))
        if len(mine) != len(theirs):
            raise Refusal("E_CONSTRAINT", message, step.span)
        for left, right in zip(mine, theirs, strict=True):
            blame = Blame(step.span, step.frame, message, left, right)
            if left != right and (conflict := solver.require(left, "==", right, blame)):
                raise explain(self.state, conflict)
        self._failed.remove(id(setting))

    def apply(self, root: Block, is_whole: bool) -> None:
        """Works out every key's settings. Unless the network `is_whole`, a missing key may be an earlier error's."""
        everything = weights_in(root) if self._settings else {}
        # Blocks come first, so that what a layer says of itself wins.
        for setting in sorted(self._settings, key=lambda s: (s.keyword != "tie", len(s.prefixes))):
            step = setting.step
            if step.block:
                own = weights_in(step.block, "" if step.callee else f"{step.path}.")
            else:
                own = (
                    {f"{step.path}.{k}": v for k, v in step.operation.weights.items()}
                    if step.operation
                    else {}
                )
            keys = [key[len(step.path) + 1 :] for key in own]
            try:
                for pattern in sorted(setting.entries, key=lambda pattern: "*" not in pattern):
                    matches = list(filter(_matcher(pattern), keys))
                    is_blanket = pattern == "*" and setting.keyword == "trainable"
                    if not matches and not is_blanket and (is_whole or (keys and not step.callee)):
                        raise _no_such_key(setting, pattern, keys)
                    for key in matches:
                        self._set(setting, key, setting.entries[pattern], everything, is_whole)
            except Refusal as error:
                self.state.report(error.diagnostic, step.frame)
        self.ties = {key: self._owner(key) for key in list(self.ties)}

    def adopt(self, inner: "Settings", prefix: str) -> None:
        """Takes over what holds inside a composite. The program's own settings are applied later, and win."""
        self.ties |= {prefix + key: prefix + owner for key, owner in inner.ties.items()}
        self.inits |= {prefix + key: init for key, init in inner.inits.items()}
        self.trainable |= {prefix + key: flag for key, flag in inner.trainable.items()}

    @property
    def is_empty(self) -> bool:
        return not self._settings

    def _owner(self, key: str) -> str:
        chain = []
        while key in self.ties:
            chain.append(key)
            key = self.ties[key]
        self.ties.update(dict.fromkeys(chain, key))
        return key

    def _set(self, setting: Setting, key: str, value: Any, everything: Weights, is_whole: bool) -> None:
        full = f"{setting.step.path}.{key}"
        if setting.keyword == "trainable":
            self.trainable[self._owner(full)] = value
        elif setting.keyword == "init":
            init = value if isinstance(value, Init) else _constant(value)
            if init.function.startswith(_MATRIX_SCHEMES) and len(everything[full]) < 2:
                message = f"`{init.function.rstrip('_')}` needs a matrix, but `{key}` is {show_shape(everything[full])}"
                raise wrong(
                    message, setting.span_of(), "match only the matrices, or give this key a value of its own"
                )
            limit = _FLOAT16_LARGEST if self.state.dtype == "float16" else 1e38
            if any(isinstance(number, float) and abs(number) > limit / 2 for _, number in init.keywords):
                raise wrong(f"the values for `{key}` are too large for {self.state.dtype}", setting.span_of())
            self.inits[self._owner(full)] = init
        elif target := next(
            (c for c in _candidates(setting, key, value) if c in everything and c != full), None
        ):
            if id(setting) not in self._failed:
                self._equate(setting, key, everything[full], target, everything[target])
            if self._owner(target) != self._owner(full):
                self.ties[self._owner(full)] = self._owner(target)
        elif is_whole and full not in _candidates(setting, key, value):
            layers = dict.fromkeys(
                known if value.endswith(f".{key}") else known.rpartition(".")[0] for known in everything
            )
            span = setting.span_of(value)
            raise Refusal(
                "E_NAME",
                f"there is no `{value}` with a weight to tie `{key}` to",
                span,
                _requote(span, value, list(layers)),
            )
        elif is_whole and setting.step.run is None and not setting.step.parent.prefix:
            raise wrong("a weight cannot be tied to itself", setting.span_of(value))


def _candidates(setting: Setting, key: str, target: str) -> list[str]:
    """The keys that a tie may mean: a layer or a weight, in the nearest block that has one."""
    return [
        prefix + name
        for prefix in setting.prefixes
        for name in (f"{target}.{key.rpartition('.')[2]}", target)
    ]


@cache
def _matcher(pattern: str) -> Any:
    return re.compile(translate(pattern)).match


def _constant(value: float) -> Init:
    return (
        Init({0: "zeros_", 1: "ones_"}[int(value)], ())
        if value in (0, 1)
        else Init("constant_", (("val", float(value)),))
    )


def _no_such_key(setting: Setting, pattern: str, keys: list[str]) -> Refusal:
    span = setting.span_of(pattern)
    nested = [f"*.{pattern}"] if any(key.endswith(f".{pattern}") for key in keys) else keys
    has = f"its weights are {listing((f'`{key}`' for key in keys), most=8)}" if keys else "it has no weights"
    fix = _requote(span, nested[0] if nested is not keys else pattern, nested)
    return Refusal(
        "E_ARGUMENT", f"no weight of this layer matches {describe(pattern)}", span, fix, notes=(has,)
    )


def _requote(span: Span, text: str, known: list[str]) -> Fix | None:
    match = nearest(text, known[:2000])
    edits = (Edit(span, f'"{match}"'),) if span.text[0] in "\"'" else ()
    return Fix(f'did you mean "{match}"?', edits) if match else None
