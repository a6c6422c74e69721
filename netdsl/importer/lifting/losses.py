"""Rules for losses."""

from functools import partial
from typing import Any

import torch.nn.functional as F

from netdsl.importer.lifting.layout import broadcast_tensors, movedim
from netdsl.importer.lifting.table import RULES
from netdsl.importer.trace import Trace, Untranslatable, Value


def _options(named: dict[str, Any]) -> dict[str, Any]:
    """torch passes every option of a loss on by keyword."""
    if named.pop("size_average", None) is not None or named.pop("reduce", None) is not None:
        raise Untranslatable("a loss takes `reduction`, not `size_average` or `reduce`")
    return {name: value for name, value in named.items() if value is not None}


def _over_classes(name: str, t: Trace, x: Value, target: Value, **named: Any) -> Value:
    """The classes go last."""
    if x.rank > 2:
        x, target = movedim(t, x, 1, -1), movedim(t, target, 1, -1) if target.rank == x.rank else target
    return x.then(name, target, **_options(named))


def _elementwise(name: str, t: Trace, x: Value, target: Value, **named: Any) -> Value:
    return t.add(name, *broadcast_tensors(t, [x, target]), **_options(named))


for _name in ("cross_entropy", "nll_loss"):
    RULES[getattr(F, _name)] = partial(_over_classes, _name)
for _name in [
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "kl_div",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
]:
    RULES[getattr(F, _name)] = partial(_elementwise, _name)
