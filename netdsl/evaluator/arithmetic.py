"""Arithmetic, comparison and indexing of compile-time values, within the limits."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from netdsl import limits
from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.builder.state import State
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import count, listing
from netdsl.evaluator.values import CALLABLES
from netdsl.shapes.dims import Dim, NotDivisible, Poly, product

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBERS = (int, float, bool)
_SEQUENCES = (list, tuple, str)
_HAVE_IDENTITY = (type(None), bool, list, dict, Tensor, *CALLABLES)
_HIGHEST_POWER = 16


def bounded(number: Any) -> Any:
    if type(number) is int:
        if number.bit_length() > limits.INTEGER_BITS:
            raise _too_large()
    elif type(number) is float and not math.isfinite(number):
        raise limits.LimitExceeded("a number grows too large for a float")
    return number


def _too_large() -> limits.LimitExceeded:
    return limits.LimitExceeded(f"a number grows too large: ints have at most {limits.INTEGER_BITS} bits")


def check_length(length: int) -> None:
    if length > limits.ITEMS:
        raise limits.LimitExceeded(
            f"a range, list or string has at most {limits.ITEMS:,} items, not {length:,}"
        )


def allow_items(state: State, length: int) -> None:
    """To be called before making a list, tuple, dict or string of this length."""
    check_length(length)
    state.budget.charge(max(length, 0) // 8)


def arithmetic(state: State, left: Any, sign: str, right: Any, span: Span) -> Any:
    kinds = type(left), type(right)
    if sign in _ARITHMETIC and kinds[0] in _NUMBERS and kinds[1] in _NUMBERS:
        if sign == "**" and kinds[0] is not float and abs(left) > 1 and right > limits.INTEGER_BITS:
            raise _too_large()
        try:
            result = _ARITHMETIC[sign](left, right)
        except ZeroDivisionError:
            raise argument_error("division by zero", span) from None
        except OverflowError:
            result = math.inf
        if isinstance(result, complex):
            raise argument_error("a negative number has no fractional power", span)
        return bounded(result)
    if sign in _BITWISE and kinds[0] in (int, bool) and kinds[1] in (int, bool):
        return bounded(_BITWISE[sign](left, right))
    if Poly in kinds:
        return _symbolic(state, left, sign, right, span)
    if sign == "+" and kinds[0] is kinds[1] and kinds[0] in _SEQUENCES:
        allow_items(state, len(left) + len(right))
        return left + right
    items, times = (left, right) if kinds[0] in _SEQUENCES else (right, left)
    if sign == "*" and type(items) in _SEQUENCES and type(times) in (int, bool):
        allow_items(state, len(items) * times)
        return items * (max(times, 0) if items else 0)
    raise argument_error(f"`{sign}` cannot combine {describe(left)} and {describe(right)}", span)


def update_list(state: State, items: list[Any], sign: str, right: Any, span: Span) -> None:
    """`+=` and `*=` change a list in place, so that every name for it sees the change."""
    state.side_effects += 1
    if sign == "+":
        added = items_of(state, right, span)
        check_length(len(items) + len(added))
        state.budget.charge(len(added) // 8)
        items += added
    else:
        items[:] = arithmetic(state, items, sign, right, span)


def _symbolic(state: State, left: Any, sign: str, right: Any, span: Span) -> Any:
    """Keeps a formula where the algebra has one. Otherwise the dimensions must be known by now."""
    left, right = (state.solver.resolve(side) if isinstance(side, Poly) else side for side in (left, right))
    if sign in ("/", "//", "%") and right == 0:
        raise argument_error("division by zero", span)
    formulas = [side for side in (left, right) if isinstance(side, Poly)]
    state.budget.charge(8 * math.prod(len(formula.terms) + len(formula.key) // 40 for formula in formulas))
    if formulas and all(type(side) in (int, Poly) for side in (left, right)):
        result: Dim | None = None
        if sign == "**" and type(right) is int and 0 <= right <= _HIGHEST_POWER:
            result = product([left] * right)
        elif sign in ("+", "-", "*", "//", "%"):
            with suppress(NotDivisible):
                result = _ARITHMETIC[sign](left, right)
        if result is not None:
            for factor in result.terms.values() if isinstance(result, Poly) else (result,):
                bounded(factor)
            return result

    left, right = (number(state, side, span, f"`{sign}`") for side in (left, right))
    return arithmetic(state, left, sign, right, span)


def number(state: State, value: Any, span: Span, use: str) -> Any:
    """A dimension as an int; anything else as it is."""
    if value is POISON:
        raise AlreadyReported
    return state.known(value, span, use) if isinstance(value, Poly) else value


def truth(state: State, value: Any, span: Span) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, Tensor):
        advice = "conditions run at compile time; test `x is not None` or a size such as `x.shape[-1]`"
        if value.type.dtype == "bool":
            advice = "conditions run at compile time; choose with `where`, and combine masks with `~ & |`"
        raise argument_error("a tensor is neither true nor false", span, advice)
    if value is POISON:
        raise AlreadyReported
    return compare(state, value, "!=", 0, span) if isinstance(value, Poly) else bool(value)


def compare(state: State, left: Any, sign: str, right: Any, span: Span) -> bool:
    if left is POISON or right is POISON:
        raise AlreadyReported
    if sign in ("is", "is not"):
        if not (isinstance(left, _HAVE_IDENTITY) or isinstance(right, _HAVE_IDENTITY)):
            raise argument_error(
                f"`{sign}` cannot compare numbers, strings or tuples", span, "use `==` or `!=`"
            )
        if state.optional:
            left, right = state.optional.ask(left, span), state.optional.ask(right, span)
        if type(left) is type(right) is Tensor:
            state.side_effects += 1  # Another call with tensors of the same types may get another answer.
        return (_original(left) is _original(right)) == (sign == "is")
    if sign in ("in", "not in"):
        return _contains(state, right, left, span) == (sign == "in")
    if sign in ("==", "!="):
        return _equal(state, left, right, span) == (sign == "==")
    if isinstance(left, Poly) or isinstance(right, Poly):
        return _compare_dims(state, left, _ORDERINGS[sign], right, span)
    if (type(left) in _NUMBERS and type(right) in _NUMBERS) or type(left) is type(right) is str:
        return bool(_ORDERINGS[sign](left, right))
    has_tensor = Tensor in (type(left), type(right))
    advice = "this runs at compile time, when a tensor has no values" if has_tensor else None
    raise argument_error(f"`{sign}` cannot compare {describe(left)} and {describe(right)}", span, advice)


def _original(value: Any) -> Any:
    """A tensor stays the same tensor on its way into and out of blocks."""
    return value.original if type(value) is Tensor else value


def _compare_dims(state: State, left: Any, test: Callable[[Any, Any], Any], right: Any, span: Span) -> bool:
    """Free dimensions compare only where every size gives the same answer."""
    difference = arithmetic(state, left, "-", right, span)
    if isinstance(difference, Poly):
        difference = state.decided(difference, span, "this comparison")
    if isinstance(difference, Poly):
        least, most = state.solver.facts.bounds(difference)
        if test(least, 0) == test(most, 0) and not (test is operator.eq and least <= 0 <= most):
            return bool(test(least, 0))
    return bool(test(number(state, difference, span, "this comparison"), 0))


def _equal(state: State, left: Any, right: Any, span: Span) -> bool:
    if state.optional and (left is None or right is None):
        left, right = state.optional.ask(left, span), state.optional.ask(right, span)
    kinds = type(left), type(right)
    if left is POISON or right is POISON:
        raise AlreadyReported
    if Tensor in kinds and left is not None and right is not None:
        raise argument_error(
            "tensors cannot be compared here: conditions run at compile time", span, "compare their `.shape`"
        )
    if Poly in kinds and all(kind in (*_NUMBERS, Poly) for kind in kinds):
        return _compare_dims(state, left, operator.eq, right, span)
    if kinds[0] is kinds[1] and kinds[0] in (list, tuple, dict):
        state.budget.charge(1 + 2 * len(left))
        if len(left) != len(right):
            return False
        keys = left if kinds[0] is dict else range(len(left))
        return (kinds[0] is not dict or left.keys() == right.keys()) and all(
            _equal(state, left[key], right[key], span) for key in keys
        )
    if kinds[0] is str:
        state.budget.charge(len(left) // 1000)
    return bool(left == right)


def _contains(state: State, container: Any, item: Any, span: Span) -> bool:
    if type(container) is str and type(item) is str:
        state.budget.charge(len(container) // 100)
        return item in container
    if type(container) not in (list, tuple, dict, range):
        raise argument_error(f"`in` cannot look inside {describe(container)}", span)
    state.budget.charge(2 * len(container))
    return any(_equal(state, item, other, span) for other in container)


def iterable(value: Any, span: Span) -> Any:
    """The value itself, if it can be looped over."""
    if value is POISON:
        raise AlreadyReported
    if type(value) not in (*_SEQUENCES, dict, range) and not isinstance(value, Iterator):
        advice = "write `range(n)`" if type(value) is int else None
        raise argument_error(f"expected a list, tuple or range, not {describe(value)}", span, advice)
    return value


def live_items(items: Iterable[Any], span: Span) -> Iterator[Any]:
    """For a loop: the items as its body leaves them."""
    try:
        yield from items
    except RecursionError:
        raise
    except RuntimeError:
        raise argument_error("the dict gains a key while the loop runs over it", span) from None


def items_of(state: State, value: Any, span: Span) -> Any:
    """The items of something that can be looped over, safe from later changes to it."""
    if type(value) is range:
        return value
    items = list(iterable(value, span))
    allow_items(state, len(items))
    return items


def dict_key(state: State, key: Any, span: Span) -> Any:
    key = number(state, key, span, "a key")
    if key is not None and type(key) not in (*_NUMBERS, str):
        raise argument_error(f"a key is a string or a number, not {describe(key)}", span)
    return key


def position(state: State, items: Any, index: Any, span: Span) -> int:
    index = number(state, index, span, "an index")
    if type(index) not in (int, bool):
        raise argument_error(f"an index is an int, not {describe(index)}", span)
    if not -len(items) <= index < len(items):
        raise argument_error(f"index {index} is out of range: the length is {len(items):,}", span)
    return int(index)


def item(state: State, container: Any, index: Any, span: Span) -> Any:
    if type(container) is dict:
        key = dict_key(state, index, span)
        if key not in container:
            keys = listing(map(describe, container)) or count(0, "key")
            raise argument_error(f"there is no key {describe(key)}", span, f"the dict has {keys}")
        return container[key]
    if type(container) not in (*_SEQUENCES, range):
        raise argument_error(f"{describe(container)} has no items", span)
    if not isinstance(index, slice):
        return container[position(state, container, index, span)]
    bounds = [number(state, bound, span, "a slice") for bound in (index.start, index.stop, index.step)]
    if any(bound is not None and type(bound) is not int for bound in bounds) or bounds[2] == 0:
        raise argument_error("a slice takes ints, and a step other than 0", span)
    allow_items(state, len(container))
    return container[slice(*bounds)]
