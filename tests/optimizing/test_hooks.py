"""Under every kind of hook, each fast path gives the plain build's results, and the hook sees the same."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

import netdsl
from tests.optimizing.support import recomputing_at_any_size

LLAMA = Path(__file__).parents[2] / "examples/llama.net"
SMALL = {"vocab": 20, "width": 8, "hidden": 12, "layers": 2, "heads": 2, "kv_heads": 1}
PLACES = [
    "",
    "layers.1",
    "layers.1.attn",
    "layers.1.attn.k_proj",
    "layers.1.attn.kernel",
    "layers.1.attn_norm",
    "layers.1.mlp",
    "layers.1.mlp.gate",
    "layers.1.mlp.down",
]


def scaled(values):
    return tuple(x * 1.5 if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in values)


class Scale(nn.Module):
    def forward(self, weight):
        return weight * 1.5


class Hooks:
    """Each method puts one kind on a layer. They change what passes, and count their calls."""

    def __init__(self):
        self.calls = 0

    def count(self, result=None):
        self.calls += 1
        return result

    def _after(self, layer, inputs, out):
        return self.count(out * 1.5)

    def forward(self, layer):
        return layer.register_forward_hook(self._after)

    def pre(self, layer):
        return layer.register_forward_pre_hook(lambda _, inputs: self.count(scaled(inputs)))

    def with_kwargs(self, layer):
        def hook(_, inputs, keywords):
            return self.count((scaled(inputs), keywords))

        return layer.register_forward_pre_hook(hook, with_kwargs=True)

    def in_place(self, layer):
        return layer.register_forward_hook(torch.no_grad()(lambda _, inputs, out: self._overwrite(out)))

    def _overwrite(self, out):
        if "Attention" not in type(out.grad_fn).__name__:  # Its kernel needs its own result.
            self.count(out.mul_(1.5))

    def hidden_from_autograd(self, layer):
        def hook(_, inputs, out):
            out.data.mul_(1.5)

        return layer.register_forward_hook(hook)

    def new_data(self, layer):
        return layer.register_forward_hook(lambda _, inputs, out: setattr(out, "data", out.data * 1.5))

    def on_tensor(self, layer):
        def hook(_, inputs, out):
            if out.requires_grad:
                out.register_hook(lambda grad: self.count(grad * 1.5))

        return layer.register_forward_hook(hook)

    def on_weights(self, layer):
        for weight in layer.parameters():
            if weight.requires_grad:
                weight.register_hook(lambda grad: self.count(grad * 1.5))

    def backward(self, layer):
        return layer.register_full_backward_hook(lambda _, inward, outward: self.count(scaled(inward)))

    def backward_pre(self, layer):
        return layer.register_full_backward_pre_hook(lambda _, outward: self.count(scaled(outward)))

    def patched(self, layer):
        forward = type(layer).forward
        layer.forward = (lambda own, *args, **keywords: forward(own, *args, **keywords) * 1.5).__get__(layer)

    def parametrized(self, layer):
        for part in list(layer.modules()):
            if hasattr(part, "weight"):
                parametrize.register_parametrization(part, "weight", Scale())

    def pruned(self, layer):
        for part in layer.modules():
            if isinstance(part, nn.Linear):
                prune.l1_unstructured(part, "weight", 0.3)


KINDS = [name for name in vars(Hooks) if not name.startswith("_") and name != "count"]
GLOBAL_KINDS = {
    "register_module_forward_hook": lambda inputs, out: out * 1.1 if isinstance(out, torch.Tensor) else None,
    "register_module_forward_pre_hook": scaled,
    "register_module_full_backward_pre_hook": scaled,
}

pytestmark = pytest.mark.filterwarnings("ignore:.*[Bb]ackward hook")


@pytest.fixture(scope="module")
def network():
    torch.compiler.reset()
    return netdsl.load(LLAMA, params=SMALL, dtype="float64")


@pytest.fixture(scope="module")
def originals(network):
    torch.manual_seed(0)
    plain = network.build()
    with torch.no_grad():
        for weight in plain.parameters():
            weight.normal_(std=0.4)
    return plain, recomputing_at_any_size(network.build(weights=plain.state_dict(), optimize=True))


def observed(model, hooks, gradients=True):
    hooks.calls = 0
    out = model(torch.arange(10).view(2, 5))
    if not gradients:
        return out, hooks.calls
    out.square().sum().backward()
    return out, hooks.calls, {name: weight.grad for name, weight in model.named_parameters()}


def hooked(model, kind, place):
    hooks = Hooks()
    getattr(hooks, kind)(model.get_submodule(place))
    return model, hooks


@pytest.mark.parametrize("kind", KINDS)
def test_optimize(originals, kind):
    for place in PLACES:
        plain, lean = (observed(*hooked(copy.deepcopy(model), kind, place)) for model in originals)
        torch.testing.assert_close(lean, plain, msg=lambda text, place=place: f"{place}: {text}")


@pytest.mark.parametrize("kind", KINDS)
def test_freeze(originals, kind):
    for place in PLACES:
        model, hooks = hooked(copy.deepcopy(originals[0]), kind, place)
        frozen = netdsl.freeze(model)
        with torch.no_grad():
            torch.testing.assert_close(*(observed(each, hooks, gradients=False) for each in (frozen, model)))


@pytest.mark.parametrize("kind", ["forward", "pre", "with_kwargs"])
def test_a_hook_on_the_layers_of_a_frozen_model(originals, kind):
    results = []
    for model in (copy.deepcopy(originals[0]), netdsl.freeze(originals[0])):
        hooks = Hooks()
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                getattr(hooks, kind)(layer)
        results.append(observed(model, hooks, gradients=False))
    torch.testing.assert_close(*results)


@pytest.fixture(scope="module")
def compiled(originals):
    """It has run already, and each test copies its compiled calls, as compiling again would be slow."""
    model = netdsl.compile(copy.deepcopy(originals[0]), backend="eager")
    observed(model, Hooks())
    return lambda: with_calls_of(model, copy.deepcopy(originals[0]))


def with_calls_of(compiled, model):
    for theirs, ours in zip(compiled.layers, model.layers, strict=True):
        ours._compiled_call_impl = partial(theirs._compiled_call_impl.func, ours)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_compile(originals, compiled, kind):
    for place in PLACES[1::3]:
        models = compiled(), copy.deepcopy(originals[0])
        torch.testing.assert_close(*(observed(*hooked(model, kind, place)) for model in models))


@pytest.mark.parametrize("is_earlier", [True, False])
@pytest.mark.parametrize("register", GLOBAL_KINDS)
def test_global_hooks(originals, compiled, register, is_earlier):
    hooks, (plain, lean) = Hooks(), copy.deepcopy(originals)
    frozen = None if is_earlier else netdsl.freeze(plain)
    with getattr(every_module, register)(lambda _, *values: hooks.count(GLOBAL_KINDS[register](*values))):
        frozen = frozen or netdsl.freeze(plain)
        expected = observed(plain, hooks)
        for model in (lean, compiled()):
            torch.testing.assert_close(observed(model, hooks), expected)
        torch.testing.assert_close(*(observed(model, hooks, gradients=False) for model in (frozen, plain)))


def test_a_global_hook_sees_a_hooked_frozen_model_once(originals):
    hooks, plain = Hooks(), copy.deepcopy(originals[0])
    models = netdsl.freeze(plain), plain
    for model in models:
        hooks.forward(model)
    with every_module.register_module_forward_hook(lambda *_: hooks.count()):
        torch.testing.assert_close(*(observed(model, hooks, gradients=False) for model in models))
