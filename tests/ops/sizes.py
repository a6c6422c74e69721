"""Compares the checker's verdict on a layer's sizes with what torch does."""

import torch

import netdsl


def shape_from(function, shape, refusal):
    try:
        return tuple(function(torch.zeros(shape)).shape)
    except refusal:
        return None


def checked(source):
    try:
        return netdsl.loads(source)
    except netdsl.CheckError:
        return None


def assert_sizes_agree(layer, stock, sizes=range(1, 9), others=()):
    """For each size of the first spatial axis, fixed or free, both refuse it or both give one shape."""
    rest = "".join(f", {size}" for size in others)
    free = checked(f"input: [1, 1, N{rest}]\n{layer}")
    model = free and free.build()
    for size in sizes:
        shape = (1, 1, size, *others)
        wanted = shape_from(stock, shape, RuntimeError)
        if wanted and 0 in wanted:
            wanted = None
        source = f"input: {list(shape)}\n{layer}"
        declared = f"output: {list(wanted)}\n" if wanted else ""
        assert bool(checked(declared + source)) == bool(wanted), (source, wanted)
        # Only the entry check raises ValueError, so torch must never be the one that refuses.
        assert (model and shape_from(model, shape, ValueError)) == wanted, (source, wanted)
