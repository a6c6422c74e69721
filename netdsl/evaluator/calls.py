"""Carries out calls of operators, blocks, shared instances and built-ins, and keeps the current tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from netdsl.builder.builder import Builder, LayerOptions
from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.builder.requests import Request, SharedLayer, chosen_form
from netdsl.builder.spelling import argument_respelling
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import count
from netdsl.evaluator.builtins import SHARED, STR, UNUSED, call_builtin
from netdsl.evaluator.texts import Texts
from netdsl.evaluator.values import Builtin, Definition, Instance, OnDemand
from netdsl.operators.declaration import Operator
from netdsl.operators.validation import SETTINGS

_SETTINGS = frozenset(SETTINGS)
#: What a block's body gives if it ends without a `return` value.
NO_RESULT = object()


class CurrentTensor:
    """What a call in one block reads if its input is omitted."""

    __slots__ = ("at_statement", "now", "several_results_at")

    def __init__(self, tensor: Tensor | None = None) -> None:
        #: It is None after a layer with several results, and `several_results_at` is then that layer.
        self.now = tensor
        self.several_results_at: Span | None = None
        #: The tensor that was current when the statement began.
        self.at_statement: Tensor | None = None

    def missing(self, message: str, span: Span, advice: str) -> Refusal:
        at = self.several_results_at
        related = (Label(at, "this gives several results"),) if at else ()
        return Refusal("E_ARGUMENT", message, span, advice, related=related)


class Calls:
    def __init__(self, builder: Builder, run_body: Callable[[Definition, dict[str, Any]], Any]) -> None:
        self.builder, self.state, self.run_body = builder, builder.state, run_body
        self.current, self.texts = CurrentTensor(), Texts(builder.state)
        #: True while an imported file runs. Its own network is no part of this one.
        self.skips_layers = False

    def lose_current(self) -> None:
        """After a failure, later layers go on with a tensor about which nothing is known."""
        self.state.poison(self.current.now)
        self.current.now = self.builder.unknown_tensor()

    def call(self, callee: Any, request: Request) -> Any:
        if type(callee) is Builtin and callee is not SHARED and callee is not UNUSED:
            result = call_builtin(self.state, callee, request)
            return self.texts.joined([result]) if callee is STR else result
        if self.skips_layers:
            return POISON
        if callee is SHARED:
            return self._share(request)
        if callee is UNUSED:
            return self._leave_unused(request)
        try:
            if callee is POISON:
                raise AlreadyReported
            return self._layer(callee, request)
        except (Refusal, AlreadyReported) as error:
            self.state.poison([request.positional, request.keywords])
            self.lose_current()
            return self.state.reporter.fail(error)

    def _leave_unused(self, request: Request) -> None:
        """No output needs these tensors, so `forward` leaves out the layers that lead only to them."""
        self.current.now = self.current.at_statement
        values = [item for value in request.positional for item in _items(value)]
        for value in values:
            if type(value) is Tensor:
                self.builder.keep_unused(value)
            elif value is not POISON:
                raise argument_error(f"`unused` takes tensors, not {describe(value)}", request.site.span)
        if request.keywords or not request.positional:
            advice = 'write `unused(linear(1000, name="fc"))`'
            raise argument_error("`unused` takes tensors and nothing else", request.site.span, advice)

    def _share(self, request: Request) -> Instance:
        target = request.positional[0] if request.positional else None
        if target is POISON:
            raise AlreadyReported
        if not isinstance(target, Operator | Definition):
            message = f"`shared` takes an operator or a block, not {describe(target)}"
            raise argument_error(
                message, request.site.span, "pass it without calling it: `shared(linear, 64)`"
            )
        if whole := self.texts.made(request.keywords.get("name")):
            request.keywords["name"] = whole
        return Instance(target, self.builder.share(request._replace(positional=request.positional[1:])))

    def _layer(self, callee: Any, request: Request) -> Any:
        shared = None
        if type(callee) is Instance:
            shared, callee, request = callee.layer, callee.target, _with_preset(callee.layer.preset, request)
        _, positional, keywords = request
        options: dict[str, Any] = {}
        if keywords and not _SETTINGS.isdisjoint(keywords):
            for key in SETTINGS:
                if key in keywords:
                    options[key] = keywords.pop(key)
            if whole := self.texts.made(options.get("name")):
                options["name"] = whole
        current = self.current
        if type(callee) is Definition:
            result = self._block(callee, request, options, shared)
            current.now = result if type(result) is Tensor else None
        else:
            port = callee.implicit_port
            if port and not (positional and type(positional[0]) is Tensor) and port not in keywords:
                positional.insert(0, self._omitted_input(request))
            if callee.second_form_with:
                callee = chosen_form(callee, request)
            outputs = self.builder.call_operator(callee, request, options, shared)
            current.now = outputs[0] if len(outputs) == 1 else None
            is_single = current.now and not callee.declared.outputs[0].variadic
            result = current.now if is_single else tuple(outputs)
        if current.now is None:
            current.several_results_at = request.site.span
        return result

    def _omitted_input(self, request: Request) -> Tensor:
        if self.current.at_statement is None:
            message = "there is no current tensor for this layer to read"
            raise self.current.missing(message, request.site.span, "pass its input by name")
        return self.current.at_statement

    def _block(
        self, block: Definition, request: Request, options: LayerOptions, shared: SharedLayer | None
    ) -> Any:
        bound = Request(request.site, [], self._bind(block, request))
        result = self.builder.call_block(
            block.name, bound, partial(self.run_block, block), options, shared, block
        )
        return result.tensors if type(result) is OnDemand else result

    def run_block(self, block: Definition, values: dict[str, Any]) -> Any:
        first = values[block.parameter_names[0]]
        outer, self.current = self.current, CurrentTensor(first if type(first) is Tensor else None)
        try:
            result = self.run_body(block, values)
            if result is not NO_RESULT:
                return result
            if self.current.now is None:
                message = f"`{block.name}` ends with no current tensor"
                return self.state.reporter.fail(
                    self.current.missing(message, block.node.span, "`return` its result")
                )
            return self.current.now
        finally:
            self.current = outer

    def _bind(self, block: Definition, request: Request) -> dict[str, Any]:
        names, (site, positional, keywords) = block.parameter_names, request
        if positional and positional[0] is POISON:
            raise AlreadyReported
        if names[0] not in keywords and not (positional and _is_tensors(positional[0])):
            positional = [self._omitted_input(request), *positional]
        declared = (Label(block.node.span, "it is defined here"),)
        if len(positional) > len(names):
            takes, given = count(len(names) - 1, "argument"), len(positional) - 1
            message = f"`{block.name}` takes {takes} after its tensor, not {given}"
            raise Refusal("E_ARGUMENT", message, site.span, related=declared)
        values = dict(zip(names, positional, strict=False))
        for key, value in keywords.items():
            if key in values or key not in names:
                written = site.keyword(key)
                span = written.key if written else site.span
                if key in values:
                    raise Refusal("E_ARGUMENT", f"`{key}` is given twice", span, related=declared)
                fix = written and argument_respelling(span, [*names, *SETTINGS])
                message = f"`{block.name}` has no parameter `{key}`"
                raise Refusal("E_ARGUMENT", message, span, fix, related=declared)
            values[key] = value
        for key in names:
            if key not in values and key not in block.defaults:
                message = f"`{block.name}` is missing its argument `{key}`"
                raise Refusal("E_ARGUMENT", message, site.span, related=declared)
        if values.get(names[0]) is POISON:
            raise AlreadyReported
        return {key: values[key] if key in values else block.defaults[key] for key in names}


def _items(value: Any) -> Any:
    return value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)


def _is_tensors(value: Any) -> bool:
    return type(value) is Tensor or (
        type(value) in (list, tuple) and bool(value) and type(value[0]) is Tensor
    )


def _with_preset(preset: Request, request: Request) -> Request:
    """A call of a shared instance: its tensors, then the arguments given to `shared`, then its others."""
    site, positional, keywords = request
    for key in keywords:
        if key in SETTINGS or key in preset.keywords:
            message = f"`{key}` is a matter for the `shared(...)` that made this instance"
            if preset.site.span.text.startswith("extern"):
                message = f"an extern takes no `{key}`: it is one module, which the caller supplies"
            raise argument_error(message, site.argument(key))
    tensors = next((at for at, value in enumerate(positional) if not _is_tensors(value)), len(positional))
    return Request(
        site, [*positional[:tensors], *preset.positional, *positional[tensors:]], preset.keywords | keywords
    )
