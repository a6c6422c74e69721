"""Rules about dtypes: which numbers each can hold, and that tensors agree in theirs."""

from collections.abc import Iterable, Sequence

from netdsl.operators.arguments import Field
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import FLOATS
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Poly

TORCH_DTYPES = {
    "float32": "torch.float32",
    "float16": "torch.float16",
    "bfloat16": "torch.bfloat16",
    "float64": "torch.float64",
    "int64": "torch.int64",
    "int32": "torch.int32",
    "int16": "torch.int16",
    "int8": "torch.int8",
    "uint8": "torch.uint8",
    "bool": "torch.bool",
}
_LARGEST_FLOATS = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
#: Half of the least positive float16.
_FLOAT16_ZERO = 2.0**-25
RANGES = {
    **{dtype: (-largest, largest) for dtype, largest in _LARGEST_FLOATS.items()},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    "uint8": (0, 255),
    "bool": (0, 1),
}


def scalar(rules: Rules, argument: str, value: float | None, dtype: str) -> float | None:
    """A `Float` argument as a value of `dtype`: an int unless that is a float type. None stays None."""
    if value is None or dtype == "float64":
        return value
    low, high = RANGES[dtype]
    if not low <= value <= high:
        message = f"{argument}={value:g} is outside the range of {dtype}, {low:g} to {high:g}"
        advice = _float16_advice(value, "1e4") if dtype == "float16" else None
        rules.refuse(message, code="E_ARGUMENT", argument=argument, advice=advice)
    if dtype in FLOATS:
        check_float16(rules, value, dtype)
        return value
    if value != int(value):
        message = f"{argument}={value:g} is not a whole number, but the tensor is {dtype}"
        rules.refuse(message, code="E_ARGUMENT", argument=argument)
    return int(value)


def check_float16(rules: Rules, number: float, dtype: str, *, is_divisor: bool = False) -> None:
    """Warns of a number that is infinite or 0 in float16. A divisor counts as its inverse."""
    if dtype != "float16" or number == 0:
        return
    size = 1 / abs(number) if is_divisor else abs(number)
    subject = f"1 / {number:g}" if is_divisor else f"{number:g}"
    if size > _LARGEST_FLOATS[dtype]:
        message = f"{subject} is infinite in float16, which ends at 65504"
    elif size <= _FLOAT16_ZERO:
        message = f"{subject} rounds to 0 in float16, which starts at 6e-08"
    else:
        return
    rules.warn("W_FLOAT16", message, _float16_advice(number, "1e4" if abs(number) > 1 else "1e-4"))


def _float16_advice(number: float, magnitude: str) -> Advice:
    sign = "-" if number < 0 else ""
    text = f'use {sign}{magnitude}, or do this part in float32 after `cast("float32")`'
    return Advice(text, number=(number, magnitude))


class Element(Field[float | Poly | str]):
    """A value for one element of a tensor. `element` fits it to a dtype."""

    type = "number"
    symbolic = runtime = True
    # The language has no infinite numbers.
    words = ("-inf", "inf")

    @property
    def constraints(self) -> str:
        return 'or a bool, "-inf" or "inf"'

    def accepts(self, value: object) -> bool:
        return isinstance(value, int | float | Poly) or value in self.words


def element(rules: Rules, argument: str, value: float | Poly | str, dtype: str) -> float | Poly:
    """An `Element` argument as a number that leaves the dtype of a tensor as it is."""
    if isinstance(value, str):
        if dtype not in FLOATS:
            rules.refuse(f"{dtype} has no infinity", code="E_ARGUMENT", argument=argument)
        return float(value)
    if isinstance(value, Poly):
        if dtype == "bool":
            rules.refuse(f"a bool is True or False, not {value}", code="E_ARGUMENT", argument=argument)
        if dtype in ("int16", "int8", "uint8"):
            low, high = map(int, RANGES[dtype])
            rules.at_least(value, low, f"{dtype} holds nothing below {{1}}, but this is {{0}}")
            rules.at_least(high, value, f"{dtype} holds nothing above {{0}}, but this is {{1}}")
        return value
    scalar(rules, argument, value, dtype)
    if dtype == "bool":
        return bool(value)
    # torch converts an int to 64 bits before anything else.
    return (
        float(value) if dtype in FLOATS and (isinstance(value, float) or abs(value) >= 2**63) else int(value)
    )


def dtype_of(values: Iterable[object], compute: str) -> str:
    """The dtype that torch gives a tensor of these elements."""
    kinds = set(map(type, values))
    return "bool" if kinds == {bool} else compute if kinds & {float, str} else "int64"


def require_one_dtype(rules: Rules, ports: Sequence[Port]) -> None:
    for port in ports:
        if port.dtype != ports[0].dtype:
            message = f"the tensors must have one dtype, but there are {ports[0].dtype} and {port.dtype}"
            rules.refuse(message, code="E_DTYPE", advice="convert one with `cast`")
