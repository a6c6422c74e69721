"""`init=`, `trainable=` and `tie=`: from what calls say to what holds for each state-dict key."""

from fnmatch import fnmatchcase
from typing import Any

from netdsl.checker.computing import wrong
from netdsl.checker.setting import Setting, read_entries
from netdsl.checker.state import State
from netdsl.checker.tracing import Scope
from netdsl.checker.tying import Tying
from netdsl.checker.values import Call, Silent, describe
from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.wording import listing
from netdsl.graph.graph import Init, weights_in
from netdsl.graph.nodes import Block, Step
from netdsl.operators.declaration import Weights
from netdsl.shapes.dims import Shape, show_shape

_MATRIX_SCHEMES = ("xavier", "kaiming", "orthogonal")
_ENTRY_STEPS = 10


class Settings:
    def __init__(self, state: State) -> None:
        self.state, self.tying = state, Tying(state)
        self.inits: dict[str, Init] = {}
        self.trainable: dict[str, bool] = {}
        self.given: list[Setting] = []

    @property
    def ties(self) -> dict[str, str]:
        return {key: self.tying.owner(key) for key in list(self.tying.links)}

    def note(self, step: Step, call: Call, settings: dict[str, Any], scope: Scope) -> None:
        blocks: list[Block] = []
        enclosing: Scope | None = scope
        while enclosing:
            blocks.append(enclosing.block)
            enclosing = enclosing.outer
        for keyword, value in settings.items():
            if value is None or step.is_repeat:
                continue
            try:
                setting = Setting(
                    step, call, keyword, read_entries(keyword, value, call.span_of(keyword)), blocks
                )
                self.state.charge(_ENTRY_STEPS * len(setting.entries))
                if keyword == "tie":
                    self.tying.constrain(setting, must_exist=False)
                self.given.append(setting)
            except (Refusal, Silent) as error:
                self.state.fail(error)
                self.state.spoil(step.outputs)

    def tie_forward(self) -> None:
        """Lets ties to layers that ran later decide widths too."""
        self.tying.look_again()
        for setting in self.given:
            if setting.keyword == "tie":
                try:
                    self.tying.constrain(setting, must_exist=True)
                except Refusal as error:
                    self.state.spoil(setting.step.outputs)
                    if not (self.state.incomplete and error.diagnostic.code == "E_NAME"):
                        self.state.report(error.diagnostic, setting.step.frame)

    def apply(self, root: Block, is_whole: bool) -> None:
        """Works out every key's settings. Unless the network `is_whole`, keys may be missing from it."""
        weights = weights_in(root) if self.given else {}
        # Ties come first, as the others act on a weight's owner. Then blocks, so that their layers win.
        for setting in sorted(
            self.given, key=lambda setting: (setting.keyword != "tie", len(setting.blocks))
        ):
            keys = _keys_of(setting.step)
            try:
                for pattern in sorted(setting.entries, key=lambda pattern: "*" not in pattern):
                    matches = [key for key in keys if fnmatchcase(key, pattern)]
                    is_blanket = pattern == "*" and setting.keyword == "trainable"
                    if not matches and not is_blanket and (is_whole or (keys and not setting.step.callee)):
                        raise _no_such_key(setting, pattern, keys)
                    for key in matches if is_whole or setting.keyword != "tie" else ():
                        self._set(setting, key, setting.entries[pattern], weights)
            except Refusal as error:
                self.state.report(error.diagnostic, setting.step.frame)

    def adopt(self, inner: "Settings", prefix: str) -> None:
        """Takes over what holds inside a composite. The program's own settings come later, and win."""
        self.tying.links |= {prefix + key: prefix + owner for key, owner in inner.ties.items()}
        self.inits |= {prefix + key: init for key, init in inner.inits.items()}
        self.trainable |= {prefix + key: flag for key, flag in inner.trainable.items()}

    def _set(self, setting: Setting, key: str, value: Any, weights: Weights) -> None:
        full = f"{setting.step.path}.{key}"
        if setting.keyword == "tie":
            self.tying.link(setting, key, value, weights)
        elif setting.keyword == "trainable":
            self.trainable[self.tying.owner(full)] = value
        elif full in weights:
            self.inits[self.tying.owner(full)] = self._init(setting, key, value, weights[full])

    def _init(self, setting: Setting, key: str, value: Init | float, shape: Shape) -> Init:
        init = value if isinstance(value, Init) else _constant(value)
        if init.function.startswith(_MATRIX_SCHEMES) and len(shape) < 2:
            message = f"`{init.function.rstrip('_')}` needs a matrix, but `{key}` is {show_shape(shape)}"
            raise wrong(message, setting.span_of(), "match only the matrices, as with `*.weight`")
        # Half of the largest float, so that the width of a uniform range is one too.
        largest = 32752 if self.state.dtype == "float16" else 1e38
        if any(isinstance(number, float) and abs(number) > largest for _, number in init.keywords):
            raise wrong(f"the values for `{key}` are too large for {self.state.dtype}", setting.span_of())
        return init


def _keys_of(step: Step) -> list[str]:
    """The keys of a step's weights, without its own path."""
    if step.callee:
        return [key.removeprefix(step.callee.prefix) for key in weights_in(step.callee)]
    return list(weights_in(step.block) if step.block else step.operation.weights if step.operation else ())


def _constant(value: float) -> Init:
    if value in (0, 1):
        return Init("ones_" if value else "zeros_", ())
    return Init("constant_", (("val", float(value)),))


def _no_such_key(setting: Setting, pattern: str, keys: list[str]) -> Refusal:
    span, fix = setting.span_of(pattern), setting.respelling(pattern, keys)
    if setting.keyword != "tie" and any(key.endswith(f".{pattern}") for key in keys):
        fix = Fix(f'"*.{pattern}" matches those of the layers inside it', (Edit(span, f'"*.{pattern}"'),))
    has = f"its weights are {listing((f'`{key}`' for key in keys), most=8)}" if keys else "it has no weights"
    return Refusal(
        "E_ARGUMENT", f"no weight of this layer matches {describe(pattern)}", span, fix, notes=(has,)
    )
