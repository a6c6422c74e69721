"""Runs the operators that work on each element alone, and recognises activations that are written out."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from netdsl.importer.idioms.matching import between, bottlenecks, cast_like, is_private, on, options
from netdsl.importer.rewriting import Readers, uncast
from netdsl.importer.trace import Node, Value, is_float, sizes_in

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "neg": operator.neg,
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
#: They take their arguments in the order of ours.
_CURVES: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "clamp", "erf", "exp", "log", "log1p", "pow", "rsqrt", "sigmoid", "sqrt", "tanh"]
    },
    **{name: getattr(F, name) for name in ["hardsigmoid", "relu", "relu6", "softplus"]},
}
_STEPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ["ceil", "floor", "where"]},
    # Either operand may be a number.
    "maximum": lambda a, b: torch.maximum(torch.as_tensor(a), torch.as_tensor(b)),
    "minimum": lambda a, b: torch.minimum(torch.as_tensor(a), torch.as_tensor(b)),
    "&": operator.and_,
    "|": operator.or_,
    "~": operator.invert,
    "cast": lambda x, dtype="compute": x.to(getattr(torch, "float32" if dtype == "compute" else dtype)),
}
FUNCTIONS = ARITHMETIC | COMPARISONS | _CURVES | _STEPS

_ACTIVATIONS: dict[tuple[str, ...], Callable[[torch.Tensor], torch.Tensor]] = {
    ("gelu",): F.gelu,
    ("gelu", "tanh"): partial(F.gelu, approximate="tanh"),
    ("quick_gelu",): lambda x: x * torch.sigmoid(1.702 * x),
    ("silu",): F.silu,
    ("mish",): F.mish,
    ("hardswish",): F.hardswish,
    ("hardsigmoid",): F.hardsigmoid,
    ("sigmoid",): torch.sigmoid,
    ("relu",): F.relu,
    ("relu6",): F.relu6,
}


def computed(value: Value, known: dict[Value, Any]) -> Any:
    """A tensor's elements, from those of earlier ones. Only `FUNCTIONS` may lie between."""
    if value not in known:
        node = value.node
        assert node

        def argument(item: Any) -> Any:
            return computed(item, known) if isinstance(item, Value) else item

        keywords = {name: argument(item) for name, item in node.keywords.items()}
        known[value] = FUNCTIONS[node.op](*map(argument, node.args), **keywords)
    return known[value]


@cache
def _probes() -> tuple[torch.Tensor, dict[tuple[str, ...], torch.Tensor]]:
    """Dense where activations bend, and of every magnitude, to meet any epsilon or bound of a clamp."""
    with torch.device("cpu"):
        positive = torch.cat((torch.arange(500).double() / 50, torch.logspace(-20, 12, 97).double()))
    x = torch.cat((positive, -positive))
    return x, {call: function(x) for call, function in _ACTIVATIONS.items()}


def _agree(x: torch.Tensor, found: torch.Tensor, curve: torch.Tensor) -> bool:
    """Constants are often written with six digits, which shows only where the curve bends."""
    slack = x.abs() * torch.where(x.abs() < 16, 2e-6, 1e-15) + 1e-15 * curve.abs()
    return bool(((found - curve).abs() <= slack).all())


def _is_continuous(node: Node) -> bool:
    """Then a few points on its curve tell what it is."""
    if node.op == "cast":
        return uncast(node.outputs[0]) is not node.outputs[0]
    is_known = node.op in ARITHMETIC or node.op in _CURVES
    return is_known and is_float(node.outputs[0]) and not any(sizes_in([node.args, node.keywords]))


@on("*", "/", "+", "clamp")
def activation_by_hand(node: Node, readers: Readers) -> Value | None:
    if not _is_continuous(node):
        return None
    probes, curves = _probes()
    for x in bottlenecks(node, _is_continuous):
        steps = between(node, x)
        if not (is_float(x) and any(step.op in _CURVES for step in steps) and is_private(node, readers, x)):
            continue
        found = computed(node.outputs[0], {x: probes})
        for (op, *args), curve in curves.items():
            if _agree(probes, found, curve):
                return cast_like(x.then(op, *args), node.outputs[0])
    return None


def activation_name(node: Node) -> str:
    """As the blocks take it, in `activation=`. With arguments of its own, it is no name that they know."""
    if node.op == "gelu":
        return "gelu_tanh" if options(node)["approximate"] == "tanh" else "gelu"
    return node.op if len(node.args) == 1 and not node.keywords else ""
