import sys

import torch


def recomputing_at_any_size(model):
    """The rule on size is a constant of the model's generated code, which other models of it share."""
    sys.modules[type(model).__module__].SMALLEST_RECOMPUTED = 1
    return model


def pair(network, **options):
    torch.manual_seed(0)
    plain, lean = network.build(), network.build(optimize=True, **options)
    with torch.no_grad():
        for weight in plain.parameters():
            weight.normal_(std=0.3)
    lean.load_state_dict(plain.state_dict())
    return plain, recomputing_at_any_size(lean)


def saved_bytes(model, *inputs):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(*inputs)
    weights = {weight.data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for pointer, storage in storages.items() if pointer not in weights)
