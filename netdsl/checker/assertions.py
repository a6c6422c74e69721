"""`assert`. One about free dimensions cannot be decided at compile time, so it becomes a requirement."""

from typing import Any

from netdsl.checker import computing
from netdsl.checker.blame import Blame
from netdsl.checker.explaining import explain
from netdsl.checker.expressions import Expressions
from netdsl.checker.values import describe
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.shapes.dims import Poly
from netdsl.syntax import tree


def require(expressions: Expressions, node: tree.Assert) -> None:
    pending = [node.condition]
    while pending:
        condition = pending.pop()
        if isinstance(condition, tree.Group):
            pending.append(condition.inner)
        elif isinstance(condition, tree.Logical) and condition.word == "and":
            pending += [condition.right, condition.left]
        elif isinstance(condition, tree.Comparison):
            values = [expressions.evaluate(operand) for operand in condition.operands]
            for left, sign, right in zip(values, condition.signs, values[1:], strict=False):
                _require_comparison(expressions, node, left, sign, right)
        elif not expressions.test(condition):
            raise Refusal("E_CONSTRAINT", _message(expressions, node), node.condition.span)


def _require_comparison(
    expressions: Expressions, node: tree.Assert, left: Any, sign: str, right: Any
) -> None:
    state, span = expressions.state, node.condition.span
    left, right = (state.decided(v, span, "`assert`") if isinstance(v, Poly) else v for v in (left, right))
    if {type(left), type(right)} in ({Poly}, {Poly, int}) and sign in ("==", "<", "<=", ">", ">="):
        larger, smaller = (right, left) if sign[0] == "<" else (left, right)
        blame = Blame(span, state.frame, _message(expressions, node), left, right)
        margin = sign in ("<", ">")
        if conflict := state.solver.require(larger, "==" if sign == "==" else ">=", smaller + margin, blame):
            raise explain(state, conflict)
    elif not computing.compare(state, left, sign, right, span):
        label = f"{describe(left)} {sign} {describe(right)} is false"
        raise Refusal("E_CONSTRAINT", _message(expressions, node), span, label=label)


def _message(expressions: Expressions, node: tree.Assert) -> str:
    if node.message is None:
        return "the assertion fails"
    message = expressions.evaluate(node.message)
    return f"the assertion fails: {message[:500] if isinstance(message, str) else describe(message)}"
