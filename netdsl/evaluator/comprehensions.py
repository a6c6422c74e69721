"""Runs comprehensions. Each `for` in one is a loop like any other, so its layers are numbered and rolled."""

from collections.abc import Callable
from typing import Any

from netdsl.builder.failures import AlreadyReported
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.evaluator import arithmetic
from netdsl.evaluator.expressions import Expressions
from netdsl.evaluator.values import Environment
from netdsl.syntax import tree


class Comprehensions:
    def __init__(self, expressions: Expressions, store: Callable[[tree.Expression, Any], None]) -> None:
        self.expressions, self.store = expressions, store
        self.builder, self.state = expressions.calls.builder, expressions.state

    def evaluate(self, node: tree.Comprehension) -> list[Any] | dict[Any, Any]:
        expressions, outer = self.expressions, self.expressions.environment
        made: Any = {} if node.key else []
        expressions.environment = Environment(outer)
        expressions.choices += 1
        try:
            self._run(node, 0, made)
        except (Refusal, AlreadyReported):
            self.state.poison(made)
            raise
        finally:
            expressions.environment = outer
        return made  # type: ignore[no-any-return]

    def _run(self, node: tree.Comprehension, depth: int, made: Any) -> None:
        expressions, scopes = self.expressions, self.builder.scopes
        if depth == len(node.clauses):
            arithmetic.check_length(len(made) + 1)
            if node.key:
                key = arithmetic.dict_key(self.state, expressions.evaluate(node.key), node.key.span)
                made[key] = expressions.evaluate(node.value)
            else:
                made.append(expressions.evaluate(node.value))
            return
        span, target, source = node.clauses[depth]
        if target is None:
            if expressions.test(source):
                self._run(node, depth + 1, made)
            return
        with self.builder.loop(span, None if target.span.text == "_" else target.span) as begin_iteration:
            items = arithmetic.iterable(expressions.evaluate_lazily(source), source.span)
            for index, item in enumerate(arithmetic.live_items(items, source.span)):
                begin_iteration(index, item)
                self.state.budget.charge(1)
                scopes.statement += 1
                self.store(target, item)
                self._run(node, depth + 1, made)
        scopes.statement += 1
