"""Helpers shared by the tests."""

import torch

import netdsl


def build(source, dtype="float64", **options):
    """A module in eval mode with every weight random, so that no zero or one hides a mistake."""
    torch.manual_seed(0)
    model = netdsl.loads(source, dtype=dtype, **options).build().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.3)
    return model


def diagnostics(source, **options):
    try:
        return list(netdsl.loads(source, **options).diagnostics)
    except netdsl.CheckError as error:
        return list(error.diagnostics)


def codes(source, **options):
    return [diagnostic.code for diagnostic in diagnostics(source, **options)]


def assert_same(ours, oracle, *inputs, **tolerances):
    """Two callables give the same values, and the same gradients of their float inputs."""
    results = []
    for function in (ours, oracle):
        copies = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
        torch.manual_seed(1)
        out = function(*copies)
        outs = list(
            out.values() if isinstance(out, dict) else out if isinstance(out, tuple | list) else [out]
        )
        generator = torch.Generator().manual_seed(2)
        loss = sum((y * torch.randn(y.shape, generator=generator).to(y.dtype)).sum() for y in outs)
        leaves = [x for x in copies if x.requires_grad]
        differentiable = leaves and loss.requires_grad
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if differentiable else ()
        results.append((outs, gradients))
    torch.testing.assert_close(*results, **tolerances)
