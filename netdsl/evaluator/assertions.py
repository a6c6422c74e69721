"""`assert`. One about free dimensions cannot be decided at compile time, so it becomes a requirement."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from netdsl.builder.blame import Blame
from netdsl.builder.conflicts import explain
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.evaluator import arithmetic
from netdsl.evaluator.expressions import Expressions
from netdsl.shapes.dims import Dim, Poly, evaluate, symbol, symbols_of
from netdsl.shapes.domain import trend
from netdsl.shapes.solver import Relation, is_met
from netdsl.syntax import tree

_OPPOSITES = {"==": "!=", "<": ">=", ">": "<=", "in": "not in", "is": "is not"}
_OPPOSITES |= {opposite: sign for sign, opposite in _OPPOSITES.items()}
_LONGEST_PERIOD = 256


class Test(NamedTuple):
    """`left relation right` on free dimensions, and the two sides as the program wrote them."""

    left: Dim
    relation: Relation
    right: Dim
    written: tuple[Dim, Dim]


class Junction(NamedTuple):
    word: str
    parts: list["Test | Junction"]


#: A bool where it is decided at compile time.
Claim: TypeAlias = bool | Test | Junction


def require(expressions: Expressions, node: tree.Assert) -> None:
    assertion = _Assertion(expressions, node)
    # One at a time, as each may rely on those before it.
    pending = [node.condition]
    while pending:
        condition = pending.pop()
        if isinstance(condition, tree.Group):
            pending.append(condition.inner)
        elif isinstance(condition, tree.Logical) and condition.word == "and":
            pending += [condition.right, condition.left]
        else:
            assertion.impose(assertion.read(condition, negated=False))


class _Assertion:
    def __init__(self, expressions: Expressions, node: tree.Assert) -> None:
        self.expressions, self.node = expressions, node
        self.state, self.span = expressions.state, node.condition.span
        #: The last comparison that was false.
        self.label = ""

    def read(self, node: tree.Expression, negated: bool) -> Claim:
        """Evaluates all that can be decided now, as lazily as Python does."""
        if isinstance(node, tree.Group):
            return self.read(node.inner, negated)
        if isinstance(node, tree.Unary) and node.sign == "not":
            return self.read(node.operand, not negated)
        if isinstance(node, tree.Conditional):
            return self.read(node.then if self.expressions.test(node.condition) else node.otherwise, negated)
        if isinstance(node, tree.Logical):
            self.expressions.choices += 1
            word = "and" if (node.word == "and") != negated else "or"
            return _joined(word, (self.read(side, negated) for side in (node.left, node.right)))
        if isinstance(node, tree.Comparison):
            return _joined("or" if negated else "and", self._links(node, negated))
        value = self.expressions.evaluate(node)
        if isinstance(value, Poly):
            return self._compare(value, "==" if negated else "!=", 0)
        return arithmetic.truth(self.state, value, node.span) != negated

    def _links(self, node: tree.Comparison, negated: bool) -> Iterator[Claim]:
        left = self.expressions.evaluate(node.operands[0])
        for sign, operand in zip(node.signs, node.operands[1:], strict=True):
            right = self.expressions.evaluate(operand)
            yield self._compare(left, _OPPOSITES[sign] if negated else sign, right)
            left = right

    def _compare(self, left: Any, sign: str, right: Any) -> Claim:
        state = self.state
        left, right = (
            state.decided(side, self.span, "`assert`") if isinstance(side, Poly) else side
            for side in (left, right)
        )
        kinds = {type(left), type(right)}
        if type(left) is Poly and sign == "in" and type(right) is range and right:
            low, high = sorted((right[0], right[-1]))
            tests = (left, ">=", low), (left, "<=", high), ((left - low) % abs(right.step), "==", 0)
            return _joined("and", (self._compare(*test) for test in tests))
        if type(left) is Poly and sign in ("in", "not in") and type(right) in (list, tuple, range):
            state.budget.charge(8 * len(right))
            word, sign = ("or", "==") if sign == "in" else ("and", "!=")
            return _joined(word, (self._compare(left, sign, item) for item in right))
        if Poly in kinds and kinds <= {Poly, int, float} and sign[0] in "=!<>":
            return _test(left, sign, right)
        if arithmetic.compare(state, left, sign, right, self.span):
            return True
        self.label = f"{describe(left)} {sign} {describe(right)} is false"
        return False

    def impose(self, claim: Claim) -> None:
        if claim is False:
            raise Refusal("E_CONSTRAINT", _message(self.expressions, self.node), self.span, label=self.label)
        if isinstance(claim, Test):
            message = _message(self.expressions, self.node)
            blame = Blame(self.span, self.state.reporter.frame, message, *claim.written)
            if conflict := self.state.solver.require(claim.left, claim.relation, claim.right, blame):
                raise explain(self.state, conflict)
        elif isinstance(claim, Junction):
            for part in claim.parts if claim.word == "and" else self._without_or(claim):
                self.impose(part)

    def _without_or(self, claim: Junction) -> list[Claim]:
        """Requirements that all hold exactly when one of the alternatives does."""
        solver = self.state.solver
        for part in claim.parts:
            if isinstance(part, Test) and part.relation == ">=" and solver.proves(part.left - part.right):
                return []
        formulas = [test.left - test.right for test in _tests(claim)]
        names = symbols_of(*formulas)
        trends = [trend(formula) or (1, 1) for formula in formulas]
        period = math.lcm(*(period for period, _ in trends))
        if len(names) != 1 or any(rise for _, rise in trends) or period > _LONGEST_PERIOD:
            message = "a requirement can offer a choice only among the remainders of one free dimension"
            advice = "assert one of the alternatives, or give the dimension a fixed size"
            raise Refusal("E_CONSTRAINT", message, self.span, advice)
        (name,) = names
        self.state.budget.charge(period * (period + len(formulas)) // 8)
        remainder = symbol(name) % period
        excluded = [size for size in range(period) if not _holds(claim, {name: size})]
        return [Test(remainder, "!=", size, (remainder, size)) for size in excluded]


def _test(left: Any, sign: str, right: Any) -> Claim:
    if sign in ("==", "!="):
        if any(type(side) is float and not side.is_integer() for side in (left, right)):
            return sign == "!="
        left, right = (int(side) if type(side) is float else side for side in (left, right))
        if isinstance(difference := left - right, int):
            return (difference == 0) == (sign == "==")
        return Test(left, "==" if sign == "==" else "!=", right, (left, right))
    larger, smaller = (right, left) if sign[0] == "<" else (left, right)
    is_strict = sign in ("<", ">")
    if type(larger) is float:
        larger = math.ceil(larger) if is_strict else math.floor(larger)
    if type(smaller) is float:
        smaller = math.floor(smaller) if is_strict else math.ceil(smaller)
    written = (smaller, larger) if sign[0] == "<" else (larger, smaller)
    return Test(larger, ">=", smaller + 1 if is_strict else smaller, written)


def _joined(word: str, claims: Iterable[Claim]) -> Claim:
    """Stops at the first claim that decides the whole."""
    decisive, parts = word == "or", []
    for claim in claims:
        if claim is decisive:
            return decisive
        if not isinstance(claim, bool):
            parts.append(claim)
    if not parts:
        return not decisive
    return parts[0] if len(parts) == 1 else Junction(word, parts)


def _tests(claim: Test | Junction) -> list[Test]:
    return [claim] if isinstance(claim, Test) else [test for part in claim.parts for test in _tests(part)]


def _holds(claim: Test | Junction, sizes: dict[str, int]) -> bool:
    if isinstance(claim, Test):
        return is_met(evaluate(claim.left - claim.right, sizes), claim.relation)
    return (all if claim.word == "and" else any)(_holds(part, sizes) for part in claim.parts)


def _message(expressions: Expressions, node: tree.Assert) -> str:
    if node.message is None:
        return "the assertion fails"
    if isinstance(node.message, tree.FormattedString):
        message = expressions.calls.texts.formatted(node.message.parts, expressions.evaluate, in_message=True)
    else:
        message = expressions.evaluate(node.message)
    return f"the assertion fails: {message[:500] if isinstance(message, str) else describe(message)}"
