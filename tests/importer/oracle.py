"""Imports a module, and holds the program against the module itself."""

import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import netdsl


class Function(nn.Module):
    """A module whose `forward` is `function(self, *inputs)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *x):
        return self.function(self, *x)


def imported(module, *args, **kwargs):
    """The network from its text alone, and all that the import said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net = netdsl.loads(netdsl.from_torch(module, args, kwargs).source)
    return net, "\n".join(str(each.message) for each in caught)


def assert_same(module, net, *examples):
    model = net.build(weights=module).train(module.training)
    for example in examples:
        results = []
        for each in (model, module):
            torch.manual_seed(0)
            inputs = [x.clone() for x in (example if isinstance(example, tuple) else (example,))]
            results.append([x for x in tree_leaves(each(*inputs)) if isinstance(x, torch.Tensor)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    return model
