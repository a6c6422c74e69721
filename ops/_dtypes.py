"""Rules about dtypes: which numbers each can hold, and that tensors agree in theirs."""

from collections.abc import Sequence

from netdsl.operators.lowering import Port
from netdsl.operators.pattern import FLOATS
from netdsl.operators.rules import Rules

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


def require_one_dtype(rules: Rules, ports: Sequence[Port]) -> None:
    for port in ports:
        if port.dtype != ports[0].dtype:
            message = f"the tensors must have one dtype, but there are {ports[0].dtype} and {port.dtype}"
            rules.refuse(message, code="E_DTYPE", advice="convert one with `cast`")
