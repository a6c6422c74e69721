"""Measures the memory that a real module uses, as the oracle of the estimates."""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from netdsl.runtime.inputs import example_inputs


class AllocationTracker(TorchDispatchMode):
    """Follows the storage of every tensor that an operation returns, until torch frees it."""

    def __init__(self, model, inputs):
        super().__init__()
        self.known = {address(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self.held = self.peak = 0
        self.follow(inputs)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.follow(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result

    def follow(self, tensors):
        for tensor in tensors:
            if (key := address(tensor)) not in self.known:
                storage = tensor.untyped_storage()
                self.known.add(key)
                self.held += storage.nbytes()
                weakref.finalize(storage, self.forget, key, storage.nbytes())
        self.peak = max(self.peak, self.held)

    def forget(self, key, size):
        self.known.remove(key)
        self.held -= size


def random_inputs(network):
    """With varied token ids, so that a mixture of experts spreads its load."""
    torch.manual_seed(0)
    tensors = dict(zip(network.inputs, example_inputs(network, {}), strict=False))
    if "ids" in tensors:
        tensors["ids"].random_(network.params.get("vocab", 1))
    return list(tensors.values())


def address(tensor):
    return tensor.untyped_storage()._cdata


def storage_bytes(tensors):
    return sum({address(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def peak_activations(model, inputs):
    with torch.no_grad(), AllocationTracker(model.eval(), inputs) as tracker:
        model(*inputs)
    return tracker.peak


def saved_activations(model, inputs):
    weights = {address(tensor) for tensor in (*model.parameters(), *model.buffers())}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        model.train()(*inputs)
    return storage_bytes(tensor for tensor in saved if address(tensor) not in weights)


def training_memory(model, inputs):
    """All that is held as the second backward pass with Adam starts, the gradients still allocated."""
    optimizer = torch.optim.Adam([weight for weight in model.train().parameters() if weight.requires_grad])
    sum(output.sum() for output in tree_leaves(model(*inputs))).backward()
    optimizer.step()
    gc.collect()
    with AllocationTracker(model, inputs) as tracker:
        outputs = tree_leaves(model(*inputs))
        outputs += [torch.ones_like(output) for output in outputs if output.requires_grad]
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    resident = [
        *model.parameters(),
        *model.buffers(),
        *gradients,
        *tree_leaves(list(optimizer.state.values())),
    ]
    held = tracker.held + storage_bytes(resident)
    del outputs
    return held


def build(network):
    """Embeddings of unit size keep tokens apart, so that a fresh router spreads them evenly."""
    torch.manual_seed(0)
    model = network.build()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            torch.nn.init.normal_(module.weight)
    return model
