"""`init=`, `trainable=` and `tie=`: from what calls say to what holds for each state-dict key."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from netdsl.builder.drafts import DraftBlock, OpStep, Step
from netdsl.builder.failures import AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.builder.scopes import Scope
from netdsl.builder.state import State
from netdsl.builder.ties import Tying
from netdsl.builder.weight_options import Setting, read_entries
from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.wording import listing
from netdsl.ir.graph import Init
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Block, Call
from netdsl.ir.walking import own_buffers, own_weights, weights_in
from netdsl.operators.declaration import Weights
from netdsl.shapes.dims import Shape, show_shape

_MATRIX_SCHEMES = ("xavier", "kaiming", "orthogonal")
_ENTRY_STEPS = 10


class WeightSettings:
    def __init__(self, state: State) -> None:
        self.state, self.tying = state, Tying(state)
        self.inits: dict[str, Init] = {}
        self.trainable: dict[str, bool] = {}
        self.given: list[Setting] = []
        #: Those of the whole network, if any setting has needed them.
        self.weights: Weights = {}

    @property
    def ties(self) -> dict[str, str]:
        return {key: self.tying.owner(key) for key in list(self.tying.links)}

    def note(self, step: Step, site: Site, options: Mapping[str, Any], scope: Scope) -> None:
        self.state.side_effects += 1
        blocks: list[DraftBlock] = []
        enclosing: Scope | None = scope
        while enclosing:
            blocks.append(enclosing.block)
            enclosing = enclosing.outer
        for keyword, value in options.items():
            if keyword == "name" or value is None or step.is_reuse:
                continue
            try:
                is_tensor = isinstance(step, OpStep) and step.operation.operator.is_tensor
                entries = read_entries(keyword, value, site.argument(keyword), is_tensor)
                setting = Setting(step, site, keyword, entries, blocks)
                self.state.budget.charge(_ENTRY_STEPS * len(setting.entries))
                if keyword == "tie":
                    self.tying.constrain(setting, must_exist=False)
                self.given.append(setting)
            except (Refusal, AlreadyReported) as error:
                self.state.reporter.fail(error)
                self.state.poison(step.outputs)

    def tie_forward(self) -> None:
        """Lets ties to layers that ran later decide widths too."""
        for setting in self.given:
            if setting.keyword == "tie":
                try:
                    self.tying.constrain(setting, must_exist=True)
                except Refusal as error:
                    self.state.poison(setting.step.outputs)
                    if not (self.state.reporter.incomplete and error.diagnostic.code == "E_NAME"):
                        self.state.reporter.report(error, setting.step.frame)

    def apply(self, root: Block, calls: Mapping[Step, Call], is_whole: bool) -> None:
        """Works out every key's settings. Unless the network `is_whole`, keys may be missing from it."""
        self.weights = weights_in(root) if self.given else {}
        # Ties come first, as the others act on a weight's owner. Then blocks, so that their layers win.
        for setting in sorted(self.given, key=lambda each: (each.keyword != "tie", len(each.blocks))):
            try:
                self._apply(setting, calls[setting.step], is_whole)
            except Refusal as error:
                self.state.reporter.report(error, setting.step.frame)

    def _apply(self, setting: Setting, call: Call, is_whole: bool) -> None:
        keys = list(own_weights(call))
        state_keys = own_buffers(call) if setting.keyword == "trainable" else []
        knows_all_keys = is_whole or (keys and isinstance(setting.step, OpStep))
        for pattern in sorted(setting.entries, key=lambda pattern: "*" not in pattern):
            matches = [key for key in (*keys, *state_keys) if fnmatchcase(key, pattern)]
            is_blanket = pattern == "*" and setting.keyword == "trainable"
            if knows_all_keys and not (matches or is_blanket):
                raise _no_such_key(setting, pattern, keys)
            if is_whole or setting.keyword != "tie":
                for key in matches:
                    self._set(setting, key, setting.entries[pattern], self.weights)

    def adopt(self, inner: "WeightSettings", prefix: str) -> None:
        """Takes over what holds inside a composite. The program's own settings come later, and win."""
        self.tying.links |= {prefix + key: prefix + owner for key, owner in inner.ties.items()}
        self.inits |= {prefix + key: init for key, init in inner.inits.items()}
        self.trainable |= {prefix + key: flag for key, flag in inner.trainable.items()}

    def _set(self, setting: Setting, key: str, value: Any, weights: Weights) -> None:
        full = state_key(setting.step.path, key)
        if setting.keyword == "tie":
            self.tying.link(setting, key, value, weights)
        elif setting.keyword == "trainable":
            self.trainable[self.tying.owner(full)] = value
        elif full in weights:
            self.inits[self.tying.owner(full)] = self._init(setting, key, value, weights[full])

    def _init(self, setting: Setting, key: str, value: Init | float, shape: Shape) -> Init:
        init = value if isinstance(value, Init) else _constant(value)
        if init.function.startswith(_MATRIX_SCHEMES) and len(shape) < 2:
            name = key or setting.step.name
            message = f"`{init.function.rstrip('_')}` needs a matrix, but `{name}` is {show_shape(shape)}"
            raise argument_error(message, setting.span_of(), "match only the matrices, as with `*.weight`")
        # Half of the largest float, so that the width of a uniform range is one too.
        largest = 32752 if self.state.dtype == "float16" else 1e38
        if any(isinstance(number, float) and abs(number) > largest for _, number in init.keywords):
            message = f"the values for `{key or setting.step.name}` are too large for {self.state.dtype}"
            raise argument_error(message, setting.span_of())
        return init


def _constant(value: float) -> Init:
    if value in (0, 1):
        return Init("ones_" if value else "zeros_", ())
    return Init("constant_", (("val", float(value)),))


def _no_such_key(setting: Setting, pattern: str, keys: list[str]) -> Refusal:
    span, fix = setting.span_of(pattern), setting.respelling(pattern, keys)
    if setting.keyword != "tie" and any(key.endswith(f".{pattern}") for key in keys):
        fix = Fix(f'"*.{pattern}" matches those of the layers inside it', (Edit(span, f'"*.{pattern}"'),))
    names = [f"`{key or setting.step.name}`" for key in keys]
    note = f"its weights are {listing(names, most=8)}" if keys else "it has no weights"
    message = f"no weight of this layer matches {describe(pattern or '*')}"
    return Refusal("E_ARGUMENT", message, span, fix, notes=(note,))
