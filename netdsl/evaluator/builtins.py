"""The built-in functions, the methods of lists and dicts, and the init schemes."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.builder.requests import Request
from netdsl.builder.state import State
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing
from netdsl.evaluator import arithmetic
from netdsl.evaluator.texts import spelled
from netdsl.evaluator.values import Builtin, holds_tensor
from netdsl.ir.graph import Init
from netdsl.operators.arguments import Argument, Choice, Float


class Context:
    """What a built-in needs to check its arguments."""

    def __init__(self, state: State, name: str, span: Span) -> None:
        self.state, self.name, self.span = state, name, span

    def number(self, value: Any, *kinds: type) -> Any:
        value = arithmetic.number(self.state, value, self.span, f"`{self.name}`")
        if type(value) not in (bool, *(kinds or (int, float))):
            wanted = "an int" if kinds else "a number"
            advice = "divide with `//`" if isinstance(value, float) else None
            raise argument_error(f"`{self.name}` takes {wanted}, not {describe(value)}", self.span, advice)
        return value

    def positive(self, value: Any, what: str, *kinds: type) -> Any:
        if (value := self.number(value, *kinds)) <= 0:
            raise argument_error(f"`{self.name}` needs a positive {what}, not {value}", self.span)
        return value

    def items(self, value: Any) -> Any:
        items = arithmetic.items_of(self.state, value, self.span)
        self.state.budget.charge(len(items) // 2)
        return items


def call_builtin(state: State, builtin: Builtin, request: Request, *, lazy: bool = False) -> Any:
    """Those in `ITERATORS` give a list, or if `lazy` an iterator that sees changes to what it reads."""
    site, positional, keywords = request
    if builtin.name != "append" and any(value is POISON for value in (*positional, *keywords.values())):
        raise AlreadyReported
    state.budget.charge(3)
    try:
        result = builtin.function(Context(state, builtin.name, site.span), *positional, **keywords)
    except TypeError:
        from inspect import signature

        parameters = list(signature(builtin.function).parameters.values())[1:]
        words = ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)
        raise argument_error(f"these are not the arguments of `{builtin.name}({words})`", site.span) from None
    if builtin.name in ITERATORS and not lazy:
        result = list(result)
        state.budget.charge(len(result) * (1 + len(positional)) // 2)
    return arithmetic.bounded(result)


def _range(context: Context, /, *bounds: Any) -> range:
    numbers = [context.number(bound, int) for bound in bounds]
    if numbers[2:] == [0]:
        raise argument_error("the step of a range cannot be 0", context.span)
    made = range(*numbers)
    arithmetic.allow_items(context.state, (made.stop - made.start) // made.step)
    return made


def _len(context: Context, /, items: Any) -> int:
    if type(items) not in (list, tuple, dict, str, range):
        raise argument_error(f"{describe(items)} has no length", context.span)
    return len(items)


def _enumerate(context: Context, /, items: Any, start: Any = 0) -> Iterator[Any]:
    return enumerate(arithmetic.iterable(items, context.span), context.number(start, int))


def _zip(context: Context, /, *lists: Any, strict: Any = False) -> Iterator[Any]:
    columns = [arithmetic.iterable(items, context.span) for items in lists]

    def rows() -> Iterator[Any]:
        try:
            yield from zip(*columns, strict=bool(strict))
        except ValueError:
            lengths = listing(len(column) for column in columns if not isinstance(column, Iterator))
            raise argument_error(f"the lengths differ: {lengths}".rstrip(": "), context.span) from None

    return rows()


def _reversed(context: Context, /, items: Any) -> Iterator[Any]:
    return reversed(items if type(items) is list else context.items(items))


def _extreme(sign: str, context: Context, /, *values: Any) -> Any:
    items = context.items(values[0] if len(values) == 1 else values)
    if not items:
        raise argument_error(f"`{context.name}` of nothing", context.span)
    context.state.budget.charge(len(items))
    best = items[0]
    for item in items:
        if not arithmetic.compare(context.state, best, sign, item, context.span):
            best = item
    return best


def _of_number(function: Callable[[Any], float], context: Context, /, value: Any) -> float:
    return function(context.number(value))


def _list(context: Context, /, items: Any = ()) -> list[Any]:
    return list(context.items(items))


def _tuple(context: Context, /, items: Any = ()) -> tuple[Any, ...]:
    return tuple(context.items(items))


def _dict(context: Context, /, items: Any = (), **keywords: Any) -> dict[Any, Any]:
    made = {}
    for pair in context.items(list(items.items()) if type(items) is dict else items):
        if len(pair := context.items(pair)) != 2:
            raise argument_error(f"`dict` takes pairs, not {describe(pair)}", context.span)
        made[arithmetic.dict_key(context.state, pair[0], context.span)] = pair[1]
    return made | keywords


def _str(context: Context, /, value: Any = "") -> str | int:
    """An int is left to the caller, which notes where it stands in a name."""
    value = arithmetic.number(context.state, value, context.span, "`str`")
    return value if type(value) in (int, str) else spelled(context.state, value, context.span)


def _sorted(context: Context, /, items: Any, reverse: Any = False) -> list[Any]:
    items = context.items(items)
    context.state.budget.charge(len(items))
    values = items if all(type(item) is str for item in items) else map(context.number, items)
    return sorted(values, reverse=arithmetic.truth(context.state, reverse, context.span))


def _round(context: Context, /, value: Any, digits: Any = None) -> Any:
    return round(context.number(value), digits if digits is None else max(-50, context.number(digits, int)))


def _sum(context: Context, /, items: Any, start: Any = 0) -> Any:
    if holds_tensor(items):
        advice = "join tensors with `+`, or with `sum(stack(tensors), 1)`"
        raise argument_error("`sum` of a list adds up numbers, not tensors", context.span, advice)
    total = start
    for item in context.items(items):
        if item is POISON:
            raise AlreadyReported
        context.state.budget.charge(1)
        total = arithmetic.arithmetic(context.state, total, "+", item, context.span)
    return total


_NAMES = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh erf floor ceil trunc"
_MATH: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(math, name) for name in _NAMES.split()},
    "abs": abs,
    "rsqrt": lambda value: 1 / math.sqrt(value),
    "sign": lambda value: (value > 0) - (value < 0),
}


def _math(context: Context, /, value: Any) -> Any:
    value = context.number(value)
    try:
        return _MATH[context.name](value)
    except OverflowError:
        return math.inf
    except (ValueError, ZeroDivisionError):
        raise argument_error(f"`{context.name}` is not defined at {value}", context.span) from None


def _pow(context: Context, /, base: Any, exponent: Any) -> Any:
    if holds_tensor(exponent):
        raise argument_error("the base of `pow` is its tensor", context.span, "write `base ** exponent`")
    return arithmetic.arithmetic(context.state, base, "**", exponent, context.span)


def _quantify(quantifier: Callable[[Iterable[bool]], bool], context: Context, /, items: Any) -> bool:
    return quantifier(arithmetic.truth(context.state, item, context.span) for item in context.items(items))


def _nearest_multiple(numerator: float, denominator: int, multiple: int) -> int:
    """Halves go up. Staying with ints where it can keeps this exact."""
    steps = (2 * numerator + denominator * multiple) // (2 * denominator * multiple)
    return int(arithmetic.bounded(steps)) * multiple


def _round_to(context: Context, /, value: Any, multiple: Any) -> int:
    return _nearest_multiple(context.number(value), 1, context.positive(multiple, "multiple", int))


def _glu_width(context: Context, /, D: Any, multiplier: Any = 4, multiple: Any = 8) -> int:
    step: int = context.positive(multiple, "multiple", int)
    plain = context.positive(D, "width", int) * context.positive(multiplier, "multiplier")
    return max(step, _nearest_multiple(2 * plain, 3, step))


_BOUND: dict[str, Any] = {"low": -1e30, "high": 1e30}
_MEAN, _STD = Float("mean", 0.0, "", **_BOUND), Float("std", 1.0, "", low=0.0, high=1e30)
_CUTS = [Float("a", -2.0, "", **_BOUND), Float("b", 2.0, "", **_BOUND)]
_GAIN = [Float("gain", 1.0, "", low=0.0, high=1e30)]
_NONLINEARITIES = ("linear", "conv1d", "conv2d", "conv3d", "sigmoid", "tanh", "relu", "leaky_relu", "selu")
_KAIMING = [
    Float("a", 0.0, "", **_BOUND),
    Choice("mode", "fan_in", "", ("fan_in", "fan_out")),
    Choice("nonlinearity", "leaky_relu", "", _NONLINEARITIES),
]
#: The `torch.nn.init` function of each scheme, and its arguments.
_SCHEMES: dict[str, tuple[str, list[Any]]] = {
    "normal": ("normal_", [_MEAN, _STD]),
    "uniform": ("uniform_", [Float("a", 0.0, "", **_BOUND), Float("b", 1.0, "", **_BOUND)]),
    "truncated_normal": ("trunc_normal_", [_MEAN, Float("std", 1.0, "", above=0.0, high=1e30), *_CUTS]),
    "xavier_normal": ("xavier_normal_", _GAIN),
    "xavier_uniform": ("xavier_uniform_", _GAIN),
    "kaiming_normal": ("kaiming_normal_", _KAIMING),
    "kaiming_uniform": ("kaiming_uniform_", _KAIMING),
    "orthogonal": ("orthogonal_", _GAIN),
}


def _scheme(context: Context, /, *values: Any, **keywords: Any) -> Init:
    function, arguments = _SCHEMES[context.name]
    by_name: dict[str, Argument] = {argument.name: argument for argument in arguments}
    given = dict(zip(by_name, values, strict=False))
    if len(values) > len(by_name) or not keywords.keys() <= by_name.keys() - given.keys():
        usage = f"{context.name}({', '.join(map(str, arguments))})"
        raise argument_error(f"these are not the arguments of `{usage}`", context.span)
    given |= keywords
    for name, value in given.items():
        if not by_name[name].accepts(value):
            message = f"`{name}` must be {by_name[name].constraints}, not {describe(value)}"
            raise argument_error(message, context.span)
    full = {name: given.get(name, argument.default) for name, argument in by_name.items()}
    if "b" in full and full["a"] >= full["b"]:
        raise argument_error(f"the lower bound a={full['a']} is not below b={full['b']}", context.span)
    settings = [(name, by_name[name].normalize(given[name])) for name in by_name if name in given]
    return Init(function, tuple(settings))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "len": _len,
    "enumerate": _enumerate,
    "zip": _zip,
    "reversed": _reversed,
    "min": partial(_extreme, "<="),
    "max": partial(_extreme, ">="),
    "int": partial(_of_number, int),
    "float": partial(_of_number, float),
    "list": _list,
    "tuple": _tuple,
    "dict": _dict,
    "str": _str,
    "sorted": _sorted,
    "round": _round,
    "round_to": _round_to,
    "glu_width": _glu_width,
    **dict.fromkeys(_SCHEMES, _scheme),
}
BUILTINS = {name: Builtin(name, function) for name, function in _FUNCTIONS.items()}
STR = BUILTINS["str"]
CONSTANTS = {"pi": math.pi}
ITERATORS = frozenset({"enumerate", "zip", "reversed", "keys", "values", "items"})
_ON_SEVERAL: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "pow": _pow,
    "any": partial(_quantify, any),
    "all": partial(_quantify, all),
}
#: What the operators of these names do when they are given numbers in place of a tensor.
ON_NUMBERS = {
    name: Builtin(name, function) for name, function in (dict.fromkeys(_MATH, _math) | _ON_SEVERAL).items()
}
#: These two act on the network, so the caller carries them out itself.
SHARED = BUILTINS["shared"] = Builtin("shared", NotImplementedError)
UNUSED = BUILTINS["unused"] = Builtin("unused", NotImplementedError)


def _append(items: list[Any], context: Context, /, item: Any) -> None:
    arithmetic.check_length(len(items) + 1)
    context.state.side_effects += 1
    items.append(item)


def _pop(items: list[Any], context: Context, /, index: Any = -1) -> Any:
    if not items and context.state.reporter.incomplete:
        raise AlreadyReported
    if not items:
        raise argument_error("the list is empty, so nothing is left to pop", context.span)
    at = arithmetic.position(context.state, items, index, context.span)
    context.state.budget.charge((len(items) - at % len(items)) // 1000)
    context.state.side_effects += 1
    return items.pop(at)


def _get(table: dict[Any, Any], context: Context, key: Any, default: Any = None, /) -> Any:
    return table.get(arithmetic.dict_key(context.state, key, context.span), default)


def _view(view: Iterable[Any], context: Context, /) -> Iterator[Any]:
    return iter(view)


def method_of(owner: Any, name: str) -> Builtin | None:
    if type(owner) is list and name in ("append", "pop"):
        return Builtin(name, partial(_append if name == "append" else _pop, owner))
    if type(owner) is dict and name == "get":
        return Builtin(name, partial(_get, owner))
    if type(owner) is dict and name in ("keys", "values", "items"):
        return Builtin(name, partial(_view, getattr(owner, name)()))
    return None
