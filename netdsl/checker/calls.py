"""Carries out calls of operators, blocks, shared instances and built-ins, and keeps the current tensor."""

from collections.abc import Callable
from typing import Any

from netdsl import limits
from netdsl.checker.builtins import SHARED, call_builtin
from netdsl.checker.computing import wrong
from netdsl.checker.explaining import report_conflicts
from netdsl.checker.foreign import argument_respelling
from netdsl.checker.layers import Layers
from netdsl.checker.settings import Settings
from netdsl.checker.sharing import Sharing
from netdsl.checker.state import State
from netdsl.checker.tracing import Scope, Tracer
from netdsl.checker.values import POISON, Builtin, Call, Definition, Instance, Silent, describe
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.wording import count
from netdsl.graph.nodes import Frame, Step, Tensor
from netdsl.operators.declaration import Operator
from netdsl.operators.validation import SETTINGS

_BLOCK_STEPS = 25
_SETTINGS = frozenset(SETTINGS)
#: What a block's body gives if it ends without a `return` value.
NO_RESULT = object()


class Calls:
    def __init__(self, state: State, run_body: Callable[[Definition, dict[str, Any]], Any]) -> None:
        self.state, self.run_body = state, run_body
        self.tracer = Tracer(state, "Model")
        self.layers = Layers(state)
        self.settings = Settings(state)
        self.sharing = Sharing(state)
        #: True while an imported file runs. Its own network is no part of this one.
        self.skips_layers = False

    def notation(self, notation: str, call: Call) -> Any:
        operator = self.state.options.registry.find(notation)
        if operator is None:
            self.state.fail(
                wrong(
                    f"there is no `{notation}`",
                    call.node.span,
                    "tensors have + - * / @, unary minus and slicing",
                )
            )
        return self.call(operator or POISON, call)

    def call(self, callee: Any, call: Call) -> Any:
        if type(callee) is Builtin and callee is not SHARED:
            return call_builtin(self.state, callee, call)
        if self.skips_layers:
            return POISON
        if callee is SHARED:
            return self._share(call)
        try:
            if callee is POISON:
                raise Silent
            return self._layer(callee, call)
        except (Refusal, Silent) as error:
            self.state.spoil([call.positional, call.keywords])
            self.tracer.lose_current()
            return self.state.fail(error)

    def _share(self, call: Call) -> Instance:
        target = call.positional[0] if call.positional else None
        if target is POISON:
            raise Silent
        if not isinstance(target, Operator | Definition):
            advice = "pass it without calling it: `shared(linear, 64)`"
            raise wrong(
                f"`shared` takes an operator or a block, not {describe(target)}", call.node.span, advice
            )
        scope = self.tracer.scope
        return Instance(target, call._replace(positional=call.positional[1:]), scope, scope.loop is not None)

    def _layer(self, callee: Any, call: Call) -> Any:
        instance = None
        if type(callee) is Instance:
            instance, callee, call = callee, callee.target, _with_preset(callee.preset, call)
        settings: dict[str, Any] = {}
        if call.keywords and not _SETTINGS.isdisjoint(call.keywords):
            settings = {key: call.keywords.pop(key) for key in SETTINGS if key in call.keywords}
        name = settings.pop("name", None)
        if name is POISON:
            name = None
        scope = self.tracer.scope
        if type(callee) is Definition:
            step, result = self._block(callee, call, name, instance)
            scope.current = result if type(result) is Tensor else None
        else:
            step = self.layers.apply(self.tracer, callee, call, name, instance)
            if not step.outputs:
                raise Silent
            is_one = len(step.outputs) == 1 and not callee.declared.outputs[0].variadic
            result = step.outputs[0] if is_one else tuple(step.outputs)
            scope.current = step.outputs[0] if len(step.outputs) == 1 else None
        if scope.current is None:
            scope.scattered_by = step.span
        if instance or scope.is_shared:
            self.sharing.note(step)
        if settings:
            self.settings.note(step, instance.preset if instance else call, settings, scope)
        if self.state.solver.conflicts:
            report_conflicts(self.state)
        return result

    def _block(self, block: Definition, call: Call, name: Any, instance: Instance | None) -> tuple[Step, Any]:
        state, tracer = self.state, self.tracer
        values = self._bind(block, call)
        outer = tracer.scope
        state.charge(_BLOCK_STEPS)
        if outer.depth >= limits.BLOCK_DEPTH:
            raise limits.LimitExceeded(
                f"blocks nest more than {limits.BLOCK_DEPTH} deep; "
                f"does `{block.name}` call itself without end?"
            )
        step = tracer.add_step(call, name, [], instance)
        scope = tracer.enter(step, block.name, {key: v for key, v in values.items() if type(v) is not Tensor})
        frame, state.frame = state.frame, Frame(state.frame, call.node.span)
        statement = tracer.statement
        for key, value in values.items():
            if type(value) is Tensor:
                values[key] = tracer.add_parameter(scope, tracer.local(value, outer), key)
        result = self.run_in(scope, block, values)
        tracer.leave()
        state.frame, tracer.statement = frame, statement
        if result is POISON:
            raise Silent
        return step, self._exported(result, outer, set())

    def run_in(self, scope: Scope, block: Definition, values: dict[str, Any]) -> Any:
        first = values[block.parameter_names[0]]
        scope.current = first if type(first) is Tensor else None
        result = self.run_body(block, values)
        if result is not NO_RESULT:
            return result
        if scope.current is None:
            related = (Label(scope.scattered_by, "this gives several results"),) if scope.scattered_by else ()
            message = f"`{block.name}` ends with no current tensor"
            return self.state.fail(
                Refusal("E_ARGUMENT", message, block.node.span, "`return` its result", related=related)
            )
        return scope.current

    def _exported(self, value: Any, scope: Scope, seen: set[int]) -> Any:
        """A block's result as its caller sees it. Lists and dicts stay the same objects."""
        if type(value) is Tensor:
            return self.tracer.local(value, scope) if self.tracer.scopes[value.block].finished else value
        if type(value) not in (tuple, list, dict) or id(value) in seen:
            return value
        self.state.charge(1 + len(value))
        if type(value) is tuple:
            return tuple([self._exported(item, scope, seen) for item in value])
        seen.add(id(value))
        for key in value if type(value) is dict else range(len(value)):
            value[key] = self._exported(value[key], scope, seen)
        return value

    def _bind(self, block: Definition, call: Call) -> dict[str, Any]:
        names, positional = block.parameter_names, call.positional
        if positional and positional[0] is POISON:
            raise Silent
        if names[0] not in call.keywords and not (positional and _is_tensors(positional[0])):
            positional = [self.tracer.implicit_input(call), *positional]
        declared = (Label(block.node.span, "it is defined here"),)
        if len(positional) > len(names):
            takes, given = count(len(names) - 1, "argument"), len(positional) - 1
            message = f"`{block.name}` takes {takes} after its tensor, not {given}"
            raise Refusal("E_ARGUMENT", message, call.node.span, related=declared)
        values = dict(zip(names, positional, strict=False))
        for key, value in call.keywords.items():
            if key in values or key not in names:
                node = call.keyword(key)
                message = (
                    f"`{key}` is given twice" if key in values else f"`{block.name}` has no parameter `{key}`"
                )
                fix = (
                    None
                    if key in values or not node
                    else argument_respelling(node.key.span, [*names, *SETTINGS])
                )
                raise Refusal(
                    "E_ARGUMENT", message, (node.key if node else call.node).span, fix, related=declared
                )
            values[key] = value
        for key in names:
            if key not in values and key not in block.defaults:
                message = f"`{block.name}` is missing its argument `{key}`"
                raise Refusal("E_ARGUMENT", message, call.node.span, related=declared)
        if values.get(names[0]) is POISON:
            raise Silent
        return {key: values[key] if key in values else block.defaults[key] for key in names}


def _is_tensors(value: Any) -> bool:
    return type(value) is Tensor or (
        type(value) in (list, tuple) and bool(value) and type(value[0]) is Tensor
    )


def _with_preset(preset: Call, call: Call) -> Call:
    """A call of a shared instance: its tensors, then the arguments given to `shared`, then its others."""
    for key in call.keywords:
        if key in SETTINGS or key in preset.keywords:
            raise wrong(
                f"`{key}` is a matter for the `shared(...)` that made this instance", call.span_of(key)
            )
    tensors = next(
        (at for at, value in enumerate(call.positional) if not _is_tensors(value)), len(call.positional)
    )
    positional = [*call.positional[:tensors], *preset.positional, *call.positional[tensors:]]
    return Call(call.node, positional, preset.keywords | call.keywords)
