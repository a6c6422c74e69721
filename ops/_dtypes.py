"""Rules about dtypes: which numbers each can hold, and that tensors agree in theirs."""

from collections.abc import Sequence

from netdsl.operators.arguments import Field
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import FLOATS
from netdsl.operators.rules import Rules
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
_RANGES = {
    **{dtype: (-largest, largest) for dtype, largest in _LARGEST_FLOATS.items()},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    "uint8": (0, 255),
    "bool": (0, 1),
}


def scalar(rules: Rules, argument: str, value: float | None, dtype: str) -> float | None:
    """A `Float` argument as a value of `dtype`: an int unless that is a float type. None stays None."""
    if value is None or dtype == "float64":
        return value
    low, high = _RANGES[dtype]
    if not low <= value <= high:
        message = f"{argument}={value:g} is outside the range of {dtype}, {low:g} to {high:g}"
        rules.refuse(message, code="E_ARGUMENT", argument=argument)
    if dtype in FLOATS:
        return value
    if value != int(value):
        message = f"{argument}={value:g} is not a whole number, but the tensor is {dtype}"
        rules.refuse(message, code="E_ARGUMENT", argument=argument)
    return int(value)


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
            low, high = map(int, _RANGES[dtype])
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


def require_one_dtype(rules: Rules, ports: Sequence[Port]) -> None:
    for port in ports:
        if port.dtype != ports[0].dtype:
            message = f"the tensors must have one dtype, but there are {ports[0].dtype} and {port.dtype}"
            rules.refuse(message, code="E_DTYPE", advice="convert one with `cast`")
