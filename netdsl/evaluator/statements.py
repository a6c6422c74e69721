"""Runs statements."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from netdsl import limits
from netdsl.builder.budget import too_many_layers
from netdsl.builder.builder import Builder
from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import count
from netdsl.evaluator import arithmetic
from netdsl.evaluator.annotations import check_parameter
from netdsl.evaluator.assertions import require
from netdsl.evaluator.calls import NO_RESULT, Calls
from netdsl.evaluator.comprehensions import Comprehensions
from netdsl.evaluator.expressions import Expressions
from netdsl.evaluator.options import Options
from netdsl.evaluator.values import CALLABLES, Definition, Environment, Instance
from netdsl.operators.validation import SETTINGS
from netdsl.syntax import tree


class Exit(NamedTuple):
    """A `return`, `break` or `continue` on its way out."""

    word: str
    value: Any = None


class TopLevel(NamedTuple):
    """What to do with the statements that mean one thing in the main file and another in an imported one."""

    declare: Callable[[tree.Declaration], None]
    define_param: Callable[[tree.Param], None]
    run_import: Callable[[tree.Import], None]


class Interpreter:
    def __init__(self, builder: Builder, options: Options) -> None:
        self.builder, self.state, self.options = builder, builder.state, options
        self.calls = Calls(builder, self._run_block)
        self.expressions = Expressions(self.calls, options.registry, self._comprehend)
        self.evaluate = self.expressions.evaluate
        #: The names that input shapes introduced, whether or not `--dim` fixed them.
        self.dimension_names: list[str] = []
        #: The statement that is running, which a limit is reported at.
        self.span: Span | None = None
        self._methods: dict[type, Callable[[Any], Exit | None]] = {
            tree.Evaluate: self._evaluate,
            tree.Assign: self._assign,
            tree.Return: self._return,
            tree.Assert: lambda node: require(self.expressions, node),
            tree.Jump: lambda node: None if node.word == "pass" else Exit(node.word),
            tree.Def: self._define,
            tree.Extern: self._extern,
            tree.For: self._loop,
            tree.If: self._branch,
            tree.Broken: self._skip,
        }

    def run_file(self, body: tree.Body, top_level: TopLevel) -> None:
        outer = self._methods
        self._methods = outer | {
            tree.Declaration: top_level.declare,
            tree.Param: top_level.define_param,
            tree.Import: top_level.run_import,
        }
        self.run(body)
        self._methods = outer

    def run(self, body: tree.Body) -> Exit | None:
        state, scopes, current = self.state, self.builder.scopes, self.calls.current
        for statement in body:
            self.span = statement.span
            state.budget.charge(1)
            scopes.statement += 1
            current.at_statement = current.now
            try:
                if leaving := self._methods[type(statement)](statement):
                    return leaving
            except (Refusal, AlreadyReported) as error:
                state.reporter.fail(error)
                has_body = isinstance(statement, tree.For | tree.If | tree.Def)
                if has_body and (leaving := self._skip(statement)):
                    return leaving
        return None

    def _comprehend(self, node: tree.Comprehension) -> Any:
        return Comprehensions(self.expressions, self.store).evaluate(node)

    def _evaluate(self, node: tree.Evaluate) -> None:
        self.expressions.standalone = node.value
        value = self.evaluate(node.value)
        if type(node.value) is tree.Name and isinstance(value, CALLABLES):
            fix = Fix("call it", (Edit(node.span, f"{node.span.text}()"),))
            message = f"`{node.span.brief}` is not called, so this line does nothing"
            raise Refusal("E_SYNTAX", message, node.span, fix)

    def _assign(self, node: tree.Assign) -> None:
        if node.is_augmented:
            assert isinstance(node.value, tree.Binary)
            self._augment(node.value)
            return
        value = self.evaluate(node.value)
        for target in node.targets:
            self.store(target, value)

    def _augment(self, node: tree.Binary) -> None:
        """`target += right`, which evaluates the parts of its target once."""
        target = node.left
        if not isinstance(target, tree.Index):
            self.store(target, self._updated(node, self.evaluate(target)))
            return
        container, index = self._place(target)
        old = self.expressions.item(target, container, (index,))
        self._store_item(target, container, index, self._updated(node, old))

    def _updated(self, node: tree.Binary, old: Any) -> Any:
        right = self.evaluate(node.right)
        if type(old) is not list or right is POISON or node.sign not in ("+", "*"):
            return self.expressions.combine(node, old, right)
        try:
            arithmetic.update_list(self.state, old, node.sign, right, node.span)
        except (Refusal, AlreadyReported) as error:
            return self.state.reporter.fail(error)
        return old

    def store(self, target: tree.Expression, value: Any) -> None:
        if type(target) is tree.Name:
            if type(value) is Tensor and value.name is None:
                value.name = target.name
                if value.block is not self.builder.scopes.current.block:
                    self.state.side_effects += 1
            elif type(value) is Instance and value.layer.name is None:
                value.layer.name = target.name
                self.state.side_effects += 1
            environment = self.expressions.environment
            if target.name in environment.read_inside:
                self.state.side_effects += 1
            environment.assign(target.name, value)
        elif isinstance(target, tree.Sequence):
            parts = self._unpacked(value, len(target.items), target.span)
            for item, part in zip(target.items, parts, strict=True):
                self.store(item, part)
        elif isinstance(target, tree.Index):
            self._store_item(target, *self._place(target), value)

    def _unpacked(self, value: Any, names: int, span: Span) -> list[Any]:
        self.state.budget.charge(names)
        if type(value) in (tuple, list, range, str, dict) and len(value) == names:
            return list(value)
        if value is not POISON:
            found = count(len(value), "value") if type(value) in (tuple, list, range) else describe(value)
            message = f"cannot unpack {found} into {count(names, 'name')}"
            self.state.reporter.fail(argument_error(message, span))
        return [POISON] * names

    def _place(self, target: tree.Index) -> tuple[Any, Any]:
        """The list or dict of an item that is assigned to, and its index."""
        container, items = self.evaluate(target.base), tuple(map(self.evaluate, target.items))
        if container is POISON:
            raise AlreadyReported
        if type(container) not in (list, dict):
            raise argument_error(f"an item of {describe(container)} cannot be assigned to", target.span)
        return container, items[0] if len(items) == 1 else items

    def _store_item(self, target: tree.Index, container: Any, index: Any, value: Any) -> None:
        self.state.side_effects += 1
        if type(container) is dict:
            container[arithmetic.dict_key(self.state, index, target.span)] = value
        else:
            container[arithmetic.position(self.state, container, index, target.span)] = value

    def _return(self, node: tree.Return) -> Exit:
        return Exit("return", NO_RESULT if node.value is None else self.evaluate(node.value))

    def _define(self, node: tree.Def) -> None:
        if not node.parameters:
            message = f"`{node.name.name}` has no parameter for its input tensor"
            raise argument_error(message, node.span, f"write `def {node.name.name}(x):`")
        for parameter in node.parameters:
            if (name := parameter.name.name) in SETTINGS:
                message = f"every call takes `{name}=` already"
                raise Refusal("E_NAME", message, parameter.name.span, "rename the parameter")
        environment = self.expressions.environment
        defaults = {p.name.name: self.evaluate(p.default) for p in node.parameters if p.default}
        if node.name.name in environment.read_inside:
            self.state.side_effects += 1
        environment.assign(node.name.name, Definition(node, environment, defaults))

    def _extern(self, node: tree.Extern) -> None:
        from netdsl.evaluator.externs import declare_extern

        declare_extern(self.expressions, node, self.dimension_names)

    def _run_block(self, block: Definition, values: dict[str, Any]) -> Any:
        expressions = self.expressions
        outer, expressions.environment = expressions.environment, Environment(block.environment)
        if block.run:
            self.state.side_effects += 1
            try:
                return block.run(block, values)
            finally:
                expressions.environment = outer
        for name, value in values.items():
            expressions.environment.assign(name, value)
        for parameter in block.node.parameters:
            if parameter.shape:
                check_parameter(expressions, block, parameter, self.dimension_names)
        leaving = self.run(block.node.body)
        expressions.environment = outer
        return leaving.value if leaving else NO_RESULT

    def _branch(self, node: tree.If) -> Exit | None:
        for branch in node.branches:
            if branch.condition is None or self.expressions.test(branch.condition):
                return self.run(branch.body)
        return None

    def _loop(self, node: tree.For) -> Exit | None:
        budget, expressions = self.state.budget, self.expressions
        items = arithmetic.iterable(expressions.evaluate_lazily(node.items), node.items.span)
        if not (type(node.items) is tree.Call and all(type(a) is tree.Literal for a in node.items.arguments)):
            expressions.choices += 1
        choices, layers_before = (expressions.choices, self.state.common_calls), budget.layers
        variable = None if node.target.span.text == "_" else node.target.span
        live = items if type(items) is range else arithmetic.live_items(items, node.items.span)
        with self.builder.loop(node.span, variable) as begin_iteration:
            for index, item in enumerate(live):
                begin_iteration(index, item)
                budget.steps_left -= 1
                self.store(node.target, item)
                leaving = self.run(node.body)
                if leaving and leaving.word != "continue":
                    return leaving if leaving.word == "return" else None
                # An iteration that made no choice shows what all the others will add.
                if (
                    not index
                    and type(items) is range
                    and choices == (expressions.choices, self.state.common_calls)
                    and layers_before + len(items) * (budget.layers - layers_before) > limits.LAYERS
                ):
                    self.span = node.span
                    raise too_many_layers()
        return None

    def _skip(self, node: tree.Statement) -> Exit | None:
        """Poisons whatever a statement that cannot run might have changed."""
        self.state.reporter.incomplete = True
        environment = self.expressions.environment
        texts = [span.text[:10_000] for span in _spans(node)]
        for text in texts:
            words = re.findall(r"[^\W\d]\w*", text)
            self.state.budget.charge(len(words))
            self.expressions.maybe_defined.update(words)
            self.state.poison([owner.values[word] for word in words if (owner := environment.owner(word))])
            assigned = re.match(r"(?:param )?([\w\s,]+?)(?:[-+*/]*=(?!=)|\.(?:append|pop)\()", text)
            for name in re.findall(r"\w+", assigned[1] if assigned else ""):
                environment.assign(name, POISON)
        if isinstance(node, tree.Def) or texts[0].startswith("def "):
            environment.callables.update(dict.fromkeys(re.findall(r"^def\s+(\w+)", texts[0]), POISON))
            return None
        self.calls.lose_current()
        returns = self.builder.scopes.current.outer and any(text.startswith("return") for text in texts)
        return Exit("return", POISON) if returns else None


def _spans(node: "tree.Statement | tree.Branch") -> Iterator[Span]:
    yield node.span
    for child in getattr(node, "branches", None) or getattr(node, "body", ()):
        yield from _spans(child)
