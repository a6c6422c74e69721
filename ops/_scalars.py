"""Numbers that are written into tensors. torch refuses those that the tensor's dtype cannot hold."""

from netdsl.operators import Args, Rules
from netdsl.operators.pattern import FLOATS

_LARGEST_FLOATS = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
_RANGES = {
    **{dtype: (-largest, largest) for dtype, largest in _LARGEST_FLOATS.items()},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    "uint8": (0, 255),
    "bool": (0, 1),
}


def scalar(a: Args, rules: Rules, argument: str, dtype: str) -> float | None:
    """A `Float` argument as a value of `dtype`: an int unless that is a float type. None stays None."""
    value: float | None = getattr(a, argument)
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
