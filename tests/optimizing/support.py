import re
import sys

import torch


def recomputing_at_any_size(model):
    """The rules on size are constants of the model's generated code, which other models of it share."""
    code = vars(sys.modules[type(model).__module__])
    code.update(SMALLEST_RECOMPUTED=1, NARROWEST=0)
    if blocks := [kind for name, kind in code.items() if re.fullmatch(r"Recomputing\w*FeedForward", name)]:
        code["apply_recompute"](model, *blocks)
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
