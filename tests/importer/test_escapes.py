"""Sizes and values that leave the capture for plain Python."""

import json
import logging
import sys
import warnings
from functools import lru_cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.importer.oracle import Function, assert_same, imported

X = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
#: No comparison that an import makes has a length of 77.
TABLE = {"77": 3.0, "T77": 3.0, 77: 3.0, "(2, 77)": 3.0, "torch.Size([77])": 3.0}
logger = logging.getLogger(__name__)


def key_of(x):
    return f"T{x.size(1)}"


def gain_of(key):
    return TABLE.get(key, 1.0)


def through_a_variable(self, x):
    key = "T" + str(x.size(1))
    print(key)
    return x * gain_of(key)


def through_an_attribute(self, x):
    self.latest_key = key_of(x)
    return x * gain_of(self.latest_key)


def through_a_list(self, x):
    keys = []
    keys.append(f"{x.size(1)}")
    return x * TABLE.get(keys[0], 1.0)


def through_an_alias(self, x):
    keys = self.keys = []
    keys.append(f"{x.size(1)}")
    return x * TABLE.get(self.keys[0], 1.0)


def compared(self, x):
    return -x if f"{x.size(1):03d}" == "077" else x


def caught_lookup(self, x):
    try:
        return x * TABLE[x.size(1)]
    except Exception:
        return x


def caught_by_a_bare_except(self, x):
    try:
        return x * ([1.0] * 77 + [3.0])[x.size(1)]
    except:  # noqa: E722
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * TABLE.get(str(x.size(1)), 1.0),
        lambda self, x: x * TABLE.get("T%s" % x.size(1), 1.0),  # noqa: UP031
        lambda self, x: x * TABLE.get(str(x.shape[1:]), 1.0),
        lambda self, x: x * gain_of(key_of(x)),
        lambda self, x: x * gain_of("".join(str(size) for size in x.shape[1:])),
        lambda self, x: x * len(repr(x.size(1))),
        through_a_variable,
        through_an_attribute,
        through_a_list,
        through_an_alias,
        compared,
        caught_lookup,
        caught_by_a_bare_except,
    ],
)
def test_text_that_steers_fixes_the_size(function):
    net, said = imported(module := Function(function), X)
    assert net.inputs["x_0"].shape == ("B", 5) and "fixes axis 1" in said
    assert_same(module, net, torch.randn(3, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: -x if isinstance(x.size(1), int) and x.size(1) > 76 else x,
        lambda self, x: -x if x[0].is_same_size(torch.empty(77)) else x,
    ],
)
def test_other_questions_about_a_size_become_requirements(function):
    model = imported(Function(function), X)[0].build()
    with pytest.raises(ValueError, match=r"7[67]"):
        model(torch.randn(2, 77))


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.total = [], 0.0

    def say(self, *words, level=logging.DEBUG):
        logger.log(level, " ".join(words))

    def forward(self, x):
        print(x.shape, len(x), "x".join(str(size) for size in x.shape), x, f"{x.mean():.2f}")
        print("%d of %s" % (x.size(0), x.size()), "{}".format(x.size(1)), x.max().item())  # noqa: UP031, UP032
        logger.warning("length %d", x.size(1))
        message = f"length {x.size(1)}"
        message += f" of {key_of(x)}"
        self.say("got", message)
        logging.getLogger("shapes").info(message)
        warnings.warn(message, stacklevel=1)
        torch._assert(x.ndim == 2, f"expected a matrix, not {tuple(x.shape)}")
        print(json.dumps({"shape": str(x.shape)}), file=sys.stderr)
        self.history.append(str(x.shape))
        self.described = repr(x.shape)
        with torch.profiler.record_function(f"step of {x.size(1)}"):
            return 2 * x


def test_messages_fix_nothing():
    net, said = imported(module := Talkative(), X)
    assert net.inputs["x"].shape == ("B", "T") and "extern" not in said
    assert_same(module, net, torch.randn(3, 77))


@lru_cache
def halved(size):
    return size // 2


def test_a_cache_that_the_code_can_do_without_fixes_nothing():
    def forward(self, x):
        try:
            half = halved(x.size(1))
        except TypeError:
            half = halved.__wrapped__(x.size(1))
        return x[:, :half]

    assert_same(module := Function(forward), imported(module, X)[0], torch.randn(3, 77))


def caught_read(self, x):
    try:
        is_large = x.max().item() > 100
    except:  # noqa: E722
        is_large = False
    return -x if is_large else x


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: -x if "e+" in str(x) else x,
        lambda self, x: -x if len(f"{x.abs().max():.0f}") > 3 else x,
        caught_read,
    ],
)
def test_values_that_steer_through_text_make_an_extern_block(function):
    module = Function(function)
    assert_same(module, imported(module, X)[0], X, 1e9 * X)


def reverses_gradient(self, x):
    y = 2 * x
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize("function", [reverses_gradient, lambda self, x: x * (3 if x.requires_grad else 2)])
def test_a_branch_on_requires_grad(function):
    module, x = Function(function), X.clone().requires_grad_()
    model = imported(module, X)[0].build(weights=module)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (model, module)))


@torch.jit.script
def scripted(x: torch.Tensor) -> torch.Tensor:
    return -x if x.size(1) > 76 else x


def noted_if_long(self, x):
    if x.size(1) > 76:
        self.norm(x.mean(1, keepdim=True))
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: -x if type(x.size(1)) is int and x.size(1) > 76 else x,
        lambda self, x: scripted(x),
        lambda self, x: -x if x.shape == (3, 77) else x,
        lambda self, x: F.dropout(x, 0.5, self.training) if x.size(1) > 76 else x,
        lambda self, x: -x if x.size(1) > 76 and self.training else x,
        lambda self, x: x.detach() * x if x.size(1) > 76 else x * x,
        noted_if_long,
    ],
)
def test_a_branch_that_shows_only_far_from_the_example_or_in_training(function):
    module = Function(function, norm=nn.BatchNorm1d(1))
    net, x = imported(module, X)[0], torch.randn(3, 77)
    with pytest.raises(ValueError, match=r"77|3"):
        net.build(weights=module)(x)


def test_a_branch_whose_sides_agree_only_near_the_example():
    module = Function(lambda self, x: F.pad(x, (0, x.size(1) // 64)) if x.size(1) > 3 else x)
    assert_same(module, imported(module, X)[0], torch.randn(3, 77))
